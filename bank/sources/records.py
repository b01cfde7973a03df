"""The data types that all source formats share, and the scan that counts and hashes a source's records.

A format's reader yields `RawRecord`s. `scan_shards` groups them into one `SplitListing` for each split. Once the
labels of all splits are numbered, each listing becomes a `Source`, which yields `Record`s to the bank builder.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.workspace import PathLike

UNLABELED = "-1"  # Hugging Face's label for an image without one
MAX_CLASS_COUNT = 100_000
MAX_COLUMN_COUNT = 1_000
PREVIEW_MAX_SHARD_COUNT = 4  # above this, a preview reads only two shards

Scalar = str | int | float | bool | None
DeadLinkReader = Callable[[], Iterator[tuple[str, str]]]  # yields the key and the reason of each row without an image


class EmptySourceError(UserError):
    """A source, or the requested part of it, has no images."""


@dataclass(frozen=True, slots=True)
class Record:
    """One image with all its captions."""

    key: str  # unique in its source; for a file, its POSIX path relative to the source
    image: Path | bytes  # a file is not opened here: the builder lists a missing one as skipped
    label: int | None = None  # index into Source.classes
    captions: tuple[str, ...] = ()
    columns: Mapping[str, Scalar] = field(default_factory=dict)  # the source's other columns, each of one type
    lacks_caption: bool = False  # it has no caption, although other images of its source do
    other_rows: tuple[Mapping[str, Scalar], ...] = ()  # the `columns` of a table's later rows for the same image


@dataclass(frozen=True)
class Source:
    """One split of a data set. `iterate_records(start=0)` yields its `image_count` records in a fixed order."""

    name: str  # short and free of machine paths, such as "imagenette/train"; prefixes the bank's keys
    image_count: int
    fingerprint: str  # changes with any key, label, caption, column or byte of an image; not with the location
    iterate_records: Callable[..., Iterator[Record]]
    columns: tuple[str, ...] = ()  # the keys of Record.columns
    classes: tuple[str, ...] = ()
    templates: tuple[str, ...] = ()  # prompts with "{c}" for the class; empty if the class names are only numbers
    shard_paths: tuple[Path, ...] = ()  # empty if each image is a separate file
    caption_count: int = 0  # over all images
    captioned_image_count: int = 0
    labeled_image_count: int = 0
    sampling_factor: float = 1  # in a preview of a large source: the number of images that each record represents
    dead_link_readers: tuple[DeadLinkReader, ...] = ()  # dead links are not records, and `image_count` excludes them


@dataclass(frozen=True)
class SourceOptions:
    """Overrides for how sources are read. By default, each of these is detected."""

    images: PathLike | None = None  # the directory that a table's image paths are relative to
    image_column: str | None = None
    caption_column: str | None = None
    label_column: str | None = None
    class_names: PathLike | None = None  # a file with one name on each line, in label order
    prompts: PathLike | None = None  # a file with one template on each line
    split_column: str | None = None  # like the caption and label columns, it can be "none"


@dataclass(frozen=True)
class ScanContext(SourceOptions):
    """The options, and the state that accumulates during a scan. Copies made by `replace` share that state."""

    is_preview: bool = False  # if set, a large source is only sampled
    allow_missing_columns: bool = False  # an evaluation split may omit the captions or labels that an option names
    unused_messages: list[str] = field(default_factory=list)  # one for each kind of file or row that was ignored
    logged_messages: set[str] = field(default_factory=set)
    handled_paths: set[Path] = field(default_factory=set)  # tables that were read, or already reported as unused
    name_indexes: dict[Path, Any] = field(default_factory=dict)  # a cache of each directory's ImageNameIndex
    dead_link_readers: dict[Path, DeadLinkReader] = field(default_factory=dict)  # by file, until attached to a source

    @classmethod
    def from_options(cls, options: SourceOptions, is_preview: bool = False) -> "ScanContext":
        """Create a context for `options`, or return `options` if it is already one."""
        return options if isinstance(options, cls) else cls(**vars(options), is_preview=is_preview)

    def log_once(self, message: str) -> None:
        """Log `message` unless this context has logged it before."""
        if message not in self.logged_messages:
            self.logged_messages.add(message)
            log_info(message)

    def report_unused(self, message: str) -> None:
        """Record and log `message`, which names files or rows that are not read."""
        if message not in self.unused_messages:
            self.unused_messages.append(message)
            if not self.is_preview:  # a preview prints `unused_messages` itself
                log_info(message)


class RawRecord(NamedTuple):
    """A `Record` before its label is numbered and its columns are converted to one type each."""

    key: str
    image: Path | bytes = b""
    label: str | None = None
    captions: tuple[str, ...] = ()
    columns: Mapping[str, Scalar] = {}
    split: str = ""  # empty unless the row names its split
    other_rows: tuple[Mapping[str, Scalar], ...] = ()


ShardReader = Callable[[bool], Iterator[RawRecord]]  # the argument says whether to load the images


@dataclass(frozen=True)
class SplitListing:
    """One split as its format lists it, before labels are numbered across the splits."""

    iterate_records: Callable[[int], Iterator[RawRecord]]  # the argument is the start index
    image_count: int
    metadata_hash: str
    column_types: Mapping[str, type]
    caption_count: int
    captioned_image_count: int
    label_counts: Mapping[str, int]
    class_names: tuple[str, ...] = ()  # for integer labels, if the format declares them
    templates: tuple[str, ...] = ()
    shard_paths: tuple[Path, ...] = ()
    sampling_factor: float = 1


SplitListings = dict[str, SplitListing]  # keyed by the split that the rows name, or by "" if they name none


@dataclass
class SplitStats:
    """Counts and the metadata hash of one split, over one or more shards.

    webdataset_reader.py caches these as JSON: increment its LISTING_CACHE_VERSION when a field changes.
    """

    first_key: str = ""
    image_count: int = 0
    metadata_hash: str = ""
    label_counts: dict[str, int] = field(default_factory=dict)
    column_type_names: dict[str, set[str]] = field(default_factory=dict)
    caption_count: int = 0
    captioned_image_count: int = 0

    def add_record(self, record: RawRecord) -> None:
        self.first_key = self.first_key or record.key
        self.image_count += 1
        self.caption_count += len(record.captions)
        self.captioned_image_count += bool(record.captions)
        if record.label is not None:
            self.label_counts[record.label] = self.label_counts.get(record.label, 0) + 1
        for column, value in record.columns.items():
            self.column_type_names.setdefault(column, set()).add(type(value).__name__)

    def merge_shard(self, shard_stats: "SplitStats") -> None:
        """Add `shard_stats`, which are those of the next shard. The hash depends on the order of the shards."""
        self.first_key = self.first_key or shard_stats.first_key
        self.image_count += shard_stats.image_count
        if self.metadata_hash:
            self.metadata_hash = hashlib.sha256((self.metadata_hash + shard_stats.metadata_hash).encode()).hexdigest()
        else:
            self.metadata_hash = shard_stats.metadata_hash
        self.caption_count += shard_stats.caption_count
        self.captioned_image_count += shard_stats.captioned_image_count
        for label, image_count in shard_stats.label_counts.items():
            self.label_counts[label] = self.label_counts.get(label, 0) + image_count
        for column, type_names in shard_stats.column_type_names.items():
            self.column_type_names.setdefault(column, set()).update(type_names)

    def check_limits(self, source_path: Path) -> None:
        """Raise UserError if there are too many labels or columns. `source_path` is for the message."""
        if len(self.label_counts) > MAX_CLASS_COUNT:
            raise UserError(
                f"{source_path} has over {MAX_CLASS_COUNT:,} different labels. To ignore the labels, pass "
                "--label-column none."
            )
        if len(self.column_type_names) > MAX_COLUMN_COUNT:
            raise UserError(f"{source_path} has over {MAX_COLUMN_COUNT:,} columns. Remove those that you do not need.")


StatsBySplit = dict[str, SplitStats]


def compute_shard_stats(source_path: Path, read_shard: ShardReader) -> StatsBySplit:
    """Count the records of each split that `read_shard` yields, and hash all their fields except the images."""
    stats: StatsBySplit = defaultdict(SplitStats)
    hashes: dict[str, Any] = defaultdict(hashlib.sha256)
    for record in read_shard(False):
        stats[record.split].add_record(record)
        stats[record.split].check_limits(source_path)
        hashed_fields = (record.key, record.label, record.captions, sorted(record.columns.items()))
        hashes[record.split].update(ascii(hashed_fields).encode())
    return {split: replace(stats[split], metadata_hash=hashes[split].hexdigest()) for split in stats}


def scan_shards(
    source_path: Path,
    shard_readers: Sequence[ShardReader],
    context: ScanContext,
    precomputed_stats: Iterable[StatsBySplit] | None = None,
) -> SplitListings:
    """List the splits of all `shard_readers` together. `precomputed_stats`, if given, has one item for each shard."""
    total_stats: StatsBySplit = defaultdict(SplitStats)
    shard_sizes: dict[str, dict[int, int]] = defaultdict(dict)  # image counts, by split and shard index
    stats_by_shard = precomputed_stats or map(partial(compute_shard_stats, source_path), shard_readers)
    for shard_index, shard_stats in enumerate(stats_by_shard):
        for split, stats in shard_stats.items():
            shard_sizes[split][shard_index] = stats.image_count
            total_stats[split].merge_shard(stats)
            total_stats[split].check_limits(source_path)
    if not total_stats:
        raise EmptySourceError(f"{source_path} holds no images. Check the path; docs/sources.md lists the formats.")
    if len(total_stats) > 1 and "" in total_stats:
        unassigned = total_stats.pop("")
        context.report_unused(
            f"{source_path}: {unassigned.image_count:,} images are in no split and are left out, such as "
            f"{unassigned.first_key}."
        )

    def iterate_records(split: str, start: int) -> Iterator[RawRecord]:
        for shard_index, image_count in shard_sizes[split].items():
            if start < image_count:
                records = (record for record in shard_readers[shard_index](True) if record.split == split)
                yield from islice(records, start, None)
            start = max(start - image_count, 0)

    return {
        split: SplitListing(
            iterate_records=partial(iterate_records, split),
            image_count=stats.image_count,
            metadata_hash=stats.metadata_hash,
            column_types={column: _get_common_type(names) for column, names in stats.column_type_names.items()},
            caption_count=stats.caption_count,
            captioned_image_count=stats.captioned_image_count,
            label_counts=stats.label_counts,
        )
        for split, stats in total_stats.items()
    }


def sample_shards(shard_paths: Sequence[Path], context: ScanContext) -> tuple[Sequence[Path], float]:
    """Return the `shard_paths` to read, and the sampling factor. A preview skips the last, which is often short."""
    if not context.is_preview or len(shard_paths) <= PREVIEW_MAX_SHARD_COUNT:
        return shard_paths, 1
    return [shard_paths[0], shard_paths[len(shard_paths) // 2]], len(shard_paths) / 2


def to_valid_utf8(text: str) -> str:
    """Escape the lone surrogates in `text`, which Arrow rejects. Scraped JSON and file names can contain them."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def to_scalar(value: Any) -> Scalar:
    """Convert `value` to a type that a Parquet column can hold. Lists and dicts become JSON text."""
    if isinstance(value, str):
        return to_valid_utf8(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if isinstance(value, list | dict):
        return to_valid_utf8(json.dumps(value, ensure_ascii=False, default=str))
    return str(value)


def _get_common_type(type_names: set[str]) -> type:
    """Return the type of a column whose values have `type_names`. Any mixture but int and float becomes str."""
    common_types = {("bool",): bool, ("int",): int, ("float",): float, ("float", "int"): float}
    return common_types.get(tuple(sorted(type_names - {"NoneType"})), str)
