"""Plot the rows of benchmarks.retention: python -m benchmarks.retention_plot rows.json… --out retention.svg"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter, StrMethodFormatter
from typer import BadParameter, Option, run

from loopclip.ledgers.charts import CHART_STYLE, COLORS, TEXT_COLOR
from loopclip.ledgers.summary import group_rows
from loopclip.runtime.sql import Row

PANEL_INCHES = 3.3


def draw_panel(axes: Axes, rows: Sequence[Row]) -> None:
    """Draw the retention of `rows`, which share a data set, against their measured speed-up."""
    axes.plot([1], [1], "s", color=TEXT_COLOR, label="teacher")
    series_styles: dict[str, dict[str, Any]] = {
        "student": {"label": "students", "marker": "o", "color": COLORS[0], "zorder": 3},
        "baseline": {"label": "teacher at a lower resolution", "marker": ".", "color": COLORS[1], "linestyle": "--"},
    }
    for kind, series_style in series_styles.items():
        points = sorted((row["measured_speedup"], row["retention"]) for row in rows if row["kind"] == kind)
        axes.plot([x for x, _ in points], [y for _, y in points], **series_style)
    rival_rows = [row for row in rows if row["kind"] == "rival"]
    for row, color in zip(rival_rows, COLORS[2:], strict=False):
        label = f"{row['model'].partition('/')[0]}, in its own space"
        axes.plot([row["measured_speedup"]], [row["retention"]], "^", color=color, label=label)


def draw_figure(rows: Sequence[Row], titles: Sequence[str]) -> Figure:
    """Draw a panel for each data set of `rows`. Without `titles`, each has its data set's name."""
    panels = list(group_rows(rows, "dataset").values())
    titles = titles or [panel_rows[0]["dataset"] for panel_rows in panels]
    if len(titles) != len(panels):
        raise BadParameter(f"--title is given {len(titles)} times, for {len(panels)} data sets.")
    figure = Figure(figsize=(PANEL_INCHES * len(panels), PANEL_INCHES), layout="constrained")
    (all_axes,) = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)
    for axes, panel_rows, title in zip(all_axes, panels, titles, strict=True):
        draw_panel(axes, panel_rows)
        axes.set(title=title, xlabel="times as fast as the teacher, measured")
    first_axes = all_axes[0]
    first_axes.set_xscale("log", base=2)
    first_axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_locator=NullLocator())
    first_axes.yaxis.set_major_formatter(PercentFormatter(1))
    first_axes.set_ylabel("share of the teacher's score")
    first_axes.set_ylim(bottom=0)
    figure.legend(*first_axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def main(
    row_paths: list[Path],
    out: Annotated[Path, Option(help="Write the figure here, in the format of its suffix.")],
    title: Annotated[list[str] | None, Option(help="Title the next data set's panel. Repeatable.")] = None,
) -> None:
    rows = [row for path in row_paths for row in json.loads(path.read_bytes())]
    with style.context(CHART_STYLE):
        draw_figure(rows, title or []).savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    run(main)
