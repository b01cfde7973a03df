"""Writing of output files. Without `force`, a command replaces only its own unedited output.

A hidden file in the output directory lists the hash of every file that each command wrote there. It moves with the
directory. If it is lost, every file is treated as the user's.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.workspace import PathLike, fsync_path

OUTPUT_HASHES_FILENAME = ".loopclip-outputs"


def check_output_path(path: PathLike, command: str, force: bool = False) -> None:
    """Raise UserError if `command` may not replace `path`. Call it before long work; writing checks again."""
    output_path = Path(path).expanduser().resolve()
    _OutputHashes(output_path.parent, command).check_replaceable([output_path.name], force)


@contextmanager
def write_output_file(path: PathLike, command: str, force: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the filename of `path`. On success, it atomically replaces `path`."""
    check_output_path(path, command, force)
    output_path = Path(path).expanduser().resolve()
    with write_output_directory(output_path.parent, command, force) as staging_directory:
        yield staging_directory / output_path.name


@contextmanager
def write_output_directory(
    directory: PathLike, command: str, force: bool = False, delete_stale: bool = False
) -> Iterator[Path]:
    """Yield an empty staging directory. Its files then move into `directory`, unless any would replace a user's file.

    With `delete_stale`, the unedited files that `command` wrote earlier and did not write again are deleted.
    """
    output_directory = Path(directory).expanduser().resolve()
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"{output_directory} is a file, not a directory. Choose another --out.")
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".loopclip-draft-", dir=output_directory) as temporary_directory:
        staging_directory = Path(temporary_directory)
        yield staging_directory
        staged_paths = [path for path in staging_directory.rglob("*") if path.is_file()]
        names = sorted(path.relative_to(staging_directory).as_posix() for path in staged_paths)
        output_hashes = _OutputHashes(output_directory, command)
        output_hashes.check_replaceable(names, force)
        # Recorded before the move, so that a crash leaves no file without its hash.
        output_hashes.record_hashes({name: hash_file(staging_directory / name) for name in names})
        for name in names:
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            fsync_path(staging_directory / name)
            (staging_directory / name).replace(output_directory / name)
    if delete_stale:
        stale_names = sorted(filter(output_hashes.is_unedited, output_hashes.hashes.keys() - set(names)))
        for name in stale_names:
            (output_directory / name).unlink()
        if stale_names:
            log_info(
                f"Deleted from {output_directory}, with the earlier {command} that this one replaces: "
                f"{', '.join(stale_names)}."
            )
    fsync_path(output_directory)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _OutputHashes:
    """The hashes of all files that `command` has written into `directory`, by relative path."""

    def __init__(self, directory: Path, command: str) -> None:
        self.directory = directory
        self.command = command
        self.path = directory / OUTPUT_HASHES_FILENAME
        self.hashes: dict[str, set[str]] = {}
        lines = self.path.read_bytes().splitlines() if self.path.is_file() else []
        for line in lines:
            with suppress(ValueError, TypeError):  # a truncated line
                recorded_command, name, content_hash = json.loads(line)
                if recorded_command == command:
                    self.hashes.setdefault(name, set()).add(content_hash)

    def is_unedited(self, name: str) -> bool:
        """Return whether the file `name` lies inside the directory and has a recorded hash."""
        path = self.directory / name
        is_inside = path.resolve().is_relative_to(self.directory)
        return name in self.hashes and is_inside and path.is_file() and hash_file(path) in self.hashes[name]

    def check_replaceable(self, names: list[str], force: bool) -> None:
        """Raise UserError if one of `names` is not a regular file or, without `force`, is not unedited output."""
        for name in names:
            path = self.directory / name
            if not path.exists():
                continue
            if not path.is_file():
                raise UserError(f"{path} exists, and is not a regular file. Choose another --out.")
            if not (force or self.is_unedited(name)):
                cause = "was edited since" if name in self.hashes else "exists, and there is no record that"
                raise UserError(
                    f"{path} {cause} `loopclip {self.command}` wrote it. Choose another --out, or add --force."
                )

    def record_hashes(self, hashes: dict[str, str]) -> None:
        """Append those of `hashes` that are not yet recorded."""
        lines = [
            "\n" + json.dumps([self.command, name, content_hash])
            for name, content_hash in hashes.items()
            if content_hash not in self.hashes.get(name, ())
        ]
        with self.path.open("a", encoding="utf-8") as file:  # a single append, so that writers need no lock
            file.write("".join(lines))
