"""Detection of a source's format and splits from its directory structure and file names."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from loopclip.bank.images import is_local_path
from loopclip.bank.sources.annotation_files import (
    MODEL_OUTPUT_WORDS,
    AnnotationTable,
    find_annotations,
    report_tables_in_parent,
)
from loopclip.bank.sources.cell_values import NO_COLUMN
from loopclip.bank.sources.directory_walk import (
    has_images,
    has_images_or_shards,
    iterate_image_names,
    list_children,
    walk_directory,
)
from loopclip.bank.sources.filesystem import (
    POSSIBLE_TABLE_SUFFIXES,
    SHARD_SUFFIXES,
    TABLE_SUFFIXES,
    find_common_directory,
    is_image_name,
    normalize_split_name,
)
from loopclip.bank.sources.image_folder_reader import list_image_directory
from loopclip.bank.sources.named_datasets import AIRCRAFT_CLASSES_FILENAME, list_aircraft, list_known_json
from loopclip.bank.sources.records import EmptySourceError, ScanContext, SplitListing, SplitListings
from loopclip.bank.sources.sidecar_files import is_documentation_file
from loopclip.bank.sources.split_names import (
    NO_SPLITS_FLAG,
    SPLIT_ORDER,
    find_split_directories,
    find_split_in_name,
    make_ambiguous_split_error,
    parse_split_name,
    split_into_words,
)
from loopclip.bank.sources.tables import list_tables
from loopclip.bank.sources.webdataset_reader import list_tar_shards
from loopclip.runtime.errors import UserError

# A part is a directory or a group of files. Its name is its path below the root, as in the source's name.
NamedSplits = dict[str, tuple[str, SplitListing]]  # each split's part name and listing
SourceParts = dict[str, tuple[str, SplitListings]]  # the same, before the splits that the rows name are applied

TRAIN_SPLIT = "train"
DATASET_INFO_FILENAMES = (
    "dataset_dict.json",
    "classnames.txt",
    "zeroshot_classification_templates.txt",
    "dataset_type.txt",
)
_METADATA_TABLE_NAME = re.compile(r"(metadata|captions)\.(csv|tsv|jsonl|parquet)|captions\.txt", re.IGNORECASE)


def list_root_directory(root: Path, context: ScanContext) -> NamedSplits:
    """Detect the format of the data set in the directory `root`, and list its splits."""
    directory_names, file_names = list_children(root)
    if AIRCRAFT_CLASSES_FILENAME in file_names:
        list_names = {split: f"images_variant_{split}.txt" for split in SPLIT_ORDER}
        present_names = {split: name for split, name in list_names.items() if name in file_names}
        parts = {split: (name, list_aircraft(root / name, context)) for split, name in present_names.items()}
        return _merge_parts(root, parts)
    coop_names = [name for name in file_names if name.startswith("split_zhou_")]
    if coop_names:
        return list_data_files([root / coop_names[0]], context)

    split_files = _find_split_files(root, file_names)
    data_directory_names = []
    if any(map(find_split_in_name, directory_names)):  # otherwise the traversal is unnecessary
        data_directory_names = [name for name in directory_names if has_images_or_shards(root / name)]
    raise_if_ambiguous = not split_files and context.split_column != NO_COLUMN
    split_directories = _map_splits_to_directories(root, data_directory_names, raise_if_ambiguous)
    if not split_directories and not split_files:
        if _has_wrapper_directory(root, directory_names, file_names) and not find_annotations(root, context):
            return list_root_directory(root / directory_names[0], context)
        splits = _merge_parts(root, _list_single_directory(root, context))
        is_annotated = any(listing.caption_count or listing.label_counts for _, listing in splits.values())
        if not is_annotated and is_local_path(root) and NO_COLUMN not in (context.caption_column, context.label_column):
            report_tables_in_parent(root, context)
        return splits

    parts = _list_split_parts(root, file_names, split_files, split_directories, context)
    unused_names: list[str] = []
    if not split_files:
        unused_names += [f"{name}/" for name in data_directory_names if name not in split_directories.values()]
    unused_names += [
        name
        for name in file_names
        if root / name not in context.handled_paths and not _is_supporting_file(name, split_files)
    ]
    if unused_names:
        remainder = f" and {len(unused_names) - 3:,} more" if len(unused_names) > 3 else ""
        examples = ", ".join(unused_names[:3])
        context.report_unused(f"{root} is read by its splits, which leaves out {examples}{remainder}.")
    return _merge_parts(root, parts)


def list_data_files(paths: Sequence[Path], context: ScanContext) -> NamedSplits:
    """List the splits of the tables or shards in `paths`, which the user named directly or by a pattern."""
    groups = _group_files_by_split(paths)
    parts = _list_file_groups(groups, context, TRAIN_SPLIT in groups)
    if len({name for name, _ in parts.values()}) < len(parts):  # such as train/0.tar and test/0.tar
        parts = {split: (f"{split}/{name}", listings) for split, (name, listings) in parts.items()}
    return _merge_parts(paths[0].parent, parts)


def _list_split_parts(
    root: Path,
    file_names: Sequence[str],
    split_files: Mapping[str, list[Path]],
    split_directories: Mapping[str, str],
    context: ScanContext,
) -> SourceParts:
    """List each split of `root` from `split_files`, or else from a metadata table, or else from `split_directories`."""
    parts = _list_file_groups(split_files, context, TRAIN_SPLIT in split_files or TRAIN_SPLIT in split_directories)
    context.handled_paths.update(path for paths in split_files.values() for path in paths)
    metadata_path = _find_metadata_table(root, file_names)
    for split, name in split_directories.items():
        if metadata_path and split not in parts:  # train.csv already describes train/
            with suppress(EmptySourceError):
                parts[split] = name, list_tables([metadata_path], context, key_prefix=f"{name}/")
                context.handled_paths.add(metadata_path)
    remaining_directories = {split: name for split, name in split_directories.items() if split not in parts}
    if remaining_directories:
        annotations = [
            annotation
            for annotation in find_annotations(root, context)
            if annotation.table.path != metadata_path or not parts
        ]
        for split, name in remaining_directories.items():
            is_evaluation_split = split != TRAIN_SPLIT and TRAIN_SPLIT in split_directories
            split_context = replace(context, allow_missing_columns=is_evaluation_split)
            _, listings = _list_single_directory(root / name, split_context, split, annotations)[""]
            parts[split] = name, listings
    return parts


def _merge_parts(root: Path, parts: SourceParts) -> NamedSplits:
    """Combine the splits that the names of `parts` give with the splits that their rows give.

    A part whose rows name several splits is divided. If they name one, either name can exclude it from training.
    """
    splits: NamedSplits = {}
    for part_split, (part_name, listings) in parts.items():
        has_several_splits = len(listings) > 1
        for row_split, listing in listings.items():
            split = row_split if has_several_splits or (row_split and part_split in ("", TRAIN_SPLIT)) else part_split
            if split in splits:
                raise UserError(
                    f"{root} has two {split} splits, in {splits[split][0]} and {part_name}. Pass each separately or, "
                    f"to use only the names of files and directories, pass {NO_SPLITS_FLAG}."
                )
            splits[split] = f"{part_name}/{row_split}".strip("/") if has_several_splits else part_name, listing
    return {split: splits[split] for split in SPLIT_ORDER if split in splits}


def _list_file_groups(groups: Mapping[str, list[Path]], context: ScanContext, has_train_split: bool) -> SourceParts:
    """List the files of each split in `groups`. With `has_train_split`, the other splits may lack columns."""
    evaluation_context = replace(context, allow_missing_columns=True) if has_train_split else context
    return {
        split: (_format_part_name(paths), _list_files(paths, context if split == TRAIN_SPLIT else evaluation_context))
        for split, paths in groups.items()
    }


def _format_part_name(paths: Sequence[Path]) -> str:
    """Return `train` if `paths` is a full set like `train-00000-of-00002.parquet`, else a file name or a range."""
    match = re.fullmatch(r"(.+)-\d+-of-(\d+)\.\w+", paths[0].name)
    if match and int(match[2]) == len(paths):
        return match[1]
    return paths[0].name if len(paths) == 1 else f"{paths[0].stem}..{paths[-1].name}"


def _list_files(paths: Sequence[Path], context: ScanContext) -> SplitListings:
    """List `paths`, which must all have one suffix, with the reader for their format."""
    first_path = paths[0]
    suffixes = {path.suffix.lower() for path in paths}
    if len(suffixes) > 1:
        example = shlex.quote(str(first_path.parent / f"*{first_path.suffix}"))
        raise UserError(
            f"{first_path.parent} has {' and '.join(sorted(suffixes))} files. Pass one kind, as in {example}"
        )
    if suffixes == {".tar"}:
        return list_tar_shards(paths, context)
    if first_path.name.startswith("images_variant_"):
        return list_aircraft(first_path, context)
    if suffixes == {".json"} and len(paths) == 1:
        listings = list_known_json(first_path, context)
        if listings:
            return listings
    if suffixes.issubset(POSSIBLE_TABLE_SUFFIXES):
        return list_tables(paths, context)
    if is_image_name(first_path.name):
        raise UserError(f"{first_path} is an image. Pass its directory, {first_path.parent}, or a table of images.")
    raise UserError(
        f"{first_path} is not a known kind of source. Pass a directory of images, a table (.csv, .tsv, .json, .jsonl, "
        ".parquet) or WebDataset shards (.tar). Unpack an archive and save a spreadsheet as CSV first."
    )


def _list_single_directory(
    directory: Path, context: ScanContext, split: str = "", parent_annotations: Sequence[AnnotationTable] = ()
) -> SourceParts:
    """List `directory`, whose children are not named for splits.

    If it is one `split` of its parent directory, `parent_annotations` are the tables found there.
    """
    _, file_names = list_children(directory)
    has_split_lists = len({find_split_in_name(name) for name in file_names if name.endswith("txt")} - {None}) > 1
    metadata_path = _find_metadata_table(directory, file_names)
    if metadata_path and not (has_split_lists and has_images(directory)):
        return {"": ("", _list_metadata_table(metadata_path, file_names, context))}
    if has_images(directory):
        directory_split = split or parse_split_name(directory.name) or ""
        return {"": ("", list_image_directory(directory, context, directory_split, parent_annotations))}
    relative_paths = [prefix + name for prefix, names in walk_directory(directory) for name in names]
    data_paths = (
        _select_data_files(directory, [path for path in relative_paths if path.lower().endswith(SHARD_SUFFIXES)])
        or _select_data_files(directory, file_names)
        or [directory / name for name in file_names if name.endswith(".json")][:1]
    )
    if not data_paths:
        contents = "nor any other file"
        if relative_paths:
            contents = f"only files such as {relative_paths[0]}. Unpack any archive first"
        raise EmptySourceError(
            f"{directory} holds no images, shards or tables, {contents}. docs/sources.md lists the formats."
        )
    groups = {"": data_paths} if split else _group_files_by_split(data_paths)
    parts = _list_file_groups(groups, context, TRAIN_SPLIT in groups)
    return {name: (name, listings) for name, (_, listings) in parts.items()}


def _list_metadata_table(table_path: Path, sibling_names: Sequence[str], context: ScanContext) -> SplitListings:
    """List `table_path`. Report the other data files in `sibling_names`, and any images that it does not name."""
    listings = list_tables([table_path], context)
    for path in _select_data_files(table_path.parent, [name for name in sibling_names if name != table_path.name])[:3]:
        context.report_unused(
            f"{path.name} is not read beside {table_path.name}. To read it, pass --data {shlex.quote(str(path))}"
        )
    image_count = sum(1 for _ in iterate_image_names(table_path.parent))
    unlisted_count = image_count - sum(listing.image_count for listing in listings.values())
    if unlisted_count > 0 and not context.images and all(listing.sampling_factor == 1 for listing in listings.values()):
        context.report_unused(
            f"{table_path} does not name {unlisted_count:,} of the images in its directory, so they are left out."
        )
    return listings


def _select_data_files(directory: Path, names: Sequence[str]) -> list[Path]:
    """Return the shards or else the tables in `names`. Tars come first: img2dataset writes a Parquet index for each."""
    names = [name for name in names if not re.search(r"(^|/)cache-\w+\.arrow$", name)]  # from Hugging Face's `map`
    for suffixes in (*SHARD_SUFFIXES, TABLE_SUFFIXES):
        paths = [directory / name for name in names if name.lower().endswith(suffixes)]
        if paths:
            return paths
    return []


def _find_metadata_table(directory: Path, file_names: Sequence[str]) -> Path | None:
    """Return the table in `file_names` that describes the whole of `directory`, such as metadata.csv."""
    table_names = list(filter(_METADATA_TABLE_NAME.fullmatch, file_names))
    if len(table_names) > 1:
        raise UserError(
            f"{directory} has both {table_names[0]} and {table_names[1]}. Pass the path of the one to read."
        )
    return directory / table_names[0] if table_names else None


def _map_splits_to_directories(root: Path, directory_names: Sequence[str], raise_if_ambiguous: bool) -> dict[str, str]:
    """Map each split to its name in `directory_names`, which are children of `root`."""
    name_by_split: dict[str, str] = {}
    for name, split in find_split_directories(root, directory_names, raise_if_ambiguous).items():
        if name_by_split.setdefault(split, name) != name:
            raise UserError(
                f"{root} has both {name_by_split[split]} and {name}. Pass each separately, as --data or --eval."
            )
    if not name_by_split and raise_if_ambiguous:
        # A class named `train` would not have the same subdirectories as a sibling.
        for name in filter(parse_split_name, directory_names):
            class_names = set(list_children(root / name)[0])
            if len(class_names) < 2:
                continue
            for sibling in directory_names:
                if sibling != name and len(class_names.intersection(list_children(root / sibling)[0])) > 1:
                    raise make_ambiguous_split_error(root, [name, sibling])
    return name_by_split


def _find_split_files(root: Path, file_names: Sequence[str]) -> dict[str, list[Path]]:
    """Group by split the `file_names` like `train.csv`, `test-00000-of-00001.parquet` or `cc3m-validation-0000.tar`."""
    names_by_split: dict[str, list[str]] = {}
    for name in file_names:
        if name.lower().endswith((".tar", *TABLE_SUFFIXES)) and MODEL_OUTPUT_WORDS.isdisjoint(split_into_words(name)):
            split = find_split_in_name(name)
            if split:
                names_by_split.setdefault(split, []).append(name)
    if len(names_by_split) == 1:
        (names,) = names_by_split.values()
        if not normalize_split_name(re.split("[-.]", names[0])[0]):  # test_notes.csv alone does not make a split
            return {}
    return {split: _select_data_files(root, names) for split, names in names_by_split.items()}


def _group_files_by_split(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Group `paths` by the split in their file or directory names. Return {"": paths} unless there are several."""
    common_directory = find_common_directory(paths)
    groups: dict[str, list[Path]] = {}
    for path in paths:
        components = reversed(path.relative_to(common_directory).parts)
        groups.setdefault(next(filter(None, map(find_split_in_name, components)), ""), []).append(path)
    if "" in groups and groups.keys() & {"val", "test"}:
        evaluation_paths = groups.get("test") or groups["val"]
        raise UserError(
            f"{evaluation_paths[0]} is named for a split, but {groups[''][0]} is not. Pass the files of each split "
            "separately, by their directory or a pattern, as --data or --eval."
        )
    return groups if len(groups) > 1 and "" not in groups else {"": list(paths)}


