"""Sidecar files, such as `a.txt`, `a.cls` and `a.json` beside `a.jpg`, in a directory or a WebDataset shard."""

import json
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from loopclip.bank.sources.cell_values import NO_COLUMN
from loopclip.bank.sources.columns import ColumnRoles, find_caption_columns, find_columns, normalize_column_name
from loopclip.bank.sources.filesystem import SHARD_SUFFIXES, TABLE_SUFFIXES, to_nfc
from loopclip.bank.sources.records import RawRecord, ScanContext

CAPTION_EXTENSIONS = ("txt", "caption", "captions", "text", "cap")
LABEL_EXTENSIONS = ("cls", "label", "class")
NON_CAPTION_EXTENSIONS = ("json", "xml", "npy", "npz", "pt", "pth", "mat")
DEFAULT_JSON_KEYS = ("caption", "captions", "text", "label", "split")
_COMPOUND_CAPTION_EXTENSION = re.compile(r"(captions?|outputs?|text|alt|description)[-_]?\d*\.txt")
_CLASS_LIST_NAME = re.compile(r"(classes|class_?names|labels|categories)\.txt", re.IGNORECASE)
_YOLO_BOX = re.compile(r"\d+(\s+[\d.e-]+){4,}")  # YOLO stores bounding boxes in `a.txt`
_DOCUMENTATION_NAME = re.compile(
    r"readme|licen[cs]e|copying|citation|thumbs\.db|desktop\.ini|_stats\.json", re.IGNORECASE
)

Sidecars = Mapping[str, str]  # file names, keyed by extension


def is_documentation_file(name: str) -> bool:
    """Return whether `name` is a README, license or similar file, which is ignored without a warning."""
    return bool(_DOCUMENTATION_NAME.search(name.rpartition("/")[2]))


def split_sample_key(name: str) -> tuple[str, str]:
    """Split `name` at the first dot of its base name, as WebDataset does, into a key and a lower-case extension."""
    directory, slash, base_name = name.rpartition("/")
    key, _, extension = base_name.partition(".")
    return directory + slash + key, extension.lower()


def match_sidecars(image_names: Collection[str], other_names: Iterable[str]) -> Callable[[str], Sidecars]:
    """Return a function that maps one of `image_names` to its sidecars among `other_names`.

    `a.b.jpg` gets `a.b.txt` and `a.b.jpg.txt`, and any `a.*` that does not belong to another image.
    """
    image_stems = {stem for name in map(to_nfc, image_names) for stem in (name, name.rpartition(".")[0])}
    by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    by_sample_key: dict[str, dict[str, str]] = defaultdict(dict)
    for name in other_names:
        stem, _, last_extension = to_nfc(name).rpartition(".")
        key, extension = split_sample_key(to_nfc(name))
        if stem in image_stems and stem != key:
            by_stem[stem][last_extension.lower()] = name
        else:
            by_sample_key[key][extension] = name

    def get_sidecars(image_name: str) -> Sidecars:
        image_name = to_nfc(image_name)
        shared_sidecars = by_sample_key.get(split_sample_key(image_name)[0], {})
        return shared_sidecars | by_stem.get(image_name, {}) | by_stem.get(image_name.rpartition(".")[0], {})

    return get_sidecars


