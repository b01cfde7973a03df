"""Finding skipped images that are readable now, although their source's fingerprint is unchanged."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq

from loopclip.bank.images import UnreadableImageError, decode_reduced, read_image_bytes
from loopclip.bank.sources import Record, Source
from loopclip.bank.store.manifest import Part
from loopclip.bank.write.preprocessing import NO_IMPORTED_FEATURE
from loopclip.runtime.parallel import map_with_prefetch

THREAD_COUNT = 8


def find_parts_to_retry(bank_directory: Path, parts: Iterable[Part], source: Source, key_prefix: str) -> set[str]:
    """Return the names of those `parts` of `source` that skipped an image which is readable now.

    Every skip reason is retried, since a file that is being copied looks empty or truncated.
    """
    if source.shard_paths:  # a failure to read a shard is an error, so its skipped images are corrupt
        return set()
    part_names_by_key = {}
    for part in parts:
        if part.skipped:
            skipped = pq.ParquetFile(bank_directory / "skipped" / f"{part.name}.parquet").read().slice(0, part.skipped)
            for row in skipped.to_pylist():
                if row["reason"] != NO_IMPORTED_FEATURE:
                    part_names_by_key[row["key"].removeprefix(f"{key_prefix}/")] = part.name
    if not part_names_by_key:
        return set()
    records = (record for record in source.iterate_records() if record.key in part_names_by_key)
    with closing(map_with_prefetch(_get_key_if_readable, records, THREAD_COUNT, 2 * THREAD_COUNT)) as keys:
        return {part_names_by_key[key] for key in keys if key is not None}


def _get_key_if_readable(record: Record) -> str | None:
    try:
        decode_reduced(read_image_bytes(record.image))
    except UnreadableImageError:
        return None
    return record.key
