"""The schemas and writers of a bank's Parquet tables. Each part writes one file per table."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

STRING_TYPE = pa.string()
INTEGER_TYPE = pa.int64()
VIEW_COLUMNS = ("x0", "y0", "x1", "y1", "flip", "brightness", "contrast", "saturation")
TABLE_SCHEMAS = {
    # `samples` before the hold-out is assigned, which requires every part of a revision.
    "records": {
        "key": STRING_TYPE,
        "split": STRING_TYPE,
        "label": STRING_TYPE,
        "source": STRING_TYPE,
        "width": INTEGER_TYPE,
        "height": INTEGER_TYPE,
        "content_hash": INTEGER_TYPE,
        "holdout_rank": INTEGER_TYPE,
        "part": STRING_TYPE,
        "position": INTEGER_TYPE,
    },
    "captions": {"key": STRING_TYPE, "text": STRING_TYPE, "number": INTEGER_TYPE},
    "skipped": {"key": STRING_TYPE, "reason": STRING_TYPE},
    "views": {"key": STRING_TYPE, "view": INTEGER_TYPE},  # and VIEW_COLUMNS
    "image_embeddings": {"key": STRING_TYPE, "view": INTEGER_TYPE},
    "caption_embeddings": {"key": STRING_TYPE, "number": INTEGER_TYPE},
    "texts": {"text": STRING_TYPE, "split": STRING_TYPE},
}


def write_table(
    bank_directory: Path,
    table: str,
    part: str,
    rows: Sequence[Mapping],
    extra_columns: Mapping[str, pa.Array] | None = None,
) -> Path:
    """Write `rows` and `extra_columns` as the file of `part` in `table`, and return its path."""
    arrow_table = pa.Table.from_pylist(rows, pa.schema(TABLE_SCHEMAS[table]))
    for name, column in (extra_columns or {}).items():
        arrow_table = arrow_table.append_column(name, column)
    return write_row_groups(bank_directory, table, part, arrow_table.schema, [arrow_table])


def write_row_groups(
    bank_directory: Path, table: str, part: str, schema: pa.Schema, row_groups: Iterable[pa.Table]
) -> Path:
    """Write one part's file of `table`, holding only one of `row_groups` in memory at a time."""
    path = bank_directory / table / f"{part}.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    # Embeddings neither repeat nor compress, and computing their statistics would take half of the write time.
    has_embeddings = table.endswith("_embeddings") or table == "texts"
    with pq.ParquetWriter(
        path,
        schema,
        compression="none" if has_embeddings else "zstd",
        use_dictionary=not has_embeddings,
        write_statistics=not has_embeddings,
    ) as writer:
        for row_group in row_groups:
            writer.write_table(row_group)
    return path


def to_vector_column(rows: np.ndarray) -> pa.Array:
    """Convert `rows` [N, D] to an Arrow array of fixed-size lists."""
    return pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), rows.shape[1])


def resolve_column_names(columns: Iterable[str]) -> dict[str, str]:
    """Map each of a source's `columns` to its stored name.

    A name that is already in use, in any letter case, gets the prefix `source_`.
    """
    used_names = {*TABLE_SCHEMAS["records"], "row"}
    stored_names = {}
    for name in dict.fromkeys(columns):
        stored_name = name
        while stored_name.lower() in used_names:
            stored_name = f"source_{stored_name}"
        used_names.add(stored_name.lower())
        stored_names[name] = stored_name
    return stored_names


def build_source_columns(rows: Sequence[Mapping[str, object]]) -> dict[str, pa.Array]:
    """Convert a source's custom fields in `rows` to Arrow columns, keyed by stored name."""
    columns = {}
    for name, stored_name in resolve_column_names(name for row in rows for name in row).items():
        values = pa.array([row.get(name) for row in rows])
        if values.null_count < len(values):  # an all-null column has no type to agree on with other parts
            columns[stored_name] = values
    return columns
