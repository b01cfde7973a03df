"""Resolution of a table's cells to image files, and the merging of its rows into one record for each image.

A cell is a path, or an id that lacks the directory, the extension or leading zeros.
"""

import marshal
import posixpath
import re
import shlex
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from loopclip.bank.sources.directory_walk import UnicodePathResolver, list_children, search_directory
from loopclip.bank.sources.filesystem import is_file, is_image_name, to_absolute_path, to_nfc
from loopclip.bank.sources.records import (
    UNLABELED,
    RawRecord,
    ScanContext,
    SourceOptions,
    SplitListings,
    scan_shards,
    to_valid_utf8,
)
from loopclip.bank.sources.split_names import DirectorySplit, assign_splits_by_directory, find_split_in_name
from loopclip.runtime.errors import UserError

PROBE_CELL_COUNT = 50  # cells that are looked up to tell paths from ids
PROBE_FILE_COUNT = 1_000  # files that are looked up to select the image directory
MAX_ROWS_PER_IMAGE = 10_000
ANNOTATION_DIRECTORY_NAMES = ("annotations", "annotation", "meta", "metadata", "labels", "captions", "splits", "lists")
_CAPTION_INDEX_SUFFIX = re.compile(r"#\d{1,4}$")  # Flickr's `name.jpg#0`
# The name of an uploaded file starts with a random prefix, so the name alone identifies it.
_LABEL_STUDIO_URL = re.compile(r"/data/(?:upload/\d+/|local-files/\?d=/?)(.+)")


class AmbiguousIdError(ValueError):
    """The id in `cell` matches several `paths` below `directory`. `suggested_directory` is a value for --images."""

    def __init__(self, cell: str, directory: Path, paths: Sequence[str]) -> None:
        first, second = sorted(paths, key=lambda path: find_split_in_name(posixpath.dirname(path)) != "train")[:2]
        self.suggested_directory = (directory / first).parent
        if self.suggested_directory == (directory / second).parent:
            advice = "Write the whole name"
        else:
            advice = f"Pass --images with the intended directory, such as {self.suggested_directory}"
        super().__init__(f"{cell!r} could be {first} or {second}. {advice}")


def parse_image_path(cell: Any) -> str:
    """Return the path or id in `cell` as a normalized POSIX path. Raises ValueError if it is empty or a URL."""
    if isinstance(cell, int) or (isinstance(cell, float) and cell.is_integer()):
        cell = str(int(cell))
    if not isinstance(cell, str) or not cell.strip():
        raise ValueError("there is no image path. Fill it in, or remove the row")
    if "://" in cell:
        raise ValueError("the image is a URL. Download the images first, for example with img2dataset")
    return posixpath.normpath(_CAPTION_INDEX_SUFFIX.sub("", cell.strip()).replace("\\", "/"))


def is_image_cell(cell: str) -> bool:
    """Return whether `cell` ends in an image extension, apart from any caption index."""
    return is_image_name(_CAPTION_INDEX_SUFFIX.sub("", cell))


