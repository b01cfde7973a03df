"""The report's charts, as inline SVG and as standalone SVG files.

matplotlib draws no user text, which it would parse as TeX. A chart identifies a seed group by its color and number,
and the page or the standalone file adds the caption and the legend.
"""

import io
import textwrap
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple
from xml.etree import ElementTree

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, LogLocator, MaxNLocator, NullLocator

from loopclip.ledgers.labels import CHART_TYPES, COST_LABELS, FALLBACK_METRIC, METRIC_LABELS, TOWER_LABELS
from loopclip.ledgers.summary import group_rows
from loopclip.runtime.console import format_cell
from loopclip.runtime.sql import Row

COLORS = (
    *("#1f6fb4", "#e8710a", "#2a9235", "#d62728", "#8659bd", "#8c564b"),
    *("#d957ac", "#11a3b5", "#9a9a14", "#1b2a6b", "#0b5d4e", "#7a0f3d"),
)
GRAY = "#b4b9c0"
TEXT_COLOR = "#23272d"
CHART_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "loopclip",
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "axes.formatter.useoffset": False,
}

# Lengths in points.
CHART_WIDTH = 270
CHART_HEIGHT = 190
MARGIN = 6
LINE_HEIGHT = 10
FONT_SIZE = 7
LEGEND_INDENT = 12

MAX_LINE_CHARACTERS = {"normal": 62, "bold": 54}  # by font weight


class Curve(NamedTuple):
    run: Row
    points: Sequence[tuple[float, float | None]]
    is_solid: bool


def get_group_color(group_number: int) -> str:
    """Return the color of the seed group with rank `group_number`, from 1. Groups beyond the palette are gray."""
    return COLORS[group_number - 1] if group_number <= len(COLORS) else GRAY


def draw_charts(seed_groups: list[Row]) -> dict[str, list[Row]]:
    """Draw one bank's charts, and return them by chart type. `seed_groups` are sorted best first.

    A chart of scores has one data set, one primary metric and one kind of trained tower.
    """
    runs = [run for group in seed_groups for run in group["runs"]]
    evaluations = [row for run in runs if run["status"] != "diverged" for row in run["evaluations"]]
    eval_only_rows = [row for row in evaluations if row["kind"] == "eval_only"]
    final_rows = [row for run in runs for row in run["final"]]
    runs_by_preset = list(group_rows((run for run in runs if run["losses"]), "arm").values())
    chart_key = ("tower", "dataset", "headline")
    score_rows = group_rows(final_rows, *chart_key).values()
    training_rows = group_rows((row for row in evaluations if row["kind"] == "eval"), *chart_key).values()
    layer_rows = group_rows((row for row in eval_only_rows if row["layer_cka"]), "dataset", "images").values()
    loop_rows = group_rows(final_rows + eval_only_rows, *chart_key, "images").values()
    hardware_names = dict.fromkeys(run["hardware"] for run in runs)
    with style.context(["default", CHART_STYLE]):
        charts: dict[str, list[Row | None]] = {
            "loss": [_draw_loss_chart(preset_runs) for preset_runs in runs_by_preset[: len(COLORS)]],
            "curves": [_draw_score_chart(rows, "samples", "samples seen") for rows in training_rows],
            "gmacs": [_draw_cost_chart("gmacs", rows) for rows in score_rows],
            "latency": [
                _draw_cost_chart("ms", [row for row in rows if row["run_record"]["hardware"] == name], f" on {name}")
                for name in hardware_names
                for rows in score_rows
            ],
            "size": [_draw_cost_chart("params", rows) for rows in score_rows],
            "frames": [_draw_alignment_chart(rows) for rows in score_rows],
            "loops": [_draw_score_chart(rows, "loops", "loops") for rows in loop_rows],
            "layers": [_draw_layer_chart(rows) for rows in layer_rows],
        }
    return {chart_type: [chart for chart in charts[chart_type] if chart] for chart_type in CHART_TYPES}


def _draw_loss_chart(runs: list[Row]) -> Row:
    axes = _create_axes("samples seen", "loss")
    _draw_curves(axes, [Curve(run, run["losses"], run["status"] == "finished") for run in runs])
    return _render_chart(axes, [run["group"] for run in runs], runs[0]["arm"])


