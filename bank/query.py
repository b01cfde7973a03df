"""Inspecting a bank without a model: `bank info`, `bank verify`, `bank sql` and --where."""

import re
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection, Error

from loopclip.bank.store.manifest import (
    BACKUP_MANIFEST_FILENAME,
    HOLDOUT,
    MANIFEST_FILENAME,
    TRAIN,
    Part,
    find_bank_directory,
    read_manifest,
)
from loopclip.bank.store.reader import Bank, open_bank
from loopclip.runtime import sql
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import CorruptDataError, UserError
from loopclip.runtime.workspace import PathLike, Workspace

# Adds the mean cosine between an image and its captions, for a predicate that uses that column.
SAMPLES_WITH_CAPTION_COSINE = """samples LEFT JOIN (
    SELECT key, avg(array_cosine_similarity(i.embedding, c.embedding)) AS image_caption_cosine
    FROM image_embeddings i JOIN caption_embeddings c USING (key) WHERE i.view = 0 GROUP BY key
) USING (key)"""
IMAGE_TABLES = ("samples", "captions", "views", "skipped", "excluded", "image_embeddings", "caption_embeddings")


def connect_to_bank(bank: Bank, query: str) -> DuckDBPyConnection:
    """Open a DuckDB connection with the tables of `bank`. The tables that `query` mentions are verified by CRC."""
    connection = sql.open_connection()
    tables = [*(IMAGE_TABLES if bank.sources else ()), *(["texts"] if bank.text_parts else ())]
    referenced_tables = [table for table in tables if re.search(table, query, re.IGNORECASE)]
    for table in tables if not referenced_tables or "information_schema" in query.lower() else referenced_tables:
        connection.execute(
            f"CREATE VIEW {table} AS {_build_table_query(bank, table, verify_checksums=table in referenced_tables)}"
        )
    sql.restrict_file_access(connection, bank.root)
    return connection


def _build_table_query(bank: Bank, table: str, verify_checksums: bool) -> str:
    """Return a query for the rows of `table` in this revision of `bank`.

    The files also hold rows that edits to a source have retired, which the query filters out.
    """
    if table == "excluded":  # each revision's file is complete
        files = bank.require_valid_files(f"excluded/revision-{bank.revision_number}.", verify_checksums)
        return f"FROM {sql.format_parquet_scan(files)} UNION ALL BY NAME SELECT '' AS copy_of WHERE false"
    files = bank.require_valid_files(f"{table}/", verify_checksums)
    if table in ("skipped", "texts"):
        part_names = {
            part.name for part in (bank.text_parts if table == "texts" else _get_parts_with_skipped_images(bank))
        }
        query = f"FROM {sql.format_parquet_scan(file for file in files if file.stem in part_names)}"
        return _cast_embeddings(query, bank) if table == "texts" else query
    query = f"FROM {sql.format_parquet_scan(files)}"
    retired_files = bank.require_valid_files(f"retired/revision-{bank.revision_number}.")
    if retired_files:
        retired_scan = sql.format_parquet_scan(retired_files)
        if table == "samples":
            query = f"{query} stored ANTI JOIN {retired_scan} retired USING (row)"
        else:
            query = f"SELECT *, regexp_extract(parse_filename(filename), '^part-[0-9]+-[0-9]+') AS part {query}"
            query = f"SELECT * EXCLUDE (part) FROM ({query}) ANTI JOIN {retired_scan} USING (part, key)"
    if table == "samples":
        query = build_holdout_query(query, bank.get_split_rows(HOLDOUT))
    if table in ("views", "image_embeddings"):
        query = f"FROM ({query}) WHERE view < {bank.revision.views}"
    return _cast_embeddings(query, bank) if table.endswith("embeddings") else query


def _cast_embeddings(query: str, bank: Bank) -> str:
    """Wrap `query` so that its `embedding` column is a fixed-size FLOAT array."""
    return f"SELECT * REPLACE (embedding::FLOAT[{bank.teacher.embed_dim}] AS embedding) FROM ({query})"


def build_holdout_query(samples_query: str, holdout_rows: np.ndarray) -> str:
    """Wrap `samples_query` so that the split of `holdout_rows` is the hold-out.

    The rows of a hold-out that was sampled again are stored with the training split.
    """
    rows_query = f"SELECT unnest({holdout_rows.tolist()}::BIGINT[])"
    return f"SELECT * REPLACE (if(row IN ({rows_query}), '{HOLDOUT}', split) AS split) FROM ({samples_query})"