class SidecarReader:
    """Builds records from sidecar files, and counts the files that it does not read.

    With `one_caption_per_line`, each line of a caption file is a caption. With `is_shard`, all keys of a `.json`
    sidecar are read, and those without a role become columns.
    """

    def __init__(self, context: ScanContext, one_caption_per_line: bool, is_shard: bool) -> None:
        self.context = context
        self.one_caption_per_line = one_caption_per_line
        self.is_shard = is_shard
        self.used_names: set[str] = set()
        self.found_roles: set[str] = set()
        # Both are keyed by extension, and by whether the file belongs to an image.
        self.unread_counts = Counter[tuple[str, bool]]()
        self.unread_examples: dict[tuple[str, bool], str] = {}

    def build_record(self, key: str, sidecars: Sidecars, read_text: Callable[[str], str]) -> RawRecord:
        """Build the record `key` from `sidecars`, whose contents `read_text` returns by name. Raises ValueError.

        Caption and label files take precedence over the keys of the `.json`, unless an option names a key.
        """

        def read_sidecar(extension: str) -> str:
            self.used_names.add(sidecars[extension])
            return read_text(sidecars[extension])

        context = self.context
        caption_extensions = _find_caption_extensions(sidecars, context.caption_column)
        label_extensions = _find_extensions(sidecars, context.label_column, LABEL_EXTENSIONS)
        row: dict[str, Any] = {}
        if "json" in sidecars:
            if self.is_shard:
                document = json.loads(read_sidecar("json") or "{}")
                row = document if isinstance(document, dict) else {}
            elif not caption_extensions or context.label_column:
                row = self._read_known_json_keys(sidecars["json"], read_text)
            else:
                self.used_names.add(sidecars["json"])
        caption_columns = find_caption_columns(row, context.caption_column)
        label_column = next(iter(find_columns("label", row, context.label_column)), None)
        split_column = next(iter(find_columns("split", row, context.split_column)), None)
        if caption_extensions:
            captions = [read_sidecar(extension) for extension in caption_extensions]
            if self.one_caption_per_line:
                captions = [line for text in captions for line in text.splitlines()]
            caption_columns = ("caption",)
            row["caption"] = [caption for caption in captions if not _YOLO_BOX.fullmatch(caption.strip())]
        if label_extensions:
            label_column = "label"
            row["label"] = read_sidecar(label_extensions[0])
        if caption_columns:
            self.found_roles.add("caption")
        if label_column:
            self.found_roles.add("label")
        roles = ColumnRoles(captions=caption_columns, label=label_column, split=split_column)
        record = roles.build_record(key, b"", row)
        return record if self.is_shard else record._replace(columns={})

    def count_unread_files(self, names: Iterable[str], sidecar_names: Collection[str], prefix: str = "") -> None:
        """Count those of `names` that were not read. Call this after each directory or shard.

        `sidecar_names` are the names that belong to an image, and `prefix` is the directory's relative path.
        """
        for name in names:
            if name not in self.used_names and not is_documentation_file(name):
                is_sidecar = name in sidecar_names
                extension = split_sample_key(name)[1] if is_sidecar else name.rpartition(".")[2].lower()
                self.unread_counts[extension, is_sidecar] += 1
                self.unread_examples.setdefault((extension, is_sidecar), prefix + name)
        self.used_names.clear()

    def report_unread_files(self, source_path: Path) -> None:
        """Report the five most common kinds of unread file in `source_path`, with any option that would read them."""
        for (extension, is_sidecar), file_count in self.unread_counts.most_common(5):
            example = self.unread_examples[extension, is_sidecar]
            description = f"{file_count:,} files such as {example} are" if file_count > 1 else f"{example} is"
            message = f"{source_path}: {description} not read."
            if is_sidecar and extension.rpartition(".")[2] not in NON_CAPTION_EXTENSIONS:
                message += f" If such files hold captions, pass --caption-column {shlex.quote(extension)}"
            elif not self.is_shard and _CLASS_LIST_NAME.fullmatch(example):
                message += f" If it names the classes, pass --class-names {shlex.quote(f'{source_path}/{example}')}"
            elif extension in CAPTION_EXTENSIONS and "caption" in self.found_roles:
                message += " A caption file needs the name of its image."
            elif f".{extension}" in (*SHARD_SUFFIXES, *TABLE_SUFFIXES):
                message += " Unpack the shard to use it." if self.is_shard else " To read such a file, pass its path."
            self.context.report_unused(message)

    def _read_known_json_keys(self, name: str, read_text: Callable[[str], str]) -> dict[str, Any]:
        """Read only the default and the requested keys of the file `name`.

        Many programs write a `.json` beside a photograph, in which a key such as `title` is only the file name.
        """
        requested_keys = (self.context.caption_column, self.context.label_column, self.context.split_column)
        known_keys = {*DEFAULT_JSON_KEYS, *(normalize_column_name(key) for key in requested_keys if key)}
        try:
            document = json.loads(read_text(name))
            row = {key: cell for key, cell in document.items() if normalize_column_name(key) in known_keys}
        except (ValueError, RecursionError, AttributeError, OSError):  # the file is reported as unread
            return {}
        if row:
            self.used_names.add(name)
        return row


def _find_extensions(sidecars: Sidecars, requested: str | None, default_extensions: tuple[str, ...]) -> list[str]:
    """Return the extensions in `sidecars` that match `requested`, a column option, or else `default_extensions`."""
    if requested == NO_COLUMN:
        return []
    extensions = (requested.lower().lstrip("."),) if requested else default_extensions
    return [extension for extension in extensions if extension in sidecars]


def _find_caption_extensions(sidecars: Sidecars, requested: str | None) -> list[str]:
    extensions = _find_extensions(sidecars, requested, CAPTION_EXTENSIONS)
    if extensions or requested:
        return extensions
    return [extension for extension in sidecars if _COMPOUND_CAPTION_EXTENSION.fullmatch(extension)]
