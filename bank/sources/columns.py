"""Assignment of the image, caption, label and split roles to the columns of a table."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from loopclip.bank.sources.cell_values import NO_COLUMN, Row, parse_boolean, parse_captions, parse_label, parse_split
from loopclip.bank.sources.image_paths import is_image_cell
from loopclip.bank.sources.records import EmptySourceError, RawRecord, ScanContext, SourceOptions, to_scalar
from loopclip.bank.sources.split_names import parse_split_name, split_into_words
from loopclip.runtime.errors import UserError

SAMPLE_ROW_COUNT = 1_000
MIN_ONE_HOT_FRACTION = 0.9
MAX_LABEL_WORD_COUNT = 4
# For each role, in order of preference, as `normalize_column_name` returns them.
DEFAULT_COLUMN_NAMES = {
    "image": (
        *("image", "img", "filepath", "filename", "imagepath", "imgpath", "imagefile", "imagename"),
        *("path", "file", "jpg", "png", "webp"),
    ),
    "caption": (
        *("caption", "captions", "text", "txt", "title", "sentence", "sentences", "description", "comment"),
        *("conversations", "messages"),
    ),
    "label": ("label", "finelabel", "class", "classname", "cls"),
    "split": ("split",),
}
ID_COLUMN_NAMES = ("imageid", "imgid", "photoid", "id", "key", "name")
# Columns that identify an item in the user's own database, in order of preference.
ITEM_ID_COLUMN_NAMES = ("imageid", "imgid", "photoid", "id", "sku", "productid", "itemid", "uid", "uuid")
SPLIT_COLUMN_WORDS = {"split", "set", "subset", "dataset", "partition", "usage", "phase"}
# For each boolean column, the splits for False and for True.
BOOLEAN_SPLIT_COLUMNS = {
    "istrain": ("test", "train"),
    "istrainingimage": ("test", "train"),
    "istest": ("train", "test"),
}
ROLE_BY_FILENAME_WORD = {
    **dict.fromkeys(("label", "labels", "class", "classes"), "label"),
    **dict.fromkeys(("caption", "captions", "token"), "caption"),
}


@dataclass(frozen=True)
class ColumnRoles:
    """The names of the columns that have each role."""

    image: str = ""
    captions: tuple[str, ...] = ()
    label: str | None = None
    one_hot: tuple[str, ...] = ()
    split: str | None = None
    notices: tuple[str, ...] = ()  # messages about choices that the user may want to override
    suggested_option: str | None = None  # the option that would read a column, if none gives captions or labels

    def build_record(self, key: str, image: Path | bytes, row: Row) -> RawRecord:
        """Build a record from `key`, `image` and `row`. Raises ValueError if a cell is invalid for its role."""
        role_columns = (self.image, self.label, *self.captions, *self.one_hot)
        return RawRecord(
            key=key,
            image=image,
            label=self._parse_row_label(row),
            captions=tuple(caption for name in self.captions for caption in parse_captions(row.get(name))),
            columns={name: to_scalar(value) for name, value in row.items() if name and name not in role_columns},
            split=self._parse_row_split(row),
        )

    def report_unused_column(self, table_path: Path, context: ScanContext) -> None:
        """Report `suggested_option`, if there is one, for the table at `table_path`."""
        if self.suggested_option:
            context.report_unused(
                f"{table_path} gives no captions or labels. To read a column, pass {self.suggested_option}"
            )

    def _parse_row_label(self, row: Row) -> str | None:
        if self.label:
            return parse_label(row.get(self.label))
        for name in self.one_hot:
            if row.get(name) not in (None, "") and parse_boolean(row[name]) is None:
                raise ValueError(f"{name} is {row[name]!r}, not 0 or 1. Correct it, or pass --label-column {NO_COLUMN}")
        true_columns = [name for name in self.one_hot if parse_boolean(row.get(name))]
        if len(true_columns) > 1:
            raise ValueError(
                f"both {true_columns[0]} and {true_columns[1]} are set. Keep one, or pass --label-column {NO_COLUMN}"
            )
        return parse_label(true_columns[0]) if true_columns else None

    def _parse_row_split(self, row: Row) -> str:
        if not self.split:
            return ""
        cell = row.get(self.split)
        splits = BOOLEAN_SPLIT_COLUMNS.get(normalize_column_name(self.split))
        value = parse_boolean(cell) if splits else None
        return splits[value] if splits and value is not None else parse_split(cell)


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, without whitespace, underscores or hyphens."""
    return re.sub(r"[\s_-]", "", name.lower())


