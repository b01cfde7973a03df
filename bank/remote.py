"""Listing and reading files at fsspec URLs. Each `path` here is a `upath.UPath`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, NamedTuple

BLOCK_BYTES = 2**20
MAX_SINGLE_REQUEST_BYTES = 2**24
# The fields in which storage services report an identifier that changes with an object's content.
VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id")
MISSING_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
BUSY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600))


class FileInfo(NamedTuple):
    kind: str  # fsspec's "type": "file", "directory" or "other"
    size: int | None
    version: str | None


class HttpStatusError(OSError):
    """An HTTP error status that does not show that the file is missing."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.is_busy = status in BUSY_STATUSES


# By directory URL, then by name. It replaces fsspec's cache, which scans a whole listing for each lookup.
_listings: dict[str, dict[str, FileInfo]] = {}


def clear_listings() -> None:
    _listings.clear()


def list_directory(directory: Any) -> Mapping[str, FileInfo]:
    """Return the children of `directory` by name. The listing is cached until `clear_listings`."""
    url = str(directory).rstrip("/")
    if url not in _listings:
        children = {child["name"].rstrip("/"): child for child in directory.fs.ls(directory.path, detail=True)}
        children.pop(directory.path.rstrip("/"), None)  # a bucket may hold a marker for the directory itself
        _listings[url] = {name.rpartition("/")[2]: _parse_file_info(child) for name, child in children.items()}
        directory.fs.invalidate_cache(directory.path)
    return _listings[url]


def get_file_info(path: Any) -> FileInfo:
    """Look `path` up in its directory's cached listing, or else ask the server."""
    directory_url, _, name = str(path).rpartition("/")
    cached_info = _listings.get(directory_url, {}).get(name)
    if cached_info and cached_info.size is not None:  # an HTML index gives no sizes or versions
        return cached_info
    with _translate_http_errors(path):
        return _parse_file_info(path.fs.info(path.path))


def read_file(path: Any, size: int | None) -> bytes:
    """Read a file of `size` bytes with one request, where `open` would first ask for the size."""
    start = 0 if size else None  # without a range s3fs asks for the size too, but an empty file has no valid range
    with _translate_http_errors(path):
        return path.fs.cat_file(path.path, start=start)


def read_blocks(path: Any, size: int | None) -> Iterator[bytes]:
    """Stream a file of `size` bytes in bounded memory."""
    if size is not None and size <= MAX_SINGLE_REQUEST_BYTES:
        yield read_file(path, size)
        return
    with _translate_http_errors(path), path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            yield block


def _parse_file_info(fields: Mapping[str, Any]) -> FileInfo:
    version = next(filter(None, map(fields.get, VERSION_FIELDS)), None)
    return FileInfo(fields["type"], fields.get("size"), version)


@contextmanager
def _translate_http_errors(path: Any) -> Iterator[None]:
    """Raise FileNotFoundError only for MISSING_STATUSES. fsspec's HTTP client raises it for every failure of `info`."""
    try:
        yield
    except Exception as error:
        if path.protocol not in ("http", "https"):
            raise
        cause = (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error
        status = getattr(cause, "status", None)
        if status in MISSING_STATUSES:
            raise FileNotFoundError(str(path)) from error
        if status:
            raise HttpStatusError(status) from error
        if cause is not error:
            raise ConnectionError(str(cause) or type(cause).__name__) from error
        raise