def _is_supporting_file(name: str, split_files: Mapping[str, list[Path]]) -> bool:
    """Return whether the file `name` at the root needs no warning, although it is not read as a split."""
    is_tar_index = name.endswith(".parquet") and any(paths[0].suffix == ".tar" for paths in split_files.values())
    is_table_image = bool(split_files) and is_image_name(name)
    return is_documentation_file(name) or name in DATASET_INFO_FILENAMES or is_tar_index or is_table_image


def _has_wrapper_directory(root: Path, directory_names: Sequence[str], file_names: Sequence[str]) -> bool:
    """Return whether the only subdirectory of `root` holds the data, as in a Hub repository or unpacked archive."""
    if len(directory_names) != 1:
        return False
    wrapper = root / directory_names[0]
    if wrapper.is_symlink() or _has_data_files(root, file_names) or any(map(is_image_name, file_names)):
        return False
    nested_directory_names, nested_file_names = list_children(wrapper)
    return (
        _has_data_files(wrapper, nested_file_names)
        or AIRCRAFT_CLASSES_FILENAME in nested_file_names
        or bool(find_split_directories(wrapper, nested_directory_names, raise_if_ambiguous=False))
    )


def _has_data_files(directory: Path, file_names: Sequence[str]) -> bool:
    return bool(_find_metadata_table(directory, file_names) or _select_data_files(directory, file_names))