def get_requested_columns(options: SourceOptions) -> dict[str, str | None]:
    """Map each role to the column that `options` names for it."""
    return {
        "image": options.image_column,
        "caption": options.caption_column,
        "label": options.label_column,
        "split": options.split_column,
    }


def find_columns(role: str, names: Iterable[str], requested_name: str | None) -> list[str]:
    """Return those of `names` that match `requested_name`, or else the default names of `role`, best first."""
    names = list(names)
    if requested_name in names:
        return [requested_name]
    target_names = (normalize_column_name(requested_name),) if requested_name else DEFAULT_COLUMN_NAMES[role]
    matches = [name for name in names if normalize_column_name(name) in target_names]
    return sorted(matches, key=lambda name: target_names.index(normalize_column_name(name)))


def find_caption_columns(names: Iterable[str], requested_name: str | None) -> tuple[str, ...]:
    """Return the best caption column in `names` with its numbered variants, such as `caption_0` to `caption_4`."""
    stems = {name: normalize_column_name(name).rstrip("0123456789") for name in names}
    exact_matches = find_columns("caption", stems, requested_name) if requested_name else []
    if exact_matches:
        return (exact_matches[0],)
    best_stems = find_columns("caption", stems.values(), requested_name)[:1]
    return tuple(name for name, stem in stems.items() if stem in best_stems)


def find_filename_roles(table_path: Path) -> list[str]:
    """Return the distinct roles that the name of `table_path` implies, such as "label" for `train_labels.csv`."""
    roles = map(ROLE_BY_FILENAME_WORD.get, split_into_words(table_path.stem))
    return list(dict.fromkeys(filter(None, roles)))


def assign_roles(
    table_path: Path,
    names: Sequence[str],
    sample_rows: Sequence[Row],
    context: ScanContext,
    has_image: Callable[[str], bool],
) -> ColumnRoles:
    """Assign roles to the columns `names`, by name or else by their cells in `sample_rows`, the table's first rows.

    `has_image` returns whether a cell is the path or the id of an existing image.
    """
    columns_by_role, notices = _match_columns_by_name(table_path, names, context)
    matched_names = {name for columns in columns_by_role.values() for name in columns}
    cells = {name: [row[name] for row in sample_rows if row.get(name) not in (None, "")] for name in names}
    unassigned = {name: cells[name] for name in names if cells[name] and name not in matched_names}
    image = columns_by_role["image"][0] if columns_by_role["image"] else _infer_image_column(unassigned, has_image)
    if image is None and not sample_rows:
        raise EmptySourceError(f"{table_path} holds no images: it has a header and no rows.")
    if image is None:
        raise UserError(
            f"{table_path} has no image column: none of {_format_column_names(names)} names an image below its "
            "directory or --images. Check where the images are, or name the column with --image-column."
        )
    if unassigned.pop(image, None):
        notices.append(f"{table_path}: the image is {image!r}. See --image-column.")
    split = next(
        (name for name in columns_by_role["split"] if cells[name] or len(sample_rows) == SAMPLE_ROW_COUNT), None
    )
    if not split and not context.split_column:
        split = next((name for name in unassigned if _is_split_column(name, unassigned[name])), None)
    unassigned.pop(split or "", None)
    roles = ColumnRoles(
        image=image,
        captions=tuple(columns_by_role["caption"]),
        label=next(iter(columns_by_role["label"]), None),
        split=split,
        notices=tuple(notices),
    )
    if not roles.label and not context.label_column:
        roles = _infer_label_columns(roles, unassigned, sample_rows)
    has_annotations = roles.captions or roles.label or roles.one_hot
    if unassigned and not (has_annotations or context.caption_column or context.label_column):
        roles = _assign_remaining_column(table_path, roles, unassigned)
    return roles


def infer_role(cells: Sequence[Any]) -> str:
    """Return "label" if `cells` are numbers, WordNet ids, or short texts that repeat, and otherwise "caption"."""
    texts = [str(cell) for cell in cells]
    if all(re.fullmatch(r"-?\d+(\.0)?|n\d{8}", text) for text in texts):
        return "label"
    max_word_count = max(len(text.split()) for text in texts)
    distinct_count = len(set(texts))
    has_repeats = distinct_count < len(texts) if max_word_count == 1 else 2 * distinct_count <= len(texts)
    return "label" if has_repeats and max_word_count <= MAX_LABEL_WORD_COUNT else "caption"


