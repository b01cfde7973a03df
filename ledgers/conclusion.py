"""The conclusion that opens the report: the best seed group, what it kept, and what it costs."""

import math

from loopclip.ledgers.labels import METRIC_LABELS, TOWER_LABELS
from loopclip.ledgers.summary import format_score_summary
from loopclip.runtime.sql import Row

SIGNIFICANT_STANDARD_ERRORS = 2


def build_conclusion(seed_groups: list[Row]) -> Row:
    """Return the best `group` of `seed_groups`, which are sorted best first, with a `title` and `sentences`."""
    scored_groups = [group for group in seed_groups if _get_primary_rows(group)]
    if not scored_groups:
        return {"group": None, "title": "No run has a final score that can judge it.", "sentences": []}
    best_group, *other_groups = scored_groups
    title = best_group["label"]
    if other_groups:
        title += f": the best of {len(scored_groups):,} seed groups"
    sentences: list[str | None] = [_describe_score(best_group, row) for row in _get_primary_rows(best_group)]
    sentences.append(_describe_cost(best_group))
    tied_groups = [group for group in other_groups if _is_within_noise(best_group, group)]
    if tied_groups:
        cheapest_group = min(tied_groups, key=lambda group: group["costs"]["gmacs"] or math.inf)
        sentence = f"Its lead over {cheapest_group['label']} is within two standard errors on every data set"
        gmacs = cheapest_group["costs"]["gmacs"]
        sentences.append(f"{sentence}, and that takes {gmacs:.3g} GMACs." if gmacs else f"{sentence}.")
    return {"group": best_group, "title": title, "sentences": list(filter(None, sentences))}


def _get_primary_rows(group: Row) -> list[Row]:
    return [row for row in group["scores"].values() if row["headline"] and row["loaded"] is not None]


def _describe_score(group: Row, row: Row) -> str:
    """Describe the summary `row` of `group` as the end of a run does, and give its primary metric."""
    error = "" if row["error"] is None else f" ± {row['error']:.3f}"
    scores = (
        f"scores {row['loaded']:.3f}{error} on {METRIC_LABELS[row['score']]}, and the teacher {row['teacher']:.3f}."
    )
    if row["kept"] is None:  # an older ledger
        return f"{row['dataset']}: it {scores}"
    final_row = next(final for run in group["runs"] for final in run["final"] if final["dataset"] == row["dataset"])
    group_row = final_row | {"headline": row["score"], "kept": row["kept"], "se_kept": row["kept_error"]}
    return f"{format_score_summary(group_row)} It {scores}"


def _describe_cost(group: Row) -> str | None:
    """Compare the cost of the tower that `group` trained with the teacher's. None if the ledger has no cost."""
    phrases = []
    for cost, template, scale in (
        ("ms", "{:,.1f} ms", 1),
        ("gmacs", "{:.3g} GMACs", 1),
        ("params", "{:.3g}M parameters", 1e6),
    ):
        student_cost = group["costs"][cost]
        teacher_cost = group["teacher_costs"][cost]
        if student_cost:
            fraction = f" ({student_cost / teacher_cost:.1%} of the teacher's)" if teacher_cost else ""
            phrases.append(template.format(student_cost / scale) + fraction)
    if not phrases:
        return None
    hardware = f" The latency was measured on {group['hardware']}." if group["costs"]["ms"] else ""
    return f"Its {TOWER_LABELS[group['tower']]} tower takes {', '.join(phrases)}.{hardware}"


def _is_within_noise(best_group: Row, other_group: Row) -> bool:
    """Return whether the groups share a primary metric, and `best_group` has a significant lead on none of them."""
    pairs = [
        (row, other_row)
        for row in _get_primary_rows(best_group)
        for other_row in _get_primary_rows(other_group)
        if (row["dataset"], row["score"]) == (other_row["dataset"], other_row["score"])
    ]
    if not pairs or other_group["statuses"]["diverged"] or any(row["error"] is None for pair in pairs for row in pair):
        return False
    return all(
        row["loaded"] - other["loaded"] <= SIGNIFICANT_STANDARD_ERRORS * math.hypot(row["error"], other["error"])
        for row, other in pairs
    )
