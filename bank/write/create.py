"""Creating the bank that a build command requests, or finding and resuming the one that the same command created."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path

from loopclip.bank.store.arrays import ZARR_DIRECTORY, open_zarr_group
from loopclip.bank.store.manifest import (
    TRAIN,
    Manifest,
    Part,
    SourceEntry,
    is_bank_directory,
    load_or_recover_manifest,
    read_manifest,
    sync_and_checksum,
)
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.loading import TEACHER_DIRECTORY, load_stored_teacher
from loopclip.bank.write.commit import (
    COMPLETED_PARTS_DIRECTORY,
    JobShard,
    load_existing_manifest,
    lock_job_shard,
    make_name_conflict_error,
    refresh_nfs_cache,
)
from loopclip.bank.write.extractor import ExtractionOptions
from loopclip.bank.write.inputs import BankInput
from loopclip.bank.write.revision_writer import InvalidBuildError, SourceDataError, write_revision
from loopclip.bank.write.salvage import SALVAGE_DIRECTORY
from loopclip.bank.write.source_diff import SourceMatch, get_initial_source_ids, match_sources
from loopclip.bank.write.text_files import NewTexts, TextFiles
from loopclip.bank.write.update import update_bank
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import CorruptDataError, UserError
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import Workspace, acquire_write_lock, slugify

# Marker files in an unfinished bank, which record why its last command failed.
INVALID_BUILD_MARKER = "unusable"
SOURCE_ERROR_MARKER = "source-failed"


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    """The settings and inputs of `bank build` or `bank import`."""

    teacher_name: str
    inputs: Sequence[BankInput]
    reopen_inputs: Callable[[Sequence[SourceEntry]], Sequence[BankInput]]  # with the options that the entries store
    view_count: int
    limit: int | None
    has_default_views: bool = False  # `view_count` was derived from the device and the data
    hash_request: Callable[[list[object], int], str]  # hashes the settings with a list of sources and a view count
    create_manifest: Callable[[Path], tuple[Manifest, Teacher | None]]  # also saves the teacher in the directory
    text_files: TextFiles | None = None  # `hash_request` treats them as settings

    @cached_property
    def request_hash(self) -> str:
        sources: list[object] = [bank_input.to_source_entry(()).to_request_fields() for bank_input in self.inputs]
        return self.hash_request(sources, self.view_count)

    @property
    def settings_hash(self) -> str:
        """Unlike `request_hash`, it does not depend on the sources."""
        return hash_json(self.hash_request([], self.view_count), self.limit)

    @property
    def locations(self) -> tuple[tuple[str, str], ...]:
        return tuple((bank_input.split, bank_input.location) for bank_input in self.inputs)

    def omits_options_of(self, entries: Sequence[SourceEntry]) -> bool:
        """Whether one of `entries` was read from an input's location with an option that this request lacks."""
        return any(
            value is not None and getattr(bank_input.options, name) is None
            for bank_input, entry in product(self.inputs, entries)
            if (bank_input.split, bank_input.location) == (entry.split, entry.location)
            for name, value in entry.options
        )

    def with_view_count_of(self, manifest: Manifest) -> "BuildRequest":
        """Adopt the default view count of `manifest`, which may have been derived on another device or other data."""
        if self.has_default_views and manifest.default_view_count:
            return replace(self, view_count=manifest.default_view_count)
        return self

    def has_settings_of(self, manifest: Manifest) -> bool:
        """Whether this request, applied to the data as it was then, is the one that created `manifest`."""
        if manifest.request == self.request_hash:
            return True
        if manifest.settings is not None:
            return manifest.settings == self.settings_hash
        # Formats 1 and 2 have no settings hash, so the request is hashed again with the sources that they stored.
        if not manifest.revisions:
            return False
        first_revision = manifest.revisions[0]
        if first_revision.format_version > 1 and manifest.limit != self.limit:  # format 1 does not record --limit
            return False
        sources: list[object] = [entry.to_request_fields() for entry in manifest.sources[: first_revision.sources]]
        return manifest.request == self.hash_request(sources, self.view_count)


