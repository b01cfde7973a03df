"""Recognition of the train, val and test splits in the names of directories, files and table cells."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from loopclip.bank.sources.filesystem import normalize_split_name
from loopclip.runtime.errors import UserError

SPLIT_ORDER = ("", "train", "val", "test")
NO_SPLITS_FLAG = "--split-column none"
_STOP_WORDS = ("set", "data", "dataset", "split", "images", "image", "imgs", "img", "files")
_STOP_WORD_SUFFIX = re.compile(f"(?<=[a-z])({'|'.join(_STOP_WORDS)})$")


class DirectorySplit(NamedTuple):
    split: str
    class_path: str  # the directory's relative path without the component that names the split


def split_into_words(name: str) -> list[str]:
    """Return the lower-case words of `name`, as in `seg_train`, `trainLabels`, `testset` or `val2017`. Drops digits."""
    words = []
    for word in map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+", name)):
        stem = _STOP_WORD_SUFFIX.sub("", word)
        words.append(stem if normalize_split_name(stem) else word)
    return words


def find_split_in_name(name: str) -> str | None:
    """Return the last split that `name` mentions. This alone is not conclusive: `test_tube` gives "test"."""
    return next(filter(None, map(normalize_split_name, reversed(split_into_words(name)))), None)


@lru_cache(maxsize=1024)
def parse_split_name(name: str) -> str | None:
    """Return the split if `name` names a split and nothing else, as `Training set` and `val2017` do."""
    return None if _get_non_split_words(name) else find_split_in_name(name)


def find_split_directories(source_path: Path, names: Collection[str], raise_if_ambiguous: bool) -> dict[str, str]:
    """Map each of the sibling directories in `names` that is a split to its split. Return {} if they are classes.

    If they could be either and `raise_if_ambiguous` is set, raise a UserError that names `source_path`.
    """
    mentioned_splits: dict[str, str] = {}
    groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)  # seg_train and seg_test are one group
    for name in names:
        split = find_split_in_name(name)
        if split:
            mentioned_splits[name] = split
            groups[_get_non_split_words(name)][name] = split
    multi_split_groups = [group for group in groups.values() if len(set(group.values())) > 1]
    grouped_splits = {name: split for group in multi_split_groups for name, split in group.items()}
    exact_splits = groups[()]
    if 2 * len(grouped_splits) > len(names):
        # Prefer train/ and test/ to train_masks/ and test_masks/.
        return exact_splits if exact_splits in multi_split_groups else grouped_splits
    if len(names) == 1:
        return exact_splits
    # Among classes, `train`, `train_station` and `test_tube` are classes too. `test` seldom is.
    ambiguous_names = list(grouped_splits) or [name for name, split in exact_splits.items() if split != "train"]
    if not ambiguous_names and len(mentioned_splits) == len(names) and len(set(mentioned_splits.values())) > 1:
        ambiguous_names = list(mentioned_splits)
    if ambiguous_names and raise_if_ambiguous:
        raise make_ambiguous_split_error(source_path, ambiguous_names)
    return {}


def make_ambiguous_split_error(source_path: Path, directory_names: Iterable[str]) -> UserError:
    examples = " and ".join(f"{name}/" for name in sorted(directory_names)[:3])
    return UserError(
        f"{source_path} has {examples} among its directories, and it is unclear which are splits, so test images could "
        "be trained on. Pass the training images' directory as --data and the others as --eval NAME=DIRECTORY or, to "
        f"train on them all, pass {NO_SPLITS_FLAG}."
    )


def assign_splits_by_directory(source_path: Path, directories: Collection[str]) -> dict[str, DirectorySplit]:
    """Map each of `directories`, which are relative paths such as `cat/train` or `images/val`, to its split.

    Returns {} if the paths name no splits. Raises a UserError that names `source_path` if only some do.
    """
    split_by_path = _find_split_paths(source_path, directories)
    if not split_by_path:
        return {}
    assignments = {}
    for directory in directories:
        components = directory.split("/")
        prefixes = ("/".join(components[: index + 1]).removeprefix("/") for index in range(len(components)))
        splits = [split_by_path.get(prefix) for prefix in prefixes]
        if not any(splits):  # a class may have a train directory and no test directory
            splits = [parse_split_name(component) for component in components]
        for index, split in enumerate(splits):
            if split:
                assignments[directory] = DirectorySplit(split, "/".join(components[:index] + components[index + 1 :]))
                break
        else:
            raise make_ambiguous_split_error(source_path, [directory or ".", min(split_by_path)])
    return assignments


def _find_split_paths(source_path: Path, directories: Collection[str]) -> dict[str, str]:
    """Map each of `directories` and their ancestors that is a split among its siblings to that split."""
    child_names: dict[str, set[str]] = defaultdict(set)
    for directory in directories:
        components = directory.split("/")
        for index, component in enumerate(components):
            child_names["/".join(components[:index])].add(component)
    split_by_path: dict[str, str] = {}
    is_top_level = True
    for parent in sorted(child_names, key=len):
        names = child_names[parent] - {""}
        if len(names) > 1:
            splits = find_split_directories(source_path, names, raise_if_ambiguous=is_top_level)
            split_by_path |= {f"{parent}/{name}".removeprefix("/"): split for name, split in splits.items()}
            is_top_level = False
    return split_by_path


def _get_non_split_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in split_into_words(name) if not normalize_split_name(word) and word not in _STOP_WORDS)
