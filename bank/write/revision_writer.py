"""Adding one revision to a bank: write its missing parts, check them, then commit or discard it."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq
from rich.filesize import decimal

from loopclip.bank.sources import Source
from loopclip.bank.store.manifest import TRAIN, Manifest, Part, Revision, read_manifest
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.base import Teacher
from loopclip.bank.write.commit import CompletedParts, commit_revision, create_pending_revision, update_last_revision
from loopclip.bank.write.extractor import ExtractionOptions, Extractor
from loopclip.bank.write.parity_check import is_precision_sufficient, measure_min_cosine, measure_min_text_cosine
from loopclip.bank.write.preprocessing import PreparedSample, SamplePreprocessor
from loopclip.bank.write.retry import find_parts_to_retry
from loopclip.bank.write.salvage import open_salvaged_parts
from loopclip.bank.write.source_diff import SourceMatch
from loopclip.bank.write.splits import append_splits_part
from loopclip.bank.write.stored_features import FeatureSizeEstimator
from loopclip.bank.write.tasks import PartTask, plan_revision_tasks, run_tasks
from loopclip.bank.write.text_files import NewTexts
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.splits import TEXTS_SPLIT
from loopclip.runtime.workspace import acquire_write_lock

MAX_SKIPPED_FRACTION = 1 / 3
MIN_COSINE = 0.995
MIN_IMPORTED_COSINE = 0.99
ESTIMATE_SAMPLE_SIZE = 16  # records of each source that the disk estimate reads
ASSUMED_TEXT_LENGTH = 100


class InvalidBuildError(UserError):
    """The extracted features are wrong, so a build with other settings may reuse the bank's name."""


class SourceDataError(UserError):
    """A source cannot be stored as it is. The features that were extracted so far are valid."""


def write_revision(
    bank_directory: Path,
    manifest: Manifest,
    *,
    request_hash: str,
    additions: Sequence[SourceMatch],
    view_count: int,
    teacher: Teacher | None,
    options: ExtractionOptions,
    new_texts: NewTexts | None = None,
) -> Bank | None:
    """Write this job's parts of a revision that extends `manifest` with `additions`, `new_texts` and `view_count`.

    The job that ends last commits. The others return None.
    """
    if teacher and options.may_raise_precision:
        with options.enter_extraction_context():
            if not is_precision_sufficient(teacher, manifest.teacher, options.device_context):
                precision = options.device_context.precision
                log_info(f"{manifest.teacher.name} loses accuracy in {precision}, so it runs in fp32.")
                options = options.with_precision("fp32")
    revision = Revision(request=request_hash, views=view_count, precision=options.device_context.precision)
    pending_revision = _plan_revision(bank_directory, manifest, revision, additions, new_texts)
    added_ids = pending_revision.added_source_ids
    sources = {source_id: match.bank_input.source for source_id, match in zip(added_ids, additions, strict=True)}
    tasks = plan_revision_tasks(pending_revision, sources, new_texts)
    _write_local_parts(pending_revision, sources, tasks, teacher, options)

    def open_if_committed() -> Bank | None:
        latest = read_manifest(bank_directory) if options.job_shard.shard_count > 1 else manifest
        is_committed = len(latest.revisions) > len(manifest.revisions) or latest.sources != manifest.sources
        return Bank(bank_directory, manifest=latest) if is_committed else None

    bank = None
    distributed = options.device_context.distributed
    distributed.barrier()
    if distributed.is_main_process:
        with acquire_write_lock(bank_directory, blocking=True):
            completed_parts = CompletedParts(bank_directory, request_hash)
            parts = list(filter(None, (completed_parts.find_part(task.name) for task in tasks)))
            if len(parts) == len(tasks):
                _SkipCounter(pending_revision).log_totals(parts)
                with_parts = Bank(bank_directory, manifest=update_last_revision(pending_revision.manifest, parts))
                bank = _commit_or_discard_revision(_add_splits_and_check_parity(with_parts, teacher, options))
            elif not open_if_committed():  # another job may have just committed
                log_info(f"This job is done. {len(tasks) - len(parts):,} parts are left to the other jobs.")
    distributed.barrier()
    return bank or open_if_committed()


