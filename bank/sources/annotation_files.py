"""Annotation tables inside a directory of images. Unambiguous ones are read, and the others are reported as unused."""

import posixpath
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from loopclip.bank.sources.cell_values import NO_COLUMN
from loopclip.bank.sources.columns import ROLE_BY_FILENAME_WORD, SAMPLE_ROW_COUNT, find_filename_roles
from loopclip.bank.sources.directory_walk import list_children
from loopclip.bank.sources.filesystem import COLUMNAR_SUFFIXES, POSSIBLE_TABLE_SUFFIXES, is_file, is_image_name, to_nfc
from loopclip.bank.sources.image_paths import ANNOTATION_DIRECTORY_NAMES, PROBE_CELL_COUNT, AmbiguousIdError
from loopclip.bank.sources.parquet_reader import find_embedded_image_column
from loopclip.bank.sources.records import RawRecord, ScanContext
from loopclip.bank.sources.sidecar_files import is_documentation_file, split_sample_key
from loopclip.bank.sources.split_names import NO_SPLITS_FLAG, find_split_in_name, split_into_words
from loopclip.bank.sources.tables import Table
from loopclip.runtime.errors import UserError

MAX_CANDIDATE_COUNT = 24
MIN_COVERAGE_FRACTION = 0.25  # of the images, by a table of ids
MAX_PROBED_JSON_BYTES = 2**24  # a larger file is parsed only if its name implies captions or labels
MODEL_OUTPUT_WORDS = {"prediction", "predictions", "pred", "preds", "result", "results"}
MODEL_OUTPUT_WORDS |= {"submission", "output", "scores"}
ANNOTATION_WORDS = {*ROLE_BY_FILENAME_WORD, "annotations", "metadata", "gt"}


@dataclass(frozen=True)
class AnnotationTable:
    """A table whose image paths are relative to `image_directory`."""

    table: Table
    image_directory: Path
    used_roles: frozenset[str] = frozenset()  # those of "caption", "label" and "split" that are read from it

    @property
    def filename_split(self) -> str | None:
        return find_split_in_name(self.table.path.stem)

    @property
    def available_roles(self) -> set[str]:
        roles = self.table.roles
        # A table of bounding boxes gives one image several labels.
        image_labels = {(str(row.get(roles.image)), str(row.get(roles.label or ""))) for row in self.table.sample_rows}
        is_single_label = len(image_labels) == len({image for image, _ in image_labels})
        label_columns = is_single_label and (roles.label or roles.one_hot)
        columns_by_role = {"caption": roles.captions, "label": label_columns, "split": roles.split}
        return {role for role, columns in columns_by_role.items() if columns}

    @property
    def is_unambiguous(self) -> bool:
        """False for a model's output, and for a class list or note whose first words happen to match image names."""
        table = self.table
        cells = table.sample_image_cells
        if MODEL_OUTPUT_WORDS.intersection(split_into_words(table.path.stem)):
            return False
        name_index = None if all(map(is_image_name, cells)) else table.locator.find_name_index(cells)
        if name_index is None:
            return True
        match_count = len(set(filter(None, map(name_index.find_path, cells))))
        has_enough_coverage = (
            self.filename_split is not None
            or len(table.sample_rows) == SAMPLE_ROW_COUNT
            or match_count >= MIN_COVERAGE_FRACTION * name_index.image_count
        )
        return has_enough_coverage and match_count > len(set(cells)) / 2

    def iterate_records(self, directory: Path) -> Iterator[RawRecord]:
        """Yield the `used_roles` of each row whose image is below `directory`, with a key relative to `directory`."""
        removed_prefix = _get_relative_prefix(directory, self.image_directory)
        added_prefix = _get_relative_prefix(self.image_directory, directory)
        if not (directory.is_relative_to(self.image_directory) or added_prefix):
            return
        for record in self.table.iterate_records():
            if record.key.startswith(removed_prefix):
                yield record._replace(
                    key=added_prefix + record.key.removeprefix(removed_prefix),
                    label=record.label if "label" in self.used_roles else None,
                    captions=record.captions if "caption" in self.used_roles else (),
                    split=(record.split or self.filename_split or "") if "split" in self.used_roles else "",
                )

    def without_redundant_labels(self) -> "AnnotationTable":
        """Drop the label role if the labels only number the class directories, whose names are more informative."""
        records = islice(self.iterate_records(self.image_directory), len(self.table.sample_rows))
        pairs = {(posixpath.dirname(record.key), record.label or "") for record in records}
        directories = {directory for directory, _ in pairs}
        labels = {label for _, label in pairs}
        if len(pairs) == len(directories) == len(labels) and all(map(str.isdigit, labels)) and all(directories):
            return replace(self, used_roles=self.used_roles - {"label"})
        return self