def build_or_resume_bank(
    request: BuildRequest, workspace: Workspace, name: str | None, options: ExtractionOptions
) -> Bank | None:
    """Create, resume or update the bank `name`, or the one that `request` identifies if `name` is None.

    Returns None while other jobs' parts are missing.
    """
    bank_directory = workspace.get_bank_directory(name) if name else _resolve_unnamed_bank_directory(request, workspace)
    teacher = None

    def initialize_directory(directory: Path) -> Manifest:
        nonlocal teacher
        manifest, teacher = request.create_manifest(directory)
        open_zarr_group(directory / ZARR_DIRECTORY)
        paths = [directory / ZARR_DIRECTORY / "zarr.json", *(directory / TEACHER_DIRECTORY).glob("*")]
        changes = {
            "request": request.request_hash,
            "settings": request.settings_hash,
            "build_locations": request.locations,
            "limit": request.limit,
            "parts": (Part(name=TEACHER_DIRECTORY, files=sync_and_checksum(directory, paths)),),
        }
        return manifest.model_copy(update=changes)

    with ExitStack() as job_lock:
        with acquire_write_lock(bank_directory, blocking=True):
            manifest = _load_manifest(bank_directory, request)
            if manifest:
                request = request.with_view_count_of(manifest)
                _require_same_settings(bank_directory, manifest, request)
            if manifest is None or not manifest.revisions:
                job_lock.enter_context(lock_job_shard(bank_directory, request.request_hash, options.job_shard))
            if manifest is None:
                manifest = _create_bank_directory(bank_directory, initialize_directory)
                _log_build_start(bank_directory.name, request, options)
            elif not manifest.revisions:
                manifest = _prepare_to_resume(bank_directory, manifest, request)
        if manifest.revisions:
            entries = Bank(bank_directory, manifest=manifest).sources
            inputs = request.reopen_inputs(entries) if request.omits_options_of(entries) else request.inputs
            return update_bank(bank_directory, inputs, request.text_files, None, options, initialize_directory)
        if teacher is None and manifest.teacher.library != "none":
            teacher = load_stored_teacher(bank_directory, manifest.teacher)
        return _write_first_revision(bank_directory, manifest, request, teacher, options)


def _write_first_revision(
    bank_directory: Path, manifest: Manifest, request: BuildRequest, teacher: Teacher | None, options: ExtractionOptions
) -> Bank | None:
    """Write revision 1. If its data or features are rejected, mark the bank, and delete it if no part is complete."""
    try:
        return write_revision(
            bank_directory,
            manifest,
            request_hash=request.request_hash,
            additions=[SourceMatch(bank_input) for bank_input in request.inputs],
            view_count=request.view_count,
            teacher=teacher,
            options=options,
            new_texts=NewTexts(request.text_files, None) if request.text_files else None,
        )
    except (InvalidBuildError, SourceDataError) as error:
        marker = INVALID_BUILD_MARKER if isinstance(error, InvalidBuildError) else SOURCE_ERROR_MARKER
        (bank_directory / marker).touch()
        has_parts = any((bank_directory / name).exists() for name in (COMPLETED_PARTS_DIRECTORY, SALVAGE_DIRECTORY))
        if options.job_shard.shard_count == 1 and not has_parts:
            shutil.rmtree(bank_directory)
        raise


def _load_manifest(bank_directory: Path, request: BuildRequest) -> Manifest | None:
    """Return the manifest in `bank_directory`, if there is one. The caller holds the bank's write lock.

    An invalid build with other settings than `request` is deleted.
    """
    refresh_nfs_cache(bank_directory.parent, bank_directory)  # another job may have created it while this one waited
    manifest = load_existing_manifest(bank_directory)
    if manifest is None or manifest.revisions or not (bank_directory / INVALID_BUILD_MARKER).exists():
        return manifest
    if request.with_view_count_of(manifest).has_settings_of(manifest):
        return manifest
    with lock_job_shard(bank_directory, INVALID_BUILD_MARKER, JobShard()):
        shutil.rmtree(bank_directory)
    return None


def _require_same_settings(bank_directory: Path, manifest: Manifest, request: BuildRequest) -> None:
    if manifest.revisions:
        if not request.has_settings_of(manifest):
            difference = "other settings or --texts" if request.text_files else "other settings"
            raise make_name_conflict_error(bank_directory, difference)
        return
    may_resume = (
        manifest.request == request.request_hash
        or _select_training_locations(manifest.build_locations) <= _select_training_locations(request.locations)
        or _has_failure_marker(bank_directory)
    )
    if not request.has_settings_of(manifest) or not may_resume:
        raise UserError(
            f"The unfinished bank {bank_directory.name} was started with other settings or data. Repeat that command, "
            f"or use another --name. No run can have used {bank_directory}, so it may also be removed."
        )


def _select_training_locations(locations: Sequence[tuple[str, str]]) -> set[str]:
    return {location for split, location in locations if split == TRAIN}


