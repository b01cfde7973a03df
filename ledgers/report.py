"""The report: the ledgers as one self-contained HTML page, with a section for each bank."""

from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from duckdb import DuckDBPyConnection

from loopclip.ledgers.charts import build_legend, draw_charts, get_group_color, render_standalone_svg
from loopclip.ledgers.conclusion import build_conclusion
from loopclip.ledgers.labels import (
    CHART_TYPES,
    COST_LABELS,
    FALLBACK_METRIC,
    METRIC_LABELS,
    TOWER_LABELS,
    format_run_names,
    get_run_settings,
    label_seed_groups,
)
from loopclip.ledgers.query import RunFilter, load_ledgers
from loopclip.ledgers.schema import ALL_PRIMARY_METRICS, METRIC_PREFIXES, STANDARD_ERROR_PREFIX
from loopclip.ledgers.summary import (
    EMBEDDING_METRICS,
    PRIMARY_METRIC_SQL,
    TASK_METRICS,
    get_item_unit,
    get_loaded_score,
    get_student_prefix,
    group_rows,
    rank_seed_groups,
    summarize_adaptation_rows,
    summarize_seed_groups,
)
from loopclip.ledgers.views import COST_COLUMNS
from loopclip.runtime.errors import UserError
from loopclip.runtime.html_templates import create_html_environment
from loopclip.runtime.output_files import check_output_path, write_output_directory, write_output_file
from loopclip.runtime.splits import MIN_EVAL_IMAGES
from loopclip.runtime.sql import Row, select_rows
from loopclip.runtime.workspace import PathLike, slugify

MAX_BANKS_WITH_CHARTS = 6  # drawing is slow, so older banks get only tables
MAX_GROUPS_WITH_THUMBNAILS = 3

# Takes a run and sample keys of its bank, and returns the available JPEG thumbnails by key.
ThumbnailLoader = Callable[[Row, list[str]], dict[str, bytes]]

RUNS_SQL = f"""
    SELECT run, bank, teacher, recipe, arm, student, text, seed, setup, width, image_size,
           if(student = 'frozen', 'text', 'vision') AS tower, -- the one whose cost is reported
           coalesce(any_value(status), 'unfinished') AS status, max(step) AS step, max(seconds) AS seconds,
           max(time) AS last_time, any_value(hardware) FILTER (kind = 'start') AS hardware,
           any_value(config ->> 'bank_identity') AS bank_identity, any_value(config -> 'settings') AS settings,
           any_value((config ->> 'keeps_rotation')::BOOLEAN) AS keeps_rotation,
           any_value(COLUMNS(['bank_revision', 'train_images', 'train_texts', 'parent'])),
           any_value(COLUMNS(['vision_params', 'text_params'])),
           any_value(COLUMNS({COST_COLUMNS})) FILTER (kind IN ('start', 'end')),
           list((samples, loss) ORDER BY step) FILTER (loss IS NOT NULL) AS losses
    FROM ledger WHERE task IS NULL GROUP BY ALL ORDER BY last_time DESC, run"""
ADAPTATIONS_SQL = """
    SELECT run, task, base, setup, dataset, metric, forgotten, trainable_params, score_before, score_after
    FROM ledger WHERE kind = 'adapt' ORDER BY task, base, setup, dataset, metric, seed"""
_SCORE_COLUMNS = ", ".join(
    prefix + metric for prefix in METRIC_PREFIXES.values() for metric in (*ALL_PRIMARY_METRICS, FALLBACK_METRIC)
)
_EVALUATION_COLUMNS = f"""
    run, setup, seed, kind, step, samples, dataset, images, text_queries, captions, classes, loops, bar, keeps_rotation,
    {_SCORE_COLUMNS}, COLUMNS('^{STANDARD_ERROR_PREFIX}'), {PRIMARY_METRIC_SQL} AS headline, query_source,
    worst_keys, worst_cos"""
FINAL_SQL = f"SELECT {_EVALUATION_COLUMNS} FROM final"
# Of a repeated evaluation, only the last result counts.
EVALUATIONS_SQL = f"""
    SELECT {_EVALUATION_COLUMNS},
           arg_max(layers, if(layers IS NULL, NULL, rowid)) OVER repeats AS layers,
           arg_max(layer_cka, if(layers IS NULL, NULL, rowid)) OVER repeats AS layer_cka
    FROM ledger WHERE kind IN ('eval', 'eval_only')
    WINDOW repeats AS (PARTITION BY run, setup, seed, kind, step, dataset, images, loops)
    QUALIFY rowid = max(rowid) OVER repeats
    ORDER BY dataset, step, loops, run"""


