"""The report's labels: display names of metrics, chart titles, and the settings that distinguish seed groups."""

import json
from collections import Counter, defaultdict

from loopclip.ledgers.summary import group_rows
from loopclip.runtime.sql import Row

METRIC_LABELS = {
    "zero_shot": "zero-shot",
    "i2t_r1": "image→text R@1",
    "t2i_r1": "text→image R@1",
    "index_t2i_r1": "text→teacher’s images R@1",
    "knn": "nearest neighbour",
    "index_overlap": "index overlap",
    "text_overlap": "text overlap",
    "index_text_overlap": "text overlap in the teacher’s index",
    "centred_cos": "centred cosine",
    "agree_cos": "cosine with teacher",
    "eff_rank": "effective rank",
}
FALLBACK_METRIC = "agree_cos"  # plotted, but not ranked by, for a data set with no primary metric
TOWER_LABELS = {"vision": "image", "text": "text"}  # by the prefix of the tower's cost columns
COST_LABELS = {"gmacs": "GMACs", "ms": "milliseconds", "params": "parameters"}  # by the suffix of those columns
MAX_RUN_NAMES_IN_LABEL = 2
_COST_CHART_DESCRIPTION = (
    "Dots are seed groups, with a thin bar for the standard error and a wide one for the standard deviation over "
    "seeds. The solid line is the Pareto frontier: the numbered groups, which no cheaper one beats. The dotted line is "
    "the teacher’s score, with a star at its cost if the ledger has that. The dashed line is a constant vector."
)
# The title and description of each chart type, in page order. The keys appear in the names of the SVG files.
CHART_TYPES = {
    "gmacs": ("Score against GMACs", _COST_CHART_DESCRIPTION),
    "latency": (
        "Score against latency",
        f"The time for one image or text, on the machine that trained the run. {_COST_CHART_DESCRIPTION}",
    ),
    "size": ("Score against parameters", _COST_CHART_DESCRIPTION),
    "frames": (
        "Raw against rotated",
        "Dots are raw scores, and rings are scores after Procrustes alignment; the dotted line is the teacher. "
        "A ring far above its dot means that the student learnt the teacher’s geometry in another basis.",
    ),
    "loss": (
        "Training loss",
        "A line for each run, dashed if it diverged or is unfinished. Scales differ by arm.",
    ),
    "curves": (
        "Scores during training",
        "A line for each run that was evaluated more than once, dashed if it is unfinished. "
        "The dotted line is the teacher.",
    ),
    "loops": (
        "More or fewer loops",
        "A line for each run. The ring marks the count that it trained with, and the dotted line is the teacher.",
    ),
    "layers": (
        "Agreement layer by layer",
        "The teacher’s CLS at each layer against the student’s at the same relative depth. "
        "Dashed lines are at another loop count than the trained one.",
    ),
}

MAIN_SETTINGS = ("recipe", "speedup", "text", "width", "image_size", "steps", "batch_size", "lr")
# These mostly follow from other settings, so they are listed only if nothing else distinguishes two seed groups.
DERIVED_SETTINGS = {"warmup_steps", "light_steps", "compile", "micro_batch"}
LABEL_SETTINGS = {"arm", "loss", "student"}  # always part of a seed group's description


def format_run_names(runs: list[Row]) -> str:
    """Return the label of a seed group: the names of its first `runs` by seed, and the number of others."""
    names = [run["run"] for run in sorted(runs, key=lambda run: (run["seed"] or 0, run["run"]))]
    other_count = len(names) - MAX_RUN_NAMES_IN_LABEL
    return ", ".join(names[:MAX_RUN_NAMES_IN_LABEL]) + (f" and {other_count} more" if other_count > 0 else "")


def get_run_settings(run: Row) -> dict[str, str]:
    """Return the settings of `run` as strings, without LABEL_SETTINGS."""
    settings = json.loads(run["settings"] or "{}") | {key: run[key] for key in MAIN_SETTINGS if key in run}
    return {key: _format_setting(value) for key, value in settings.items() if key not in LABEL_SETTINGS}


def _format_setting(value: object) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value)


def label_seed_groups(seed_groups: list[Row]) -> str:
    """Set `notes` on each of `seed_groups` to the settings that distinguish it, and return the most common settings."""
    value_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for group in seed_groups:
        for key, value in group["settings"].items():
            value_counts[key][value] += 1
    common_settings = {key: counts.most_common(1)[0][0] for key, counts in value_counts.items()}
    for similar_groups in group_rows(seed_groups, "arm", "student").values():
        _add_notes(similar_groups, common_settings)
    for group in seed_groups:
        layout = f"text {group['text']}" if group["tower"] == "text" else group["student"]
        other_notes = [note for note in group["notes"] if note != layout.replace(" ", "=")]
        group["notes"] = [f"{group['arm']} · {layout}", *other_notes]
    return ", ".join(
        f"{key}={value}"
        for key, value in common_settings.items()
        if key in (*MAIN_SETTINGS, "where", "bar") or len(value_counts[key]) > 1
        if value != "unset" and key not in DERIVED_SETTINGS
    )


def _add_notes(seed_groups: list[Row], common_settings: dict[str, str]) -> None:
    """Give unique `notes` to `seed_groups` of one arm and student: settings that vary or are not `common_settings`."""
    varied_keys = {key for key in common_settings if len({group["settings"].get(key) for group in seed_groups}) > 1}
    for group in seed_groups:
        settings = group["settings"].items()
        distinct = {key: value for key, value in settings if key in varied_keys or value != common_settings[key]}
        group["notes"] = [f"{key}={value}" for key, value in distinct.items() if key not in DERIVED_SETTINGS]
        group["derived_notes"] = [f"{key}={value}" for key, value in distinct.items() if key in DERIVED_SETTINGS]
    for group in _find_ambiguous_groups(seed_groups):
        group["notes"] += group["derived_notes"]
    for group in _find_ambiguous_groups(seed_groups):
        group["notes"].append(f"setup={group['setup']}")


def _find_ambiguous_groups(seed_groups: list[Row]) -> list[Row]:
    note_counts = Counter(tuple(group["notes"]) for group in seed_groups)
    return [group for group in seed_groups if note_counts[tuple(group["notes"])] > 1]