def _plan_revision(
    bank_directory: Path,
    manifest: Manifest,
    revision: Revision,
    additions: Sequence[SourceMatch],
    new_texts: NewTexts | None,
) -> Bank:
    """Return `revision` as a pending revision of `manifest`, with entries for `additions` and `new_texts`."""
    entries = list(manifest.sources)
    current_ids = list(Bank(bank_directory, manifest=manifest).source_ids) if manifest.revisions else []
    for match in additions:
        replaced_id = match.source_id
        other_entries = [entries[source_id] for source_id in current_ids if source_id != replaced_id]
        entry = match.bank_input.to_source_entry(other_entries)
        if replaced_id is None:
            current_ids.append(len(entries))
        else:
            current_ids[current_ids.index(replaced_id)] = len(entries)
            replaced_entry = entries[replaced_id]
            name = replaced_entry.name if replaced_entry.base_name == match.bank_input.source.name else entry.name
            entry = entry.model_copy(update={"name": name, "replaces": replaced_id})
        entries.append(entry)
    text_entries = manifest.revisions[-1].text_lists if manifest.revisions else ()
    if new_texts:
        text_entries = (*text_entries, new_texts.to_text_entry(len(manifest.revisions) + 1))
    if text_entries and any(entries[source_id].split == TEXTS_SPLIT for source_id in current_ids):
        raise SourceDataError(
            f"The scores of --texts are stored under the name {TEXTS_SPLIT}, so no --eval set can have it. Rename "
            "that set."
        )
    changes: dict[str, object] = {"current": tuple(current_ids), "text_lists": text_entries}
    if manifest.revisions:
        changes |= manifest.revisions[-1].model_dump(include={"consensus", "check_cosine"})
    manifest = manifest.model_copy(update={"sources": tuple(entries)})
    return create_pending_revision(bank_directory, manifest, revision.model_copy(update=changes))


def _write_local_parts(
    pending_revision: Bank,
    sources: Mapping[int, Source],
    tasks: Sequence[PartTask],
    teacher: Teacher | None,
    options: ExtractionOptions,
) -> None:
    """Run those `tasks` of this job's shard that are incomplete, or that skipped an image which is readable now."""
    bank_directory = pending_revision.root
    manifest = pending_revision.manifest
    precision = pending_revision.revision.precision
    local_tasks = [tasks[index] for index in options.job_shard.select_task_indices([task.item_count for task in tasks])]
    completed_parts = CompletedParts(bank_directory, pending_revision.revision.request)
    skip_counter = _SkipCounter(pending_revision)
    for source_id, source in sources.items():
        part_names = [task.name for task in local_tasks if task.source_id == source_id]
        parts = list(filter(None, map(completed_parts.find_part, part_names)))
        retried_names = find_parts_to_retry(bank_directory, parts, source, manifest.sources[source_id].name)
        completed_parts.salvage_parts(retried_names)
        for part in parts:
            if part.name not in retried_names:
                skip_counter.add_part(part)
    remaining_tasks = {task.name: task for task in tasks if not completed_parts.find_part(task.name)}
    salvaged_banks = open_salvaged_parts(bank_directory, manifest, None if options.may_raise_precision else precision)
    with options.enter_extraction_context():
        extractor = Extractor(bank_directory, pending_revision, teacher, options, salvaged_banks)
    _check_disk_space(extractor, sources, list(remaining_tasks.values()))

    def record_part(part: Part) -> None:
        completed_parts.record_precision(precision)
        completed_parts.add_part(part)
        skip_counter.add_part(part)

    total_count = sum(task.item_count for task in local_tasks)
    completed_count = sum(task.item_count for task in local_tasks if task.name not in remaining_tasks)
    unit = " and ".join(dict.fromkeys("texts" if task.is_text_part else "images" for task in local_tasks))
    with options.enter_extraction_context(), Progress("extracting", total_count, unit, completed_count) as progress:
        run_tasks([task for task in local_tasks if task.name in remaining_tasks], extractor, progress, record_part)


class _SkipCounter:
    """Counts the skipped images of each source, and raises SourceDataError above MAX_SKIPPED_FRACTION."""

    def __init__(self, pending_revision: Bank) -> None:
        self._bank_directory = pending_revision.root
        self._entries = pending_revision.manifest.sources
        self._skipped_counts = Counter[int]()  # by source ID

    def add_part(self, part: Part) -> None:
        if part.source is None or not part.skipped:
            return
        self._skipped_counts[part.source] += part.skipped
        entry = self._entries[part.source]
        if self._skipped_counts[part.source] > MAX_SKIPPED_FRACTION * entry.count:
            rows = pq.read_table(self._bank_directory / "skipped" / f"{part.name}.parquet").to_pylist()[: part.skipped]
            reason = Counter(row["reason"] for row in rows).most_common(1)[0][0]
            example_key = next(row["key"] for row in rows if row["reason"] == reason)
            raise SourceDataError(
                f"Over a third of the {entry.count:,} images of {entry.name} cannot be used. The most common reason, "
                f"as for {example_key}, is: {reason}. Repair those files or remove them from the source, then repeat "
                "the command. The features that were extracted so far are kept."
            )

    def log_totals(self, parts: Sequence[Part]) -> None:
        """Add `parts`, and log the count of each source."""
        for part in parts:
            self.add_part(part)
        for source_id, skipped_count in self._skipped_counts.items():
            name = self._entries[source_id].name
            log_info(f'{name}: skipped {skipped_count:,} images. See: loopclip bank sql "FROM skipped"')


