"""The reader for WebDataset shards, as img2dataset writes them, and for CLIP_benchmark's files around them."""

import json
import posixpath
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pydantic import TypeAdapter

from loopclip.bank.images import MAX_BYTES
from loopclip.bank.sources.cell_values import NO_COLUMN
from loopclip.bank.sources.checksums import map_files_cached, open_local_copy
from loopclip.bank.sources.class_names import read_templates
from loopclip.bank.sources.filesystem import (
    MAX_LINE_LENGTH,
    find_common_directory,
    is_hidden_or_system_file,
    is_image_name,
    read_nonempty_lines,
    wrap_read_errors,
)
from loopclip.bank.sources.records import (
    RawRecord,
    ScanContext,
    SourceOptions,
    SplitListings,
    StatsBySplit,
    compute_shard_stats,
    sample_shards,
    scan_shards,
    to_valid_utf8,
)
from loopclip.bank.sources.sidecar_files import SidecarReader, match_sidecars, split_sample_key
from loopclip.bank.sources.split_names import assign_splits_by_directory
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import hash_json

MAX_MEMBER_COUNT = 2_000_000  # a shard's index is held in memory
LISTING_CACHE_VERSION = 3  # increment when a shard would be listed differently, or a cached field is renamed

# Each member's offset and size, keyed by its name and its occurrence: the number of earlier members with that name.
MemberIndex = dict[tuple[str, int], tuple[int, int]]


@dataclass
class _ShardListing:
    """The result of scanning one shard, which is cached as JSON."""

    stats: StatsBySplit
    found_roles: set[str]
    unread_files: list[tuple[str, bool, int, str]]  # extension, whether they are sidecars, file count, example
    unused_messages: list[str]


def list_tar_shards(shard_paths: Sequence[Path], context: ScanContext) -> SplitListings:
    """List the samples in `shard_paths`, with CLIP_benchmark's class names and templates if they are present."""
    directory = find_common_directory(shard_paths)
    is_clip_benchmark = (directory / "nshards.txt").is_file()
    if is_clip_benchmark:
        _check_clip_benchmark_split(directory)
    shard_paths, sampling_factor = sample_shards(shard_paths, context)
    # Only CLIP_benchmark puts several captions in one file. A scraped caption can span lines.
    reader = SidecarReader(context, one_caption_per_line=is_clip_benchmark, is_shard=True)
    shard_stats = _load_or_compute_stats(shard_paths, directory, reader)
    shard_readers = [partial(_read_shard, path, directory, reader) for path in shard_paths]
    listings = scan_shards(shard_paths[0], shard_readers, context, shard_stats)
    for role, requested in (("caption", context.caption_column), ("label", context.label_column)):
        if requested not in (None, NO_COLUMN) and role not in reader.found_roles and not context.allow_missing_columns:
            raise UserError(
                f"No sample of {shard_paths[0]} has a file that ends in {requested!r}, or that key in its .json. "
                f"Correct --{role}-column, or leave it out. `tar tf` lists a shard's files."
            )
    reader.report_unread_files(shard_paths[0] if len(shard_paths) == 1 else directory)
    names_path = directory.parent / "classnames.txt"
    templates_path = directory.parent / "zeroshot_classification_templates.txt"
    return {
        split: replace(
            listing,
            shard_paths=tuple(shard_paths),
            sampling_factor=sampling_factor,
            class_names=read_nonempty_lines(names_path) if is_clip_benchmark and names_path.is_file() else (),
            templates=read_templates(templates_path) if is_clip_benchmark and templates_path.is_file() else (),
        )
        for split, listing in listings.items()
    }


def _load_or_compute_stats(shard_paths: Sequence[Path], directory: Path, reader: SidecarReader) -> list[StatsBySplit]:
    """Return the stats of each of `shard_paths`, from the cache if possible. Update `reader` as if it had read them."""
    context = reader.context

    def scan_shard(path: Path) -> bytes:
        silent_context = replace(context, is_preview=True, unused_messages=[])
        shard_reader = SidecarReader(silent_context, reader.one_caption_per_line, is_shard=True)
        stats = compute_shard_stats(path, partial(_read_shard, path, directory, shard_reader))
        unread_files = [
            (*key, file_count, shard_reader.unread_examples[key])
            for key, file_count in shard_reader.unread_counts.items()
        ]
        listing = _ShardListing(stats, shard_reader.found_roles, unread_files, silent_context.unused_messages)
        return json.dumps(asdict(listing), default=sorted).encode()  # unlike pydantic, json accepts any file name

    option_values = [repr(getattr(context, option.name)) for option in fields(SourceOptions)]  # None is not "None"
    cache_key = hash_json(LISTING_CACHE_VERSION, str(directory), reader.one_caption_per_line, option_values)
    listing_adapter = TypeAdapter(_ShardListing)
    shard_stats = []
    for listing_json in map_files_cached(f"listing {directory.name}", cache_key, shard_paths, scan_shard):
        listing = listing_adapter.validate_python(json.loads(listing_json))
        shard_stats.append(listing.stats)
        reader.found_roles |= listing.found_roles
        for extension, is_sidecar, file_count, example in listing.unread_files:
            reader.unread_counts[extension, is_sidecar] += file_count
            reader.unread_examples.setdefault((extension, is_sidecar), example)
        for message in listing.unused_messages:
            context.report_unused(message)
    return shard_stats


