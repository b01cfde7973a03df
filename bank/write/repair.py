"""Rewriting the corrupt parts of a finished bank, and no others."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from loopclip.bank.sources import Source
from loopclip.bank.store.manifest import TRAIN, Manifest, Part, SourceEntry, sync_and_checksum
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.base import OPEN_CLIP_CONFIG
from loopclip.bank.teachers.loading import TEACHER_DIRECTORY, load_bank_teacher
from loopclip.bank.teachers.tokenizer import restore_format_2_text_cleaning
from loopclip.bank.write.commit import CompletedParts
from loopclip.bank.write.extractor import ExtractionOptions, Extractor
from loopclip.bank.write.inputs import BankInput
from loopclip.bank.write.source_diff import retain_sample
from loopclip.bank.write.splits import find_copied_revision, write_splits
from loopclip.bank.write.tasks import plan_revision_tasks, run_tasks
from loopclip.bank.write.text_files import NewTexts, TextFiles
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.errors import CorruptDataError

REPAIR_REQUEST = "repair"  # in place of a request hash
# Another machine rounds features differently, but these arrays of images, labels and texts must come out the same.
EXACT_ARRAYS = ("index", "caption_text", "kept", "text")
RESTORE_HINT = "Restore the bank from a copy, or build one under another --name."


def repair_bank(
    bank_directory: Path,
    inputs: Sequence[BankInput],
    text_files: TextFiles | None,
    options: ExtractionOptions,
    initialize_directory: Callable[[Path], Manifest] | None = None,
) -> Bank:
    """Verify every file in `bank_directory`, and rewrite the corrupt parts.

    Samples come from `inputs`, texts from `text_files`, and the teacher's copy from `initialize_directory`.
    """
    bank = Bank(bank_directory)
    corrupt_names = list(dict.fromkeys(part.name for part, _, _ in bank.verify_all_files()))
    staging = CompletedParts(bank_directory, REPAIR_REQUEST)
    try:
        if TEACHER_DIRECTORY in corrupt_names:
            _repair_teacher(bank, initialize_directory, staging.directory)
        for revision_number in range(1, bank.revision_number + 1):
            revision = Bank(bank_directory, revision_number)
            _repair_revision(revision, set(corrupt_names), inputs, text_files, options, staging.directory)
    finally:
        staging.clear()
    bank = Bank(bank_directory)
    bank.manifest.save(bank_directory)  # renews the backup, and makes this the default for a command without --bank
    if corrupt_names:
        bank.require_valid_files()
        names = ", ".join(corrupt_names)
        log_info(f"Repaired {len(corrupt_names):,} of the {len(bank.parts):,} parts of {bank.name}: {names}.")
    return bank


def _repair_teacher(
    bank: Bank, initialize_directory: Callable[[Path], Manifest] | None, staging_directory: Path
) -> None:
    if initialize_directory is None:
        raise CorruptDataError(f"The teacher's copy in {bank.name} is damaged. Repeat its `bank build` command.")
    new_manifest = initialize_directory(staging_directory)
    if new_manifest.teacher.weights_sha256 != bank.teacher.weights_sha256:
        raise CorruptDataError(f"{bank.teacher.name} no longer has the weights in this bank. {RESTORE_HINT}")
    _replace_part(bank.root, staging_directory, _keep_text_cleaning(bank, staging_directory, new_manifest.parts[0]))


def _keep_text_cleaning(bank: Bank, staging_directory: Path, teacher_part: Part) -> Part:
    """Return `teacher_part` with the text cleaning that the captions of `bank` were embedded with."""
    config_path = f"{TEACHER_DIRECTORY}/{OPEN_CLIP_CONFIG}"
    if bank.teacher.library != "hf" or bank.parts[0].files.get(config_path) == teacher_part.files.get(config_path):
        return teacher_part
    restore_format_2_text_cleaning(staging_directory / TEACHER_DIRECTORY)
    files = sync_and_checksum(staging_directory, [staging_directory / path for path in teacher_part.files])
    return teacher_part.model_copy(update={"files": files})


def _repair_revision(
    bank: Bank,
    corrupt_names: set[str],
    inputs: Sequence[BankInput],
    text_files: TextFiles | None,
    options: ExtractionOptions,
    staging_directory: Path,
) -> None:
    """Rewrite those parts of `corrupt_names` that the revision `bank` added."""
    previous = bank.previous_revision
    first_part_index = len(previous.parts) if previous else 0
    corrupt_parts = {part.name: part for part in bank.parts[first_part_index:] if part.name in corrupt_names}
    for part in corrupt_parts.values():
        _require_repairable_format(bank, part)
    sources = {}
    if any(part.source is not None or part.name.startswith("dead-links-") for part in corrupt_parts.values()):
        for source_id in bank.added_source_ids:
            source = _find_source(bank, bank.manifest.sources[source_id], inputs)
            if source:
                sources[source_id] = source
    new_texts = None
    if bank.added_texts and text_files and text_files.fingerprint == bank.added_texts.fingerprint:
        new_texts = NewTexts(text_files, previous)
    tasks = [task for task in plan_revision_tasks(bank, sources, new_texts) if task.name in corrupt_parts]
    if tasks:
        options = options.with_precision(bank.revision.precision)
        teacher = None if bank.teacher.library == "none" else load_bank_teacher(bank)
        extractor = Extractor(staging_directory, bank, teacher, options)
        row_count = sum(task.item_count for task in tasks)
        with options.enter_extraction_context(), Progress("repairing", row_count, "rows") as progress:
            run_tasks(tasks, extractor, progress, partial(_replace_part, bank.root, staging_directory))
    if bank.parts[-1].name in corrupt_parts:  # the splits
        splits_part, _, _ = write_splits(Bank(bank.root, bank.revision_number), REPAIR_REQUEST)
        _record_changed_files(bank.root, splits_part)


def _require_repairable_format(bank: Bank, part: Part) -> None:
    """Refuse a `part` of the revision `bank` that only format 1's rules for samples and splits could reproduce."""
    has_computed_splits = part.name == bank.parts[-1].name and find_copied_revision(bank) is None
    if bank.revision.format_version == 1 and (part.source is not None or has_computed_splits):
        raise CorruptDataError(
            f"The part {part.name} of {bank.name} is damaged, and it has format 1, which this release reads but does "
            f"not write. {RESTORE_HINT}"
        )


