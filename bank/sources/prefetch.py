"""Prefetching of a remote source's images in the parent process, for the workers that decode them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from loopclip.bank.images import UnreadableImageError, is_local_path, read_image_bytes
from loopclip.bank.sources.records import Record
from loopclip.runtime.parallel import map_with_prefetch

THREAD_COUNT = 16
PREFETCH_COUNT = 32

Download = tuple[Record, UnreadableImageError | None]


def download_images(records: Iterable[Record]) -> Iterator[Download]:
    """Yield each of `records` with the bytes of a remote image in place of its URL, or with the reason to skip it.

    A forked worker must not use a storage client: gcsfs calls gRPC, which hangs after a fork.
    """
    iterator = iter(records)
    for record in iterator:
        if _is_remote(record):  # the threads start only now, since a local record would not repay its future
            yield from map_with_prefetch(_download_image, chain([record], iterator), THREAD_COUNT, PREFETCH_COUNT)
        else:
            yield record, None


def _is_remote(record: Record) -> bool:
    return not (isinstance(record.image, bytes) or is_local_path(record.image))


def _download_image(record: Record) -> Download:
    if not _is_remote(record):
        return record, None
    try:
        return replace(record, image=read_image_bytes(record.image)), None
    except UnreadableImageError as error:
        return replace(record, image=b""), error
