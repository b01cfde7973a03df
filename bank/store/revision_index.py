"""The index of one bank revision: its sources, parts, files and rows, and integrity checks of those files."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from loopclip.bank.store.arrays import ZARR_DIRECTORY, memory_map_array
from loopclip.bank.store.manifest import (
    REPAIR_HINT,
    TRAIN,
    Manifest,
    Part,
    TextSourceEntry,
    compute_file_crc,
    list_source_versions,
    read_manifest,
)
from loopclip.runtime.console import Progress
from loopclip.runtime.errors import CorruptDataError, UserError
from loopclip.runtime.read_locks import hold_read_lock
from loopclip.runtime.seeding import hash_json


class RevisionIndex:
    """The contents of `revision` (default: the latest) of the bank in the directory `root`.

    `manifest` replaces the stored one. The bank's read lock is held for the lifetime of this object.
    """

    def __init__(self, root: Path, revision: int | None = None, manifest: Manifest | None = None) -> None:
        self.root = root
        self.name = root.name
        hold_read_lock(root, owner=self)
        self.manifest = manifest or read_manifest(root)
        if not self.manifest.revisions:
            raise UserError(
                f"The bank {self.name} is unfinished. Repeat its `bank build` command to continue it, "
                "or choose another with --bank."
            )
        self.revision_number = revision or len(self.manifest.revisions)
        if not 1 <= self.revision_number <= len(self.manifest.revisions):
            raise UserError(f"This copy of the bank {self.name} has no revision {revision}. Use a newer copy.")
        self.revision = self.manifest.revisions[self.revision_number - 1]
        self.teacher = self.manifest.teacher
        current_ids = self.revision.current
        self.source_ids = tuple(range(self.revision.sources)) if current_ids is None else current_ids
        self.sources = tuple(self.manifest.sources[source_id] for source_id in self.source_ids)
        self.parts = self.manifest.parts[: self.revision.parts]
        self.files = {path: entry for part in self.parts for path, entry in part.files.items()}
        self._part_source_ids = [part.source for part in self.parts if part.source is not None]
        source_index_by_id = {
            version_id: source_index
            for source_index, source_id in enumerate(self.source_ids)
            for version_id in list_source_versions(self.manifest, source_id)
        }
        # In these copies, `source` is an index into `self.sources`, or None if this revision does not use the part.
        self.sample_parts = [
            part.model_copy(update={"source": source_index_by_id.get(part.source)})
            for part in self.parts
            if part.source is not None
        ]
        self._row_starts = np.cumsum([0, *(part.rows for part in self.sample_parts)])
        self._first_rows = dict(zip((part.name for part in self.sample_parts), self._row_starts, strict=False))
        self._caption_starts = np.cumsum([0, *(part.captions for part in self.sample_parts)])
        prefixes = tuple(text_source.part_prefix for text_source in self.revision.text_lists)
        self.text_parts = [part for part in self.parts if part.name.startswith(prefixes)]
        self._text_starts = np.cumsum([0, *(part.texts for part in self.text_parts)])

    def __fspath__(self) -> str:
        """Return the bank's directory, so that every API function that accepts a path accepts a bank."""
        return str(self.root)

    @cached_property
    def content_hash(self) -> str:
        """A hash that differs between any two banks or revisions that hold different data."""
        return hash_json({path: self.manifest.first_written.get(path, entry) for path, entry in self.files.items()})

    @property
    def eval_splits(self) -> list[str]:
        """The names of the non-empty splits other than the training split."""
        return [split for split, image_count in self.revision.splits.items() if split != TRAIN and image_count]

    @property
    def layer_view_count(self) -> int:
        """Intermediate features are stored for the views below this index. It is 0 if the bank stores no layers."""
        if not self.manifest.layers:
            return 0
        return min(self.revision.views, self.manifest.layer_view_count or self.revision.views)

    @cached_property
    def previous_revision(self) -> Self | None:
        """The revision before this one, or None for the first."""
        return type(self)(self.root, self.revision_number - 1, self.manifest) if self.revision_number > 1 else None

    @property
    def added_source_ids(self) -> range:
        """The IDs of the sources, or versions of sources, that this revision added."""
        return range(self.previous_revision.revision.sources if self.previous_revision else 0, self.revision.sources)

    @property
    def added_texts(self) -> TextSourceEntry | None:
        """The texts that this revision added, if any."""
        return next(
            (text_source for text_source in self.revision.text_lists if text_source.revision == self.revision_number),
            None,
        )

    @cached_property
    def used_parts(self) -> list[Part]:
        """The parts that hold a row of this revision's sources."""
        part_indices: set[int] = set()
        for source_id in self.source_ids:
            part_indices.update(np.unique(self._get_part_indices(self.get_source_rows(source_id))).tolist())
        return [self.sample_parts[part_index] for part_index in sorted(part_indices)]

    @property
    def training_parts(self) -> list[Part]:
        """The used parts of training sources. They hold the hold-out too."""
        return [part for part in self.used_parts if self.sources[part.source or 0].split == TRAIN]

    def get_source_rows(self, source_id: int) -> np.ndarray:
        """Return the rows of `source_id` in ascending order, including those retained from earlier versions."""
        rows = [np.zeros(0, np.int64)]
        for part in (part for part in self.parts if part.source == source_id):
            rows.append(self.get_part_rows(part))
            if part.kept:
                self.require_valid_files(f"{ZARR_DIRECTORY}/{part.name}/kept/")
                rows.append(memory_map_array(self.root / ZARR_DIRECTORY / part.name / "kept"))
        return np.sort(np.concatenate(rows))

    def count_captions(self, source_id: int) -> int:
        """Return the number of captions of `source_id`, including those retained from earlier versions."""
        return sum(part.captions + part.kept_captions for part in self.parts if part.source == source_id)

    def find_corrupt_files(self, paths: Iterable[str], verify_checksums: bool) -> Iterator[tuple[str, str]]:
        """Yield (path, problem) for each corrupt file of `paths`. Files are read only if `verify_checksums` is set."""
        for path in paths:
            expected_size, expected_crc = self.files[path]
            file_path = self.root / path
            try:
                actual_size = file_path.stat().st_size
            except (FileNotFoundError, NotADirectoryError):
                yield path, "is missing"
                continue
            if actual_size != expected_size:
                yield path, f"has {actual_size:,} bytes, not {expected_size:,}"
            elif verify_checksums and compute_file_crc(file_path) != expected_crc:
                yield path, "does not match its checksum"

    def verify_all_files(self) -> list[tuple[Part, str, str]]:
        """Read every file, and return (part, path, problem) for each corrupt one."""
        corrupt_files = []
        with Progress(f"checking {self.name}", len(self.files), "files") as progress:
            for part in self.parts:
                corrupt_files += [
                    (part, path, problem)
                    for path, problem in self.find_corrupt_files(part.files, verify_checksums=True)
                ]
                progress.advance(len(part.files))
        return corrupt_files

    def require_valid_files(self, prefix: str = "", verify_checksums: bool = True) -> list[Path]:
        """Return the files whose relative paths start with `prefix`, or raise CorruptDataError.

        Without `verify_checksums`, only existence and size are checked.
        """
        paths = [path for path in self.files if path.startswith(prefix)]
        self._raise_if_corrupt(paths, verify_checksums)
        return [self.root / path for path in paths]

    def get_split_rows(self, split: str) -> np.ndarray:
        """Return the usable rows of `split` in ascending order."""
        if not self.revision.splits.get(split):
            return np.zeros(0, np.int64)
        array_path = f"{ZARR_DIRECTORY}/revision-{self.revision_number}/rows_{list(self.revision.splits).index(split)}"
        self.require_valid_files(f"{array_path}/")
        return memory_map_array(self.root / array_path)

    def get_first_row(self, part: Part) -> int:
        return int(self._first_rows[part.name])

    def get_part_rows(self, part: Part) -> np.ndarray:
        return self.get_first_row(part) + np.arange(part.rows)

    def filter_rows_in_part(self, part: Part, rows: np.ndarray) -> np.ndarray:
        """Return the elements of `rows`, which must be ascending, that `part` holds."""
        start, end = rows.searchsorted([self.get_first_row(part), self.get_first_row(part) + part.rows])
        return rows[start:end]

    def has_array(self, part: Part, name: str) -> bool:
        return f"{ZARR_DIRECTORY}/{part.name}/{name}/zarr.json" in self.files

    def _get_part_indices(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._row_starts, rows, side="right") - 1

    def _raise_if_corrupt(self, paths: list[str], verify_checksums: bool) -> None:
        for path, problem in self.find_corrupt_files(paths, verify_checksums):
            raise CorruptDataError(f"In the bank {self.name}, {path} {problem}. {REPAIR_HINT}")
