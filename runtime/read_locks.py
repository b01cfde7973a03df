"""Shared locks by which the readers of a bank or run keep `remove` from deleting it.

They are POSIX record locks, which work across NFS clients, need only read access, and end with their process. A process
never conflicts with itself, so a program can remove a bank to which it still has a reference.
"""

import errno
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loopclip.runtime.errors import UserError

REMOVABLE_PARENT_NAMES = ("banks", "runs")  # `remove` deletes nothing elsewhere


class _LockFile:
    """Closing any descriptor of a file ends the process's record lock on it, so all readers share one descriptor."""

    def __init__(self, path: Path) -> None:
        try:
            self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError:  # a read-only workspace
            self.descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        self.is_exclusive = False
        weakref.finalize(self, os.close, self.descriptor)
        with suppress(OSError):  # an exclusive lock needs write access, and another user may be the one who removes
            os.fchmod(self.descriptor, 0o666)

    def try_lock(self, exclusive: bool) -> bool:
        """Take or convert the lock without waiting. Return False if another process holds a conflicting one."""
        import fcntl  # absent on Windows

        try:
            fcntl.lockf(self.descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except OSError as error:  # any other errno means that this file system has no locks
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        self.is_exclusive = exclusive
        return True


_lock_files = weakref.WeakValueDictionary[Path, _LockFile]()


def hold_read_lock(directory: Path, owner: object) -> None:
    """Keep other processes from removing `directory` until `owner` is garbage-collected."""
    lock_file = _open_lock_file(directory)
    if lock_file is None:
        return
    if not lock_file.try_lock(lock_file.is_exclusive):  # `remove` itself opens the bank, and must keep its lock
        raise UserError(f"Another process is removing {directory}.")
    weakref.finalize(owner, lambda _: None, lock_file)  # a reference outside `owner`, which stays picklable


@contextmanager
def exclude_readers(directory: Path) -> Iterator[None]:
    """Lock `directory` against new readers, or raise UserError if another process holds a read lock on it."""
    lock_file = _open_lock_file(directory)
    if lock_file and not lock_file.try_lock(exclusive=True):
        raise UserError(f"Another process is using {directory}. Wait for it, or stop it.")
    try:
        yield
    finally:
        if lock_file:
            lock_file.try_lock(exclusive=False)


def _open_lock_file(directory: Path) -> _LockFile | None:
    """Return the lock file of `directory`, or None if it cannot have one, which must not stop a bank from opening."""
    directory = directory.resolve()
    if sys.platform == "win32" or directory.parent.name not in REMOVABLE_PARENT_NAMES:
        return None
    path = directory.with_name(f".{directory.name}.readers")
    try:
        lock_file = _lock_files.get(path) or _LockFile(path)
    except OSError:
        return None
    _lock_files[path] = lock_file
    return lock_file
