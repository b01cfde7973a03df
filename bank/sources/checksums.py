"""Checksums and other results for whole files, cached between commands so that an unchanged file is read only once."""

import hashlib
import random
import sqlite3
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from loopclip.bank import remote
from loopclip.bank.images import PERMANENT_ERRNOS, is_local_path
from loopclip.bank.sources.filesystem import get_cache_directory, wrap_read_errors
from loopclip.runtime.console import Progress
from loopclip.runtime.errors import UserError
from loopclip.runtime.parallel import iterate_batches, map_with_prefetch

THREAD_COUNT = 8  # the threads are I/O-bound
MAX_BATCH_SIZE = 256
FLUSH_INTERVAL_SECONDS = 5
# Two edits within one tick of a file system's clock leave the same timestamps, and a tick can be 2 s.
TIMESTAMP_RESOLUTION_SECONDS = 2
DIGEST_BYTES = 32  # SHA-256
# sqlite3 raises UnicodeDecodeError where its message quotes a corrupt schema.
DATABASE_ERRORS = (sqlite3.Error, UnicodeDecodeError)
UNREADABLE_CHECKSUM = b"unreadable"  # the builder lists such a file as skipped


class CacheEntry(NamedTuple):
    key: str
    version: str | None  # None if a change to the file could not be detected; such an entry is not cached
    value: bytes


