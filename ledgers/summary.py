"""Summaries of evaluation rows: tables and sentences for one run, and statistics over seed groups.

A seed group is the set of runs that differ only in their seed, and so have the same `setup` hash. The column `kept` is
the normalized score, and `headline` names the primary metric. Older ledgers lack both, and some other columns.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from duckdb import DuckDBPyConnection

from loopclip.ledgers.schema import (
    COLUMNS,
    METRIC_NAMES,
    METRIC_PREFIXES,
    MIXED_GAP_COLUMNS,
    PRIMARY_METRICS,
    QUERY_PRIMARY_METRICS,
    STANDARD_ERROR_PREFIX,
)
from loopclip.runtime.console import format_cell
from loopclip.runtime.splits import MIN_EVAL_IMAGES, TEXTS_SPLIT
from loopclip.runtime.sql import Row, select_rows

MAX_STANDARD_ERROR = 0.1  # of the normalized score
NO_EVAL_IMAGES_MESSAGE = (
    "The bank has no image that this student or its ancestors did not train on. "
    "Score others with `loopclip eval RUN --eval NAME=IMAGES`."
)
DETAILED_METRICS = {"zero_shot_top5", "i2t_r5", "i2t_r10", "t2i_r5", "t2i_r10", "agree_cos", "eff_rank"}
EMBEDDING_METRICS = ("centred_cos", "agree_cos", "eff_rank")
TASK_METRICS = (
    *("zero_shot", "i2t_r1", "t2i_r1", "index_t2i_r1", "knn"),
    *("index_overlap", "text_overlap", "index_text_overlap"),
)
PRIMARY_METRIC_DESCRIPTIONS = {
    "zero_shot": "zero-shot accuracy",
    "i2t_r1": "image-to-text recall",
    "knn": "nearest-neighbour accuracy",
    "index_overlap": "search results",
    "text_overlap": "results for these queries",
    "index_t2i_r1": "text-to-image recall in its index",
    "index_text_overlap": "results for a text in its index",
}

# One row for each seed group, data set and metric.
SEED_GROUPS_SQL = """
    WITH finals AS MATERIALIZED (
        SELECT *, {primary_metric} AS primary_metric FROM final
        -- A later `eval` may have scored some seeds on other images or queries. Only the latest kind is averaged.
        WINDOW latest AS (PARTITION BY setup, dataset ORDER BY kind = 'eval', time DESC, seed)
        QUALIFY first(kind) OVER latest = 'eval'
            OR hash(images, query_source, text_queries) = first(hash(images, query_source, text_queries)) OVER latest
    ),
    scores AS ({metric_queries}),
    seed_groups AS (
        SELECT setup, arm, student, text, min(vision_params) AS vision_params, min(time) AS start_time,
               avg(COLUMNS(['vision_gmacs', 'vision_ms'])), count(*) FILTER (status = 'diverged') AS diverged
        FROM ledger WHERE task IS NULL GROUP BY ALL
    )
    SELECT arm, student, text, dataset, score, avg(raw) AS mean, stddev_samp(raw) AS std, avg(error) AS error,
           avg(rotated) AS rotated, stddev_samp(rotated) AS rotated_std,
           coalesce(bool_or(keeps_rotation), false) AS keeps_rotation,
           avg(teacher) AS teacher, avg(constant) AS constant, avg(untrained) AS untrained,
           count(coalesce(raw, rotated)) AS seeds, diverged, bool_or(is_primary) AS headline,
           avg(kept) FILTER (is_primary) AS kept, stddev_samp(kept) FILTER (is_primary) AS kept_std,
           avg(se_kept) FILTER (is_primary) AS kept_error,
           max(bar) FILTER (is_primary) AS bar, -- 'missed' sorts after 'met'
           min(images) AS images, vision_params, vision_gmacs, vision_ms, setup
    FROM seed_groups LEFT JOIN scores USING (setup)
    GROUP BY setup, arm, student, text, dataset, score, metric_index, diverged, vision_params, vision_gmacs, vision_ms,
             start_time
    ORDER BY dataset, metric_index, vision_params, start_time, arm, setup"""
METRIC_SQL = """
    SELECT setup, dataset, images, '{name}' AS score, {metric_index} AS metric_index, {name} AS raw, {error} AS error,
           rotated_{name} AS rotated, teacher_{name} AS teacher, constant_{name} AS constant, floor_{name} AS untrained,
           coalesce(primary_metric = '{name}', false) AS is_primary, kept, se_kept, bar, keeps_rotation
    FROM finals WHERE coalesce({name}, rotated_{name}) IS NOT NULL"""
# An older row has neither `headline` nor a constant baseline, and uses the first primary metric that the teacher has.
_FALLBACK_CASES = " ".join(f"WHEN teacher_{name} IS NOT NULL THEN {name!r}" for name in PRIMARY_METRICS)
PRIMARY_METRIC_SQL = (
    f"CASE WHEN headline IS NOT NULL OR constant_agree_cos IS NOT NULL THEN headline {_FALLBACK_CASES} END"
)


def build_score_table(rows: Sequence[Row], detailed: bool = True) -> list[Row]:
    """Build a table with a row for each data set and metric of the evaluation `rows`.

    Unless `detailed`, it omits DETAILED_METRICS and shows the student only as it is loaded, aligned or not.
    """
    has_several_loop_counts = len({row["loops"] for row in rows}) > 1
    metric_names = [name for name in METRIC_NAMES if detailed or name not in DETAILED_METRICS]
    table = []
    for row in rows:
        key_columns = {"dataset": row["dataset"]} | ({"loops": row["loops"]} if has_several_loop_counts else {})
        prefixes = {"student": "", "error": STANDARD_ERROR_PREFIX} | METRIC_PREFIXES
        if not detailed:
            prefixes["student"] = get_student_prefix(row)
            del prefixes["rotated"]
        scores = {
            name: {column: row.get(prefix + name) for column, prefix in prefixes.items()} for name in metric_names
        }
        empty_values = dict.fromkeys(prefixes)
        for layer, cka in zip(row.get("layers") or (), row.get("layer_cka") or (), strict=False):
            scores[f"layer_cka[{layer}]"] = empty_values | {"student": cka}
        for name in MIXED_GAP_COLUMNS:
            scores[name] = empty_values | {"student": row.get(name), "error": row.get(STANDARD_ERROR_PREFIX + name)}
        scores["bar"] = empty_values | {"student": row["bar"]}
        table += [key_columns | {"score": name} | values for name, values in scores.items() if values != empty_values]
    return table


def format_progress_line(row: Row) -> str:
    """Format the evaluation `row` as one log line with its main scores."""
    scores = []
    for name in dict.fromkeys((*PRIMARY_METRICS, row.get("headline") or "centred_cos", "centred_cos")):
        value = row.get(get_student_prefix(row) + name)
        if value is not None:
            error = row.get(STANDARD_ERROR_PREFIX + name)
            scores.append(f"{name} {value:.3f}" if error is None else f"{name} {value:.3f} ± {error:.3f}")
    if row.get("kept") is not None and not has_too_few_images(row):
        scores.append(f"kept {row['kept']:.0%}")
    step = "" if row.get("step") is None else f"step {row['step']:,}, "
    fallback = "too few to score" if row["images"] == 1 else "no finite scores"
    dataset = f"{format_cell(row['dataset'])} ({row['images']:,} {get_item_unit(row)})"
    return f"{step}{dataset}: {', '.join(scores) or fallback}"


def format_score_summary(row: Row) -> str:
    """Format a sentence that gives the normalized score of the evaluation `row`, or why there is none."""
    return f"{format_cell(row['dataset'])}: {_describe_normalized_score(row)}"


def get_item_unit(row: Row) -> str:
    """Return what the column `images` of `row` counts: "images" or "texts"."""
    return "texts" if row.get("query_source") == TEXTS_SPLIT else "images"


def has_too_few_images(row: Row) -> bool:
    """Return whether the data set of `row` is too small for its normalized score to be reliable."""
    is_noisy = (row.get(STANDARD_ERROR_PREFIX + "kept") or 0) > MAX_STANDARD_ERROR
    return row["images"] < MIN_EVAL_IMAGES or is_noisy or has_too_few_queries(row)


def has_too_few_queries(row: Row) -> bool:
    """Return whether the primary metric of `row` is a mean over too few of the user's queries."""
    is_about_queries = row.get("query_source") == "queries" and row.get("headline") in QUERY_PRIMARY_METRICS
    return is_about_queries and row["text_queries"] < MIN_EVAL_IMAGES