class ImageNameIndex:
    """An index of the images below `directory`: by stem, by parent name and stem, and by trailing number."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.image_count = 0
        self.paths_by_key: dict[str | int, list[str]] = {}
        for prefix, file_names in search_directory(directory):
            for name in filter(is_image_name, file_names):
                self.image_count += 1
                stem = name.rpartition(".")[0]
                keys: list[str | int] = [to_nfc(stem)]
                if prefix:
                    keys.append(to_nfc(_get_last_two_components(prefix + stem)))
                number_match = re.search(r"(?:^|[_-])(\d{1,30})$", stem)
                if number_match:
                    keys.append(int(number_match[1]))
                path = prefix + name
                for key in keys:
                    self.paths_by_key.setdefault(key, []).append(path)

    def find_path(self, cell: str) -> str | None:
        """Return the relative path of the image that `cell` identifies, if any. Raises AmbiguousIdError."""
        url_match = _LABEL_STUDIO_URL.fullmatch(cell)
        if url_match:
            cell = unquote(url_match[1])
        has_extension = is_image_name(cell)
        paths = self.paths_by_key.get(to_nfc(_get_last_two_components(_strip_image_extension(cell))), [])
        candidates = [(path if has_extension else path.rpartition(".")[0], path) for path in paths]
        matches = (
            [path for name, path in candidates if name == cell]
            or [path for name, path in candidates if to_nfc(name) == to_nfc(cell)]
            or [path for name, path in candidates if to_nfc(name).endswith(f"/{to_nfc(cell)}")]
        )
        if not matches and re.fullmatch(r"\d{1,30}(\.0)?", cell):
            matches = self.paths_by_key.get(int(cell.removesuffix(".0")), [])
        if len(matches) > 1:
            raise AmbiguousIdError(cell, self.directory, matches)
        return matches[0] if matches else None


class ImageLocator:
    """Finds the images of the table at `table_path`: in `image_directory`, else in --images, else near the table."""

    def __init__(self, table_path: Path, context: ScanContext, image_directory: Path | None = None) -> None:
        self.table_path = table_path
        self.context = context
        parent = table_path.parent
        image_directory = image_directory or resolve_images_option(context.images, parent)
        if image_directory:
            self.search_root = image_directory
            self.candidate_directories = [image_directory]
            return
        self.search_root = parent
        self.candidate_directories = [
            parent,
            parent / "images",
            parent / "Images",
            parent / table_path.stem,
            Path.cwd(),
        ]
        if parent.name.lower() in ANNOTATION_DIRECTORY_NAMES:
            self.search_root = parent.parent
            self.candidate_directories.append(parent.parent)

    def find_name_index(self, cells: Sequence[str]) -> ImageNameIndex | None:
        """Return an index that resolves more of `cells` as ids than exist as paths, or None if there is none."""
        cells = list(dict.fromkeys(cells))[:PROBE_CELL_COUNT]
        missing_cells = min(
            ([cell for cell in cells if not is_file(directory / cell)] for directory in self.candidate_directories),
            key=len,
        )
        path_count = len(cells) - len(missing_cells)
        if not missing_cells or (path_count and all(map(is_image_name, missing_cells))):
            return None
        for directory in self._search_directories:
            if directory not in self.context.name_indexes:
                self.context.name_indexes[directory] = ImageNameIndex(directory)
            name_index = self.context.name_indexes[directory]
            if sum(bool(name_index.find_path(cell)) for cell in cells) > path_count:
                return name_index
        return None

    def has_image(self, cell: str) -> bool:
        """Return whether `cell` is the path or the id of at least one existing file."""
        try:
            path = parse_image_path(cell)
            is_path = any(is_file(directory / path) for directory in self.candidate_directories)
            return is_path or self.find_name_index([path]) is not None
        except ValueError as error:
            return isinstance(error, AmbiguousIdError)

    @cached_property
    def _search_directories(self) -> list[Path]:
        """The directories to index. `train_labels.csv` tries `train/` first, since ids may repeat across splits."""
        split = find_split_in_name(self.table_path.stem)
        subdirectory_names, _ = list_children(self.search_root)
        split_names = [name for name in subdirectory_names if split and find_split_in_name(name) == split]
        return [*(self.search_root / name for name in split_names), self.search_root]


class DiskSortedRows:
    """`rows`, whose keys are image paths, sorted in a temporary SQLite database so that memory use stays constant."""

    def __init__(self, rows: Iterable[RawRecord]) -> None:
        self.database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self.database.close)
        serialized_rows = (
            (
                row.key.encode(errors="surrogatepass"),
                marshal.dumps((row.label, row.captions, dict(row.columns), row.split)),
            )
            for row in rows
        )
        try:
            with self.database:
                self.database.execute("CREATE TABLE rows (path BLOB, fields BLOB)")
                self.row_count = self.database.executemany("INSERT INTO rows VALUES (?, ?)", serialized_rows).rowcount
                self.database.execute("CREATE INDEX by_path ON rows (path)")
        except sqlite3.OperationalError as error:
            raise UserError(
                f"Cannot sort the list of images: {error}. Set TMPDIR to a disk with free space."
            ) from error

    def iterate_paths(self) -> Iterator[str]:
        for (encoded_path,) in self.database.execute("SELECT DISTINCT path FROM rows ORDER BY path"):
            yield encoded_path.decode(errors="surrogatepass")

    def iterate_merged_records(
        self, image_directory: Path, source_path: Path, directory_splits: Mapping[str, DirectorySplit]
    ) -> Iterator[RawRecord]:
        """Yield one record for each image below `image_directory` and each of its splits, in path order.

        Captions keep the order of their rows, and columns come from the first row. An image with rows in two splits
        is in both, and the bank then excludes it from training. `directory_splits` applies where no row names a split.
        """
        cursor = self.database.execute("SELECT path, fields FROM rows ORDER BY path, rowid")
        for encoded_path, group in groupby(cursor, itemgetter(0)):
            path = encoded_path.decode(errors="surrogatepass")
            rows = [RawRecord(path, b"", *marshal.loads(fields)) for _, fields in islice(group, MAX_ROWS_PER_IMAGE + 1)]
            if len(rows) > MAX_ROWS_PER_IMAGE:
                raise UserError(
                    f"{source_path} has over {MAX_ROWS_PER_IMAGE:,} rows for {path!r}. Check --image-column."
                )
            labels = {row.label for row in rows if row.label is not None}
            if len(labels) > 1:
                labels.discard(UNLABELED)
            if len(labels) > 1:
                raise UserError(
                    f"{source_path} gives {path!r} the labels {sorted(labels)[:5]}. Keep one label an image or, to "
                    "ignore the labels, pass --label-column none."
                )
            default_split = directory_splits[posixpath.dirname(path)].split if directory_splits else ""
            for split in sorted({row.split for row in rows} - {""}) or [default_split]:
                split_rows = [row for row in rows if row.split in ("", split)]
                yield RawRecord(
                    key=to_valid_utf8(path),
                    image=image_directory / path,
                    label=next(iter(labels), None),
                    captions=tuple(caption for row in split_rows for caption in row.captions),
                    columns=split_rows[0].columns,
                    split=split,
                    other_rows=tuple(row.columns for row in split_rows[1:] if row.columns),
                )


def list_image_files(
    source_path: Path,
    rows: Iterable[RawRecord],
    directories: Sequence[Path],
    context: ScanContext,
    split_by_directory: bool = False,
) -> SplitListings:
    """Merge `rows` by key, which is a path relative to whichever of `directories` holds the most of the images.

    With `split_by_directory`, paths such as `train/a.jpg` and `test/b.jpg` define splits.
    """
    resolver = UnicodePathResolver(directories)
    sorted_rows = DiskSortedRows(
        row if row.key.isascii() else row._replace(key=resolver.resolve_path(row.key)) for row in rows
    )
    if list(directories) == [source_path]:
        image_directory = source_path
    else:
        sample_paths = list(islice(sorted_rows.iterate_paths(), 0, None, sorted_rows.row_count // PROBE_FILE_COUNT + 1))
        image_directory = select_image_directory(source_path, directories, sample_paths)
    directory_splits: dict[str, DirectorySplit] = {}
    if split_by_directory and not context.split_column:
        relative_directories = set(map(posixpath.dirname, sorted_rows.iterate_paths()))
        directory_splits = assign_splits_by_directory(source_path, relative_directories)

    def read_records(_load_images: bool) -> Iterator[RawRecord]:
        return sorted_rows.iterate_merged_records(image_directory, source_path, directory_splits)

    return scan_shards(source_path, [read_records], context)


def resolve_images_option(images: Any, table_directory: Path) -> Path | None:
    """Resolve `images`, the value of --images, against the working directory or else against `table_directory`."""
    if not images:
        return None
    directory = to_absolute_path(images)
    if directory.is_dir():
        return directory
    if "://" not in str(images) and (table_directory / images).is_dir():
        return table_directory / images
    raise UserError(f"--images is {directory}, which is not a directory. Correct it, or leave it out.")


def get_image_directories(options: SourceOptions, default_directories: Sequence[Path]) -> Sequence[Path]:
    """Return the directory of `options.images` if that is set, and otherwise `default_directories`."""
    directory = resolve_images_option(options.images, default_directories[0])
    return [directory] if directory else default_directories


def select_image_directory(source_path: Path, directories: Sequence[Path], sample_paths: Sequence[str]) -> Path:
    """Return the one of `directories` in which most of `sample_paths` exist. Raises UserError if none exists."""
    file_counts = {directory: sum(is_file(directory / path) for path in sample_paths) for directory in directories}
    best_directory = max(file_counts, key=file_counts.__getitem__)
    if sample_paths and not file_counts[best_directory]:
        path = sample_paths[0]
        advice = _format_missing_image_advice(source_path, directories, path)
        raise UserError(f"The images in {source_path} were not found: there is no {directories[0] / path}. {advice}")
    return best_directory


def _format_missing_image_advice(source_path: Path, directories: Sequence[Path], path: str) -> str:
    """Suggest a fix for `path`, which is in none of `directories`, after searching for a file with the same stem."""
    stem = to_nfc(_strip_image_extension(posixpath.basename(path)))
    for directory in dict.fromkeys((directories[0], source_path.parent)):
        matches = ImageNameIndex(directory).paths_by_key.get(stem) if directory.is_dir() else None
        if not matches:
            continue
        existing_path = str(directory / matches[0])
        comparable_path = existing_path if is_image_name(path) else _strip_image_extension(existing_path)
        if comparable_path.endswith(f"/{path}"):
            return f"Pass --images {shlex.quote(comparable_path.removesuffix(f'/{path}'))}"
        return f"There is {existing_path}, so correct the table's paths, or keep only the files' names."
    if not is_image_name(path):
        return "Check that --image-column names the right column, and where the images are."
    if len(directories) == 1:
        return "Check that the images are in that directory, and that the table's column names them."
    return "Pass --images with the directory that holds them."


def _strip_image_extension(path: str) -> str:
    return path.rpartition(".")[0] if is_image_name(path) else path


def _get_last_two_components(path: str) -> str:
    return "/".join(path.split("/")[-2:])