def hash_file_contents(title: str, paths: Iterable[Path], file_count: int) -> str:
    """Hash every byte of the files in `paths`, in order. Their names and locations do not affect the hash.

    `title` and the approximate `file_count` are for the progress bar. Pass shards as a sequence: concurrent commands
    then read them in different orders, and share the work through the cache.
    """
    checksums: Iterable[bytes]
    if isinstance(paths, Sequence):
        shuffled_paths = _shuffle_paths(paths)
        shuffled_checksums = _iterate_checksums(title, shuffled_paths, file_count, batch_size=1)
        checksum_by_path = dict(zip(shuffled_paths, shuffled_checksums, strict=True))
        checksums = [checksum_by_path[path] for path in paths]
    else:
        batch_size = min(file_count // MAX_BATCH_SIZE + 1, MAX_BATCH_SIZE)
        checksums = _iterate_checksums(title, paths, file_count, batch_size)
    return _hash_blocks(checksums).hex()


def compute_file_checksums(paths: Sequence[Path]) -> list[bytes]:
    """Return the SHA-256 of each of `paths`, or UNREADABLE_CHECKSUM. It shows no progress, so pass a few hundred."""
    return list(_iterate_cached_checksums(paths, batch_size=len(paths) // THREAD_COUNT + 1))


def map_files_cached(
    title: str, cache_key: str, paths: Sequence[Path], function: Callable[[Path], bytes]
) -> list[bytes]:
    """Return `function(path)` for each of `paths`. A result is cached under `cache_key` until its file changes."""
    results = {}
    with closing(_ChecksumCache()) as cache, _show_progress_if_slow(title, len(paths)) as progress:
        for path in progress.track(_shuffle_paths(paths)):
            key = f"{path} {cache_key}"
            with wrap_read_errors(path):
                version = _get_version(path)
            entry = cache.get(key)
            result = _verify_result(entry.value) if entry and entry.version == version else None
            if result is None:
                result = function(path)
                cache.put([CacheEntry(key, version, hashlib.sha256(result).digest() + result)])
            results[path] = result
    return [results[path] for path in paths]


@contextmanager
def open_local_copy(path: Any) -> Iterator[BinaryIO]:
    """Open `path` for random access. A remote file is downloaded, and its checksum cached to save a second download."""
    if is_local_path(path):
        with path.open("rb") as file:
            yield file
        return
    with tempfile.TemporaryFile() as temporary_file:
        version = _get_remote_version(path)
        file_hash = hashlib.sha256()
        for block in _read_blocks(path):
            file_hash.update(block)
            temporary_file.write(block)
        with closing(_ChecksumCache()) as cache:
            cache.put([CacheEntry(str(path), version, file_hash.digest())])
        temporary_file.seek(0)
        yield temporary_file


def _verify_result(cached_value: bytes) -> bytes | None:
    """Return the result that follows its own digest in `cached_value`, or None if the cache is corrupt."""
    result = cached_value[DIGEST_BYTES:]
    return result if hashlib.sha256(result).digest() == cached_value[:DIGEST_BYTES] else None


def _shuffle_paths(paths: Sequence[Path]) -> list[Path]:
    """Shuffle `paths` differently in each process, so that concurrent processes find most results in the cache."""
    return random.Random().sample(paths, len(paths))


def _hash_blocks(blocks: Iterable[bytes]) -> bytes:
    combined_hash = hashlib.sha256()
    for block in blocks:
        combined_hash.update(block)
    return combined_hash.digest()


def _iterate_checksums(title: str, paths: Iterable[Path], file_count: int, batch_size: int) -> Iterator[bytes]:
    with _show_progress_if_slow(f"checking {title}", file_count) as progress:
        yield from progress.track(_iterate_cached_checksums(paths, batch_size))


def _iterate_cached_checksums(paths: Iterable[Path], batch_size: int) -> Iterator[bytes]:
    """Yield the checksum of each of `paths`, in order. Each thread takes `batch_size` files at a time."""
    with closing(_ChecksumCache()) as cache:
        batches = iterate_batches(((path, cache.get(str(path))) for path in paths), batch_size)
        for results in map_with_prefetch(_compute_batch_checksums, batches, THREAD_COUNT, 2 * THREAD_COUNT):
            yield from (entry.value for entry, _ in results)
            cache.put(entry for entry, is_new in results if is_new)


@contextmanager
def _show_progress_if_slow(title: str, file_count: int) -> Iterator[Progress]:
    with Progress(title, file_count, "files") as progress:
        yield progress
        if progress.last_display_time == progress.start_time:
            progress.reset_rate()  # it finished before the first update, so suppress the final line


def _read_blocks(path: Path) -> Iterator[bytes]:
    if not is_local_path(path):
        yield from remote.read_blocks(path, remote.get_file_info(path).size)
        return
    with path.open("rb") as file:
        while block := file.read(2**20):
            yield block


def _compute_batch_checksums(batch: list[tuple[Path, CacheEntry | None]]) -> list[tuple[CacheEntry, bool]]:
    """Return the entry of each path in `batch`, and whether it replaces the cached entry."""
    results = []
    for path, cached_entry in batch:
        entry = _compute_checksum(path, cached_entry)
        results.append((entry, entry is not cached_entry))
    return results


def _compute_checksum(path: Any, cached_entry: CacheEntry | None) -> CacheEntry:
    """Return `cached_entry` if it is still valid for `path`, and otherwise hash the file."""
    try:
        version = _get_version(path)
        if cached_entry and cached_entry.version == version and len(cached_entry.value) == DIGEST_BYTES:
            return cached_entry
        return CacheEntry(str(path), version, _hash_blocks(_read_blocks(path)))
    except Exception as error:  # each storage client has its own exception types
        if _is_permanent_error(path, error):
            return CacheEntry(str(path), None, UNREADABLE_CHECKSUM)
        # A transient error must not change a fingerprint.
        raise UserError(f"Cannot read {path}: {error}. Repeat the command to continue.") from error


def _is_permanent_error(path: Path, error: Exception) -> bool:
    return (
        isinstance(error, FileNotFoundError | NotADirectoryError | ValueError)  # ValueError: an invalid file name
        or (isinstance(error, OSError) and error.errno in PERMANENT_ERRNOS and is_local_path(path))
        or (isinstance(error, remote.HttpStatusError) and not error.is_busy)
    )


def _get_version(path: Any) -> str | None:
    """Return a string that changes whenever the file at `path` does, or None if there is no such guarantee."""
    return _get_local_version(path) if is_local_path(path) else _get_remote_version(path)


def _get_local_version(path: Path) -> str | None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # reading a pipe would block
        raise FileNotFoundError(path)
    # A program can restore mtime, but not ctime.
    if time.time() - status.st_ctime < TIMESTAMP_RESOLUTION_SECONDS:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _get_remote_version(path: Any) -> str | None:
    info = remote.get_file_info(path)
    if info.kind != "file":
        raise FileNotFoundError(path)
    return f"{info.size} {info.version}" if info.version else None


class _ChecksumCache:
    """The user's SQLite cache of checksums. It only saves time, so errors in reading or writing it are ignored."""

    def __init__(self) -> None:
        self.pending_entries: list[CacheEntry] = []
        self.last_flush_time = time.monotonic()
        self.database: sqlite3.Connection | None = None
        with suppress(OSError, *DATABASE_ERRORS):
            get_cache_directory().mkdir(parents=True, exist_ok=True)
            database = sqlite3.connect(get_cache_directory() / "checksums.sqlite")
            database.execute("CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, version, checksum) WITHOUT ROWID")
            self.database = database

    def get(self, key: str) -> CacheEntry | None:
        if self.database is None:
            return None
        try:
            rows = self.database.execute("SELECT version, checksum FROM files WHERE path = ?", (ascii(key),)).fetchall()
        except DATABASE_ERRORS:
            return None
        return CacheEntry(key, *rows[0]) if rows and isinstance(rows[0][1], bytes) else None

    def put(self, entries: Iterable[CacheEntry]) -> None:
        """Buffer those of `entries` that have a version. They are written periodically, and by `close`."""
        self.pending_entries += [entry for entry in entries if entry.version]
        if time.monotonic() - self.last_flush_time > FLUSH_INTERVAL_SECONDS:
            self._flush_entries()

    def close(self) -> None:
        self._flush_entries()
        if self.database:
            self.database.close()

    def _flush_entries(self) -> None:
        if self.database and self.pending_entries:
            rows = ((ascii(key), version, value) for key, version, value in self.pending_entries)
            with suppress(*DATABASE_ERRORS), self.database:
                self.database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", rows)
        self.pending_entries = []
        self.last_flush_time = time.monotonic()