def _describe_normalized_score(row: Row) -> str:
    if "kept" not in row:
        return f"this run was scored by an earlier release. `loopclip eval {row['run']}` says how much it kept."
    unit = get_item_unit(row)
    if has_too_few_queries(row):
        count = f"too few queries ({row['text_queries']:,})"
        return f"{count} to tell how much of the teacher the student kept. List {MIN_EVAL_IMAGES} or more."
    if has_too_few_images(row):
        advice = "Score more with `loopclip eval RUN --eval NAME=IMAGES`." if unit == "images" else "List more."
        return f"too few {unit} ({row['images']:,}) to tell how much of the teacher the student kept. {advice}"
    if row["headline"] is None:
        return f"the teacher does no better here than one constant vector, so these {unit} cannot judge a student."
    if row["kept"] is None:
        return "the student's embeddings are not finite, or not of the teacher's size, so it cannot use its index."
    metric = "nearest texts" if unit == "texts" else PRIMARY_METRIC_DESCRIPTIONS[row["headline"]]
    error = row[STANDARD_ERROR_PREFIX + "kept"] or 0
    if row["kept"] <= 2 * error:
        return f"the student kept nothing measurable of the teacher's {metric}: a constant vector does about as well."
    return f"the student kept {row['kept']:.0%} (± {error:.0%}) of the teacher's {metric}, beyond a constant vector's."