def _draw_score_chart(rows: list[Row], x_column: str, x_label: str) -> Row | None:
    """Plot the student's score in `rows` against `x_column`, for each run that has at least two points."""
    curves = []
    for run_rows in group_rows(rows, "run", "setup", "seed").values():
        run = run_rows[0]["run_record"]
        points = {row[x_column]: row["loaded"] for row in run_rows if row["loaded"] is not None}
        if len(points) > 1:
            curves.append(Curve(run, sorted(points.items()), run["status"] == "finished"))
    if not curves:
        return None
    axes = _create_axes(x_label, METRIC_LABELS[rows[0]["headline"]])
    _draw_curves(axes, curves, show_markers=True)
    if x_column == "loops":
        final_row_ids = {id(row) for curve in curves for row in curve.run["final"]}
        trained_rows = [row for row in rows if id(row) in final_row_ids]
        loop_counts = [row["loops"] for row in trained_rows]
        axes.plot(loop_counts, [row["loaded"] for row in trained_rows], "o", color=TEXT_COLOR, mfc="none")
    _draw_teacher_line(axes, rows[0]["teacher"])
    return _render_chart(axes, [curve.run["group"] for curve in curves], _format_caption(rows[0]))


def _draw_layer_chart(rows: list[Row]) -> Row:
    axes = _create_axes("teacher layer", "linear CKA")
    curves = []
    for row in rows:
        run = row["run_record"]
        color = run["group"]["color"]
        points = list(zip(row["layers"], row["layer_cka"], strict=True))
        has_trained_loop_count = all(final_row["loops"] == row["loops"] for final_row in run["final"])
        curves.append(Curve(run, points, has_trained_loop_count))
        if not has_trained_loop_count and points[-1][1] is not None and color != GRAY:
            axes.text(*points[-1], f" ×{row['loops']}", color=color, size=7, va="center")
    _draw_curves(axes, curves, show_markers=True)
    axes.set_ylim(0, 1.03)
    return _render_chart(axes, [curve.run["group"] for curve in curves], _format_caption(rows[0]))


def find_pareto_frontier(points: Sequence[tuple[float, float]]) -> list[int]:
    """Return the indices of the (cost, score) `points` that no other point dominates, cheapest first."""
    frontier: list[int] = []
    for index in sorted(range(len(points)), key=lambda index: (points[index][0], -points[index][1])):
        if not frontier or points[index][1] > points[frontier[-1]][1]:
            frontier.append(index)
    return frontier


def _draw_cost_chart(cost: str, final_rows: list[Row], caption_suffix: str = "") -> Row | None:
    """Plot the primary metric of each seed group in `final_rows` against its trained tower's mean `cost`."""
    measured_rows = [row for row in final_rows if row["run_record"][f"{row['tower']}_{cost}"]]
    scored_groups = _get_scored_groups(measured_rows)[::-1]  # the best is drawn last, on top
    if not scored_groups:
        return None
    dataset = measured_rows[0]
    cost_column = f"{dataset['tower']}_{cost}"
    measured_runs = [row["run_record"] for row in measured_rows]
    runs_by_setup = group_rows(measured_runs, "setup")
    x_label = f"{COST_LABELS[cost]} of the {TOWER_LABELS[dataset['tower']]} tower"
    axes = _create_axes(x_label, METRIC_LABELS[dataset["headline"]])
    costs = [fmean(run[cost_column] for run in runs_by_setup[(group["setup"],)]) for group, _ in scored_groups]
    colors = [group["color"] for group, _ in scored_groups]
    for spread, line_width, opacity in (("loaded_std", 4, 0.3), ("error", 1, 1)):
        lower_bounds = [row["loaded"] - (row[spread] or 0) for _, row in scored_groups]
        upper_bounds = [row["loaded"] + (row[spread] or 0) for _, row in scored_groups]
        axes.vlines(costs, lower_bounds, upper_bounds, colors, linewidths=line_width, alpha=opacity)
    means = [row["loaded"] for _, row in scored_groups]
    axes.scatter(costs, means, 20, colors, edgecolors="white", linewidths=0.5, zorder=3)
    # A constant vector can have the best cosine, so a data set with no primary metric has no frontier.
    if dataset["headline"] != FALLBACK_METRIC:
        _draw_pareto_frontier(axes, costs[::-1], scored_groups[::-1])
    teacher_costs = [run[f"teacher_{cost_column}"] for run in measured_runs if run[f"teacher_{cost_column}"]]
    if teacher_costs and dataset["teacher"] is not None:
        costs = [*costs, fmean(teacher_costs)]
        axes.plot(costs[-1], dataset["teacher"], "*", color=TEXT_COLOR, markersize=10)
    if dataset["constant"] is not None:
        axes.axhline(dataset["constant"], color=GRAY, linestyle="--", linewidth=1)
    axes.set(xscale="log", xlim=(min(costs) / 2, max(costs) * 2))
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5) if max(costs) < 50 * min(costs) else (1,)),
        minor_locator=NullLocator(),
        major_formatter=EngFormatter(sep="") if cost == "params" else FormatStrFormatter("%g"),
    )
    _draw_teacher_line(axes, dataset["teacher"])
    return _render_chart(axes, [group for group, _ in scored_groups], _format_caption(dataset) + caption_suffix)


