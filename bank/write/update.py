"""Applying a command to a finished bank: repair it, then write a revision with whatever differs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from loopclip.bank.store.manifest import FORMAT_VERSION, MANIFEST_FILENAME, TRAIN, Manifest, load_or_recover_manifest
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.loading import load_bank_teacher
from loopclip.bank.write.commit import CompletedParts, lock_job_shard
from loopclip.bank.write.extractor import ExtractionOptions
from loopclip.bank.write.inputs import BankInput
from loopclip.bank.write.repair import repair_bank
from loopclip.bank.write.retry import find_parts_to_retry
from loopclip.bank.write.revision_writer import write_revision
from loopclip.bank.write.source_diff import (
    SourceMatch,
    find_replaced_sources,
    get_initial_source_ids,
    match_sources,
    record_locations,
)
from loopclip.bank.write.text_files import NewTexts, TextFiles, get_text_fingerprints, require_text_tower
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import acquire_write_lock


def update_bank(
    bank_directory: Path,
    inputs: Sequence[BankInput],
    text_files: TextFiles | None,
    view_count: int | None,
    options: ExtractionOptions,
    initialize_directory: Callable[[Path], Manifest] | None = None,
    replaced_name: str | None = None,
) -> Bank | None:
    """Update a bank with `inputs`, `text_files` and `view_count`. Returns None while other jobs' parts are missing.

    `initialize_directory` saves the teacher again, and is passed only by a repeat of the build command.
    `replaced_name` is the value of --replace.
    """
    is_rebuild = initialize_directory is not None
    with ExitStack() as job_lock:
        with acquire_write_lock(bank_directory, blocking=True):
            bank = Bank(bank_directory, manifest=load_or_recover_manifest(bank_directory))
            CompletedParts(bank_directory, bank.revision.request).clear()
            # `bank add` without arguments applies the current split rules to a bank of an earlier format.
            has_arguments = inputs or text_files or view_count is not None
            is_upgrade = not has_arguments and bank.revision.format_version < FORMAT_VERSION
            if view_count is None:
                view_count = bank.revision.views
            if options.job_shard.shard_index == 0:
                may_be_repeat = is_rebuild or _may_be_repeat(bank, inputs, text_files, view_count)
                should_verify = options.verify_checksums and may_be_repeat
                if should_verify or any(bank.find_corrupt_files(bank.files, verify_checksums=False)):
                    bank = repair_bank(bank_directory, inputs, text_files, options, initialize_directory)

            replaced_ids = find_replaced_sources(bank, replaced_name) if replaced_name else []
            matches = match_sources(bank, inputs, is_rebuild, replaced_ids)
            if is_rebuild:
                _require_initial_sources(bank, matches)
            manifest = record_locations(bank.manifest, matches)
            if manifest.sources != bank.manifest.sources:
                manifest.save(bank_directory)
                bank = Bank(bank_directory, manifest=manifest)
            additions = [match for match in matches if not match.is_stored or _has_recovered_images(bank, match)]
            new_texts = _find_new_texts(bank, text_files)
            if not additions and not new_texts and view_count == bank.revision.views and not is_upgrade:
                log_info(f"The bank {bank.name} {'is already built' if is_rebuild else 'already holds all of that'}.")
                (bank_directory / MANIFEST_FILENAME).touch()  # a command without --bank uses the newest manifest
                return bank
            _check_additions(bank, additions, view_count)
            sources = [
                (match.bank_input.to_source_entry(()).to_request_fields(), match.source_id) for match in additions
            ]
            precision = options.device_context.precision
            text_fingerprints = get_text_fingerprints(text_files)
            request_hash = hash_json(bank.revision.request, sources, view_count, precision, *text_fingerprints)
            job_lock.enter_context(lock_job_shard(bank_directory, request_hash, options.job_shard))
        log_info(f"Updating the bank {bank.name}.")
        _log_name_collisions(bank, additions)
        _log_default_view_cost(bank, additions, view_count)
        needs_teacher = options.feature_lookup is None and (additions or view_count > bank.revision.views)
        teacher = load_bank_teacher(bank) if needs_teacher or bank.teacher.library != "none" else None
        return write_revision(
            bank_directory,
            bank.manifest,
            request_hash=request_hash,
            additions=additions,
            view_count=view_count,
            teacher=teacher,
            options=options,
            new_texts=new_texts,
        )


def resolve_group_column(group_by: str | None, inputs: Sequence[BankInput]) -> str | None:
    """Return the name of the column `group_by` as the training sources of `inputs` spell it."""
    if group_by is None:
        return None
    sources = [bank_input.source for bank_input in inputs if bank_input.split == TRAIN]
    for source in sources:
        if group_by.casefold() not in map(str.casefold, source.columns):
            log_info(f"{source.name} has no column {group_by!r}, so each of its images is a separate group.")
    columns = list(dict.fromkeys(column for source in sources for column in source.columns))
    for column in columns:
        if column.casefold() == group_by.casefold():
            return column
    raise UserError(
        f"No training source has a column {group_by!r} for --group-by. They have: {', '.join(columns) or 'none'}."
    )


def _may_be_repeat(bank: Bank, inputs: Sequence[BankInput], text_files: TextFiles | None, view_count: int) -> bool:
    """Whether the command may have run before. Only then is every checksum verified, which is slow for a large bank."""
    text_entries = (entry for revision in bank.manifest.revisions for entry in revision.text_lists)
    if text_files and any(entry.fingerprint == text_files.fingerprint for entry in text_entries):
        return True
    if not inputs and not text_files:
        return view_count == bank.revision.views
    return any(
        bank_input.source.name == entry.base_name
        or bank_input.location == entry.location
        or bank_input.source.fingerprint in entry.fingerprints
        for bank_input in inputs
        for entry in bank.manifest.sources
    )


def _require_initial_sources(bank: Bank, matches: Sequence[SourceMatch]) -> None:
    for source_id in get_initial_source_ids(bank):
        entry = bank.manifest.sources[source_id]
        if entry.split == TRAIN and all(match.source_id != source_id for match in matches):
            raise UserError(
                f"The bank {bank.name} was built from {entry.name}, and this command gives neither that data nor a "
                "path that the bank has recorded for it. Use another --name, add the data with `bank add --data SRC`, "
                f"or, if it is a new version of that source, run `bank add --data SRC --replace {entry.name}`."
            )


def _has_recovered_images(bank: Bank, match: SourceMatch) -> bool:
    """Whether an image that was skipped in the stored source of `match` is readable now."""
    if match.source_id is None or match.is_redundant:
        return False
    parts = [part for part in bank.parts if part.source == match.source_id and part.skipped]
    for part in parts:
        bank.require_valid_files(f"skipped/{part.name}.")
    source_name = bank.manifest.sources[match.source_id].name
    return bool(find_parts_to_retry(bank.root, parts, match.bank_input.source, source_name))


def _find_new_texts(bank: Bank, text_files: TextFiles | None) -> NewTexts | None:
    if text_files is None:
        return None
    require_text_tower(bank.teacher)
    new_texts = NewTexts(text_files, bank)
    return new_texts if len(new_texts.metadata) else None


def _check_additions(bank: Bank, additions: Sequence[SourceMatch], view_count: int) -> None:
    if view_count < bank.revision.views:
        raise UserError(
            f"--views is {view_count}, but {bank.name} has {bank.revision.views} views. --views is the new total: "
            "give more."
        )
    inputs = [match.bank_input for match in additions]
    adds_training_images = any(bank_input.split == TRAIN for bank_input in inputs)
    if bank.revision.consensus and (adds_training_images or view_count > bank.revision.views):
        raise UserError(
            f"{bank.name} is a consensus bank. Add training data or views to each teacher's own bank, then run "
            "`bank consensus` again."
        )
    if adds_training_images:
        resolve_group_column(bank.manifest.group_by, inputs)
    bank.require_valid_files(verify_checksums=False)
    bank.require_valid_files("samples/")


def _log_name_collisions(bank: Bank, additions: Sequence[SourceMatch]) -> None:
    for match in additions:
        if match.source_id is not None or match.bank_input.split != TRAIN:
            continue
        name = match.bank_input.source.name
        stored_names = [entry.name for entry in bank.sources if entry.base_name == name and entry.split == TRAIN]
        if stored_names:
            log_info(
                f"The bank has no record of reading {name} at this path, so it is added beside the bank's "
                f"{stored_names[0]}. To replace that instead, run `bank revert`, then "
                f"`bank add --data SRC --replace {stored_names[0]}`."
            )


def _log_default_view_cost(bank: Bank, additions: Sequence[SourceMatch], view_count: int) -> None:
    """Log the teacher passes for `additions` if `view_count` is a default that was derived from the initial data."""
    if view_count == 1 or view_count != bank.manifest.default_view_count:
        return
    image_count = 0
    for match in additions:
        if match.bank_input.split == TRAIN:
            stored_count = 0 if match.source_id is None else bank.manifest.sources[match.source_id].count
            image_count += max(match.bank_input.source.image_count - stored_count, 0)
    if image_count:
        log_info(
            f"{bank.name} has {view_count} views of each training image, the default for its initial data, so "
            f"{image_count:,} more images take {image_count * view_count:,} teacher passes. For fewer, build a new "
            "bank from all of the data."
        )
