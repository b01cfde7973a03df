"""Entry points for reading a source of images, captions and labels. docs/sources.md describes the formats."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from braceexpand import braceexpand

from loopclip.bank import remote
from loopclip.bank.images import is_local_path
from loopclip.bank.sources.checksums import hash_file_contents
from loopclip.bank.sources.class_names import build_class_set, build_source
from loopclip.bank.sources.filesystem import (
    find_common_directory,
    is_file,
    is_hidden_or_system_file,
    normalize_split_name,
    to_absolute_path,
    wrap_read_errors,
)
from loopclip.bank.sources.format_detection import NamedSplits, list_data_files, list_root_directory
from loopclip.bank.sources.named_datasets import DATASET_ORIGINS, download_dataset
from loopclip.bank.sources.records import DeadLinkReader, Record, ScanContext, Source, SourceOptions, to_valid_utf8
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError

__all__ = ["Record", "Source", "SourceOptions", "add_content_fingerprint", "open_splits", "scan_splits"]

MAX_SHARD_COUNT = 1_000_000


def open_splits(spec: str, options: SourceOptions) -> dict[str, Source]:
    """Open the data set at `spec`, which is a path, URL, pattern or data set name.

    Returns its "train", "val" and "test" splits, which share one class list, or {"": source} if it has no splits.
    """
    return {split: add_content_fingerprint(source) for split, source in scan_splits(spec, options).items()}


def add_content_fingerprint(source: Source) -> Source:
    """Return `source` with a fingerprint that also covers every byte of its images."""
    embedded_hash = hashlib.sha256()

    def iterate_image_paths() -> Iterator[Path]:
        for record in source.iterate_records():
            if isinstance(record.image, bytes):
                embedded_hash.update(hashlib.sha256(record.image).digest())
            else:
                yield record.image

    paths = source.shard_paths or iterate_image_paths()
    file_hash = hash_file_contents(source.name, paths, len(source.shard_paths) or source.image_count)
    hashed_text = source.fingerprint + file_hash + embedded_hash.hexdigest()
    return replace(source, fingerprint=hashlib.sha256(hashed_text.encode()).hexdigest())


def scan_splits(spec: str, options: SourceOptions) -> dict[str, Source]:
    """Open `spec` as `open_splits` does, but read no image. The fingerprints cover only the metadata."""
    if not spec.strip():
        raise UserError("The source is empty. Pass a directory, a table or a data set's name.")
    context = ScanContext.from_options(options)
    remote.clear_listings()  # a long-lived process must not use stale listings
    path = _resolve_url(spec) if "://" in spec else to_absolute_path(spec)
    with wrap_read_errors(path):
        name_prefix, splits = _list_source(spec, path, context)
    class_set = build_class_set(path, [listing for _, listing in splits.values()], context)
    context.name_indexes.clear()
    sources = {
        split: build_source(to_valid_utf8(f"{name_prefix}/{part_name}".strip("/")), listing, class_set)
        for split, (part_name, listing) in splits.items()
    }
    for source in sources.values():
        if 0 < source.captioned_image_count < source.image_count and source.sampling_factor == 1:
            uncaptioned_count = source.image_count - source.captioned_image_count
            log_info(
                f"{source.name}: {uncaptioned_count:,} of {source.image_count:,} images have no caption. A bank keeps "
                'them, and lists them: loopclip bank sql "FROM skipped"'
            )
    return _attach_dead_links(sources, context)


def _attach_dead_links(sources: dict[str, Source], context: ScanContext) -> dict[str, Source]:
    """Attach each file's dead links to the split in `sources` whose images it holds, or else to the first split."""
    split_by_shard = {path: split for split in reversed(sources) for path in sources[split].shard_paths}
    readers: dict[str, list[DeadLinkReader]] = {split: [] for split in sources}
    for path, reader in context.dead_link_readers.items():
        readers[split_by_shard.get(path, next(iter(sources)))].append(reader)
    context.dead_link_readers.clear()
    return {split: replace(source, dead_link_readers=tuple(readers[split])) for split, source in sources.items()}


def _resolve_url(url: str) -> Path:
    """Convert `url` to a path, and check access to it: fsspec otherwise reports a denied request as a missing file."""
    try:
        path = to_absolute_path(url)
        with suppress(FileNotFoundError):
            remote.get_file_info(path)
    except UserError:
        raise
    except Exception as error:  # each storage client has its own exception types
        raise UserError(f"Cannot reach {url}: {error}. Check the URL and your credentials.") from error
    return path


def _list_source(spec: str, path: Path, context: ScanContext) -> tuple[str, NamedSplits]:
    """Return the prefix of the sources' names, and the splits. `path` is `spec` as an absolute path."""
    if path.is_dir():
        return _get_name_prefix(path), list_root_directory(path, context)
    if spec in DATASET_ORIGINS and not path.exists():
        return spec, list_root_directory(download_dataset(spec), context)
    paths = [path] if path.is_file() else _expand_pattern(path)
    splits = list_data_files(paths, context)
    return _get_name_prefix(find_common_directory(paths) if len(splits) > 1 else paths[0].parent), splits


def _get_name_prefix(directory: Path) -> str:
    return f"{directory.parent.name}/{directory.name}" if normalize_split_name(directory.name) else directory.name


def _expand_pattern(pattern: Path) -> list[Path]:
    """Return the files that match `pattern`, such as `{00000..00099}.tar` or `*/*.tar`.

    Each brace expansion must match at least one file.
    """
    # braceexpand holds each range in memory.
    if any(abs(int(start) - int(end)) > MAX_SHARD_COUNT for start, end in re.findall(r"(\d+)\.\.(\d+)", str(pattern))):
        raise UserError(f"{pattern} names over {MAX_SHARD_COUNT:,} files. Narrow the range.")
    unique_paths: dict[Path, None] = {}
    try:
        for path in map(to_absolute_path, braceexpand(str(pattern), escape=False)):
            matches = [path] if path.is_file() else _glob_files(path)
            if not matches:
                dataset_names = ", ".join(DATASET_ORIGINS)
                raise UserError(
                    f"There is no file or directory {path}. Pass an existing path, or one of {dataset_names}."
                )
            unique_paths.update(dict.fromkeys(matches))
    except ValueError as error:
        raise UserError(f"{pattern} has an unmatched brace. Write a range as {{000..009}}.") from error
    return list(unique_paths)


def _glob_files(pattern: Path) -> list[Path]:
    """Return the sorted files that match the wildcards in `pattern`, without hidden or system files."""
    base_directory = next((path for path in pattern.parents if not re.search(r"[*?]", str(path))), pattern.parent)
    relative_pattern = pattern.relative_to(base_directory).as_posix()
    if not re.search(r"[*?\[]", relative_pattern):
        return []
    matches = list(base_directory.glob(re.sub(r"\*\*(?=[^/])", "**/*", relative_pattern)))
    if not is_local_path(base_directory):
        for directory in {path.parent for path in matches}:
            remote.list_directory(directory)  # caches the listing, so that each lookup takes constant time
    return sorted(
        path
        for path in filter(is_file, matches)
        if not any(map(is_hidden_or_system_file, path.relative_to(base_directory).parts))
    )