def write_report_page(
    *,
    output_path: Path,
    ledger_paths: Sequence[Path],
    selection: RunFilter,
    thumbnail_loader: ThumbnailLoader | None = None,
    figures_directory: PathLike | None = None,
    force: bool = False,
) -> Path:
    """Write the report on the runs in `ledger_paths` that match `selection`, and return `output_path`.

    `thumbnail_loader` supplies the images with the lowest agreement. With `figures_directory`, every chart is also
    written there as an SVG file. `force` replaces files that are not unedited output of this command.
    """
    if output_path.is_dir() or output_path.suffix == ".jsonl":
        raise UserError(f"--out {output_path} names a directory or a ledger. Give a file such as report.html.")
    check_output_path(output_path, "report", force)
    with load_ledgers(ledger_paths) as connection:
        selection.delete_other_runs(connection)
        runs = _read_runs(connection)
        summaries = group_rows(summarize_seed_groups(connection), "setup")
        adaptation_rows = group_rows(select_rows(connection, ADAPTATIONS_SQL), "task", "base", "setup")
    adaptations = [
        {"task": task, "base": base, "rows": summarize_adaptation_rows(rows)}
        for (task, base, _), rows in adaptation_rows.items()
    ]
    sections: list[Row] = []
    for bank_runs in group_rows(runs, "bank", "teacher", "bank_revision", "bank_identity").values():
        has_charts = len(sections) < MAX_BANKS_WITH_CHARTS or figures_directory is not None
        sections.append(_build_section(bank_runs, summaries, has_charts, thumbnail_loader))
    svg_files = _render_svg_files(sections)
    if figures_directory is not None:
        with write_output_directory(figures_directory, "report", force) as staging_directory:
            for filename, content in svg_files.items():
                (staging_directory / filename).write_bytes(content)
    page = _render_page(
        sections=sections, runs=runs, adaptations=adaptations, svg_files=svg_files, predicate=str(selection)
    )
    with write_output_file(output_path, "report", force) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return output_path


def _render_page(**variables: Any) -> str:
    environment = create_html_environment("loopclip.ledgers")
    environment.filters |= {"base64": lambda data: b64encode(data).decode(), "build_legend": build_legend}
    return environment.get_template("report.html").render(
        metric_labels=METRIC_LABELS, min_eval_images=MIN_EVAL_IMAGES, chart_types=CHART_TYPES, **variables
    )


def _render_svg_files(sections: list[Row]) -> dict[str, bytes]:
    """Give each chart of `sections` a unique `filename`, and return the standalone SVG documents by that name."""
    svg_files = {}
    stem_counts = Counter[str]()
    for section in sections:
        for chart_type, charts in (section["charts"] or {}).items():
            for chart in charts:
                stem = f"{slugify(section['bank'])}-{chart_type}-{slugify(chart['caption'].partition(' (')[0])}".lower()
                stem_counts[stem] += 1
                chart["filename"] = f"{stem}.svg" if stem_counts[stem] == 1 else f"{stem}.{stem_counts[stem]}.svg"
                svg_files[chart["filename"]] = render_standalone_svg(chart, chart_type, section["bank"]).encode()
    return svg_files


def _read_runs(connection: DuckDBPyConnection) -> list[Row]:
    """Return a record for each run, newest first, with its `evaluations` and its rows of `final`.

    Each of those rows has its run's record as `run_record`, and its primary metric under every key of METRIC_PREFIXES
    and, for the student as it is loaded, under `loaded` and `error`.
    """
    runs = select_rows(connection, RUNS_SQL)
    for key, query in (("evaluations", EVALUATIONS_SQL), ("final", FINAL_SQL)):
        rows_by_run = group_rows(select_rows(connection, query), "run", "setup", "seed")
        for run in runs:
            run[key] = rows_by_run.get((run["run"], run["setup"], run["seed"]), [])
            for row in run[key]:
                metric = row["headline"] or FALLBACK_METRIC
                row |= {"headline": metric, "unit": get_item_unit(row), "run_record": run, "tower": run["tower"]}
                row |= {embedder: row[prefix + metric] for embedder, prefix in METRIC_PREFIXES.items()}
                row["keeps_rotation"] = row["keeps_rotation"] or run["keeps_rotation"]
                row["loaded"] = row[get_student_prefix(row) + metric]
                row["error"] = row[STANDARD_ERROR_PREFIX + metric]
    return runs


def _build_section(
    runs: list[Row], summaries: dict[Any, list[Row]], has_charts: bool, thumbnail_loader: ThumbnailLoader | None
) -> Row:
    """Build the template's data for the `runs` of one bank. `summaries` has the summary rows of each seed group."""
    runs_by_tower = group_rows(runs, "tower")
    towers = [_build_tower(name, runs_by_tower[name,], summaries) for name in TOWER_LABELS if (name,) in runs_by_tower]
    seed_groups = [group for tower in towers for group in tower["groups"]]
    for group_number, group in enumerate(seed_groups, 1):
        group |= {"number": group_number, "color": get_group_color(group_number)}
        for run in group["runs"]:
            run["group"] = group
    return runs[0] | {
        "runs": runs,
        "towers": towers,
        "common_settings": label_seed_groups(seed_groups),
        "eval_only_rows": [row for run in runs for row in run["evaluations"] if row["kind"] == "eval_only"],
        "charts": draw_charts(seed_groups) if has_charts else None,
        "worst_image_rows": _collect_worst_images(seed_groups, thumbnail_loader) if has_charts else [],
    }