def get_student_prefix(row: Row) -> str:
    """Return the column prefix for the student as it is loaded, which is aligned if the run stores its rotation."""
    return METRIC_PREFIXES["rotated" if row.get("keeps_rotation") else "student"]


def group_rows(rows: Iterable[Row], *columns: str) -> dict[Any, list[Row]]:
    """Group `rows` by the tuple of their values in `columns`, in order of first occurrence."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def summarize_seed_groups(connection: DuckDBPyConnection) -> list[Row]:
    """Return the mean and sample standard deviation of each score of each seed group in `connection`.

    A group's `bar` is "met" only if every seed meets the threshold.
    """
    metric_queries = []
    for metric_index, name in enumerate(TASK_METRICS + EMBEDDING_METRICS):
        error_column = STANDARD_ERROR_PREFIX + name if STANDARD_ERROR_PREFIX + name in COLUMNS else "NULL"
        metric_queries.append(METRIC_SQL.format(name=name, metric_index=metric_index, error=error_column))
    query = SEED_GROUPS_SQL.format(primary_metric=PRIMARY_METRIC_SQL, metric_queries=" UNION ALL ".join(metric_queries))
    return select_rows(connection, query)


def get_loaded_score(summary_row: Row) -> tuple[float | None, float | None]:
    """Return the mean and standard deviation in `summary_row` of the student as it is loaded, aligned or not."""
    mean_key, std_key = ("rotated", "rotated_std") if summary_row.get("keeps_rotation") else ("mean", "std")
    return summary_row.get(mean_key), summary_row.get(std_key)


def rank_seed_groups(seed_groups: Iterable[list[Row]]) -> list[list[Row]]:
    """Sort `seed_groups`, each a list of summary rows, best first.

    The key is the mean normalized score over the data sets that every scored group has, so that a later `eval` of one
    run on another set does not move it. Sets below MIN_EVAL_IMAGES count only if there is no other. An older run
    without that score uses its fraction of the teacher's. A group with a diverged seed ranks below those without,
    because the mean over its other seeds is biased upwards.
    """
    groups = [(rows, _select_ranked_rows(rows)) for rows in seed_groups]
    keys_by_group = [{(row["dataset"], row["score"]) for row in ranked} for _, ranked in groups if ranked]
    common_keys = set.intersection(*keys_by_group or [set()])

    def get_ranking_key(group: tuple[list[Row], list[Row]]) -> tuple[bool, bool, float]:
        rows, ranked_rows = group
        common_rows = [row for row in ranked_rows if (row["dataset"], row["score"]) in common_keys]
        scores = [
            (get_loaded_score(row)[0] or 0) / row["teacher"] if row["kept"] is None else row["kept"]
            for row in common_rows or ranked_rows
        ]
        return bool(scores), not any(row["diverged"] for row in rows), fmean(scores or [0])

    return [rows for rows, _ in sorted(groups, key=get_ranking_key, reverse=True)]


def _select_ranked_rows(summary_rows: Sequence[Row]) -> list[Row]:
    rows = [row for row in summary_rows if row["headline"] and get_loaded_score(row)[0] is not None and row["teacher"]]
    return [row for row in rows if row["images"] >= MIN_EVAL_IMAGES] or rows


def build_sweep_table(summary_rows: Sequence[Row], varied_keys: Sequence[str] = ()) -> list[Row]:
    """Build a table with one row for each seed group in `summary_rows`, best first.

    It has a column for each of `varied_keys`, and for each data set's primary metric and normalized score.
    """
    table = []
    seed_groups = group_rows(summary_rows, "setup", "arm", "student", *varied_keys).values()
    primary_keys = dict.fromkeys((row["dataset"], row["score"]) for row in summary_rows if row["headline"])
    datasets_with_threshold = {row["dataset"] for row in summary_rows if row["bar"]}
    has_diverged_run = any(row["diverged"] for row in summary_rows)
    for rows in rank_seed_groups(seed_groups):
        table_row = {key: rows[0][key] for key in ("arm", "student", *varied_keys, "vision_params", "vision_gmacs")}
        table_row |= {key: f"{table_row[key]:g}" for key in varied_keys if isinstance(table_row[key], float)}
        table_row["seeds"] = max(row["seeds"] for row in rows)
        if has_diverged_run:
            table_row["diverged"] = rows[0]["diverged"]
        rows_by_key = {(row["dataset"], row["score"]): row for row in rows}
        for dataset, metric in primary_keys:
            row = rows_by_key.get((dataset, metric), {})
            # `kept` describes the student as it is loaded, so the score beside it must too.
            table_row[f"{dataset} {metric}"] = _format_mean_and_std(*get_loaded_score(row), ".3f")
            normalized_score = _format_mean_and_std(row.get("kept"), row.get("kept_std"), ".0%")
            is_too_small = normalized_score and row["images"] < MIN_EVAL_IMAGES
            table_row[f"{dataset} kept"] = "too few images" if is_too_small else normalized_score
            if dataset in datasets_with_threshold:
                table_row[f"{dataset} bar"] = row.get("bar")
        table.append(table_row)
    return table


def _format_mean_and_std(mean: float | None, std: float | None, format_spec: str) -> str | None:
    if mean is None:
        return None
    return f"{mean:{format_spec}}" if std is None else f"{mean:{format_spec}} ± {std:{format_spec}}"


def summarize_adaptation_rows(rows: Sequence[Row]) -> list[Row]:
    """Build a table of the `adapt` `rows`. A metric with several seeds also gets its mean and sample deviation."""
    score_columns = ("score_before", "score_after")
    columns = ("run", "dataset", "metric", "forgotten", "trainable_params", *score_columns, "se_score_after")
    table = []
    for seed_group in group_rows(rows, "setup", "dataset", "metric").values():
        seed_rows: list[Row] = [{column: row.get(column) for column in columns} for row in seed_group]
        table += seed_rows
        if len(seed_rows) == 1:
            continue
        seed_scores = {column: [row[column] for row in seed_rows] for column in score_columns}
        for title, aggregate in (("mean", fmean), ("deviation", stdev)):
            scores = {column: None if None in values else aggregate(values) for column, values in seed_scores.items()}
            table.append(
                seed_rows[0]
                | {"run": f"{title} of {len(seed_rows)} seeds", "forgotten": None, "se_score_after": None}
                | scores
            )
    return table
