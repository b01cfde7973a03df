"""Listing and traversal of directories, on a local disk or at a URL."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from loopclip.bank import remote
from loopclip.bank.images import is_local_path
from loopclip.bank.sources.filesystem import (
    SHARD_SUFFIXES,
    is_hidden_or_system_file,
    is_image_name,
    to_nfc,
    wrap_read_errors,
)
from loopclip.bank.sources.mask_directories import find_mask_directories
from loopclip.runtime.errors import UserError

MAX_SEARCH_DEPTH = 4


def list_children(directory: Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of the subdirectories and of the files in `directory`, without hidden or system files."""
    subdirectory_names: list[str] = []
    file_names: list[str] = []
    scan_directory = _scan_local_directory if is_local_path(directory) else _scan_remote_directory
    with wrap_read_errors(directory):
        for name, is_directory in scan_directory(directory):
            if not is_hidden_or_system_file(name):
                (subdirectory_names if is_directory else file_names).append(name)
    return sorted(subdirectory_names), sorted(file_names)


def walk_directory(
    directory: Path, ancestors: tuple[Path, ...] = (), mask_directories: list[Path] | None = None
) -> Iterator[tuple[str, list[str]]]:
    """Yield the relative path and the file names of `directory` and of each directory below it.

    A relative path is empty or ends in a slash. Symlinks are followed unless they lead to one of `ancestors`.
    Directories of segmentation masks are not entered, and are appended to `mask_directories`.
    """
    resolved_path = directory.resolve()
    if resolved_path in ancestors:
        return
    subdirectory_names, file_names = list_children(directory)
    yield "", file_names
    mask_names = _find_mask_names(directory, subdirectory_names)
    if mask_directories is not None:
        mask_directories += [directory / name for name in sorted(mask_names)]
    for name in subdirectory_names:
        if name not in mask_names:
            for prefix, nested_names in walk_directory(directory / name, (*ancestors, resolved_path), mask_directories):
                yield f"{name}/{prefix}", nested_names


def search_directory(directory: Path, max_depth: int = MAX_SEARCH_DEPTH) -> Iterator[tuple[str, list[str]]]:
    """Traverse `directory` as `walk_directory` does, but stop at `max_depth` and skip unreadable directories.

    This is for a directory that may hold much unrelated data.
    """
    if is_local_path(directory) and not os.access(directory, os.R_OK | os.X_OK):
        return
    subdirectory_names, file_names = list_children(directory)
    yield "", file_names
    if max_depth == 0:
        return
    for name in sorted(set(subdirectory_names) - _find_mask_names(directory, subdirectory_names)):
        for prefix, nested_names in search_directory(directory / name, max_depth - 1):
            yield f"{name}/{prefix}", nested_names


def iterate_image_names(directory: Path) -> Iterator[str]:
    """Yield the file name of each image below `directory`."""
    return (name for _, file_names in walk_directory(directory) for name in file_names if is_image_name(name))


def has_images(directory: Path) -> bool:
    return any(iterate_image_names(directory))


def has_images_or_shards(directory: Path) -> bool:
    names = (name for _, file_names in walk_directory(directory) for name in file_names)
    return any(is_image_name(name) or name.lower().endswith(SHARD_SUFFIXES) for name in names)


def _find_mask_names(directory: Path, subdirectory_names: list[str]) -> set[str]:
    return find_mask_directories(subdirectory_names, lambda name: iterate_image_names(directory / name))


def _scan_local_directory(directory: Path) -> Iterator[tuple[str, bool]]:
    """Yield the name of each child of `directory`, and whether it is a directory."""
    for child in os.scandir(directory):
        if not child.is_symlink():
            yield child.name, child.is_dir()
        elif not os.path.isdir(child):  # noqa: PTH112 - False for every dangling or circular symlink
            yield child.name, False
        # A symlink to an ancestor would include the other splits.
        elif not directory.resolve().is_relative_to(Path(child).resolve()):
            yield child.name, True


def _scan_remote_directory(directory: Path) -> Iterator[tuple[str, bool]]:
    return ((name, info.kind == "directory") for name, info in remote.list_directory(directory).items())


class UnicodePathResolver:
    """Matches relative paths to files below `base_directories` whose names have another Unicode normalization form.

    This happens after a copy from macOS. A directory is listed only if a name in it could have several forms.
    """

    def __init__(self, base_directories: Sequence[Path]) -> None:
        self.base_directories = base_directories
        self._names_by_directory: dict[tuple[Path, str], dict[str, str]] = {}

    def resolve_path(self, path: str) -> str:
        """Return `path` as the file system spells it, or unchanged if no file matches."""
        if _has_one_unicode_form(path):
            return path
        return next(filter(None, (self._find_path(directory, path) for directory in self.base_directories)), path)

    def _find_path(self, base_directory: Path, path: str) -> str | None:
        prefix = ""
        for component in path.split("/"):
            stored_name: str | None = component
            if not _has_one_unicode_form(component):
                names = self._list_names(base_directory, prefix)
                stored_name = names.get(component) or names.get(to_nfc(component))
            if stored_name is None:
                return None
            prefix += f"{stored_name}/"
        return prefix.removesuffix("/")

    def _list_names(self, base_directory: Path, prefix: str) -> dict[str, str]:
        """Return the non-ASCII names in `base_directory / prefix`, keyed by NFC form and, with priority, by name."""
        key = (base_directory, prefix)
        if key not in self._names_by_directory:
            try:
                subdirectory_names, file_names = list_children(base_directory / prefix)
                names = [name for name in (*subdirectory_names, *file_names) if not name.isascii()]
            except UserError:  # the directory is missing or unreadable
                names = []
            self._names_by_directory[key] = {to_nfc(name): name for name in names} | {name: name for name in names}
        return self._names_by_directory[key]


def _has_one_unicode_form(text: str) -> bool:
    return unicodedata.is_normalized("NFD", text) and unicodedata.is_normalized("NFC", text)