def find_annotations(directory: Path, context: ScanContext) -> list[AnnotationTable]:
    """Return the tables that name images of `directory`, from it and from subdirectories such as `annotations/`."""
    annotations = []
    for path in _list_candidate_tables(directory):
        try:
            if path.suffix.lower() in COLUMNAR_SUFFIXES and find_embedded_image_column(path, context):
                _report_unused_table(path, [], "holds images of its own", context)
                continue
            table = Table(path, context, image_directory=directory)
            cells = table.sample_image_cells
            image_directory = table.get_candidate_directories()[0]
            name_index = table.locator.find_name_index(cells)
            if name_index:
                # Look up every cell, since any of them may raise AmbiguousIdError.
                has_matches = sum(bool(name_index.find_path(cell)) for cell in cells) > 0
            else:
                has_matches = any(is_file(image_directory / cell) for cell in cells[:PROBE_CELL_COUNT])
            if has_matches:
                annotations.append(AnnotationTable(table, image_directory))
                context.handled_paths.add(path)
        except AmbiguousIdError as error:
            arguments = ["--images", shlex.quote(str(error.suggested_directory))]
            _report_unused_table(path, arguments, "could refer to the images of several directories", context)
        except UserError as error:
            if _has_annotation_name(path) and path.suffix.lower() != ".txt":
                context.handled_paths.add(path)
                context.report_unused(f"{path} is not read. {error}")
    return annotations


def select_annotations(
    candidates: Sequence[AnnotationTable], has_caption_files: bool, context: ScanContext
) -> list[AnnotationTable]:
    """Return the `candidates` to read, with their `used_roles` set, and report the others.

    Each role comes from one table, or from one table for each split. With `has_caption_files`, none gives captions.
    """
    unambiguous = [annotation for annotation in candidates if annotation.is_unambiguous]
    used_roles: dict[Path, set[str]] = {annotation.table.path: set() for annotation in candidates}
    for role in ("label", "split") if has_caption_files else ("caption", "label", "split"):
        for annotation in _select_for_role(role, unambiguous, context):
            used_roles[annotation.table.path].add(role)
    selected = []
    for annotation in candidates:
        path = annotation.table.path
        suggested_option = annotation.table.roles.suggested_option
        if used_roles[path]:
            selected.append(replace(annotation, used_roles=frozenset(used_roles[path])))
        elif annotation.available_roles or suggested_option:
            arguments: list[str] = []
            if annotation.image_directory != path.parent:
                arguments += ["--images", shlex.quote(str(annotation.image_directory))]
            if suggested_option:
                arguments.append(suggested_option)
            _report_unused_table(path, arguments, "may describe these images", context)
            if any("split" in roles for roles in used_roles.values()):
                context.report_unused("A table passed alone is not divided by lists of splits, so keep just one here.")
        else:
            context.report_unused(f"{path} is not read: it gives no captions, and no single label an image.")
    return selected


def report_tables_in_parent(directory: Path, context: ScanContext) -> None:
    """Report the tables beside `directory` that annotate its images. They were not requested, so they are not read."""
    with suppress(UserError):  # the parent may be unreadable
        for path in _list_candidate_tables(directory.parent):
            if _has_split_or_annotation_name(path) and _is_annotation_of(path, directory):
                _report_unused_table(path, [], f"describes the images in {directory.name}/", context)


def check_for_unread_split_file(directory: Path) -> None:
    """Raise UserError if a file name in `directory`, in which no splits were found, implies that it defines splits."""
    for path in _list_candidate_tables(directory):
        if {"split", "splits", "partition"}.intersection(split_into_words(path.stem)):
            raise UserError(
                f"{path} seems to divide the images into splits, in a form that is not read. Replace it by a table "
                f"with the columns image and split or, to train on every image, pass {NO_SPLITS_FLAG}."
            )