def _build_tower(tower: str, runs: list[Row], summaries: dict[Any, list[Row]]) -> Row:
    """Build the tables and the conclusion of the `runs` that trained `tower`, which are ranked among themselves."""
    runs_by_setup = group_rows(runs, "setup")
    ranked_summaries = rank_seed_groups(summaries[key] for key in runs_by_setup)
    seed_groups = [_build_seed_group(runs_by_setup[rows[0]["setup"],], rows) for rows in ranked_summaries]
    # Each data set is described by the newest run's row.
    datasets = dict(sorted({row["dataset"]: row for run in runs[::-1] for row in run["final"]}.items()))
    return {
        "label": TOWER_LABELS[tower],
        "groups": seed_groups,
        "datasets": datasets,
        "teacher_costs": _average_costs(runs, f"teacher_{tower}"),
        "hardware_count": len(group_rows(runs, "hardware")),
        "task_columns": _build_table_columns(seed_groups, datasets, TASK_METRICS),
        "embedding_columns": _build_table_columns(seed_groups, datasets, EMBEDDING_METRICS),
        "conclusion": build_conclusion(seed_groups),
    }


def _build_seed_group(runs: list[Row], summary_rows: list[Row]) -> Row:
    """Build the record of `runs` that differ only in their seed, from their `summary_rows`."""
    first_run = runs[0]
    for row in summary_rows:
        row["loaded"], row["loaded_std"] = get_loaded_score(row)
    # Latencies from different machines are not averaged.
    timed_runs = [run for run in runs if run["hardware"] == first_run["hardware"]]
    return first_run | {
        "runs": runs,
        "label": format_run_names(runs),
        "statuses": Counter(run["status"] for run in runs),
        "scores": {(row["dataset"], row["score"]): row for row in summary_rows},
        "settings": get_run_settings(first_run),
        "costs": _average_costs(timed_runs, first_run["tower"]),
        "teacher_costs": _average_costs(timed_runs, f"teacher_{first_run['tower']}"),
    }


def _average_costs(runs: list[Row], prefix: str) -> dict[str, float | None]:
    """Return the mean over `runs` of the column `prefix`_COST, for each key of COST_LABELS. None if no run has it."""
    values = {cost: [run[f"{prefix}_{cost}"] for run in runs if run[f"{prefix}_{cost}"]] for cost in COST_LABELS}
    return {cost: fmean(cost_values) if cost_values else None for cost, cost_values in values.items()}


def _build_table_columns(seed_groups: list[Row], datasets: dict[str, Row], metrics: Sequence[str]) -> list[Row]:
    """Return a column for each of `metrics` on each of `datasets` that one of `seed_groups` has a score for.

    A column has the teacher's score and, if several groups have no diverged seed, the `best` mean among those.
    """
    columns = []
    for key in ((dataset, metric) for dataset in datasets for metric in metrics):
        scored_groups = [group for group in seed_groups if key in group["scores"]]
        if scored_groups:
            rows = [group["scores"][key] for group in scored_groups if not group["statuses"]["diverged"]]
            means = [row["loaded"] for row in rows if row["loaded"] is not None]
            best_mean = max(means) if len(means) > 1 else None
            columns.append(scored_groups[0]["scores"][key] | {"key": key, "best": best_mean})
    return columns


def _collect_worst_images(seed_groups: list[Row], thumbnail_loader: ThumbnailLoader | None) -> list[Row]:
    """Return the final evaluations of one run from each of the best `seed_groups`, with their `thumbnails`."""
    rows_by_group = []
    for group in seed_groups:
        final_rows: list[Row] = next((run["final"] for run in group["runs"] if run["final"]), [])
        rows_with_keys = [row for row in final_rows if row["worst_keys"]]
        if rows_with_keys:
            rows_by_group.append(rows_with_keys)
    rows = [row for rows_with_keys in rows_by_group[:MAX_GROUPS_WITH_THUMBNAILS] for row in rows_with_keys]
    keys = sorted({key for row in rows for key in row["worst_keys"]})
    jpegs = thumbnail_loader(rows[0]["run_record"], keys) if thumbnail_loader and rows else {}
    for row in rows:
        pairs = zip(row["worst_keys"], row["worst_cos"], strict=True)
        row["thumbnails"] = [{"key": key, "cosine": cosine, "jpeg": jpegs.get(key)} for key, cosine in pairs]
    return rows
