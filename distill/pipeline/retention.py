"""Retention: the lowest fraction of the teacher's score that a student keeps, over data sets and tasks."""

from collections.abc import Sequence

from loopclip.bank.store.manifest import HOLDOUT
from loopclip.distill.train.evaluator import compute_noise_margin, compute_normalized_score
from loopclip.ledgers.schema import METRIC_PREFIXES, STANDARD_ERROR_PREFIX
from loopclip.runtime.config import FrozenConfig
from loopclip.runtime.splits import MIN_EVAL_IMAGES, TEXTS_SPLIT
from loopclip.runtime.sql import Row

# Recall among fewer images is too easy: one student kept 97% of it among 200 images and 82% among 500.
MIN_RECALL_GALLERY_SIZE = 240


class Retention(FrozenConfig):
    """A normalized score, with the data set and metric that it comes from. The field names are stored."""

    value: float
    error: float | None
    dataset: str
    metric: str
    sample_count: int


def compute_retention(eval_rows: Sequence[Row], is_text_only: bool) -> Retention | None:
    """Return the lowest normalized score in `eval_rows`, or None if they have none.

    Each set contributes its primary metric and its text-to-image recall. Unless a set is large enough to judge
    retrieval by its captions, the hold-out also contributes its overlap with the teacher's search results.
    `is_text_only` says that the image tower is the teacher's.
    """
    recall_metric = "index_t2i_r1" if is_text_only else "t2i_r1"
    overlap_metric = "index_text_overlap" if is_text_only else "index_overlap"
    rows = [row for row in eval_rows if is_text_only or row["query_source"] != TEXTS_SPLIT]
    rows = [row for row in rows if row["images"] >= MIN_EVAL_IMAGES] or rows
    recall_rows = [row for row in rows if _is_informative(row, recall_metric)]
    scores = [_normalize_score(row, row["headline"]) for row in rows if row["headline"]]
    scores += [_normalize_score(row, recall_metric) for row in recall_rows]
    if not any(row["images"] >= MIN_RECALL_GALLERY_SIZE for row in recall_rows):
        overlap_rows = [row for row in rows if row["dataset"] == HOLDOUT] or rows
        scores += [_normalize_score(row, overlap_metric) for row in overlap_rows]
    return min(filter(None, scores), key=lambda score: score.value, default=None)


def _is_informative(row: Row, metric: str) -> bool:
    """Return whether the teacher beats the constant baseline on `metric` of `row` by more than noise."""
    gap = (row[f"teacher_{metric}"] or 0) - (row[f"constant_{metric}"] or 0)
    return gap > compute_noise_margin(row["images"])


def _normalize_score(row: Row, metric: str) -> Retention | None:
    """Scale `metric` of `row` as `kept` is scaled. Returns None if the teacher does not beat the constant baseline."""
    prefix = METRIC_PREFIXES["rotated" if row["keeps_rotation"] else "student"]
    columns = compute_normalized_score(row, prefix, [metric])
    if columns["kept"] is None:
        return None
    return Retention(
        value=columns["kept"],
        error=columns[STANDARD_ERROR_PREFIX + "kept"],
        dataset=row["dataset"],
        metric=metric,
        sample_count=row["images"],
    )
