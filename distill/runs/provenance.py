"""A run's provenance: the teacher's files and fingerprints of the training data, so that it works without its bank.

Large files are hard links to the bank's or another run's, so a run directory is self-contained at no cost in disk.
"""

import json
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from loopclip.bank.deduplication import THUMBNAIL_CHUNK_SIZE, ImageSet, load_bank_thumbnails
from loopclip.bank.perceptual_hash import HASH_CHUNK_SIZE
from loopclip.bank.store.manifest import TRAIN, FileChecksums, compute_file_crc
from loopclip.bank.store.reader import Bank, split_into_chunks
from loopclip.bank.teachers.loading import TEACHER_DIRECTORY, get_teacher_info
from loopclip.distill.runs.layout import PROVENANCE_DIRNAME, make_corrupt_file_error
from loopclip.distill.runs.provenance_record import (
    PROVENANCE_FILENAME,
    ProvenanceRecord,
    get_shared_teacher_root,
    read_provenance_record,
)
from loopclip.evals.contamination import (
    FINGERPRINT_DTYPE,
    THUMBNAIL_FINGERPRINT_DTYPE,
    TrainingImageIndex,
    attach_thumbnails,
    load_bank_fingerprints,
    select_for_thumbnails,
)
from loopclip.runtime.console import Progress
from loopclip.runtime.errors import CorruptDataError
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import Workspace, fsync_path, write_atomically, write_text_atomically


@dataclass
class RunProvenance:
    directory: Path
    record: ProvenanceRecord
    workspace: Workspace

    @classmethod
    def open(cls, run_directory: Path, workspace: Workspace) -> "RunProvenance":
        """Read the provenance in `run_directory`, and verify its record's checksum."""
        return cls(run_directory / PROVENANCE_DIRNAME, read_provenance_record(run_directory), workspace)

    @property
    def shared_teacher_root(self) -> Path:
        return get_shared_teacher_root(self.record, self.workspace)

    @cached_property
    def teacher_root(self) -> Path:
        """The parent of the teacher's directory. The first access verifies every file's CRC32."""
        is_shared = not (self.directory / TEACHER_DIRECTORY).exists() and self.shared_teacher_root.exists()
        root = self.shared_teacher_root if is_shared else self.directory
        for name, (_, crc) in self.record.teacher_files.items():
            if not (root / name).is_file() or compute_file_crc(root / name) != crc:
                raise CorruptDataError(
                    f"{root / name} is missing or corrupt. Restore it from a copy, or give any bank of the teacher "
                    f"{self.record.teacher.name} as --bank."
                )
        return root

    def load_training_images(self, include_own: bool = True) -> TrainingImageIndex:
        """Load the fingerprints of the ancestors' training images and, if `include_own`, of the run's own."""
        end = None if include_own else -1
        paths = [self.directory / name for name in (*self.record.seen[:end], *self.record.seen_thumbnails[:end])]
        for path in paths:
            if not _has_valid_crc(path):
                raise make_corrupt_file_error(path, "it lists the training images, which evaluation excludes")
        return TrainingImageIndex.from_fingerprints(*(np.load(path, mmap_mode="r") for path in paths))

    def load_training_text_ids(self) -> np.ndarray:
        """Load the ids of the texts that the run's text tower trained on, in its ancestors too."""
        if self.record.seen_texts is None:
            return np.zeros(0, np.int64)
        path = self.directory / self.record.seen_texts
        if not _has_valid_crc(path):
            raise make_corrupt_file_error(path, "it lists the training texts, which evaluation excludes")
        return np.load(path)

    def link_or_copy_teacher(self, bank: Bank) -> None:
        """Hard-link the teacher's files from `bank` or another run, replacing any here, or else copy them.

        On a file system without hard links, there is one copy for the whole workspace.
        """
        names = list(self.record.teacher_files)
        if _try_link_files(bank.root, self.directory, names):
            return
        for record_path in self.workspace.runs_directory.glob(f"*/{PROVENANCE_DIRNAME}/{PROVENANCE_FILENAME}"):
            with suppress(CorruptDataError):
                other = RunProvenance.open(record_path.parent.parent, self.workspace)
                if other.record.teacher_files != self.record.teacher_files:
                    continue
                is_shared = other.teacher_root == self.shared_teacher_root
                if is_shared or _try_link_files(other.directory, self.directory, names):
                    return
        root = self.directory if _has_hard_links(self.directory) else self.shared_teacher_root
        for name in names:
            _copy_file(bank.root / name, root / name)


def write_provenance(
    run_directory: Path,
    bank: Bank,
    rows: np.ndarray,
    workspace: Workspace,
    parent: RunProvenance | None = None,
    text_ids: np.ndarray | None = None,
    has_thumbnails: bool = True,
) -> None:
    """Atomically write the provenance of a run that trains on `rows` of `bank` and on `text_ids`.

    `parent` is the provenance of its --init run. Without `has_thumbnails`, no image is read.
    The caller holds a write lock.
    """
    staging_directory = run_directory / f"{PROVENANCE_DIRNAME}.partial"
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    plain_filename, thumbnail_filename = _write_fingerprints(staging_directory, bank, rows, workspace, has_thumbnails)
    source_names = [source.name for source in bank.sources if source.split == TRAIN]
    inherited_plain: list[str] = []
    inherited_thumbnails: list[str] = []
    if parent:
        source_names = [*parent.record.sources, *source_names]
        inherited_plain = list(dict.fromkeys(parent.record.seen))
        inherited_thumbnails = list(dict.fromkeys(parent.record.seen_thumbnails))
        for name in (*inherited_plain, *inherited_thumbnails):
            if not _try_link_files(parent.directory, staging_directory, [name]):
                _copy_file(parent.directory / name, staging_directory / name)
    record = ProvenanceRecord(
        teacher=get_teacher_info(bank),
        teacher_files=get_teacher_files(bank),
        sources=tuple(dict.fromkeys(source_names)),
        seen=(*inherited_plain, plain_filename),
        seen_thumbnails=(*inherited_thumbnails, thumbnail_filename),
        seen_texts=None if text_ids is None else _write_text_ids(staging_directory, text_ids, parent),
    )
    RunProvenance(staging_directory, record, workspace).link_or_copy_teacher(bank)
    fields = record.model_dump(mode="json")
    fields["digest"] = hash_json(fields)
    write_text_atomically(staging_directory / PROVENANCE_FILENAME, json.dumps(fields, indent=1))
    # An earlier attempt may have stopped between this step and writing the run config.
    shutil.rmtree(run_directory / PROVENANCE_DIRNAME, ignore_errors=True)
    staging_directory.rename(run_directory / PROVENANCE_DIRNAME)
    fsync_path(run_directory)


