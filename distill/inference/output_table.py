"""The Parquet file that `embed` writes: its columns, the rows that --append keeps, and writing it in row groups.

A row list is a table with the columns `key`, `id`, `checksum` and `source_hash`, and no embeddings. Its `id` is null if
the source has no id column, and its `checksum` if the image was skipped.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from loopclip.bank.sources.columns import ITEM_ID_COLUMN_NAMES, normalize_column_name
from loopclip.bank.store.tables import to_vector_column
from loopclip.distill.inference.embedding_log import EmbeddingLog
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError

ROW_GROUP_SIZE = 8192
READ_BUFFER_BYTES = 2**20
FIXED_COLUMNS = ("key", "embedding", "checksum", "source_hash")
NO_ID_COLUMN = "none"
NAME_METADATA_KEY = b"loopclip"
MODEL_METADATA_KEY = b"loopclip_model_hash"


def select_id_column(columns: Sequence[str], requested_name: str | None) -> str | None:
    """Return the one of a source's `columns` that `requested_name` names, or by default its id column, if any."""
    if requested_name in columns:
        return requested_name
    if requested_name == NO_ID_COLUMN:
        return None
    target_names = ITEM_ID_COLUMN_NAMES if requested_name is None else (normalize_column_name(requested_name),)
    matches = (name for target_name in target_names for name in columns if normalize_column_name(name) == target_name)
    id_column = next(matches, None)
    if requested_name is not None and id_column is None:
        raise UserError(
            f"--id-column {requested_name} is not among this source's columns besides its images, captions and labels: "
            f"{', '.join(columns) or 'it has none'}."
        )
    return id_column


