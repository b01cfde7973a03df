"""The life cycle of a pending revision: creating it, dividing its parts among jobs, and committing it."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from filelock import FileLock, Timeout

from loopclip.bank.store.arrays import ZARR_DIRECTORY
from loopclip.bank.store.manifest import (
    BACKUP_MANIFEST_FILENAME,
    FORMAT_VERSION,
    MANIFEST_FILENAME,
    Manifest,
    Part,
    Revision,
    is_bank_directory,
    load_or_recover_manifest,
    read_manifest,
)
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.loading import TEACHER_DIRECTORY
from loopclip.bank.write.salvage import PRECISION_FILE, SALVAGE_DIRECTORY, salvage_parts
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.workspace import write_text_atomically

if TYPE_CHECKING:  # `remove` imports this module, and must not import torch
    from loopclip.runtime.distributed import DistributedContext

COMPLETED_PARTS_DIRECTORY = "unfinished"


def load_existing_manifest(bank_directory: Path) -> Manifest | None:
    """Return the manifest in `bank_directory`, or None. Raises UserError if the directory has unrelated files."""
    name = bank_directory.name
    if is_bank_directory(bank_directory):
        manifest = load_or_recover_manifest(bank_directory)
        if not manifest.revisions and not manifest.srgb:  # only format 1 has `srgb` unset
            raise UserError(
                f"The bank {name} was started by loopclip 0.2.0 or earlier, which read sources by other rules. Finish "
                f"it with that release, or use another --name. No run can have used it, so `loopclip remove {name}` "
                "frees the name."
            )
        return manifest
    expected_names = {TEACHER_DIRECTORY, ZARR_DIRECTORY, f"{BACKUP_MANIFEST_FILENAME}.partial"}
    has_other_files = any(path.name not in expected_names for path in bank_directory.glob("*"))
    if has_other_files or any(path.is_dir() for path in bank_directory.glob(f"{ZARR_DIRECTORY}/*")):
        raise UserError(f"{bank_directory} exists but has no {MANIFEST_FILENAME}. Use another --name.")
    return None


def make_name_conflict_error(bank_directory: Path, difference: str = "other settings or data") -> UserError:
    return UserError(
        f"The bank {bank_directory.name} was made from {difference}. Use another --name, or extend it with `bank add`."
    )


def create_pending_revision(bank_directory: Path, manifest: Manifest, revision: Revision) -> Bank:
    """Open the bank with `revision` appended, covering every source and part of `manifest`. Nothing is saved."""
    revision = revision.model_copy(update={"sources": len(manifest.sources), "parts": len(manifest.parts)})
    return Bank(bank_directory, manifest=manifest.model_copy(update={"revisions": (*manifest.revisions, revision)}))


def update_last_revision(manifest: Manifest, parts: Sequence[Part] = (), **changes: object) -> Manifest:
    """Return `manifest` with `parts` appended to its last revision, and `changes` applied to that revision's fields."""
    all_parts = (*manifest.parts, *parts)
    last_revision = manifest.revisions[-1].model_copy(update={"parts": len(all_parts), **changes})
    return manifest.model_copy(update={"parts": all_parts, "revisions": (*manifest.revisions[:-1], last_revision)})


def commit_revision(bank_directory: Path, manifest: Manifest) -> Bank:
    """Save `manifest`, and delete the tables and arrays in `bank_directory` that it does not list."""
    bank = Bank(bank_directory, manifest=manifest.model_copy(update={"format_version": FORMAT_VERSION}))
    # DuckDB reads a table as TABLE/*.parquet, so it would also read the files of an abandoned attempt.
    for path in bank_directory.glob("*/*.parquet"):
        if path.relative_to(bank_directory).as_posix() not in bank.files:
            path.unlink()
    zarr_nodes = {parent for path in bank.files if path.endswith("/zarr.json") for parent in Path(path).parents}
    for directory in (*bank_directory.glob(f"{ZARR_DIRECTORY}/*/"), *bank_directory.glob(f"{ZARR_DIRECTORY}/*/*/")):
        if directory.relative_to(bank_directory) not in zarr_nodes:
            shutil.rmtree(directory, ignore_errors=True)
    shutil.rmtree(bank_directory / SALVAGE_DIRECTORY, ignore_errors=True)
    manifest.save(bank_directory)
    CompletedParts(bank_directory, bank.revision.request).clear()
    return bank


