"""File names, paths and line-by-line reading of text files, on a local disk or at a URL."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from loopclip.bank import remote
from loopclip.bank.images import IMAGE_SUFFIXES, is_local_path
from loopclip.runtime.errors import UserError, import_extra
from loopclip.runtime.workspace import PathLike

MAX_LINE_LENGTH = 1_000_000  # characters
COLUMNAR_SUFFIXES = (".parquet", ".arrow")
SHARD_SUFFIXES = (".tar", *COLUMNAR_SUFFIXES)
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", *COLUMNAR_SUFFIXES)
POSSIBLE_TABLE_SUFFIXES = (*TABLE_SUFFIXES, ".txt", ".token", ".json")
_SPLIT_BY_ALIAS = {
    **dict.fromkeys(("train", "training", "restval", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}


def to_absolute_path(spec: PathLike) -> Path:
    """Convert `spec` to an absolute path. A URL becomes an fsspec path with the same interface."""
    if "://" in str(spec):
        return import_extra("upath", "remote").UPath(str(spec).rstrip("/"))
    # Symlinks stay unresolved: source names come from the path, and a Hub cache links to files named by hash.
    return Path(os.path.normpath(Path.cwd() / os.path.expanduser(spec)))  # noqa: PTH111


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loopclip"


def find_common_directory(paths: Sequence[Path]) -> Path:
    """Return the deepest directory that contains all the files in `paths`."""
    directories = {path.parent for path in paths}
    return next(ancestor for ancestor in paths[0].parents if all(path.is_relative_to(ancestor) for path in directories))


def to_nfc(name: str) -> str:
    """Normalize `name` to Unicode NFC. macOS decomposes the accents in file names."""
    return unicodedata.normalize("NFC", name)


def normalize_split_name(name: str) -> str | None:
    """Return "train", "val" or "test" if `name` is one of its aliases, such as `Valid`."""
    return _SPLIT_BY_ALIAS.get(name.lower())


def is_hidden_or_system_file(name: str) -> bool:
    """Return whether `name` is a dotfile, or a metadata directory of macOS or Synology."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_file(path: Path) -> bool:
    """Return whether `path` is a file. A busy server gives True, so that reading the file reports the status."""
    try:
        return path.is_file() if is_local_path(path) else remote.get_file_info(path).kind == "file"
    except remote.HttpStatusError as error:
        return error.is_busy
    except OSError:  # a caption that is probed as a path can exceed the file name limit
        return False


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert an I/O or decoding error into a UserError that names `path`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').") from error
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. Check the path and its permissions."
        ) from error


def iterate_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the 1-based number and the text of each line of `path`, without the line terminator."""
    with wrap_read_errors(path), path.open(encoding="utf-8-sig") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > MAX_LINE_LENGTH:
                raise UserError(
                    f"{path}, line {line_number} is over {MAX_LINE_LENGTH:,} characters. Put one row on each line."
                )
            yield line_number, line.removesuffix("\n")


def iterate_nonempty_lines(path: Path) -> Iterator[str]:
    """Yield each line of `path` that is not blank, without surrounding whitespace."""
    return filter(None, (line.strip() for _, line in iterate_numbered_lines(path)))


def read_nonempty_lines(path: Path) -> tuple[str, ...]:
    return tuple(iterate_nonempty_lines(path))