def _check_disk_space(extractor: Extractor, sources: Mapping[int, Source], tasks: Sequence[PartTask]) -> None:
    """Log the estimated size of `tasks`, and raise UserError if it exceeds the free disk space."""
    manifest = extractor.manifest
    estimator = FeatureSizeEstimator(
        embed_dim=manifest.teacher.embed_dim,
        width=manifest.teacher.width,
        layer_count=len(manifest.layers),
        grid_side=manifest.grid,
        layer_view_count=extractor.pending_revision.layer_view_count,
    )
    record_bytes = {
        source_id: _estimate_record_bytes(source, extractor.pool.preprocessors[source_id], estimator)
        for source_id, source in sources.items()
    }
    required_bytes = 0.0
    for task in tasks:
        if task.source_id is not None:
            required_bytes += task.item_count * record_bytes[task.source_id]
        elif task.is_text_part:
            required_bytes += task.item_count * estimator.estimate_text_bytes(ASSUMED_TEXT_LENGTH)
        else:
            required_bytes += task.item_count * estimator.estimate_view_bytes(task.added_view_indices)
    if not required_bytes:
        return
    free_bytes = shutil.disk_usage(extractor.output_directory).free
    required_size = decimal(int(required_bytes))
    log_info(f"This needs about {required_size} of disk beside the teacher's copy; {decimal(free_bytes)} is free.")
    if required_bytes > free_bytes:
        raise UserError(
            f"{required_size} does not fit on the disk. Use --home on a larger disk, or lower --views, --layers or "
            "--tokens."
        )