def get_teacher_files(bank: Bank) -> FileChecksums:
    return {name: entry for name, entry in bank.files.items() if name.startswith(f"{TEACHER_DIRECTORY}/")}


def _write_fingerprints(
    directory: Path, bank: Bank, rows: np.ndarray, workspace: Workspace, has_thumbnails: bool
) -> tuple[str, str]:
    """Write the fingerprints of `rows`, those without thumbnails and those with, and return the two file names.

    Runs on the same rows of one bank share the files.
    """
    rows_crc = zlib.crc32(np.ascontiguousarray(rows, np.int64).data)
    rows_hash = hash_json(bank.content_hash, has_thumbnails, len(rows), rows_crc)
    plain_stem = f"seen-{rows_hash}-plain"
    thumbnail_stem = f"seen-{rows_hash}-thumbnails"
    plain_filename = _link_existing_file(directory, plain_stem, workspace)
    thumbnail_filename = _link_existing_file(directory, thumbnail_stem, workspace)
    if plain_filename and thumbnail_filename:
        return plain_filename, thumbnail_filename
    images = ImageSet.from_bank(bank, rows)
    needs_thumbnail = select_for_thumbnails(images) if has_thumbnails else np.zeros(len(rows), bool)
    with Progress("fingerprinting the training images", len(rows), "images") as progress:
        return (
            _write_fingerprint_file(directory / plain_stem, bank, rows[~needs_thumbnail], FINGERPRINT_DTYPE, progress),
            _write_fingerprint_file(
                directory / thumbnail_stem, bank, rows[needs_thumbnail], THUMBNAIL_FINGERPRINT_DTYPE, progress
            ),
        )


def _link_existing_file(directory: Path, stem: str, workspace: Workspace) -> str | None:
    """Hard-link another run's valid file `stem`-CRC.npy into `directory`, and return its name."""
    for path in workspace.runs_directory.glob(f"*/{PROVENANCE_DIRNAME}/{stem}-*.npy"):
        if _has_valid_crc(path) and _try_link_files(path.parent, directory, [path.name]):
            return path.name
    return None


def _write_fingerprint_file(path: Path, bank: Bank, rows: np.ndarray, dtype: np.dtype, progress: Progress) -> str:
    chunk_size = HASH_CHUNK_SIZE if dtype == FINGERPRINT_DTYPE else THUMBNAIL_CHUNK_SIZE
    header = {"descr": dtype.descr, "fortran_order": False, "shape": (len(rows),)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for row_chunk in split_into_chunks(rows, chunk_size) if len(rows) else ():
            fingerprints = load_bank_fingerprints(bank, row_chunk)
            if dtype == THUMBNAIL_FINGERPRINT_DTYPE:
                fingerprints = attach_thumbnails(fingerprints, load_bank_thumbnails(bank, row_chunk))
            file.write(fingerprints.tobytes())
            progress.advance(len(row_chunk))
    return _rename_with_crc(path)


def _write_text_ids(directory: Path, text_ids: np.ndarray, parent: RunProvenance | None) -> str:
    path = directory / "texts"
    with path.open("wb") as file:
        np.save(file, np.union1d(text_ids, parent.load_training_text_ids()) if parent else np.unique(text_ids))
    return _rename_with_crc(path)


def _rename_with_crc(path: Path) -> str:
    """Rename `path` to `path`-CRC.npy, and return the new file name."""
    fsync_path(path)
    return path.rename(f"{path}-{compute_file_crc(path):08x}.npy").name


def _has_valid_crc(path: Path) -> bool:
    return path.is_file() and path.stem.endswith(f"-{compute_file_crc(path):08x}")


def _try_link_files(source_directory: Path, target_directory: Path, names: Iterable[str]) -> bool:
    """Hard-link `names`. Return False if the directories are on different file systems, or on one without links."""
    for name in names:
        link = target_directory / f"{Path(name).name}.link"
        link.unlink(missing_ok=True)
        try:
            link.hardlink_to((source_directory / name).resolve())
        except OSError:
            return False
        (target_directory / name).parent.mkdir(exist_ok=True)
        link.replace(target_directory / name)
        link.unlink(missing_ok=True)  # a rename onto the same inode leaves both names
    return True


def _has_hard_links(directory: Path) -> bool:
    probe = directory / "probe"
    probe.touch()
    try:
        return _try_link_files(directory, directory, [probe.name])
    finally:
        probe.unlink()


def _copy_file(source: Path, target: Path) -> None:
    with write_atomically(target) as temporary_path:
        shutil.copyfile(source, temporary_path)
