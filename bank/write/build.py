"""The commands `bank build`, `bank add` and `bank revert`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from loopclip.bank.sources import SourceOptions
from loopclip.bank.store.manifest import TRAIN, Manifest, SourceEntry, find_bank_directory, load_or_recover_manifest
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.loading import copy_teacher, identify_teacher
from loopclip.bank.view_defaults import DEFAULT_LAYER_VIEW_COUNT, get_default_view_count
from loopclip.bank.write.commit import JobShard, commit_revision, create_pending_revision, lock_job_shard
from loopclip.bank.write.create import BuildRequest, build_or_resume_bank
from loopclip.bank.write.extractor import ExtractionOptions
from loopclip.bank.write.inputs import DEFAULT_DATA, EvalSpecs, SourceSpecs, check_view_count, list_specs, open_inputs
from loopclip.bank.write.source_diff import find_replaced_sources
from loopclip.bank.write.source_options import drop_missing_image_directory, hash_location
from loopclip.bank.write.splits import append_splits_part
from loopclip.bank.write.stored_features import format_layers_option, resolve_stored_layers
from loopclip.bank.write.text_files import TextFiles, get_text_fingerprints, require_text_tower
from loopclip.bank.write.update import resolve_group_column, update_bank
from loopclip.runtime.console import log_info
from loopclip.runtime.device import check_batch_size, create_device_context
from loopclip.runtime.distributed import launch_distributed
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import PathLike, Workspace, acquire_write_lock


@launch_distributed
def build_bank(
    *,
    teacher: str,
    weights: PathLike | None = None,
    data: SourceSpecs = (),
    texts: SourceSpecs = (),
    evals: EvalSpecs | None = None,
    name: str | None = None,
    views: int | None = None,
    layers: str | Sequence[int] | None = None,
    tokens: str = "cls",
    limit: int | None = None,
    group_by: str | None = None,
    repair: bool = True,
    options: SourceOptions | None = None,
    job: str | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    devices: int | None = None,
    precision: str = "auto",
    home: PathLike | None = None,
) -> Bank | None:
    """Run `teacher` once over the images and captions of `data` and `evals` and over `texts`, and store its features.

    Repeating a call resumes an interrupted build or returns the finished bank. With `repair`, every checksum of a
    finished bank is verified and corrupt parts are rewritten. If the data has changed, the bank gets a new revision.
    Without `views`, the view count depends on the device and the number of training images.
    With `job`, as in "3/16", the result is None until the last job ends.
    """
    extraction_options = _create_extraction_options(device, precision, job, batch_size, verify_checksums=repair)
    if views is not None:
        check_view_count(views)
    text_files = TextFiles.from_paths(texts)
    if not data and not text_files:
        log_info(f"No --data was given, so this bank is of {DEFAULT_DATA}.")
        data = DEFAULT_DATA
    open_build_inputs = partial(open_inputs, data or (), evals or {}, limit, options or SourceOptions())
    inputs = open_build_inputs()
    group_column = resolve_group_column(group_by, inputs)
    layers_option = format_layers_option(layers)
    teacher_name, teacher_checksums = identify_teacher(teacher, weights)
    image_count = sum(bank_input.source.image_count for bank_input in inputs if bank_input.split == TRAIN)
    default_view_count = get_default_view_count(extraction_options.device_context.device.type, image_count)

    def hash_request(sources: list[object], view_count: int) -> str:
        return hash_json(
            teacher_name,
            teacher_checksums,
            sources,
            view_count,
            layers_option,
            tokens,
            group_column,
            precision,
            *get_text_fingerprints(text_files),
        )

    def create_manifest(bank_directory: Path) -> tuple[Manifest, Teacher]:
        loaded_teacher, teacher_info = copy_teacher(teacher, weights, bank_directory, teacher_name)
        if text_files:
            require_text_tower(teacher_info)
        layer_indices, grid_side = resolve_stored_layers(layers_option, tokens, teacher_info)
        manifest = Manifest(
            teacher=teacher_info,
            layers=layer_indices,
            grid=grid_side,
            layer_view_count=DEFAULT_LAYER_VIEW_COUNT if layers is None else None,
            default_view_count=default_view_count if views is None else None,
            group_by=group_column,
        )
        return manifest, loaded_teacher

    request = BuildRequest(
        teacher_name=teacher_name,
        inputs=inputs,
        reopen_inputs=open_build_inputs,
        view_count=views or default_view_count,
        has_default_views=views is None,
        limit=limit,
        hash_request=hash_request,
        create_manifest=create_manifest,
        text_files=text_files,
    )
    return build_or_resume_bank(request, Workspace(home), name, extraction_options)


@launch_distributed
def add_to_bank(
    *,
    bank: PathLike | None = None,
    data: SourceSpecs = (),
    texts: SourceSpecs = (),
    evals: EvalSpecs | None = None,
    views: int | None = None,
    replace: str | None = None,
    limit: int | None = None,
    options: SourceOptions | None = None,
    job: str | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    devices: int | None = None,
    precision: str = "auto",
    home: PathLike | None = None,
) -> Bank | None:
    """Add a revision to `bank` with more `views` or `texts`, or with new or edited sources in `data` and `evals`.

    A source is a new version of the one that the bank read at the same path or URL, or of the one that `replace` names.
    """
    extraction_options = _create_extraction_options(device, precision, job, batch_size)
    if views is not None:
        check_view_count(views)
    bank_directory = find_bank_directory(Workspace(home), bank)
    with acquire_write_lock(bank_directory, blocking=True):
        latest = Bank(bank_directory, manifest=load_or_recover_manifest(bank_directory))
    known_entries = list(latest.sources)
    if replace is not None:
        known_entries = [_relocate_source(latest, replace, data, evals or {})]
    inputs = open_inputs(data, evals or {}, limit, options or SourceOptions(), known_entries)
    text_files = TextFiles.from_paths(texts)
    return update_bank(bank_directory, inputs, text_files, views, extraction_options, replaced_name=replace)


def revert_bank(revision: int | None = None, *, bank: PathLike | None = None, home: PathLike | None = None) -> Bank:
    """Add a revision to `bank` with the contents of the earlier `revision`. By default, undo the last change.

    Nothing is deleted, so the runs of every revision keep working, and a revert can itself be reverted.
    """
    bank_directory = find_bank_directory(Workspace(home), bank)
    with acquire_write_lock(bank_directory):
        latest = Bank(bank_directory, manifest=load_or_recover_manifest(bank_directory))
        current_number = latest.revision.restores or latest.revision_number
        if revision is None:
            if current_number == 1:
                raise UserError(f"{latest.name} has the contents of revision 1, so there is nothing to undo.")
            revision = current_number - 1
        if not 1 <= revision <= latest.revision_number:
            raise UserError(f"{latest.name} has no revision {revision}. Give 1 to {latest.revision_number}.")
        target = Bank(bank_directory, revision)
        restored_number = target.revision.restores or revision
        if restored_number == current_number:
            log_info(f"{latest.name} already has the contents of revision {revision}.")
            return latest
        latest.require_valid_files(verify_checksums=False)
        latest.require_valid_files("samples/")
        request_hash = hash_json(latest.revision.request, "revert", restored_number)
        changes = {"request": request_hash, "restores": restored_number, "current": target.source_ids}
        with lock_job_shard(bank_directory, request_hash, JobShard()):
            new_revision = target.revision.model_copy(update=changes)
            pending_revision = create_pending_revision(bank_directory, latest.manifest, new_revision)
            reverted = commit_revision(bank_directory, append_splits_part(pending_revision))
    log_info(f"Revision {reverted.revision_number} of {reverted.name} has the contents of revision {restored_number}.")
    return reverted


def _relocate_source(bank: Bank, name: str, data: SourceSpecs, evals: EvalSpecs) -> SourceEntry:
    """Return the entry of the source `name`, at the location of the one source in `data` and `evals`."""
    entry = bank.manifest.sources[find_replaced_sources(bank, name)[0]]
    split_specs = [(TRAIN, spec) for spec in list_specs(data)] + list(evals.items())
    if [split for split, _ in split_specs] != [entry.split]:
        flag = "--data SRC" if entry.split == TRAIN else f"--eval {entry.split}=SRC"
        raise UserError(f"--replace {name} takes exactly one source, as {flag}. Add others with another command.")
    spec = str(split_specs[0][1])
    location = hash_location(spec)
    for other_entry in bank.sources:
        if other_entry is not entry and (other_entry.split, other_entry.location) == (entry.split, location):
            raise UserError(
                f"--replace {name}: {bank.name} already has that source as {other_entry.name}. Undo its addition with "
                "`bank revert`, then repeat this command."
            )
    return entry.model_copy(update={"location": location, "options": drop_missing_image_directory(entry.options)})


def _create_extraction_options(
    device: str, precision: str, job: str | None, batch_size: int | None, verify_checksums: bool = True
) -> ExtractionOptions:
    check_batch_size(batch_size)
    device_context = create_device_context(device, precision, distributed=True)
    return ExtractionOptions(
        device_context,
        JobShard.from_job_spec(job, device_context.distributed),
        batch_size,
        may_raise_precision=precision == "auto",
        verify_checksums=verify_checksums,
    )