def _get_parts_with_skipped_images(bank: Bank) -> list[Part]:
    """Return the parts that list this revision's skipped images. Each version of a source has a complete list."""
    dead_link_part_names = {f"dead-links-{source_id}" for source_id in bank.source_ids}
    return [part for part in bank.parts if part.source in bank.source_ids or part.name in dead_link_part_names]


def bank_sql(query: str, *, bank: PathLike | None = None, home: PathLike | None = None) -> list[sql.Row]:
    """Run `query`, one SELECT, over the tables of `bank` (default: the newest in the workspace `home`)."""
    with connect_to_bank(open_bank(bank, home), query) as connection:
        return sql.select_rows(connection, query)


def select_training_rows(bank: Bank, where: str | None) -> np.ndarray:
    """Return the usable training rows of `bank` that satisfy `where`, an SQL predicate on `samples`, or all if None."""
    rows = bank.get_split_rows(TRAIN)
    if where is not None:
        samples = SAMPLES_WITH_CAPTION_COSINE if "image_caption_cosine" in where.lower() else "samples"
        query = f"SELECT samples.row FROM {samples} WHERE (\n{where}\n)"
        with connect_to_bank(bank, query) as connection:
            try:
                rows = np.intersect1d(rows, sql.execute_select(connection, query).fetchnumpy()["row"])
            except (UserError, Error) as error:
                raise UserError(f"--where is not a predicate on the bank's `samples`: {error}") from error
    return rows


def bank_info(*, bank: PathLike | None = None, home: PathLike | None = None) -> dict[str, Any]:
    """Return a summary of the contents of `bank` (default: the newest in the workspace `home`)."""
    return describe_bank(open_bank(bank, home))


def describe_bank(bank: Bank) -> dict[str, Any]:
    """Return the summary of `bank` that `bank info` prints."""
    manifest = bank.manifest
    revision = bank.revision
    return {
        "name": bank.name,
        "format_version": manifest.format_version,
        "revision": bank.revision_number,
        "teacher": bank.teacher.name,
        "weights_sha256": bank.teacher.weights_sha256,
        "embed_dim": bank.teacher.embed_dim,
        "image_size": bank.teacher.preprocess.size,
        "sources": [source.name for source in bank.sources],
        "splits": revision.splits,
        "captions": sum(map(bank.count_captions, bank.source_ids)),
        "text_files": [name for text_source in revision.text_lists for name in text_source.names],
        "texts": sum(text_source.count for text_source in revision.text_lists),
        "held_out_texts": sum(text_source.held for text_source in revision.text_lists),
        "skipped": sum(part.skipped for part in _get_parts_with_skipped_images(bank)),
        "excluded": revision.excluded,
        "group_by": manifest.group_by,
        "views": revision.views,
        "layers": list(manifest.layers),
        "layer_views": bank.layer_view_count,
        "tokens": manifest.tokens if manifest.layers else None,
        "consensus": list(revision.consensus) or None,
        "precision": revision.precision,
        "check_cosine": revision.check_cosine,
        "bytes": sum(size for size, _ in bank.files.values()),
    }


def verify_bank(*, bank: PathLike | None = None, home: PathLike | None = None) -> list[dict[str, str]]:
    """Read every file of `bank` (default: the newest in the workspace `home`), and list the corrupt ones.

    Each row has the keys `part`, `file` and `fault`. An intact bank gives [].
    """
    bank_directory = find_bank_directory(Workspace(home), bank)
    manifests = []
    corrupt_files = []
    for filename in (MANIFEST_FILENAME, BACKUP_MANIFEST_FILENAME):
        try:
            manifests.append(read_manifest(bank_directory, filename))
        except CorruptDataError:
            problem = "does not match its checksum" if (bank_directory / filename).exists() else "is missing"
            corrupt_files.append({"part": "manifest", "file": filename, "fault": problem})
    if manifests:
        reader = Bank(bank_directory, manifest=manifests[0])
        corrupt_files += [
            {"part": part.name, "file": file, "fault": problem} for part, file, problem in reader.verify_all_files()
        ]
    if not corrupt_files:
        log_info(f"All {len(reader.files):,} files of {reader.name} match their checksums.")
    return corrupt_files