@dataclass(frozen=True)
class OutputTable:
    """The file at `path`, for the embeddings of one model and the ids in the source's `id_column`."""

    path: Path
    model_name: str
    model_hash: str
    embed_dim: int
    id_column: str | None

    @property
    def _id_columns(self) -> list[str]:
        """The stored name of the id column, if there is one."""
        if self.id_column is None:
            return []
        return [f"source_{self.id_column}" if self.id_column.lower() in FIXED_COLUMNS else self.id_column]

    def read_rows(self) -> pa.Table:
        """Return the row list of the existing file. Raise UserError unless this model and source can add to it."""
        advice = "Leave out --append to embed every image again, or choose another --out."
        try:
            schema = pq.read_schema(self.path)
        except pa.ArrowInvalid as error:
            raise UserError(f"{self.path} is not a Parquet file. {advice}") from error
        metadata = schema.metadata or {}
        if MODEL_METADATA_KEY not in metadata or not set(FIXED_COLUMNS) <= set(schema.names):
            raise UserError(f"{self.path} does not record which model embedded which images. {advice}")
        if metadata[MODEL_METADATA_KEY].decode() != self.model_hash:
            raise UserError(
                f"{self.path} holds embeddings by {metadata[NAME_METADATA_KEY].decode()}, with other weights than "
                f"those of this {self.model_name}, and a search would mix the two. {advice}"
            )
        other_columns = [name for name in schema.names if name not in FIXED_COLUMNS]
        if other_columns != self._id_columns:
            raise UserError(
                f"{self.path} has the extra columns {other_columns}, but this command writes {self._id_columns}. "
                f"Give the same --id-column. {advice}"
            )
        table = pq.read_table(self.path, columns=["key", "checksum", "source_hash", *other_columns])
        ids = table[other_columns[0]] if other_columns else pa.nulls(len(table))
        return pa.table({"key": table["key"], "id": ids} | {name: table[name] for name in ("checksum", "source_hash")})

    def copy_embeddings(self, log: EmbeddingLog) -> None:
        """Append the existing file's embeddings to `log`."""
        with pq.ParquetFile(self.path, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(ROW_GROUP_SIZE, columns=["checksum", "embedding"], use_threads=False):
                embeddings = batch["embedding"].flatten().to_numpy().reshape(-1, self.embed_dim)
                log.append_embeddings(batch["checksum"].to_numpy(), embeddings)

    def write_rows(self, path: Path, rows: pa.Table, read_embeddings: Callable[[np.ndarray], np.ndarray]) -> None:
        """Write the row list `rows` to `path`, with the embeddings that `read_embeddings` returns for its checksums."""
        id_type = pa.string() if pa.types.is_null(rows["id"].type) else rows["id"].type
        fields = dict.fromkeys(self._id_columns, id_type) | {"checksum": pa.int64(), "source_hash": pa.string()}
        schema = build_schema(self.model_name, self.embed_dim, fields, {MODEL_METADATA_KEY: self.model_hash})

        def build_row_group(start: int) -> list[pa.Array]:
            group = rows.slice(start, ROW_GROUP_SIZE)
            embeddings = to_vector_column(read_embeddings(group["checksum"].to_numpy()))
            ids = [group["id"].cast(id_type)] if self.id_column else []
            return [group["key"], embeddings, *ids, group["checksum"], group["source_hash"]]

        write_row_groups(path, schema, map(build_row_group, range(0, len(rows), ROW_GROUP_SIZE)))


def build_schema(
    model_name: str, embed_dim: int, fields: dict[str, pa.DataType], metadata: dict[bytes, str]
) -> pa.Schema:
    """Return the schema with `key`, `embedding` and then `fields`."""
    columns = {"key": pa.string(), "embedding": pa.list_(pa.float32(), embed_dim)} | fields
    return pa.schema(columns, {NAME_METADATA_KEY: model_name} | metadata)


def write_row_groups(path: Path, schema: pa.Schema, row_groups: Iterable[list[pa.Array]]) -> None:
    # Embeddings neither repeat nor compress.
    other_columns = [name for name in schema.names if name != "embedding"]
    with pq.ParquetWriter(
        path, schema, compression=dict.fromkeys(other_columns, "snappy"), use_dictionary=other_columns
    ) as writer:
        for columns in row_groups:
            writer.write_table(pa.table(columns, schema))


def concatenate_rows(row_lists: Sequence[pa.Table]) -> pa.Table:
    """Concatenate `row_lists`. Ids of several types, as from the splits of one source, become strings."""
    id_types = {rows["id"].type for rows in row_lists} - {pa.null()}
    id_type = pa.string() if len(id_types) > 1 else next(iter(id_types), pa.null())
    return pa.concat_tables(rows.set_column(1, "id", rows["id"].cast(id_type)) for rows in row_lists)


def merge_rows(old_rows: pa.Table, source_rows: pa.Table, prune: bool, force: bool) -> pa.Table:
    """Return `old_rows` in their order, updated from `source_rows`, followed by the new ones of `source_rows`.

    A row is identified by its key and id. One whose image was skipped keeps its old embedding. `prune` deletes the rows
    that this source gave earlier and no longer has. `force` lets it change a row that another source gave.
    """
    all_rows = concatenate_rows([old_rows, source_rows])
    if old_rows["id"].type not in (all_rows["id"].type, pa.null()):
        raise UserError(
            f"The file's ids have the type {old_rows['id'].type}, but this source's have {source_rows['id'].type}. "
            "Give them one type, or choose another --out."
        )
    old_count = len(old_rows)
    row_keys = pc.binary_join_element_wise(all_rows["key"], all_rows["id"].cast(pa.string()).fill_null(""), "\0")
    # For each old row, the index in `all_rows` of the source's version of it, or else its own.
    matches = pc.index_in(row_keys[:old_count], row_keys[old_count:]).fill_null(-1).to_numpy()
    is_listed = matches >= 0
    is_readable = all_rows["checksum"].is_valid().to_numpy()
    indices = np.where(is_listed & is_readable[old_count + matches], old_count + matches, np.arange(old_count))

    checksums = all_rows["checksum"].fill_null(0).to_numpy()
    is_changed = checksums[indices] != checksums[:old_count]
    is_same_source = pc.equal(old_rows["source_hash"], source_rows["source_hash"][0]).to_numpy()
    conflicts = np.flatnonzero(is_changed & ~is_same_source)
    if len(conflicts) and not force:
        raise UserError(
            f"{len(conflicts):,} keys, such as {old_rows['key'][conflicts[0]].as_py()!r}, already belong to different "
            "images from another source. To keep both, embed a directory that contains both sources. If this source "
            "was only moved, add --force to replace those rows."
        )
    is_new = is_readable.copy()
    is_new[:old_count] = False
    is_new[indices] = False
    is_removed = is_same_source & ~is_listed
    log_info(f"{is_new.sum():,} rows are new, and {is_changed.sum():,} have changed.")
    if is_removed.any():
        outcome = "They are deleted." if prune else "They stay, unless you add --prune."
        log_info(f"{is_removed.sum():,} rows are no longer in this source. {outcome}")
    return all_rows.take(np.concatenate([indices[~is_removed] if prune else indices, np.flatnonzero(is_new)]))