def _check_clip_benchmark_split(split_directory: Path) -> None:
    """Raise UserError if `split_directory` belongs to a multi-label data set, or has the wrong number of shards."""
    type_path = split_directory.parent / "dataset_type.txt"
    if type_path.is_file() and read_nonempty_lines(type_path) == ("multilabel",):
        raise UserError(f"{split_directory.parent} has several labels an image. Use a single-label or retrieval set.")
    declared_count = " ".join(read_nonempty_lines(split_directory / "nshards.txt"))
    shard_count = len(list(split_directory.glob("[0-9]*.tar")))
    if declared_count != str(shard_count):
        raise UserError(
            f"{split_directory} has {shard_count} shards, but nshards.txt says {declared_count}. Download it again."
        )


def _read_shard(path: Path, directory: Path, reader: SidecarReader, load_images: bool) -> Iterator[RawRecord]:
    """Yield a record for each image in the shard at `path`. Keys start with that path relative to `directory`."""
    key_prefix = path.relative_to(directory).as_posix()
    context = reader.context
    with wrap_read_errors(path), open_local_copy(path) as file:
        member_index = _build_member_index(path, file)
        names = list(dict.fromkeys(name for name, _ in member_index))
        image_names = _select_image_members(path, names, context.image_column)
        other_names = [name for name in names if name not in image_names]
        get_sidecars = match_sidecars(image_names, (name for name in other_names if not is_image_name(name)))
        member_directories = {posixpath.dirname(name) for name in image_names}
        directory_splits = {} if context.split_column else assign_splits_by_directory(path, member_directories)
        sidecar_names: set[str] = set()
        for (name, occurrence), (offset, size) in member_index.items():
            if name not in image_names:
                continue
            key = to_valid_utf8(f"{key_prefix}/{occurrence + 1}/{name}" if occurrence else f"{key_prefix}/{name}")
            sidecars = {
                extension: sidecar_name
                for extension, sidecar_name in get_sidecars(name).items()
                if (sidecar_name, occurrence) in member_index
            }
            sidecar_names.update(sidecars.values())
            try:
                record = reader.build_record(key, sidecars, partial(_read_member_text, file, member_index, occurrence))
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, beside {name}: {error}.") from error
            if directory_splits and not record.split:
                record = record._replace(split=directory_splits[posixpath.dirname(name)].split)
            if load_images:
                file.seek(offset)
                record = record._replace(image=file.read(min(size, MAX_BYTES + 1)))
            yield record
        reader.count_unread_files(other_names, sidecar_names)
        if len(member_directories) > 1 and not sidecar_names and not load_images:
            context.report_unused(f"The directories in {path} are not read as classes. For that, unpack it.")


def _select_image_members(path: Path, names: Sequence[str], requested_extension: str | None) -> set[str]:
    """Return the `names` with `requested_extension`, or else all images but those like `a.mask.png` beside `a.jpg`."""
    names_by_extension: dict[str, list[str]] = defaultdict(list)
    for name in names:
        names_by_extension[split_sample_key(name)[1]].append(name)
    requested_names = names_by_extension.get(requested_extension.lower().lstrip(".")) if requested_extension else None
    if requested_names:
        return set(requested_names)
    images = {name: split_sample_key(name) for name in names if is_image_name(name)}
    if names and not images:
        raise UserError(
            f"{path} holds no image files. Its files end in {', '.join(sorted(names_by_extension)[:10])}. If one kind "
            "is images, pass its extension as --image-column."
        )
    keys_with_main_image = {key for key, extension in images.values() if "." not in extension}
    return {
        name
        for name, (key, extension) in images.items()
        if key not in keys_with_main_image or not extension.rpartition(".")[0].replace("_", "").isalpha()
    }


def _read_member_text(file: BinaryIO, member_index: MemberIndex, occurrence: int, name: str) -> str:
    offset, size = member_index[name, occurrence]
    if size > MAX_LINE_LENGTH:
        raise ValueError(f"{name} is over {MAX_LINE_LENGTH:,} bytes. Shorten or remove it")
    file.seek(offset)
    return file.read(size).decode("utf-8-sig")


def _build_member_index(path: Path, file: BinaryIO) -> MemberIndex:
    """Index `file`, the open shard at `path`, so that an image is paired with sidecars that are not adjacent to it."""
    member_index: MemberIndex = {}
    occurrences: Counter[str] = Counter()
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # otherwise tarfile keeps every header in memory
                name = posixpath.normpath(member.name).lstrip("/")
                if not member.isdir() and not any(map(is_hidden_or_system_file, name.split("/"))):
                    member_index[name, occurrences[name]] = member.offset_data, member.size if member.isreg() else 0
                    occurrences[name] += 1
                if len(member_index) > MAX_MEMBER_COUNT:
                    raise UserError(f"{path} has over {MAX_MEMBER_COUNT:,} files. Split it into smaller shards.")
            # tarfile treats a truncated or corrupt header as the end of the archive.
            file.seek(tar.offset)
            if file.read(2 * tarfile.BLOCKSIZE) != bytes(2 * tarfile.BLOCKSIZE):
                raise tarfile.ReadError("no end marker")
    except (tarfile.TarError, ValueError) as error:
        raise UserError(
            f"{path} is truncated, corrupt or compressed ({error}). Download it again, or decompress it."
        ) from error
    return member_index
