"""Finding the training images that a revision leaves out, such as duplicates of scored ones."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from loopclip.bank.deduplication import ImageSet, find_near_duplicates
from loopclip.bank.perceptual_hash import NearDuplicateIndex, load_perceptual_hashes
from loopclip.bank.store.manifest import (
    HOLDOUT,
    TRAIN,
)
from loopclip.bank.store.reader import Bank, split_into_chunks
from loopclip.bank.write.split_queries import select_rows, write_query_to_parquet
from loopclip.runtime import sql

# In `samples`, `added` is the revision that first added the row's source.
CREATE_EXCLUDED_SQL = f"""
    CREATE TABLE excluded AS
    WITH scored AS (FROM samples WHERE split <> '{TRAIN}'),
         exact_matches AS (
             SELECT content_hash, min(split) AS exact_split, arg_min(key, (split, row)) AS exact_key
             FROM scored GROUP BY ALL
         ),
         holdout_groups AS (SELECT DISTINCT holdout_rank, split AS group_split FROM scored WHERE split = '{HOLDOUT}'),
         near_matches AS (
             SELECT near_duplicates.row, scored.split AS near_split, scored.key AS near_key
             FROM near_duplicates JOIN scored ON near_duplicates.original = scored.row
         ),
         -- A directory that one command read twice has each file under its key and under that key prefixed with N~.
         repeats AS (
             SELECT DISTINCT new.row, 'it was added before' AS repeat_reason
             FROM (FROM samples WHERE contains(key, '~')) new JOIN samples old USING (content_hash, added)
             WHERE old.row < new.row
               AND regexp_replace(old.key, '^[0-9]+~', '') = regexp_replace(new.key, '^[0-9]+~', '')
         )
    SELECT key, row, coalesce(exact_key, near_key) AS copy_of, coalesce(
        'the same image is in ' || exact_split,
        'a near copy is in ' || near_split,
        'its group is in ' || group_split,
        repeat_reason
    ) AS reason
    FROM samples LEFT JOIN exact_matches USING (content_hash) LEFT JOIN holdout_groups USING (holdout_rank)
         LEFT JOIN near_matches USING (row) LEFT JOIN repeats USING (row)
    WHERE split = '{TRAIN}' AND reason IS NOT NULL"""

# If sources from different commands share an image, the row with the higher priority is used, or else the later one.
# Captions rank above any label, and a class name ranks above a bare class number.
EXCLUDE_SUPERSEDED_SQL = f"""
    INSERT INTO excluded
    WITH candidates AS (
        SELECT key, row, split, content_hash, added,
               4 * has_captions::INT + 2 * (has_label AND has_class_names)::INT + has_label::INT AS priority
        FROM samples JOIN annotations USING (row)
        WHERE split IN ('{TRAIN}', '{HOLDOUT}')
    )
    SELECT lesser.key, lesser.row, min(other.key), 'another source has the same image'
    FROM candidates lesser JOIN candidates other USING (content_hash, split)
         ANTI JOIN excluded ON excluded.row = lesser.row
    WHERE lesser.added <> other.added AND (lesser.priority, lesser.added) < (other.priority, other.added)
    GROUP BY lesser.key, lesser.row"""


def copy_exclusions(db: DuckDBPyConnection, copied_revision: Bank, output_path: Path) -> None:
    """Fill the table `excluded` and the file `output_path` with the exclusions of `copied_revision`."""
    (source_path,) = copied_revision.require_valid_files(f"excluded/revision-{copied_revision.revision_number}.")
    output_path.unlink(missing_ok=True)
    shutil.copyfile(source_path, output_path)
    scan = sql.format_parquet_scan([output_path])
    db.execute(f"CREATE TABLE excluded AS SELECT row FROM samples SEMI JOIN {scan} USING (key)")


def compute_exclusions(db: DuckDBPyConnection, bank: Bank, output_path: Path) -> None:
    """Fill the table `excluded` and the file `output_path` with the rows of `samples` that must not be used."""
    _create_near_duplicates_table(db, bank)
    db.execute(CREATE_EXCLUDED_SQL)
    shared_rows = select_rows(
        db,
        f"""samples WHERE content_hash IN (
            SELECT content_hash FROM samples WHERE split IN ('{TRAIN}', '{HOLDOUT}')
            GROUP BY ALL HAVING min(added) < max(added))""",
    )
    if len(shared_rows):
        metadata_chunks = [bank.read_metadata(rows) for rows in split_into_chunks(shared_rows)]
        has_captions = np.concatenate([metadata.caption_count > 0 for metadata in metadata_chunks])
        has_label = np.concatenate([metadata.label >= 0 for metadata in metadata_chunks])
        db.register("annotations", pa.table({"row": shared_rows, "has_captions": has_captions, "has_label": has_label}))
        db.execute(EXCLUDE_SUPERSEDED_SQL)
    write_query_to_parquet(db, "SELECT key, reason, copy_of FROM excluded ORDER BY row", output_path)


def _create_near_duplicates_table(db: DuckDBPyConnection, bank: Bank) -> None:
    """Pair each training row that is a near duplicate of a scored image with that image's row."""
    db.execute("CREATE TABLE near_duplicates (row BIGINT, original BIGINT)")
    scored_rows = select_rows(db, f"samples WHERE split <> '{TRAIN}'")
    training_rows = select_rows(db, f"samples WHERE split = '{TRAIN}'")
    if not len(scored_rows) or not len(training_rows):
        return
    if bank.revision.format_version == 2:
        pairs = _match_perceptual_hashes(bank, training_rows, scored_rows)
    else:
        pairs = find_near_duplicates(ImageSet.from_bank(bank, training_rows), ImageSet.from_bank(bank, scored_rows))
    indices, first_pairs = np.unique(pairs[:, 0], return_index=True)
    db.register("matches", pa.table({"row": training_rows[indices], "original": scored_rows[pairs[first_pairs, 1]]}))
    db.execute("INSERT INTO near_duplicates FROM matches")


def _match_perceptual_hashes(bank: Bank, training_rows: np.ndarray, scored_rows: np.ndarray) -> np.ndarray:
    """Return index pairs as `find_near_duplicates` does, by the rule of format 2: only the hashes are compared."""
    scored_index = NearDuplicateIndex(load_perceptual_hashes(bank, scored_rows))
    pairs = []
    for indices, hashes in ImageSet.from_bank(bank, training_rows).iterate_hashes():
        matches = scored_index.find_nearest_matches(hashes)
        pairs.append(np.stack([indices, matches], 1)[matches >= 0])
    return np.concatenate(pairs)