def _estimate_record_bytes(source: Source, preprocessor: SamplePreprocessor, estimator: FeatureSizeEstimator) -> float:
    """Return the mean bytes that a record of `source` adds to the bank. An unchanged record adds none."""
    if preprocessor.replaced_source:  # the changed records may be anywhere
        starts = range(0, source.image_count, -(-source.image_count // ESTIMATE_SAMPLE_SIZE))
        records = [next(source.iterate_records(start)) for start in starts]
    else:
        records = list(islice(source.iterate_records(), ESTIMATE_SAMPLE_SIZE))
    total_bytes = 0.0
    for record in records:
        sample = preprocessor(record)
        if isinstance(sample, PreparedSample):
            total_bytes += len(sample.encoded_image) + estimator.estimate_view_bytes(preprocessor.view_indices)
            total_bytes += sum(estimator.estimate_text_bytes(len(caption)) for caption in record.captions)
    return total_bytes / len(records)


def _add_splits_and_check_parity(pending_revision: Bank, teacher: Teacher | None, options: ExtractionOptions) -> Bank:
    """Write the splits of `pending_revision`, and compare a sample of its new features with `teacher`."""
    bank = Bank(pending_revision.root, manifest=append_splits_part(pending_revision))
    added_parts = [part for part in bank.parts if part.source is not None and part.source in bank.added_source_ids]
    has_new_images = any(part.rows > part.reused for part in added_parts)
    if not teacher or not (has_new_images or bank.added_texts):
        return bank
    device = options.device_context.device
    with options.enter_extraction_context():
        image_cosine = None
        if has_new_images:
            image_cosine = measure_min_cosine(bank, bank.get_first_row(added_parts[0]), teacher, device)
        cosine = min(filter(None, (image_cosine, measure_min_text_cosine(bank, teacher, device))), default=None)
    previous_cosine = bank.revision.check_cosine
    if cosine is not None:
        # Copied features may be imported ones, which passed the lower threshold.
        has_imported_features = previous_cosine is not None and previous_cosine < MIN_COSINE
        _require_min_cosine(cosine, is_imported=options.feature_lookup is not None or has_imported_features)
    check_cosine = min(filter(None, (cosine, previous_cosine)), default=None)
    return Bank(bank.root, manifest=update_last_revision(bank.manifest, check_cosine=check_cosine))


def _require_min_cosine(cosine: float, is_imported: bool) -> None:
    message = f"The lowest cosine between stored features and the unmodified teacher in fp32 is {cosine:.5f}."
    if cosine < (MIN_IMPORTED_COSINE if is_imported else MIN_COSINE):
        advice = "Check the teacher's name and the ids." if is_imported else "Build with --precision fp32."
        raise InvalidBuildError(f"{message} They are not this teacher's features of this data. {advice}")
    log_info(message)


def _commit_or_discard_revision(pending_revision: Bank) -> Bank:
    """Commit `pending_revision`, unless it changes nothing or would empty the training split."""
    previous = pending_revision.previous_revision
    manifest = pending_revision.manifest
    if previous and previous.revision.splits[TRAIN] and not pending_revision.revision.splits[TRAIN]:
        _discard_revision(pending_revision, manifest)
        raise UserError(
            f"That would leave {pending_revision.name} no training images, since each would also be a scored image. "
            "The bank is unchanged. Give an evaluation set whose images are not trained on."
        )
    if previous and _is_unchanged(pending_revision, previous):
        # Recording the new fingerprints saves the next command from comparing every row again.
        entries = list(manifest.sources)
        for entry in entries[previous.revision.sources :]:
            assert entry.replaces is not None
            entries[entry.replaces] = entries[entry.replaces].model_copy(
                update={"later_fingerprint": entry.fingerprint, "location": entry.location, "options": entry.options}
            )
        log_info(f"The bank {pending_revision.name} already holds all of that.")
        return _discard_revision(pending_revision, manifest.model_copy(update={"sources": tuple(entries)}))
    bank = commit_revision(pending_revision.root, manifest)
    _log_revision_summary(bank)
    return bank


def _is_unchanged(pending: Bank, previous: Bank) -> bool:
    if pending.added_texts:
        return False
    entries = pending.manifest.sources
    compared_fields = {"name", "split", "count", "classes", "templates"}
    for source_id in pending.added_source_ids:
        entry = entries[source_id]
        if entry.replaces is None:
            return False
        if entry.model_dump(include=compared_fields) != entries[entry.replaces].model_dump(include=compared_fields):
            return False
        if pending.get_source_rows(source_id).tobytes() != previous.get_source_rows(entry.replaces).tobytes():
            return False
    return (pending.revision.views, pending.revision.splits) == (previous.revision.views, previous.revision.splits)


def _discard_revision(pending_revision: Bank, manifest: Manifest) -> Bank:
    """Delete the files of `pending_revision`, and save `manifest` without it."""
    previous = manifest.revisions[-2]
    changes = {
        "sources": manifest.sources[: previous.sources],
        "parts": manifest.parts[: previous.parts],
        "revisions": manifest.revisions[:-1],
    }
    CompletedParts(pending_revision.root, pending_revision.revision.request).clear()
    return commit_revision(pending_revision.root, manifest.model_copy(update=changes))


def _log_revision_summary(bank: Bank) -> None:
    for source_id in bank.added_source_ids:
        replaced_id = bank.manifest.sources[source_id].replaces
        if replaced_id is not None:
            _log_replacement(bank, source_id, replaced_id)
    if bank.revision.excluded:
        log_info(
            f"{bank.revision.excluded:,} images are left out, such as copies of scored ones. "
            'See: loopclip bank sql "FROM excluded"'
        )
    if bank.added_texts:
        log_info(f"Stored {bank.added_texts.count:,} new texts, of which {bank.added_texts.held:,} are held out.")
    if bank.sources and not bank.eval_splits:
        log_info(
            "These images are too few, or all of one group, to hold any out. To score students, add an --eval set."
        )


def _log_replacement(bank: Bank, source_id: int, replaced_id: int) -> None:
    entry = bank.manifest.sources[source_id]
    replaced_entry = bank.manifest.sources[replaced_id]
    parts = [part for part in bank.parts if part.source == source_id]
    previous_count = len(bank.get_source_rows(replaced_id))
    unchanged_count = sum(part.kept for part in parts)
    stored_count = sum(part.rows for part in parts)
    reused_count = sum(part.reused for part in parts)
    if stored_count or unchanged_count != previous_count:
        log_info(
            f"{entry.name} replaces the bank's {replaced_entry.name}, which had {previous_count:,} images. Now "
            f"{unchanged_count:,} are unchanged, {reused_count:,} have another name, label, caption or column, and "
            f"{stored_count - reused_count:,} are new or edited. To undo this: loopclip bank revert --bank {bank.name}"
        )
    has_changed_templates = replaced_entry.templates and replaced_entry.templates != entry.templates
    has_lost_classes = not set(replaced_entry.classes) <= set(entry.classes)
    # Formats 1 and 2 record no location and no options.
    if (has_changed_templates or has_lost_classes) and replaced_entry.location is None:
        log_info(
            f"The classes or prompts of {entry.name} have changed. If it was first read with --class-names, "
            "--prompts or --label-column, repeat this command with them."
        )
