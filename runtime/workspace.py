"""The workspace's directory layout and names, atomic file writes, and write locks."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from loopclip.runtime.errors import UserError

PathLike = str | os.PathLike[str]
NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+=-]{0,149}")
LOCK_TIMEOUT_SECONDS = 0.5  # longer than `is_write_locked` holds the lock in another process


def validate_name(name: str, description: str) -> str:
    """Return `name` if it matches NAME_PATTERN. `description`, such as "a bank", is for the error message."""
    if not NAME_PATTERN.fullmatch(name):
        raise UserError(
            f"{name!r} cannot name {description}. Use up to 150 letters, digits and _ . + = -, "
            "starting with a letter or digit."
        )
    return name


def slugify(text: str) -> str:
    """Reduce `text` to at most 40 characters that are valid in a name."""
    return re.sub(r"[^A-Za-z0-9_+]+", "-", text).strip("-_+")[:40] or "data"


class Workspace:
    """The directory of banks, runs and ledgers: `home`, else $LOOPCLIP_HOME, else ./work."""

    def __init__(self, home: PathLike | None = None) -> None:
        self.directory = Path(home or os.environ.get("LOOPCLIP_HOME") or "work").expanduser()
        self.banks_directory = self.directory / "banks"
        self.runs_directory = self.directory / "runs"
        self.ledgers_directory = self.directory / "ledgers"
        self.teachers_directory = self.directory / "teachers"  # shared by runs, if the file system has no hard links

    def get_bank_directory(self, bank_name: str) -> Path:
        return self.banks_directory / validate_name(bank_name, "a bank")

    def get_run_directory(self, run_name: str) -> Path:
        return self.runs_directory / validate_name(run_name, "a run")

    def get_ledger_path(self, run_name: str) -> Path:
        return self.ledgers_directory / f"{validate_name(run_name, 'a run')}.jsonl"

    def is_run_removed(self, run_name: str) -> bool:
        """Return whether `run_name` has a ledger but no directory. The ledger keeps the name reserved."""
        ledger_path = self.get_ledger_path(run_name)
        return not self.get_run_directory(run_name).exists() and ledger_path.exists() and ledger_path.stat().st_size > 0

    def get_available_run_name(self, run_name: str) -> str:
        """Return the generated `run_name`, with the suffix +2, +3 and so on if removed runs reserve it."""
        candidates = chain([run_name], (f"{run_name}+{suffix}" for suffix in count(2)))
        return next(candidate for candidate in candidates if not self.is_run_removed(candidate))


def fsync_path(path: Path) -> None:
    """Flush the file or directory at `path` to disk, so that it survives a power failure."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. On success it atomically replaces `path`, and on failure it is deleted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.partial")
    try:
        yield temporary_path
        fsync_path(temporary_path)
        temporary_path.replace(path)
        fsync_path(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    """Replace `path` atomically with `text` in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def acquire_write_lock(
    directory: Path, blocking: bool = False, advice: str = "Wait for it, or use another --name."
) -> Iterator[None]:
    """Hold the exclusive write lock of a bank's or run's `directory`. The system releases it if this process dies.

    If another process holds it, wait if `blocking`, and otherwise raise a UserError that ends with `advice`.
    """
    from filelock import FileLock, Timeout  # imports asyncio, which read-only commands do not need

    directory.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(_get_lock_path(directory))
    try:
        lock.acquire(timeout=-1 if blocking else LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise UserError(f"Another process is writing {directory}. {advice}") from None
    try:
        yield
    finally:
        lock.release()


def is_write_locked(directory: Path) -> bool:
    """Return whether a process holds the write lock of `directory`."""
    if not _get_lock_path(directory).exists():
        return False
    from filelock import FileLock

    try:
        with FileLock(_get_lock_path(directory), timeout=0):
            return False
    except OSError as error:  # any error but a timeout means that the workspace is read-only
        return isinstance(error, TimeoutError)


def is_writable(directory: Path) -> bool:
    return os.access(directory, os.W_OK)


def _get_lock_path(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}.lock")


def link_or_copy(source: PathLike, target: PathLike) -> None:
    """Replace `target` with a hard link to `source`, or a copy. Neither file may be modified afterwards."""
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)
