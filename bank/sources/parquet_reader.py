"""The streaming reader for Parquet and Arrow files. Images may be embedded, as Hugging Face's struct or as bytes."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from loopclip.bank.images import is_local_path
from loopclip.bank.sources.cell_values import Row, get_dead_link_reason, is_dead_link
from loopclip.bank.sources.columns import SAMPLE_ROW_COUNT, assign_roles, find_columns
from loopclip.bank.sources.filesystem import find_common_directory
from loopclip.bank.sources.image_paths import resolve_images_option
from loopclip.bank.sources.records import (
    RawRecord,
    ScanContext,
    SourceOptions,
    SplitListings,
    sample_shards,
    scan_shards,
)
from loopclip.runtime.errors import UserError

IMAGE_BATCH_SIZE = 32  # rows
TEXT_BATCH_SIZE = 2048


def find_embedded_image_column(path: Path, options: SourceOptions) -> str | None:
    """Return the column of embedded images in `path`, if any. It takes precedence over a column of file names."""
    binary_columns = [field.name for field in read_schema(path) if _is_binary_type(field.type)]
    matches = find_columns("image", binary_columns, options.image_column)
    if matches:
        return matches[0]
    return binary_columns[0] if len(binary_columns) == 1 and not options.image_column else None


def list_embedded_images(paths: Sequence[Path], context: ScanContext) -> SplitListings:
    """List the files in `paths`, whose rows contain their images. A key is a file's relative path and a row index."""
    common_directory = find_common_directory(paths)
    image_context = replace(context, image_column=find_embedded_image_column(paths[0], context))
    paths, sampling_factor = sample_shards(paths, context)
    schema = read_schema(paths[0])
    text_columns = [field.name for field in schema if not _is_binary_type(field.type)]
    sample_rows = list(
        islice((row for path in paths for row in read_columnar_rows(path, text_columns)), SAMPLE_ROW_COUNT)
    )
    roles = assign_roles(paths[0], schema.names, sample_rows, image_context, has_image=lambda _: False)
    class_names = read_class_names(paths, roles.label)
    for notice in roles.notices:
        context.log_once(notice)
    roles.report_unused_column(paths[0], context)
    first_image = next(read_columnar_rows(paths[0], [roles.image], 1), {}).get(roles.image)
    has_external_images = isinstance(first_image, dict) and not first_image["bytes"] and bool(first_image.get("path"))
    dead_link_counts = Counter[Path]()

    def iterate_rows(path: Path, load_images: bool) -> Iterator[tuple[str, Path | bytes | None, Row]]:
        """Yield the key, the image and the cells of each row of `path`. The image of a dead link is None."""
        # Without img2dataset's status column, only the image column shows which rows are empty.
        load_images = load_images or ("status" not in text_columns and _may_have_nulls(path, roles.image))
        columns = [*text_columns, roles.image] if load_images else text_columns
        batch_size = IMAGE_BATCH_SIZE if load_images else TEXT_BATCH_SIZE
        key_prefix = path.relative_to(common_directory).as_posix()
        for row_index, row in enumerate(read_columnar_rows(path, columns, batch_size)):
            key = f"{key_prefix}/{row_index}"
            image = row.get(roles.image)
            if isinstance(image, dict):
                image_path = image.get("path")
                image = image["bytes"]
                if image_path:
                    key = f"{key}/{Path(image_path).name}"
                    image = (
                        image or (resolve_images_option(context.images, common_directory) or path.parent) / image_path
                    )
            is_missing = is_dead_link(row) or (load_images and image is None and "status" not in row)
            yield key, None if is_missing else image or b"", row

    def iterate_records(path: Path, load_images: bool) -> Iterator[RawRecord]:
        dead_link_counts[path] = 0
        for row_number, (key, image, row) in enumerate(iterate_rows(path, load_images), 1):
            if image is None:
                dead_link_counts[path] += 1
                continue
            try:
                yield roles.build_record(key, image, row)
            except ValueError as error:
                raise UserError(f"{path}, row {row_number}: {error}.") from error

    def iterate_dead_links(path: Path) -> Iterator[tuple[str, str]]:
        return ((key, get_dead_link_reason(row)) for key, image, row in iterate_rows(path, False) if image is None)

    listings = scan_shards(paths[0], [partial(iterate_records, path) for path in paths], context)
    dead_link_count = round(dead_link_counts.total() * sampling_factor)
    report_dead_links(paths[0] if len(paths) == 1 else common_directory, dead_link_count, context)
    for path in paths:
        if dead_link_counts[path]:
            context.dead_link_readers[path] = partial(iterate_dead_links, path)
    shard_paths = () if has_external_images else tuple(paths)
    return {
        split: replace(listing, class_names=class_names, shard_paths=shard_paths, sampling_factor=sampling_factor)
        for split, listing in listings.items()
    }