def _draw_pareto_frontier(axes: Axes, costs: list[float], scored_groups: list[tuple[Row, Row]]) -> None:
    """Join and number the non-dominated `scored_groups`, leaving out those with a diverged seed."""
    points = []
    labels = []
    for cost, (group, row) in zip(costs, scored_groups, strict=True):
        if not row["diverged"]:
            points.append((cost, row["loaded"]))
            labels.append(str(group["number"]))
    frontier = find_pareto_frontier(points)
    if frontier:
        frontier_costs, frontier_scores = zip(*(points[index] for index in frontier), strict=True)
        axes.step(frontier_costs, frontier_scores, where="post", color=TEXT_COLOR, linewidth=0.8)
    for index in frontier:
        axes.annotate(labels[index], points[index], (-3, 3), textcoords="offset points", ha="right", size=7.5)


def _draw_alignment_chart(final_rows: list[Row]) -> Row | None:
    """Plot the primary metric of the best seed groups in `final_rows`, before and after Procrustes alignment."""
    dataset = final_rows[0]
    scored_groups = [
        (group, row) for group, row in _get_scored_groups(final_rows) if None not in (row["mean"], row["rotated"])
    ][: len(COLORS)]
    if not scored_groups:
        return None
    axes = _create_axes("seed group", METRIC_LABELS[dataset["headline"]])
    x_positions = range(len(scored_groups))
    raw_scores = [row["mean"] for _, row in scored_groups]
    aligned_scores = [row["rotated"] for _, row in scored_groups]
    colors = [group["color"] for group, _ in scored_groups]
    axes.vlines(x_positions, raw_scores, aligned_scores, colors)
    axes.scatter(x_positions, aligned_scores, 60, "white", edgecolors=colors, zorder=3)
    axes.scatter(x_positions, raw_scores, 18, colors, zorder=4)
    axes.set_xticks(x_positions, [str(group["number"]) for group, _ in scored_groups])
    axes.set_xlim(-0.6, len(scored_groups) - 0.4)
    _draw_teacher_line(axes, dataset["teacher"])
    return _render_chart(axes, [group for group, _ in scored_groups], _format_caption(dataset))


def _format_caption(dataset: Row) -> str:
    tower = ", text tower" if dataset["tower"] == "text" else ""
    return f"{dataset['dataset']}{tower} ({dataset['images']:,} {dataset['unit']})"


def _get_scored_groups(final_rows: list[Row]) -> list[tuple[Row, Row]]:
    """Pair each seed group in `final_rows` with the summary row of their primary metric, if it has a mean."""
    pairs = []
    for first_row, *_ in group_rows(final_rows, "setup").values():
        group = first_row["run_record"]["group"]
        summary_row = group["scores"].get((first_row["dataset"], first_row["headline"]))
        if summary_row and summary_row["loaded"] is not None:
            pairs.append((group, summary_row))
    return pairs


def _create_axes(x_label: str, y_label: str) -> Axes:
    figure = Figure(figsize=(CHART_WIDTH / 72, CHART_HEIGHT / 72))
    # Fixed margins: a layout engine would double the drawing time.
    axes = figure.add_axes((0.18, 0.17, 0.78, 0.79), xlabel=x_label, ylabel=y_label)
    axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
    return axes


