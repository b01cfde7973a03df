"""The images that `embed` and `classify` read."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from loopclip.bank.images import UnreadableImageError
from loopclip.bank.sources import Record, Source, SourceOptions, scan_splits
from loopclip.bank.sources.filesystem import is_image_name, to_absolute_path
from loopclip.bank.sources.records import to_valid_utf8
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.workspace import PathLike

MAX_LOGGED_SKIPS = 20


class InputImages:
    """One image file, or every split of a source, as one sequence of records."""

    def __init__(self, data: PathLike, options: SourceOptions) -> None:
        self.image_path: Path | None = None
        if is_image_name(str(data)) and to_absolute_path(data).is_file():
            self.image_path = to_absolute_path(data)
            records = [Record(to_valid_utf8(self.image_path.name), self.image_path)]
            self.sources = {"": Source(records[0].key, 1, records[0].key, lambda start: iter(records[start:]))}
        else:
            self.sources = scan_splits(str(data), options)
        self.image_count = sum(source.image_count for source in self.sources.values())
        self._logged_skip_count = 0

    def iterate_records(self, start: int, stop: int) -> Iterator[Record]:
        """Yield the records from the index `start` up to `stop`. With several splits, a key starts with its split."""
        for split, source in self.sources.items():
            if start < min(stop, source.image_count):
                for record in islice(source.iterate_records(start), stop - start):
                    yield replace(record, key=f"{split}/{record.key}") if len(self.sources) > 1 else record
            start = max(start - source.image_count, 0)
            stop -= source.image_count

    def log_skipped_image(self, key: str, error: UnreadableImageError) -> None:
        """Log that the image `key` is skipped. If it is the only input, raise UserError."""
        if self.image_path:
            raise UserError(f"{self.image_path} cannot be read: {error}.")
        self._logged_skip_count += 1
        if self._logged_skip_count <= MAX_LOGGED_SKIPS:
            log_info(f"Skipped {key!r}: {error}.")

    def check_skipped_count(self, skipped_count: int) -> None:
        """Log the total `skipped_count`. Raise UserError if it covers every image."""
        if skipped_count == self.image_count:
            raise UserError(f"None of the {self.image_count:,} images can be read.")
        if skipped_count:
            log_info(f"Skipped {skipped_count:,} of {self.image_count:,} images.")