def _find_source(bank: Bank, entry: SourceEntry, inputs: Sequence[BankInput]) -> Source | None:
    """Return the source of `inputs` for `entry`. Another version may do: `_replace_part` verifies the part's rows."""
    candidates = [bank_input for bank_input in inputs if (bank_input.split == TRAIN) == (entry.split == TRAIN)]
    if bank.previous_revision and entry.replaces is not None and bank.revision.format_version > 2:
        candidates = [retain_sample(bank.previous_revision, entry.replaces, bank_input) for bank_input in candidates]
    sources = [bank_input.source for bank_input in candidates]
    for source in sources:
        if source.fingerprint in entry.fingerprints:
            return source
    for source in sources:
        if (source.name, source.classes) == (entry.base_name, entry.classes) and source.image_count >= entry.count:
            return source
    return None


def _replace_part(bank_directory: Path, staging_directory: Path, new_part: Part) -> None:
    """Move the files of `new_part` from `staging_directory` to the bank, if they have the data of the stored part."""
    bank = Bank(bank_directory)
    old_part = next(part for part in bank.parts if part.name == new_part.name)
    exact_paths = [path for path in old_part.files if Path(path).parent.name in EXACT_ARRAYS and "/c." in path]
    has_same_data = (
        old_part.files.keys() == new_part.files.keys()
        and all(old_part.files[path] == new_part.files[path] for path in exact_paths)
        and _has_same_keys(bank, staging_directory, old_part)
    )
    if not has_same_data:
        raise CorruptDataError(f"The data of {old_part.name} has changed since the bank was built. {RESTORE_HINT}")
    for path in new_part.files:
        (bank_directory / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staging_directory / path, bank_directory / path)
    sync_and_checksum(bank_directory, [bank_directory / path for path in new_part.files])
    _record_changed_files(bank_directory, new_part)


def _has_same_keys(bank: Bank, staging_directory: Path, part: Part) -> bool:
    """Compare the keys in the first valid table of `part` with those in `staging_directory`. True if none is valid."""
    for path in (f"records/{part.name}.parquet", f"views/{part.name}.parquet"):
        if path in part.files and not any(bank.find_corrupt_files([path], verify_checksums=True)):
            return _read_keys(bank.root / path) == _read_keys(staging_directory / path)
    return True


def _read_keys(table_path: Path) -> set[str]:
    return set(pq.ParquetFile(table_path).read(["key"])["key"].to_pylist())


def _record_changed_files(bank_directory: Path, new_part: Part) -> None:
    """Save any checksums of `new_part` that differ. The first ones are kept, so the bank's content hash stays."""
    manifest = Bank(bank_directory).manifest
    old_part = next(part for part in manifest.parts if part.name == new_part.name)
    changed_files = {path: checksum for path, checksum in old_part.files.items() if new_part.files[path] != checksum}
    if changed_files:
        log_info(f"{new_part.name} has other bytes on this machine, so earlier runs repeat only up to rounding.")
        parts = tuple(new_part if part is old_part else part for part in manifest.parts)
        changes = {"parts": parts, "first_written": changed_files | manifest.first_written}
        manifest.model_copy(update=changes).save(bank_directory)
