"""The reader for directories of image files: flat, nested, one directory for each class, or PASCAL VOC's layout.

Captions and labels come from directory names, sidecar files and annotation tables.
"""

import posixpath
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from loopclip.bank.sources.annotation_files import (
    AnnotationTable,
    check_for_unread_split_file,
    find_annotations,
    select_annotations,
)
from loopclip.bank.sources.cell_values import NO_COLUMN, parse_label
from loopclip.bank.sources.directory_walk import list_children, walk_directory
from loopclip.bank.sources.filesystem import is_image_name, iterate_nonempty_lines, iterate_numbered_lines
from loopclip.bank.sources.image_paths import list_image_files
from loopclip.bank.sources.records import RawRecord, ScanContext, SplitListings
from loopclip.bank.sources.sidecar_files import CAPTION_EXTENSIONS, SidecarReader, match_sidecars
from loopclip.bank.sources.split_names import (
    DirectorySplit,
    assign_splits_by_directory,
    find_split_in_name,
    parse_split_name,
)
from loopclip.bank.sources.tables import is_in_sample
from loopclip.runtime.errors import UserError

PREVIEW_IMAGE_COUNT = 10_000  # a preview samples a larger directory
WRAPPER_DIRECTORY_NAMES = ("images", "imgs", "img", "data")
VOC_IMAGE_DIRECTORY = "JPEGImages"
VOC_TASKS = ("Main", "Segmentation")  # in order of preference
VOC_LIST_FILENAMES = ("train.txt", "trainval.txt", "val.txt", "test.txt")


def list_image_directory(
    directory: Path, context: ScanContext, split: str = "", parent_annotations: Sequence[AnnotationTable] = ()
) -> SplitListings:
    """List the images below `directory`. If it is one `split` of its parent, pass the `parent_annotations`."""
    image_counts, extensions, has_caption_files = _scan_image_directories(directory, context)
    # The value of --caption-column may be meant for another source of the same command.
    sidecar_context = context
    requested_extension = (context.caption_column or "").lower().rpartition(".")[2]
    if context.caption_column != NO_COLUMN and extensions.isdisjoint({"json", requested_extension}):
        sidecar_context = replace(context, caption_column=None)
    candidates = find_annotations(directory, context)
    candidates += [annotation for annotation in parent_annotations if annotation.filename_split in (None, split)]
    annotations = select_annotations(candidates, has_caption_files, context)

    directory_splits: dict[str, DirectorySplit] = {}
    voc_splits: dict[str, str] = {}
    if not (split or context.split_column or any("split" in annotation.used_roles for annotation in annotations)):
        directory_splits = assign_splits_by_directory(directory, image_counts)
        if not directory_splits:
            voc_splits = _read_voc_splits(directory, image_counts, context)
            if not voc_splits:
                check_for_unread_split_file(directory)
    for path in image_counts:
        directory_splits.setdefault(path, DirectorySplit("", path))
        if _is_voc_image_directory(path):  # JPEGImages is not a class
            directory_splits[path] = directory_splits[path]._replace(class_path="")

    class_depth = None
    if context.label_column != NO_COLUMN:
        class_paths = {class_path for _, class_path in directory_splits.values()}
        class_depth = _find_class_depth(split or directory.name, class_paths, has_caption_files)
    if class_depth is not None and not context.label_column:
        annotations = [annotation.without_redundant_labels() for annotation in annotations]
    stride = sum(image_counts.values()) // PREVIEW_IMAGE_COUNT + 1 if context.is_preview else 1

    def iterate_records() -> Iterator[RawRecord]:
        has_table_labels = False
        for annotation in annotations:
            for record in annotation.iterate_records(directory):
                context.log_once(f"Reading {annotation.table.path} with the images.")
                has_table_labels = has_table_labels or record.label is not None
                if is_in_sample(record.key, stride):
                    yield record
        label_depth = None if has_table_labels else class_depth
        for record in _iterate_image_records(directory, directory_splits, label_depth, stride, sidecar_context):
            if voc_splits and not record.split:
                record = record._replace(split=voc_splits.get(record.key.rpartition(".")[0], "train"))
            yield record

    listings = list_image_files(directory, iterate_records(), [directory], context)
    return {name: replace(listing, sampling_factor=stride) for name, listing in listings.items()}


def _scan_image_directories(root: Path, context: ScanContext) -> tuple[dict[str, int], set[str], bool]:
    """Scan the directories below `root` that hold images, and report any directories of masks.

    Returns their image counts by relative path, the extensions in those that also hold other files, and whether
    there are caption files.
    """
    image_counts = {}
    extensions: set[str] = set()
    has_caption_files = False
    mask_directories: list[Path] = []
    for prefix, file_names in walk_directory(root, mask_directories=mask_directories):
        image_names = list(filter(is_image_name, file_names))
        if not image_names:
            continue
        image_counts[prefix.removesuffix("/")] = len(image_names)
        if len(image_names) < len(file_names):
            extensions.update(name.rpartition(".")[2].lower() for name in file_names)
            stem = image_names[0].rpartition(".")[0]
            has_caption_files |= any(f"{stem}.{extension}" in file_names for extension in CAPTION_EXTENSIONS)
    if mask_directories:
        examples = ", ".join(f"{path.relative_to(root).as_posix()}/" for path in mask_directories[:3])
        remainder = f" and {len(mask_directories) - 3:,} more" if len(mask_directories) > 3 else ""
        context.report_unused(
            f"{root}: the images in {examples}{remainder} are taken for segmentation masks or other per-pixel maps, "
            f"and are not read. To read such a directory, pass --data {shlex.quote(str(mask_directories[0]))}"
        )
    return image_counts, extensions, has_caption_files