def _draw_curves(axes: Axes, curves: list[Curve], show_markers: bool = False) -> None:
    """Draw `curves`, the first on top. Diverged runs affect the axis limits only if all runs diverged."""
    all_diverged = all(curve.run["status"] == "diverged" for curve in curves)
    for is_diverged in (True, False):
        layer_curves = [curve for curve in curves[::-1] if (curve.run["status"] == "diverged") == is_diverged]
        affects_limits = all_diverged or not is_diverged
        paths = [[(x, y) for x, y in curve.points if y is not None] for curve in layer_curves]
        colors = [curve.run["group"]["color"] for curve in layer_curves]
        line_styles = ["-" if curve.is_solid else "--" for curve in layer_curves] or ["-"]
        collection = LineCollection(paths, colors=colors, linestyles=line_styles, linewidths=1.1)
        axes.add_collection(collection, autolim=affects_limits)
        for path, color in zip(paths, colors, strict=True):
            if path and (show_markers or len(path) == 1) and color != GRAY and affects_limits:
                axes.plot(*zip(*path, strict=True), ".", color=color, markersize=4)
    axes.autoscale_view()


def _draw_teacher_line(axes: Axes, teacher_score: float | None) -> None:
    """Draw a dotted line at `teacher_score`, and extend the y axis to include it and 0."""
    y_min, y_max = axes.get_ylim()
    if teacher_score is not None:
        axes.axhline(teacher_score, color=TEXT_COLOR, linestyle=":", linewidth=1)
    axes.set_ylim(min(y_min, 0), max(y_max, 1.06 * (teacher_score or 0)))


def _render_chart(axes: Axes, seed_groups: list[Row], caption: str) -> Row:
    buffer = io.StringIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = "<svg" + buffer.getvalue().partition("<svg")[2]
    return {"svg": Markup(svg), "groups": seed_groups, "caption": caption}


def build_legend(seed_groups: list[Row]) -> list[Row]:
    """Return a legend entry for each color of `seed_groups`. The groups beyond the palette share one entry."""
    unique_groups = sorted({group["number"]: group for group in seed_groups}.items())
    colored_entries = [group for _, group in unique_groups if group["color"] != GRAY]
    gray_entries = [group for _, group in unique_groups if group["color"] == GRAY]
    if len(gray_entries) > 1:
        gray_entries = [{"color": GRAY, "number": "…", "label": f"{len(gray_entries)} other groups", "notes": []}]
    return colored_entries + gray_entries


def render_standalone_svg(chart: Row, chart_type: str, bank_name: str) -> str:
    """Render `chart` as an SVG document with its title, legend and description. User text is XML-escaped."""
    title, description = CHART_TYPES[chart_type]
    attributes = {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "fill": TEXT_COLOR}
    document = ElementTree.Element("svg", attributes)
    ElementTree.SubElement(document, "rect", width="100%", height="100%", fill="white")
    bottom = _add_paragraph(document, f"{title}: {bank_name}, {chart['caption']}", top=MARGIN, font_weight="bold")
    placeholder = "\0"
    ElementTree.SubElement(document, "g", transform=f"translate(0 {bottom + MARGIN})").text = placeholder
    bottom += CHART_HEIGHT + MARGIN
    for entry in build_legend(chart["groups"]):
        center_y = bottom + LINE_HEIGHT - 2.5
        ElementTree.SubElement(document, "circle", cx=str(MARGIN + 4), cy=str(center_y), r="3.5", fill=entry["color"])
        label = ", ".join([f"{entry['number']}  {entry['label']}", *entry["notes"]])
        bottom = _add_paragraph(document, label, top=bottom, left=MARGIN + LEGEND_INDENT)
    height = _add_paragraph(document, description, top=bottom + MARGIN) + MARGIN
    document.set("viewBox", f"0 0 {CHART_WIDTH} {height}")
    document.set("width", f"{2 * CHART_WIDTH}pt")
    document.set("height", f"{2 * height}pt")
    # Without the unit, the chart's width and height are in the outer document's coordinates.
    chart_svg = str(chart["svg"]).replace('pt"', '"', 2)
    return ElementTree.tostring(document, encoding="unicode").replace(placeholder, chart_svg)


def _add_paragraph(
    document: ElementTree.Element, text: str, top: int, left: int = MARGIN, font_weight: str = "normal"
) -> int:
    """Append the wrapped `text` to `document` below the y coordinate `top`, and return its last line's baseline."""
    baseline = top
    for line in textwrap.wrap(format_cell(text), MAX_LINE_CHARACTERS[font_weight]):
        baseline += LINE_HEIGHT
        attributes = {"x": str(left), "y": str(baseline), "font-size": str(FONT_SIZE), "font-weight": font_weight}
        ElementTree.SubElement(document, "text", attributes).text = line
    return baseline
