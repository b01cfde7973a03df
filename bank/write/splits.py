"""Computing a revision's splits in DuckDB: the rows that it uses, its hold-out, and the excluded training images."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from loopclip.bank.query import build_holdout_query
from loopclip.bank.store.arrays import ArrayWriter
from loopclip.bank.store.manifest import (
    HOLDOUT,
    TRAIN,
    Manifest,
    Part,
    SourceEntry,
    find_first_revision,
    sync_and_checksum,
)
from loopclip.bank.store.reader import Bank
from loopclip.bank.write.commit import CompletedParts, update_last_revision
from loopclip.bank.write.exclusions import compute_exclusions, copy_exclusions
from loopclip.bank.write.holdout import build_samples_query, redraw_holdout
from loopclip.bank.write.split_queries import select_rows, write_query_to_parquet
from loopclip.runtime import sql
from loopclip.runtime.errors import UserError


def append_splits_part(pending_revision: Bank) -> Manifest:
    """Write the splits of `pending_revision`, and return its manifest with them as the last part."""
    part, split_sizes, excluded_count = write_splits(pending_revision, pending_revision.revision.request)
    # The caller discards a later revision that would empty the training split.
    has_training_source = any(entry.split == TRAIN for entry in pending_revision.sources)
    if not split_sizes[TRAIN] and not pending_revision.previous_revision and has_training_source:
        raise UserError(
            f"{pending_revision.name} would have no training images, because each is also in an evaluation set, or is "
            "a copy of an image there. Give --data and --eval different images, or leave out --eval."
        )
    return update_last_revision(pending_revision.manifest, [part], splits=split_sizes, excluded=excluded_count)


def write_splits(bank: Bank, request_hash: str) -> tuple[Part, dict[str, int], int]:
    """Write `samples`, `excluded`, `retired` and the row lists of the revision `bank`. Stored rows keep their splits.

    Returns the part, the size of each split and the number of excluded rows.
    """
    part, split_sizes, excluded_count = _write_split_files(bank, request_hash, draws_holdout=True)
    if not split_sizes[TRAIN] and split_sizes[HOLDOUT] and bank.revision.format_version >= 3:
        # Every training image is a duplicate of a scored one, possibly of one that was just held out.
        return _write_split_files(bank, request_hash, draws_holdout=False)
    return part, split_sizes, excluded_count


def find_copied_revision(bank: Bank) -> Bank | None:
    """Return the revision whose splits `bank` copies if it is a revert or a consensus, whatever its format."""
    if bank.revision.restores:
        return Bank(bank.root, bank.revision.restores, bank.manifest)
    previous = bank.previous_revision
    if previous and bank.revision.consensus and not previous.revision.consensus:
        return previous
    return None


def _write_split_files(bank: Bank, request_hash: str, draws_holdout: bool) -> tuple[Part, dict[str, int], int]:
    name = f"revision-{bank.revision_number}"
    if not bank.sources:  # it has only texts
        return Part(name=name, files={}), {TRAIN: 0, HOLDOUT: 0}, 0
    previous = bank.previous_revision
    copied_revision = find_copied_revision(bank)
    base_revision = copied_revision or previous
    holdout_rows = base_revision.get_split_rows(HOLDOUT) if base_revision else np.zeros(0, np.int64)
    sample_paths = [bank.root / path for path in previous.files if path.startswith("samples/")] if previous else []
    added_parts = [part.name for part in bank.parts if part.source is not None and part.source in bank.added_source_ids]
    used_rows = _list_used_rows(bank)
    part_starts = [
        {"part_name": part.name, "first_row": bank.get_first_row(part), "rows": part.rows} for part in bank.sample_parts
    ]
    excluded_path = bank.root / "excluded" / f"{name}.parquet"
    written_paths = [excluded_path]

    # With one thread, DuckDB writes the same bytes every time. What does not fit in memory goes to this directory.
    temporary_directory = CompletedParts(bank.root, request_hash).directory
    temporary_directory.mkdir(parents=True, exist_ok=True)
    with sql.open_connection(threads=1, memory_limit="1GB", temp_directory=str(temporary_directory / "sorting")) as db:
        db.register("used", used_rows)
        db.register("starts", pa.Table.from_pylist(part_starts))
        if added_parts:
            _create_input_views(db, bank, added_parts, sample_paths, holdout_rows)
            samples_path = bank.root / "samples" / f"{name}.parquet"
            write_query_to_parquet(db, build_samples_query(db, bank, draws_holdout), samples_path)
            sample_paths.append(samples_path)
            written_paths.append(samples_path)
        # The sources' own columns are omitted, since their names could shadow those in the queries.
        columns = "key, row, split, content_hash, holdout_rank"
        db.execute(f"CREATE VIEW stored AS SELECT {columns} FROM {sql.format_parquet_scan(sample_paths)}")
        used_samples = "FROM stored JOIN used USING (row)"
        db.execute(f"CREATE VIEW samples AS {build_holdout_query(used_samples, holdout_rows)}")
        if copied_revision:
            copy_exclusions(db, copied_revision, excluded_path)
        else:
            redrawn_rows = redraw_holdout(db, bank) if draws_holdout else np.zeros(0, np.int64)
            if len(redrawn_rows):
                db.execute(f"CREATE OR REPLACE VIEW samples AS {build_holdout_query(used_samples, redrawn_rows)}")
            compute_exclusions(db, bank, excluded_path)
        if len(used_rows) < sum(part.rows for part in bank.sample_parts):
            retired_path = bank.root / "retired" / f"{name}.parquet"
            retired_query = """
                SELECT key, row, part_name AS part FROM (FROM stored ANTI JOIN used USING (row))
                ASOF JOIN (FROM starts WHERE rows > 0) ON row >= first_row ORDER BY row"""
            write_query_to_parquet(db, retired_query, retired_path)
            written_paths.append(retired_path)

        arrays = ArrayWriter(bank.root, name)
        split_sizes = {}
        for split_index, split in enumerate(dict.fromkeys([TRAIN, HOLDOUT, *(entry.split for entry in bank.sources)])):
            rows = select_rows(db, f"samples ANTI JOIN excluded USING (row) WHERE split = {sql.quote_literal(split)}")
            arrays.append_unchecked(f"rows_{split_index}", rows)
            split_sizes[split] = len(rows)
        excluded_count = db.execute("SELECT count(*) FROM excluded").fetchall()[0][0]
    part = Part(name=name, files=sync_and_checksum(bank.root, written_paths + arrays.close()))
    return part, split_sizes, excluded_count


def _list_used_rows(bank: Bank) -> pa.Table:
    """Return the rows of the sources of `bank`, with the revision that first added each source."""
    source_rows = [bank.get_source_rows(source_id) for source_id in bank.source_ids]
    row_counts = [len(rows) for rows in source_rows]
    first_revisions = [find_first_revision(bank.manifest, source_id) for source_id in bank.source_ids]
    # Format 2 ranks all labels equally, and a repair must exclude the same rows.
    has_class_names = [bank.revision.format_version >= 3 and _has_class_names(entry) for entry in bank.sources]
    return pa.table(
        {
            "row": np.concatenate(source_rows),
            "added": np.array(first_revisions, np.int32).repeat(row_counts),
            "has_class_names": np.array(has_class_names).repeat(row_counts),
        }
    )


def _has_class_names(entry: SourceEntry) -> bool:
    """Whether the classes of `entry` are names, and not bare numbers such as 0 and 1."""
    has_letters = any(character.isalpha() for name in entry.classes for character in name)
    return has_letters or entry.options.class_names is not None


def _create_input_views(
    db: DuckDBPyConnection, bank: Bank, added_parts: list[str], sample_paths: list[Path], holdout_rows: np.ndarray
) -> None:
    """Create the views `records`, of the parts `added_parts`, and `previous_samples`, of the files `sample_paths`."""
    records_scan = sql.format_parquet_scan(bank.root / "records" / f"{name}.parquet" for name in sorted(added_parts))
    db.execute(f"CREATE VIEW records AS FROM {records_scan}")
    if sample_paths:
        query = f"SELECT content_hash, split, row FROM {sql.format_parquet_scan(sample_paths)}"
    else:
        query = "SELECT content_hash, split, position AS row FROM records LIMIT 0"
    db.execute(f"CREATE VIEW previous_samples AS {build_holdout_query(query, holdout_rows)}")