class JobShard(NamedTuple):
    """One of `shard_count` equal, contiguous ranges of a revision's images, so that a job reads whole source shards."""

    shard_index: int = 0
    shard_count: int = 1

    @classmethod
    def from_job_spec(cls, job: str | None, distributed: "DistributedContext") -> "JobShard":
        """Parse `job`, as in "3/16", and subdivide that range among the processes of `distributed`."""
        match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", "0/1" if job is None else job)
        if not match or int(match[1]) >= int(match[2]):
            raise UserError(f"--job {job} is not valid. Give this job's index, from 0, and the job count, as in 3/16.")
        job_index, job_count = map(int, match.groups())
        return cls(job_index * distributed.world_size + distributed.rank, job_count * distributed.world_size)

    def select_task_indices(self, item_counts: Sequence[int]) -> list[int]:
        """Return the indices of the tasks that start within this shard, given the `item_counts` of all tasks."""
        *starts, total = accumulate(item_counts, initial=0)
        shard_indices = [start * self.shard_count // (total + 1) for start in starts]
        return [task_index for task_index, shard_index in enumerate(shard_indices) if shard_index == self.shard_index]

    def overlaps(self, other: "JobShard") -> bool:
        return self._starts_before_end_of(other) and other._starts_before_end_of(self)

    def _starts_before_end_of(self, other: "JobShard") -> bool:
        return self.shard_index * other.shard_count < (other.shard_index + 1) * self.shard_count


@contextmanager
def lock_job_shard(bank_directory: Path, request_hash: str, job_shard: JobShard) -> Iterator[None]:
    """Lock `job_shard` of the request `request_hash` against overlapping shards and other requests.

    Enter it under the bank's write lock, which may then be released. Parts of abandoned requests are salvaged.
    """
    lock_directory = bank_directory.with_name(f".{bank_directory.name}.jobs")
    lock_directory.mkdir(exist_ok=True)
    for lock_path in lock_directory.glob("*-*-*"):
        other_request_hash, shard_index, shard_count = lock_path.name.split("-")
        if other_request_hash != request_hash or job_shard.overlaps(JobShard(int(shard_index), int(shard_count))):
            try:
                with FileLock(lock_path, timeout=0):
                    lock_path.unlink(missing_ok=True)
            except Timeout:
                message = f"Another process is writing {bank_directory}. Wait for it, or use another --name."
                raise UserError(message) from None
    with FileLock(lock_directory / f"{request_hash}-{job_shard.shard_index}-{job_shard.shard_count}"):
        for request_directory in list((bank_directory / COMPLETED_PARTS_DIRECTORY).glob("*")):
            if request_directory.name != request_hash:
                _salvage_abandoned_request(bank_directory, request_directory)
        yield


def _salvage_abandoned_request(bank_directory: Path, request_directory: Path) -> None:
    log_info(f"An unfinished command on {bank_directory.name} had other data. The features that it stored are reused.")
    # A command can be killed between its commit and the removal of its completion records.
    committed_names = {part.name for part in read_manifest(bank_directory).parts}
    record_paths = [path for path in request_directory.glob("*.json") if path.stem not in committed_names]
    salvage_parts(bank_directory, record_paths)
    shutil.rmtree(request_directory)


def refresh_nfs_cache(*directories: Path) -> None:
    """Open `directories`, parents first. Otherwise NFS caches for up to a minute that a file in them is missing."""
    for directory in directories:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.scandir(directory).close()


class CompletedParts:
    """One JSON record for each completed part of a pending revision. The manifest is written only at the commit."""

    def __init__(self, bank_directory: Path, request_hash: str) -> None:
        self.bank_directory = bank_directory
        self.directory = bank_directory / COMPLETED_PARTS_DIRECTORY / request_hash

    def find_part(self, name: str) -> Part | None:
        """Return the part `name` if it is complete and its files have their recorded sizes."""
        # Another machine may have just written it.
        refresh_nfs_cache(self.bank_directory, self.directory.parent, self.directory)
        try:
            part = Part.model_validate_json((self.directory / f"{name}.json").read_bytes())
            is_valid = all(
                (self.bank_directory / path).stat().st_size == size for path, (size, _) in part.files.items()
            )
        except (FileNotFoundError, ValueError):
            return None
        return part if is_valid else None

    def add_part(self, part: Part) -> None:
        write_text_atomically(self.directory / f"{part.name}.json", part.model_dump_json())

    def record_precision(self, precision: str) -> None:
        """Record the `precision` of this request's parts, for a later request that salvages them."""
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / PRECISION_FILE).write_text(precision)

    def salvage_parts(self, part_names: Iterable[str]) -> None:
        """Mark the parts `part_names` as incomplete, and keep their features for reuse."""
        salvage_parts(self.bank_directory, [self.directory / f"{name}.json" for name in part_names])

    def clear(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
        with suppress(OSError):  # the parent is absent, or has another request's records
            self.directory.parent.rmdir()
