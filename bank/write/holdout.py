"""The size of a bank's hold-out, and drawing it from the views that `splits` creates."""

import hashlib
import math

import numpy as np
from duckdb import DuckDBPyConnection

from loopclip.bank.store.manifest import (
    HOLDOUT,
    TRAIN,
)
from loopclip.bank.store.reader import Bank
from loopclip.bank.write.split_queries import select_rows
from loopclip.runtime.splits import MIN_EVAL_IMAGES

HOLDOUT_FRACTION = 0.05
MAX_HOLDOUT_SIZE = 2000
# A small data set holds out up to this many images, but no more than this fraction of its images.
SMALL_HOLDOUT_SIZE = 200
SMALL_HOLDOUT_FRACTION = 0.2
HOLDOUT_RANK_LIMIT = 2**62
RANK_BOUND_DEVIATIONS = 5


def compute_holdout_rank(content_hash: int, group: object) -> int:
    """Hash `group`, or `content_hash` if there is none, uniformly below HOLDOUT_RANK_LIMIT. Low ranks are held out."""
    name = f"content {content_hash}" if group in (None, "") else f"group {group}"
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) % HOLDOUT_RANK_LIMIT


def compute_holdout_size(sample_count: int) -> int:
    return min(MAX_HOLDOUT_SIZE, math.ceil(sample_count * HOLDOUT_FRACTION))


def count_images_to_hold_out(
    format_version: int, added_count: int, existing_count: int = 0, held_count: int = 0
) -> int:
    """Count how many of `added_count` new images join a hold-out that has `held_count` of `existing_count` images.

    Format 2 has no minimum size, and a repair must draw its hold-out again unchanged.
    """
    total_count = existing_count + added_count
    proportional_count = compute_holdout_size(total_count) - held_count
    min_size = min(SMALL_HOLDOUT_SIZE, int(total_count * SMALL_HOLDOUT_FRACTION))
    # Below MIN_EVAL_IMAGES, a larger hold-out would cost training images and still give no reliable score.
    if format_version < 3 or min_size < MIN_EVAL_IMAGES:
        return proportional_count
    # Only new images can be drawn, and one small addition must not fill the whole deficit.
    return max(proportional_count, min(min_size - held_count, math.ceil(added_count * SMALL_HOLDOUT_FRACTION)))


def compute_holdout_rank_bound(bank: Bank) -> float:
    """Return a rank that the hold-out of the revision `bank` almost surely stays below. No image is read."""
    added_entries = [bank.manifest.sources[source_id] for source_id in bank.added_source_ids]
    image_count = sum(entry.count for entry in added_entries if entry.split == TRAIN)
    held_count = count_images_to_hold_out(bank.revision.format_version, image_count)
    margin: float = held_count
    # Images below the bound are stored and decoded whole. Without groups, their count has a deviation of about √count.
    if bank.revision.format_version >= 3 and not bank.manifest.group_by:
        margin = min(margin, RANK_BOUND_DEVIATIONS * math.sqrt(held_count))
    return HOLDOUT_RANK_LIMIT * (held_count + margin + 10) / max(image_count, 1)


def build_samples_query(db: DuckDBPyConnection, bank: Bank, draws_holdout: bool) -> str:
    """Draw the hold-out from the view `records`, and return the query for the new rows of `samples`.

    An image that the bank had before is not drawn, and without `draws_holdout` no image is.
    """
    db.execute(f"""
        CREATE VIEW new_images AS SELECT holdout_rank FROM records ANTI JOIN previous_samples USING (content_hash)
        WHERE split = '{TRAIN}'""")
    added_count = db.execute("SELECT count(*) FROM new_images").fetchall()[0][0]
    assigned_counts = _count_assigned_images(db)
    held_count = assigned_counts.get(HOLDOUT, 0)
    existing_count = assigned_counts.get(TRAIN, 0) + held_count
    max_count = 0
    if draws_holdout:
        max_count = count_images_to_hold_out(bank.revision.format_version, added_count, existing_count, held_count)
    rank_bound = compute_holdout_rank_bound(bank)
    _select_holdout_groups(db, "new_images", max_count, rank_bound, is_required=draws_holdout and not held_count)
    return f"""
        SELECT records.* EXCLUDE (part, position) REPLACE (
            if(split = '{TRAIN}' AND holdout_rank IN (FROM selected_ranks), '{HOLDOUT}', split) AS split
        ), starts.first_row + position AS row
        FROM records JOIN starts ON part = starts.part_name ORDER BY row"""


def _count_assigned_images(db: DuckDBPyConnection) -> dict[str, int]:
    """Return the number of distinct images in each split before the hold-out is drawn."""
    result = db.execute(f"""
        SELECT split, count(DISTINCT content_hash) FROM (
            SELECT split, content_hash FROM previous_samples SEMI JOIN used USING (row)
            UNION ALL
            SELECT split, content_hash FROM records
            WHERE split = '{HOLDOUT}' OR content_hash IN (SELECT content_hash FROM previous_samples)
        ) GROUP BY split""")
    return dict(result.fetchall())


def redraw_holdout(db: DuckDBPyConnection, bank: Bank) -> np.ndarray:
    """Return rows of the view `samples` to hold out if edits have removed every held-out image, and otherwise none.

    Runs that trained on them stay on their own revision, and a run initialized from one is not scored on them.
    """
    split_sizes = dict(db.execute("SELECT split, count(*) FROM samples GROUP BY ALL").fetchall())
    if split_sizes.get(HOLDOUT) or not bank.previous_revision:
        return np.zeros(0, np.int64)
    candidates = f"samples WHERE split = '{TRAIN}'"
    max_count = count_images_to_hold_out(bank.revision.format_version, split_sizes.get(TRAIN, 0))
    _select_holdout_groups(db, candidates, max_count, compute_holdout_rank_bound(bank), is_required=True)
    return select_rows(db, f"{candidates} AND holdout_rank IN (FROM selected_ranks)")


def _select_holdout_groups(
    db: DuckDBPyConnection, candidates: str, max_count: int, rank_bound: float, is_required: bool
) -> None:
    """Fill the table `selected_ranks` with whole groups of `candidates`, lowest rank first, up to `max_count` images.

    With `is_required`, the smallest group is selected if none fits. One group always remains for training.
    """
    groups = db.execute(f"""
        SELECT holdout_rank, count(*) FROM {candidates}
        GROUP BY ALL ORDER BY holdout_rank LIMIT {4 * MAX_HOLDOUT_SIZE}""").fetchall()
    ranks: list[int] = []
    remaining_count = max_count
    for rank, size in groups:
        # Images above `rank_bound` may have been downscaled, so they are held out only if no others are.
        if size <= remaining_count and len(ranks) + 1 < len(groups) and (rank < rank_bound or not ranks):
            ranks.append(rank)
            remaining_count -= size
    if not ranks and is_required and len(groups) > 1:
        ranks.append(min(groups, key=lambda group: group[1])[0])
    db.execute("CREATE OR REPLACE TABLE selected_ranks AS SELECT unnest(?::BIGINT[]) AS rank", [ranks])