def _match_columns_by_name(
    table_path: Path, names: Sequence[str], context: ScanContext
) -> tuple[dict[str, Sequence[str]], list[str]]:
    """Return the columns in `names` that match each role, and a notice for each role that had another candidate."""
    requested_columns = get_requested_columns(context)
    columns_by_role: dict[str, Sequence[str]] = {}
    notices = []
    for role, requested_name in requested_columns.items():
        available_names = [name for name in names if requested_name or name not in requested_columns.values()]
        candidates = find_columns(role, available_names, requested_name)
        columns = find_caption_columns(available_names, requested_name) if role == "caption" else candidates[:1]
        is_required = role == "image" or not (requested_name == NO_COLUMN or context.allow_missing_columns)
        if requested_name and not columns and is_required:
            raise UserError(
                f"{table_path} has no column {requested_name!r}. Its columns are {_format_column_names(names)}. "
                f"Correct --{role}-column. It applies to every source of a command, so add a source that needs another "
                "value with `bank add`."
            )
        alternatives = [name for name in candidates if name not in columns]
        if alternatives:
            notices.append(f"{table_path}: the {role} is {columns[0]!r}, not {alternatives[0]!r}. See --{role}-column.")
        columns_by_role[role] = columns
    return columns_by_role, notices


def _format_column_names(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20])


def _infer_image_column(cells_by_column: Mapping[str, list], has_image: Callable[[str], bool]) -> str | None:
    """Find the image column by its cells. Any number can match a file, so an id column must be named or be first."""
    for name, cells in cells_by_column.items():
        if all(isinstance(cell, str) and (is_image_cell(cell) or "://" in cell) for cell in cells):
            return name
    candidates = [
        name for id_name in ID_COLUMN_NAMES for name in cells_by_column if normalize_column_name(name) == id_name
    ]
    candidates += list(cells_by_column)[:1]
    return next((name for name in candidates if any(has_image(str(cell)) for cell in cells_by_column[name][:20])), None)


def _is_split_column(name: str, cells: Sequence[Any]) -> bool:
    if normalize_column_name(name) in BOOLEAN_SPLIT_COLUMNS:
        return True
    # The rows may be sorted, so a column of vehicles can start with `train`.
    splits = {parse_split_name(str(cell)) for cell in cells}
    if SPLIT_COLUMN_WORDS.intersection(split_into_words(name)):
        return bool(splits - {None})
    return None not in splits and len(splits) > 1


def _infer_label_columns(roles: ColumnRoles, unassigned: Mapping[str, list], sample_rows: Sequence[Row]) -> ColumnRoles:
    """Add to `roles` a single-valued `labels` column, or else one-hot columns, from the `unassigned` columns."""
    for name in find_columns("label", unassigned, "labels"):
        if not any(isinstance(cell, list | dict) or " " in str(cell) for cell in unassigned[name]):
            return replace(roles, label=name)
    boolean_columns = tuple(name for name, cells in unassigned.items() if _is_boolean_column(cells))
    true_counts = [sum(bool(parse_boolean(row.get(name))) for name in boolean_columns) for row in sample_rows]
    if (
        len(boolean_columns) > 1
        and max(true_counts) == 1
        and sum(true_counts) >= MIN_ONE_HOT_FRACTION * len(sample_rows)
    ):
        return replace(roles, one_hot=boolean_columns)
    return roles


def _is_boolean_column(cells: Sequence[Any]) -> bool:
    """Tolerate a few invalid `cells`. Their rows raise an error later; rejecting the column would drop a class."""
    return sum(parse_boolean(cell) is not None for cell in cells) >= MIN_ONE_HOT_FRACTION * len(cells)


def _assign_remaining_column(table_path: Path, roles: ColumnRoles, unassigned: Mapping[str, list]) -> ColumnRoles:
    """Give the only `unassigned` column the role that a name like `labels.csv` implies, or else suggest an option."""
    scalar_columns = [name for name, cells in unassigned.items() if not isinstance(cells[0], list | dict | bytes)]
    if not scalar_columns:
        return roles
    name = max(scalar_columns, key=lambda name: sum(map(str.isalpha, str(unassigned[name][0]))))
    filename_roles = find_filename_roles(table_path)
    if len(unassigned) == 1 and filename_roles == ["label"]:
        return replace(roles, label=name)
    if len(unassigned) == 1 and filename_roles == ["caption"]:
        return replace(roles, captions=(name,))
    if normalize_column_name(name) in ITEM_ID_COLUMN_NAMES and len(scalar_columns) == 1:
        return roles
    return replace(roles, suggested_option=f"--{infer_role(unassigned[name])}-column {shlex.quote(name)}")