def report_dead_links(source_path: Path, row_count: int, context: ScanContext) -> None:
    if row_count:
        context.report_unused(
            f"{source_path}: {row_count:,} rows are dead links, with no image. A bank lists them in `skipped`."
        )


def read_class_names(paths: Sequence[Path], label_column: str | None) -> tuple[str, ...]:
    """Return the class names that `paths` declare for `label_column`. The files must agree in classes and columns."""
    first_schema = read_schema(paths[0])
    class_names = _get_class_names(first_schema, label_column)
    for path in paths[1:]:
        schema = read_schema(path)
        if set(schema.names) != set(first_schema.names) or _get_class_names(schema, label_column) != class_names:
            raise UserError(f"{path} and {paths[0].name} differ in columns or classes. Pass each separately.")
    return class_names


def read_schema(path: Path) -> pa.Schema:
    with _open_columnar_file(path) as file:
        return file.schema_arrow if isinstance(file, pq.ParquetFile) else file.schema


def read_columnar_rows(
    path: Path, columns: Sequence[str], batch_size: int = TEXT_BATCH_SIZE
) -> Iterator[dict[str, Any]]:
    """Yield the `columns` of each row of `path`, decoding `batch_size` rows at a time."""
    with _open_columnar_file(path) as file:
        if not isinstance(file, pq.ParquetFile):
            for batch in file:
                for start in range(0, len(batch), batch_size):
                    yield from batch.slice(start, batch_size).select(columns).to_pylist()
        elif columns:
            for batch in file.iter_batches(batch_size, columns=columns, use_threads=False):
                yield from batch.to_pylist()
        else:
            yield from ({} for _ in range(file.metadata.num_rows))


@contextmanager
def _open_columnar_file(path: Path) -> Iterator[Any]:
    """Open `path` as an Arrow stream or a ParquetFile, and convert errors in reading it to UserError."""
    is_arrow = path.suffix.lower() == ".arrow"
    try:
        if is_arrow:  # memory-mapped, so that listing the rows does not read their images
            with pa.memory_map(str(path)) if is_local_path(path) else path.open("rb") as stream:
                yield pa.ipc.open_stream(stream)
        else:  # by default, Arrow reads a whole row group, which can be the entire file
            with path.open("rb") as stream, pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False) as file:
                yield file
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        format_name = "an Arrow stream, as save_to_disk writes" if is_arrow else "Parquet"
        raise UserError(f"Cannot read {path} as {format_name}: {error} Download or write it again.") from error


def _may_have_nulls(path: Path, column: str) -> bool:
    """Return whether `column` of `path` may hold nulls. For Parquet, this reads only the statistics."""
    names = (column, f"{column}.bytes")
    with _open_columnar_file(path) as file:
        if not isinstance(file, pq.ParquetFile):
            tables = (pa.table(batch.select([column])).flatten() for batch in file)
            return any(table[name].null_count for table in tables for name in table.column_names if name in names)
        row_groups = (file.metadata.row_group(index) for index in range(file.num_row_groups))
        chunks = (row_group.column(index) for row_group in row_groups for index in range(row_group.num_columns))
        chunk_stats = (chunk.statistics for chunk in chunks if chunk.path_in_schema in names)
        return any(stats is None or not stats.has_null_count or stats.null_count for stats in chunk_stats)


def _is_binary_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return "bytes" in data_type.names
    return pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type) or pa.types.is_binary_view(data_type)


def _get_class_names(schema: pa.Schema, label_column: str | None) -> tuple[str, ...]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return tuple(map(str, features[label_column]["names"]))
    except (KeyError, TypeError, ValueError):  # not written by Hugging Face, or not a ClassLabel
        return ()