def _select_for_role(role: str, annotations: Sequence[AnnotationTable], context: ScanContext) -> list[AnnotationTable]:
    """Return the `annotations` that supply `role`, or [] if they conflict. Conflicting splits raise UserError."""
    candidates = [annotation for annotation in annotations if role in annotation.available_roles]
    preferred = [annotation for annotation in candidates if _has_annotation_name(annotation.table.path)]
    if role == "split" and not candidates and context.split_column != NO_COLUMN:
        candidates = _find_split_lists(annotations)
    selected = next(filter(_are_disjoint, (candidates, preferred)), [])
    if role == "split" and candidates and not selected:
        names = " and ".join(annotation.table.path.name for annotation in candidates[:3])
        raise UserError(
            f"{candidates[0].table.path.parent} is split in several ways, by {names}. Pass one such file for "
            f"training as --data and one as --eval NAME=FILE or, to train on every image, {NO_SPLITS_FLAG}."
        )
    return selected


def _find_split_lists(annotations: Sequence[AnnotationTable]) -> list[AnnotationTable]:
    """Return the `annotations` that are named for splits, such as train.txt and test.txt, if they name several.

    If a split has several lists, keep only those with the suffix of the last.
    """
    split_lists = [annotation for annotation in annotations if annotation.filename_split]
    split_count = len({annotation.filename_split for annotation in split_lists})
    if split_count < 2:
        return []
    if split_count < len(split_lists):
        suffix = split_lists[-1].table.path.suffix
        return [annotation for annotation in split_lists if annotation.table.path.suffix == suffix]
    return split_lists


def _are_disjoint(annotations: Sequence[AnnotationTable]) -> bool:
    """Return whether `annotations` is a single table, or tables that are each named for a different split."""
    splits = {annotation.filename_split for annotation in annotations} - {None}
    return len(annotations) == 1 or len(splits) == len(annotations) > 0


def _is_annotation_of(path: Path, directory: Path) -> bool:
    """Return whether the table at `path` gives captions, labels or splits for images in `directory`."""
    try:
        table = Table(path, ScanContext())
        name_index = table.locator.find_name_index(table.sample_image_cells)
        image_paths = (
            image_directory / ((name_index and name_index.find_path(cell)) or cell)
            for image_directory in table.get_candidate_directories()
            for cell in table.sample_image_cells[:PROBE_CELL_COUNT]
        )
        has_matches = any(image_path.is_relative_to(directory) and is_file(image_path) for image_path in image_paths)
    except (UserError, AmbiguousIdError):
        return False
    return has_matches and bool(AnnotationTable(table, directory).available_roles)


def _report_unused_table(path: Path, extra_arguments: Sequence[str], description: str, context: ScanContext) -> None:
    context.handled_paths.add(path)
    arguments = " ".join(["--data", shlex.quote(str(path)), *extra_arguments])
    context.report_unused(f"{path.name} {description}, and is not read. To read it, pass {arguments}")


def _list_candidate_tables(directory: Path) -> list[Path]:
    """Return up to MAX_CANDIDATE_COUNT files that may annotate the images in `directory`, the most likely first."""
    subdirectory_names, file_names = list_children(directory)
    # Sidecar files are not tables, and neither is img2dataset's index of a numbered directory.
    excluded_keys = {split_sample_key(to_nfc(name))[0] for name in file_names if is_image_name(name)}
    excluded_keys.update(filter(str.isdigit, subdirectory_names))
    paths = [
        directory / name
        for name in file_names
        if not is_image_name(name) and split_sample_key(to_nfc(name))[0] not in excluded_keys
    ]
    for name in subdirectory_names:
        if name.lower() in ANNOTATION_DIRECTORY_NAMES:
            _, nested_names = list_children(directory / name)
            if len(nested_names) <= MAX_CANDIDATE_COUNT:
                paths += [directory / name / nested_name for nested_name in nested_names]
    candidates = filter(_is_candidate_table, paths)
    return sorted(candidates, key=lambda path: not _has_split_or_annotation_name(path))[:MAX_CANDIDATE_COUNT]


def _is_candidate_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix not in POSSIBLE_TABLE_SUFFIXES or is_documentation_file(path.name) or not is_file(path):
        return False
    return suffix != ".json" or bool(find_filename_roles(path)) or path.stat().st_size <= MAX_PROBED_JSON_BYTES


def _has_annotation_name(path: Path) -> bool:
    return not ANNOTATION_WORDS.isdisjoint(split_into_words(path.stem))


def _has_split_or_annotation_name(path: Path) -> bool:
    return find_split_in_name(path.stem) is not None or _has_annotation_name(path)


def _get_relative_prefix(path: Path, ancestor: Path) -> str:
    """Return `path` relative to `ancestor` with a trailing slash, or "" if it is not strictly below `ancestor`."""
    return f"{path.relative_to(ancestor).as_posix()}/" if path != ancestor and path.is_relative_to(ancestor) else ""
