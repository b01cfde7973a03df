"""Matching of a source's labels to a list of class names. An ambiguous match is an error."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from loopclip.bank.sources.cell_values import parse_label
from loopclip.bank.sources.csv_reader import split_cells
from loopclip.runtime.errors import UserError

HEADER_NAMES = ("name", "names", "class", "classes", "class name", "class names", "label", "labels", "category")
MAX_LOGGED_PAIR_COUNT = 24
# Not + - # or brackets, which distinguish C++ from C and the grade A- from A.
TRAILING_PUNCTUATION = ".,;:!?\u3001\u3002 "
PAIR_FORMATS = (*product("\t,;|:=", (0, 1)), (" ", 0))  # a delimiter, and the index of the label's cell


class LabelMapping(NamedTuple):
    names: Sequence[str]
    index_by_label: dict[str, int]  # indices into `names`, keyed by the label as the source wrote it


def fold_label(label: str) -> str:
    """Return a key for `label` that ignores letter case, spacing, Unicode form and trailing punctuation."""
    normalized = " ".join(unicodedata.normalize("NFKC", label).lower().replace("_", " ").split())
    return normalized.rstrip(TRAILING_PUNCTUATION) or normalized


def are_integers(labels: Sequence[str]) -> bool:
    return all(re.fullmatch(r"-?\d{1,18}", label) for label in labels)


def sort_labels(labels: Sequence[str]) -> list[str]:
    """Sort `labels` in natural order: 2 comes before 10, and class2 before class10."""
    if are_integers(labels):
        return sorted(sorted(labels), key=int)
    return sorted(sorted(labels), key=lambda label: re.sub(r"\d+", lambda digits: digits[0].zfill(20), label))


def map_labels_by_rank(labels: Sequence[str], names: Sequence[str]) -> LabelMapping:
    """Map `labels[i]` to `names[i]`."""
    return LabelMapping(names, {label: index for index, label in enumerate(labels)})


def match_names(source_path: Path, labels: Sequence[str], names: Sequence[str], is_zero_based: bool) -> LabelMapping:
    """Match the sorted `labels` to `names`: by spelling, by label-name pairs, as indices, or else by rank.

    Set `is_zero_based` if the format declares that integer labels index `names` from 0.
    """
    index_by_name = {fold_label(name): index for index, name in enumerate(names)}
    has_integer_labels = are_integers(labels)
    if not has_integer_labels and all(fold_label(label) in index_by_name for label in labels):
        return LabelMapping(names, {label: index_by_name[fold_label(label)] for label in labels})
    if not is_zero_based:
        mapping = _parse_label_name_pairs(source_path, labels, names)
        if mapping:
            return mapping
        if fold_label(names[0]) in HEADER_NAMES and len(names) > len(labels):
            raise UserError(f"--class-names starts with {names[0]!r}, which looks like a heading. Remove that line.")

    def make_error(cause: str) -> UserError:
        return UserError(
            f"{source_path} has {len(labels):,} labels, from {labels[0]!r} to {labels[-1]!r}, which {cause}. Give "
            f"--class-names a line for each label, with the label and then its name, as in '{labels[0]},NAME'."
        )

    if has_integer_labels:
        min_label = int(labels[0])
        max_label = int(labels[-1])
        if min_label >= 0 and max_label < len(names):
            if min_label > 0 and not is_zero_based:
                raise make_error(f"could count the {len(names):,} class names from 0 or from 1")
            return LabelMapping(names, {label: int(label) for label in labels})
        if min_label > 0 and max_label == len(names):
            return LabelMapping(names, {label: int(label) - 1 for label in labels})
    if len(names) != len(labels):
        raise make_error(f"do not fit the {len(names):,} class names")
    if not has_integer_labels:
        if any(index_by_name.get(fold_label(label), index) != index for index, label in enumerate(labels)):
            missing_label = next(label for label in labels if fold_label(label) not in index_by_name)
            raise make_error(f"are among the class names in another order, except for {missing_label!r}")
        is_numbered_series = len({re.sub(r"\d+", "0", label) for label in labels}) == 1
        if not is_numbered_series and not list(labels) == sorted(labels) == sorted(labels, key=str.lower):
            raise make_error("can be sorted in more than one way")
    return map_labels_by_rank(labels, names)


def describe_mapping(mapping: LabelMapping) -> str:
    """Format `mapping` as `label = name` pairs, abbreviated if there are many."""
    pairs = [f"{label} = {mapping.names[index]}" for label, index in mapping.index_by_label.items()]
    if len(pairs) > MAX_LOGGED_PAIR_COUNT:
        pairs = [*pairs[: MAX_LOGGED_PAIR_COUNT // 2], "…", *pairs[-3:]]
    return ", ".join(pairs)


def _parse_label_name_pairs(source_path: Path, labels: Sequence[str], lines: Sequence[str]) -> LabelMapping | None:
    """Parse `lines` such as `3,cat`, `cat,3`, `n01440764 tench` or `class1: dog`, below any title or header.

    Returns None if the lines do not pair `labels` with names.
    """
    keys = list(map(_to_label_key, labels))
    has_integer_labels = are_integers(labels)
    for delimiter, label_index in PAIR_FORMATS:
        rows = list(filter(any, ([cell.strip() for cell in split_cells(line, delimiter)] for line in lines)))
        name_index = 1 - label_index
        has_extra_columns = any(any(row[2:]) for row in rows)
        if label_index and has_extra_columns:
            continue
        pairs = [
            (_to_label_key(row[label_index]), row[name_index].strip('"'))
            for row in rows
            if len(row) > 1 and row[name_index]
        ]
        name_by_key = {key: name for key, name in pairs if are_integers([key]) or not has_integer_labels}
        missing_labels = [label for label, key in zip(labels, keys, strict=True) if key not in name_by_key]
        pair_count = len(name_by_key)
        distinct_name_count = len(set(name_by_key.values()))
        # "1 euro" and "2 euro" are names, not pairs.
        if delimiter == " " and (missing_labels or pair_count < len(rows) - 1 or 2 * distinct_name_count <= pair_count):
            continue
        if not missing_labels:
            if has_extra_columns and distinct_name_count < pair_count:
                raise UserError(
                    "--class-names has several columns, and its second repeats. Keep only labels and names."
                )
            # A numbered class is included even if this source has no image of it.
            ordered_keys = sort_labels(list(name_by_key)) if has_integer_labels else keys
            index_by_key = {key: index for index, key in enumerate(ordered_keys)}
            index_by_label = {label: index_by_key[key] for label, key in zip(labels, keys, strict=True)}
            return LabelMapping([name_by_key[key] for key in ordered_keys], index_by_label)
        if len(missing_labels) < len(labels) and 2 * pair_count > len(rows):
            raise UserError(
                f"{source_path} has the label {missing_labels[0]!r}, but --class-names, which pairs labels with names, "
                f"does not. Add a line such as '{missing_labels[0]}{delimiter}NAME'."
            )
    return None


def _to_label_key(cell: str) -> str:
    """Return a key under which all spellings of the label in `cell` are equal, such as 007, 7 and 7.0."""
    label = parse_label(cell.strip('"')) or ""
    return str(int(label)) if are_integers([label]) else fold_label(label)
