"""Read locks, as a second process sees them."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from loopclip import UserError
from loopclip.runtime.read_locks import exclude_readers, hold_read_lock

TRY_LOCK_PROGRAM = (
    "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), getattr(fcntl, sys.argv[2]) | fcntl.LOCK_NB)"
)


class Reader:
    def __init__(self, directory):
        hold_read_lock(directory, owner=self)


@pytest.fixture
def bank_directory(tmp_path):
    (tmp_path / "banks/photos").mkdir(parents=True)
    return tmp_path / "banks/photos"


def can_other_process_lock(directory, operation):
    command = [
        sys.executable,
        "-S",
        "-c",
        TRY_LOCK_PROGRAM,
        directory.with_name(f".{directory.name}.readers"),
        operation,
    ]
    return subprocess.run(command, capture_output=True).returncode == 0


def test_lock_lasts_until_last_reader_is_collected(bank_directory):
    readers = [Reader(bank_directory), Reader(bank_directory)]
    assert can_other_process_lock(bank_directory, "LOCK_SH")
    while readers:
        assert not can_other_process_lock(bank_directory, "LOCK_EX")
        readers.pop()
    assert can_other_process_lock(bank_directory, "LOCK_EX")


def test_exclude_readers_converts_existing_lock_and_restores_it(bank_directory):
    readers = [Reader(bank_directory)]
    with exclude_readers(bank_directory):
        readers.append(Reader(bank_directory))
        assert not can_other_process_lock(bank_directory, "LOCK_SH")
    assert can_other_process_lock(bank_directory, "LOCK_SH")
    assert not can_other_process_lock(bank_directory, "LOCK_EX")


def test_lock_of_other_process_is_respected(bank_directory):
    lock_path = bank_directory.with_name(".photos.readers")
    lock_path.touch()
    program = "import fcntl, sys; file = open(sys.argv[1], 'r+'); fcntl.lockf(file, fcntl.LOCK_EX); print(); input()"
    command = [sys.executable, "-S", "-u", "-c", program, lock_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(UserError, match="is removing"):
            Reader(bank_directory)
        with pytest.raises(UserError, match="is using"), exclude_readers(bank_directory):
            pass
        process.communicate(b"\n")


def test_read_only_workspace_opens_and_locks_existing_file(bank_directory, monkeypatch):
    original_open = os.open

    def open_read_only(path, flags, *arguments):
        if flags & os.O_RDWR:
            raise OSError(errno.EROFS, "Read-only file system")
        return original_open(path, flags, *arguments)

    monkeypatch.setattr(os, "open", open_read_only)
    readers = [Reader(bank_directory)]
    bank_directory.with_name(".photos.readers").touch()
    readers.append(Reader(bank_directory))
    assert not can_other_process_lock(bank_directory, "LOCK_EX")


def test_file_system_without_locks_blocks_nothing(bank_directory, monkeypatch):
    def refuse_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", refuse_lock)
    with exclude_readers(bank_directory):
        Reader(bank_directory)