def _iterate_image_records(
    root: Path,
    directory_splits: Mapping[str, DirectorySplit],
    class_depth: int | None,
    stride: int,
    context: ScanContext,
) -> Iterator[RawRecord]:
    """Yield a record, with the contents of its sidecars, for about one image in `stride` below `root`.

    `class_depth` is the index of the label among the components of a class path in `directory_splits`.
    """
    reader = SidecarReader(context, one_caption_per_line=True, is_shard=False)
    for prefix, file_names in walk_directory(root):
        directory = root / prefix
        handled_names = {path.name for path in context.handled_paths if path.parent == directory}
        image_names = list(filter(is_image_name, file_names))
        other_names = [name for name in file_names if not is_image_name(name) and name not in handled_names]
        get_sidecars = match_sidecars(image_names if other_names else (), other_names)
        sidecar_names: set[str] = set()
        split, class_path = directory_splits.get(prefix.removesuffix("/"), ("", ""))
        components = class_path.split("/")
        directory_label = None
        if class_depth is not None and class_depth < len(components):
            directory_label = parse_label(components[class_depth])
        for name in image_names:
            sidecars = get_sidecars(name) if other_names else {}
            sidecar_names.update(sidecars.values())
            if not is_in_sample(prefix + name, stride):
                reader.used_names.update(sidecars.values())
                continue
            record = RawRecord(prefix + name)
            try:
                if sidecars:
                    record = reader.build_record(record.key, sidecars, partial(_read_sidecar_text, directory))
            except (ValueError, RecursionError) as error:
                raise UserError(f"Beside {directory / name}: {error}.") from error
            # A directory's name is more informative than a sidecar's number, unless --label-column selects the sidecar.
            sidecar_label = record.label if context.label_column or directory_label is None else None
            yield record._replace(label=sidecar_label or directory_label, split=record.split or split)
        reader.count_unread_files(other_names, sidecar_names, prefix)
    reader.report_unread_files(root)


def _read_sidecar_text(directory: Path, name: str) -> str:
    path = directory / name
    if path.suffix.lower() == ".json":
        return path.read_text(encoding="utf-8-sig")
    return "\n".join(line for _, line in iterate_numbered_lines(path))


def _find_class_depth(parent_name: str, paths: Collection[str], has_caption_files: bool, depth: int = 0) -> int | None:
    """Return the index of the component of `paths` that is the class, if any. `paths` are below `parent_name`."""
    first_components = {path.partition("/")[0] for path in paths}
    names = first_components - {""}
    if not names or (has_caption_files and all(map(str.isdigit, names))):  # img2dataset's numbered shards
        return None
    if len(first_components) > 1:
        return depth if len(names) > 1 else None
    # A small split may have one class. Elsewhere, a single subdirectory is only a wrapper.
    (name,) = names
    is_wrapper = name.lower() in WRAPPER_DIRECTORY_NAMES or find_split_in_name(name) == find_split_in_name(parent_name)
    if parse_split_name(parent_name) and not is_wrapper:
        return depth
    return _find_class_depth(name, {path.partition("/")[2] for path in paths}, has_caption_files, depth + 1)


def _is_voc_image_directory(relative_path: str) -> bool:
    return posixpath.basename(relative_path) == VOC_IMAGE_DIRECTORY


def _read_voc_splits(root: Path, image_directories: Iterable[str], context: ScanContext) -> dict[str, str]:
    """Map each listed validation or test image, by its path below `root` without the extension, to its split.

    The names of the lists are matched in any letter case.
    """
    split_by_stem: dict[str, str] = {}
    for image_directory in filter(_is_voc_image_directory, image_directories):
        for task in VOC_TASKS:
            list_directory = root / posixpath.dirname(image_directory) / "ImageSets" / task
            file_names = list_children(list_directory)[1] if list_directory.is_dir() else []
            list_names = [name for name in file_names if name.lower() in VOC_LIST_FILENAMES]
            task_splits = {
                f"{image_directory}/{image_id}": split
                for split in ("val", "test")
                for name in list_names
                if name.lower() == f"{split}.txt"
                for image_id in iterate_nonempty_lines(list_directory / name)
            }
            if task_splits:
                split_by_stem |= task_splits
                context.handled_paths.update(list_directory / name for name in list_names)
                break
    return split_by_stem
