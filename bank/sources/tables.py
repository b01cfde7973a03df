"""The reader for tables whose rows name image files: CSV, TSV, JSON, Parquet and Arrow."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from loopclip.bank.sources.cell_values import Row, get_dead_link_reason, is_dead_link
from loopclip.bank.sources.columns import SAMPLE_ROW_COUNT, assign_roles
from loopclip.bank.sources.csv_reader import detect_header, read_csv_rows
from loopclip.bank.sources.filesystem import COLUMNAR_SUFFIXES, is_file
from loopclip.bank.sources.image_paths import ImageLocator, is_image_cell, list_image_files, parse_image_path
from loopclip.bank.sources.json_reader import RowReader, open_json_table
from loopclip.bank.sources.parquet_reader import (
    find_embedded_image_column,
    list_embedded_images,
    read_class_names,
    read_columnar_rows,
    read_schema,
    report_dead_links,
)
from loopclip.bank.sources.records import RawRecord, ScanContext, SourceOptions, SplitListings, to_valid_utf8
from loopclip.bank.sources.split_names import find_split_in_name
from loopclip.runtime.errors import UserError

PREVIEW_TABLE_BYTES = 2**21  # a preview samples a larger table


class Table:
    """The table at `path`. Its column roles and image directory are inferred from its first rows.

    If `image_directory` is given, images are looked for only there.
    """

    def __init__(self, path: Path, context: ScanContext, image_directory: Path | None = None) -> None:
        self.path = path
        self.context = context
        self.locator = ImageLocator(path, context, image_directory)
        column_names, self._read_rows, self._notices = _open_rows(path, context, self.locator)
        self.sample_rows = [row for _, row in islice(self._read_rows(), SAMPLE_ROW_COUNT)]
        self.roles = assign_roles(path, column_names, self.sample_rows, context, self.locator.has_image)
        self.sample_image_cells: list[str] = []
        for row in self.sample_rows:
            with suppress(ValueError):  # `iterate_records` reports it with the line number
                self.sample_image_cells.append(parse_image_path(row.get(self.roles.image)))

    def iterate_records(self, stride: int = 1) -> Iterator[RawRecord]:
        """Yield a record for each row, keyed by its path relative to one of `get_candidate_directories()`.

        With `stride` above 1, yield the rows of only about one image in `stride`.
        """
        for notice in (*self._notices, *self.roles.notices):
            self.context.log_once(notice)
        name_index = self.locator.find_name_index(self.sample_image_cells)
        absolute_prefix = f"{self.locator.candidate_directories[0].as_posix()}/"
        dead_link_count = 0
        for row_number, row in self._read_rows():
            cell = row.get(self.roles.image)
            if stride > 1 and not is_in_sample(str(cell).partition("#")[0], stride):
                continue
            if is_dead_link(row):
                dead_link_count += 1
                continue
            try:
                path = parse_image_path(cell).removeprefix(absolute_prefix)
                yield self.roles.build_record((name_index and name_index.find_path(path)) or path, b"", row)
            except ValueError as error:
                unit = "row" if self.path.suffix.lower() in (*COLUMNAR_SUFFIXES, ".json") else "line"
                raise UserError(f"{self.path}, {unit} {row_number}: {error}.") from error
        report_dead_links(self.path, dead_link_count * stride, self.context)
        if dead_link_count:
            self.context.dead_link_readers[self.path] = self._iterate_dead_links

    def get_candidate_directories(self) -> Sequence[Path]:
        """Return the directories that the keys may be relative to. Raises AmbiguousIdError."""
        name_index = self.locator.find_name_index(self.sample_image_cells)
        return [name_index.directory] if name_index else self.locator.candidate_directories

    def _iterate_dead_links(self) -> Iterator[tuple[str, str]]:
        table_name = to_valid_utf8(self.path.name)
        for row_number, row in self._read_rows():
            if is_dead_link(row):
                yield f"{table_name}/{row_number}", get_dead_link_reason(row)


def is_in_sample(path: str, stride: int) -> bool:
    """Return whether `path` is in a deterministic sample of about one path in `stride`."""
    return zlib.crc32(path.encode(errors="replace")) % stride == 0


def list_tables(paths: Sequence[Path], context: ScanContext, key_prefix: str = "") -> SplitListings:
    """List the images that the tables at `paths` name, and whose relative path starts with `key_prefix`."""
    class_names: tuple[str, ...] = ()
    if paths[0].suffix.lower() in COLUMNAR_SUFFIXES:
        if find_embedded_image_column(paths[0], context):
            return list_embedded_images(paths, context)
        class_names = read_class_names(paths, Table(paths[0], context).roles.label)
    first_table = Table(paths[0], context)
    first_table.roles.report_unused_column(first_table.path, context)
    stride = sum(path.stat().st_size for path in paths) // PREVIEW_TABLE_BYTES + 1 if context.is_preview else 1
    tables = (first_table if path == first_table.path else Table(path, context) for path in paths)
    records = (
        record for table in tables for record in table.iterate_records(stride) if record.key.startswith(key_prefix)
    )
    # A table that is named for its split may use images from several directories, as COCO's do.
    split_by_directory = not (key_prefix or find_split_in_name(first_table.path.stem) or first_table.roles.split)
    try:
        directories = first_table.get_candidate_directories()
        listings = list_image_files(first_table.path, records, directories, context, split_by_directory)
    except ValueError as error:
        raise UserError(f"{first_table.path}: {error}.") from error
    return {
        split: replace(listing, class_names=class_names, sampling_factor=stride) for split, listing in listings.items()
    }


def open_table(
    path: Path, image_directory: Path, options: SourceOptions
) -> tuple[Sequence[str], Iterable[tuple[int, Row]]]:
    """Return the column names and the numbered rows of the table at `path`, whose images are in `image_directory`."""
    context = ScanContext.from_options(options)
    column_names, read_rows, _ = _open_rows(path, context, ImageLocator(path, context, image_directory))
    return column_names, read_rows()


def _open_rows(path: Path, context: ScanContext, locator: ImageLocator) -> tuple[Sequence[str], RowReader, list[str]]:
    """Return the column names of the table at `path`, a function that reads its rows, and notices for the user."""
    if path.suffix.lower() in COLUMNAR_SUFFIXES:
        column_names = read_schema(path).names
        return column_names, lambda: enumerate(read_columnar_rows(path, column_names), 1), []
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return *open_json_table(path), []
    header = detect_header(path, context, locator.has_image)

    def is_image_reference(cell: str) -> bool:
        if is_image_cell(cell):
            return True
        return locator.has_image(cell) if header.has_image_ids else is_file(locator.search_root / cell)

    column_names = list(filter(None, header.column_names))
    notices = []
    if header.is_inferred:
        notice = f"{path} has no header, so its columns are read as: {', '.join(column_names)}."
        if len(column_names) > 1:
            other_role = "caption" if column_names[1] == "label" else "label"
            notice += f" An option such as --{other_role}-column column2 changes that."
        notices.append(notice)
    return column_names, partial(read_csv_rows, path, header, is_image_reference), notices