def _has_failure_marker(bank_directory: Path) -> bool:
    return (bank_directory / INVALID_BUILD_MARKER).exists() or (bank_directory / SOURCE_ERROR_MARKER).exists()


def _create_bank_directory(bank_directory: Path, initialize_directory: Callable[[Path], Manifest]) -> Manifest:
    shutil.rmtree(bank_directory, ignore_errors=True)
    try:
        manifest = initialize_directory(bank_directory)
        manifest.save(bank_directory)
    except BaseException:  # a partial copy of the teacher must not keep a full disk full
        shutil.rmtree(bank_directory, ignore_errors=True)
        raise
    return manifest


def _log_build_start(bank_name: str, request: BuildRequest, options: ExtractionOptions) -> None:
    device_context = options.device_context
    log_info(f"Building the bank {bank_name} on {device_context.describe_hardware()}, in {device_context.precision}.")
    if request.has_default_views and request.view_count > 1:
        log_info(f"Each training image gets {request.view_count} views. To choose another count, pass --views.")


def _prepare_to_resume(bank_directory: Path, manifest: Manifest, request: BuildRequest) -> Manifest:
    """Clear the failure markers of an unfinished bank, and return `manifest` with the locations of `request`."""
    log_info(f"Continuing the bank {bank_directory.name}.")
    if manifest.settings is not None and manifest.build_locations != request.locations:
        manifest = manifest.model_copy(update={"build_locations": request.locations})
        manifest.save(bank_directory)
    for marker in (INVALID_BUILD_MARKER, SOURCE_ERROR_MARKER):
        (bank_directory / marker).unlink(missing_ok=True)
    return manifest


def _resolve_unnamed_bank_directory(request: BuildRequest, workspace: Workspace) -> Path:
    """Return the directory that `request` used before its data was edited, or else one named after its hash."""
    data_name = request.inputs[0].source.name.partition("/")[0] if request.inputs else "texts"
    stem = f"{slugify(request.teacher_name)}-{slugify(data_name)}"
    default_directory = workspace.get_bank_directory(f"{stem}-{request.request_hash[:6]}")
    candidates = sorted(
        filter(is_bank_directory, workspace.banks_directory.glob(f"{stem}-??????")),
        key=lambda directory: -directory.stat().st_mtime_ns,
    )
    if request.has_default_views:
        for directory in candidates:
            with suppress(UserError):  # a corrupt manifest is recovered below, under the bank's write lock
                manifest = read_manifest(directory)
                request_hash = request.with_view_count_of(manifest).request_hash
                if manifest.default_view_count and directory.name == f"{stem}-{request_hash[:6]}":
                    return directory
    if is_bank_directory(default_directory):
        return default_directory
    return next((directory for directory in candidates if _is_result_of(directory, request)), default_directory)


def _is_result_of(bank_directory: Path, request: BuildRequest) -> bool:
    """Whether `request` created the unnamed bank in `bank_directory` from an earlier version of its data."""
    try:
        with acquire_write_lock(bank_directory, blocking=True):
            manifest = load_or_recover_manifest(bank_directory)
    except UserError:  # both manifests are corrupt
        return False
    request = request.with_view_count_of(manifest)
    if not bank_directory.name.endswith(manifest.request[:6]) or not request.has_settings_of(manifest):
        return False
    if not manifest.revisions:
        if not _has_failure_marker(bank_directory):
            return manifest.build_locations == request.locations
        # The user may have corrected the failure by omitting an evaluation set or giving another path for it.
        return _select_training_locations(manifest.build_locations) == _select_training_locations(request.locations)
    bank = Bank(bank_directory, manifest=manifest)
    first_revision = manifest.revisions[0]
    entries = manifest.sources[: first_revision.sources]
    input_names = [(bank_input.source.name, bank_input.split) for bank_input in request.inputs]
    if [(entry.base_name, entry.split) for entry in entries] != input_names or request.omits_options_of(entries):
        return False
    input_counts = [bank_input.source.image_count for bank_input in request.inputs]
    has_same_counts = [entry.count for entry in entries] == input_counts
    if first_revision.format_version == 1 and not has_same_counts:
        return False  # format 1 does not record --limit, which may be the difference
    try:
        return {match.source_id for match in match_sources(bank, request.inputs)} == set(get_initial_source_ids(bank))
    except CorruptDataError:
        return has_same_counts  # the repair verifies that the data is the same
    except UserError:
        return False
