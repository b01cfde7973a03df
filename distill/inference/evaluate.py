"""`eval`: evaluate a saved run, at its final weights or its last checkpoint."""

import tempfile
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from loopclip.bank.sources import SourceOptions
from loopclip.bank.store.manifest import Manifest
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.loading import TEACHER_DIRECTORY, load_stored_teacher
from loopclip.bank.write.extractor import ExtractionOptions
from loopclip.bank.write.inputs import EvalSpecs, open_inputs
from loopclip.bank.write.revision_writer import write_revision
from loopclip.bank.write.source_diff import SourceMatch
from loopclip.distill.runs.aligned_student import load_aligned_student, load_student_tokenizer
from loopclip.distill.runs.checkpoint import BankNotFoundError, load_training_rows
from loopclip.distill.runs.saved_run import SavedRun
from loopclip.distill.train.decontamination import (
    build_decontaminated_sets,
    filter_holdout_texts,
    filter_unseen_queries,
    read_queries,
)
from loopclip.distill.train.evaluator import Evaluator
from loopclip.evals.harness import EvalSet
from loopclip.ledgers.schema import METRIC_PREFIXES
from loopclip.ledgers.writer import LedgerWriter, read_ledger_rows
from loopclip.models.config import MAX_DEPTH
from loopclip.runtime.console import log_info
from loopclip.runtime.device import DeviceContext, create_device_context
from loopclip.runtime.errors import UserError
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import PathLike, Workspace, acquire_write_lock, is_write_locked


def evaluate(
    run: PathLike,
    *,
    evals: EvalSpecs | None = None,
    loops: Sequence[int] = (),
    by_layer: bool = False,
    queries: PathLike | None = None,
    options: SourceOptions | None = None,
    bank: PathLike | None = None,
    device: str = "auto",
    precision: str | None = None,
    home: PathLike | None = None,
) -> list[Row]:
    """Evaluate `run` on its bank's evaluation sets, or on `evals`, which needs no bank. Append `eval_only` rows.

    `loops` are loop counts to run the image tower at. `by_layer` adds each layer's CKA with the teacher's.
    `queries` is a file of search texts, one a line.
    """
    query_texts = read_queries(queries)
    saved_run = SavedRun.find(run, bank, home)
    # No student was selected on the images of `evals`, so all of them are scored.
    run_config = saved_run.run_config.with_settings(eval_subset="all") if evals else saved_run.run_config
    run_bank = _open_run_bank(saved_run, is_required=not evals)
    provenance = saved_run.provenance
    device_context = create_device_context(device, precision or run_config.settings.precision)
    layers = run_bank.manifest.layers if run_bank else tuple(range(provenance.record.teacher.depth))
    if not all(1 <= loop_count <= MAX_DEPTH for loop_count in loops):
        raise UserError(f"--loops is {list(loops)}. It takes counts from 1 to {MAX_DEPTH}.")
    if run_config.shape.frozen_vision and (loops or by_layer):
        raise UserError("--loops and --by-layer study an image tower, and this run's is the teacher's. Leave them out.")
    if by_layer and not layers:
        raise UserError("--by-layer needs the teacher's intermediate features: `bank build --layers all`.")
    duplicate_names = evals.keys() & run_bank.revision.splits.keys() if evals and run_bank else set()
    if duplicate_names:
        raise UserError(f"The bank already has a set named {min(duplicate_names)}. Give --eval another name.")
    student = saved_run.load_student(device_context) if run_bank else load_aligned_student(saved_run, device_context)

    with (
        device_context.use_deterministic_algorithms(),
        tempfile.TemporaryDirectory(prefix=".eval-", dir=saved_run.run_directory) as temporary_directory,
    ):
        eval_bank = run_bank
        if evals:
            manifest = Manifest(teacher=provenance.record.teacher, layers=layers if by_layer else (), grid=0)
            bank_directory = Path(temporary_directory, "bank")
            eval_bank = _build_temporary_bank(bank_directory, saved_run, manifest, evals, options, device_context)
        assert eval_bank is not None
        eval_sets = build_decontaminated_sets(eval_bank, provenance.load_training_images(include_own=bool(evals)))
        if evals and not eval_sets:
            raise UserError("The run trained on every one of these images, so a score would mislead. Use others.")
        if run_bank:
            alignment_rows = load_training_rows(saved_run.run_directory, run_config, run_bank)
        else:
            alignment_rows = np.concatenate([eval_set.rows for eval_set in eval_sets])
        training_text_ids = provenance.load_training_text_ids()
        if evals and run_config.train_texts:
            _log_caption_contamination(eval_sets, training_text_ids)
        tokenizer = load_student_tokenizer(saved_run)
        evaluator = Evaluator(
            # Without the run's bank, `student` is aligned already.
            run_config=run_config if run_bank else run_config.model_copy(update={"keeps_rotation": False}),
            bank=run_bank or eval_bank,
            rows=alignment_rows,
            eval_sets=eval_sets,
            tokenizer=tokenizer,
            device_context=device_context,
            queries=filter_unseen_queries(query_texts, training_text_ids, tokenizer),
            holdout_texts=filter_holdout_texts(eval_bank, training_text_ids, tokenizer),
        )
        if evals and not evaluator.eval_sets:
            raise UserError(
                "These images have no captions or class names to score a text tower by. Add --queries FILE."
            )

        rows = []
        trained_schedule = run_config.shape.vision.layout
        for schedule in [trained_schedule.with_loop_count(loop_count) for loop_count in loops] or [trained_schedule]:
            student.visual.stack.schedule = schedule
            # The rows of text-only sets come last, and have no entry in `eval_sets`.
            for eval_set, row in zip_longest(evaluator.eval_sets, evaluator.evaluate_student(student)[0]):
                row |= {"schedule_changed": schedule != trained_schedule}
                if eval_set and by_layer:
                    row |= {"layers": list(layers), "layer_cka": evaluator.compute_layer_cka(student, eval_set)}
                rows.append(row if run_bank else _drop_fitted_alignment(row, run_config.keeps_rotation))
        return _append_to_ledger(saved_run, rows, device_context, Path(temporary_directory))


def _open_run_bank(saved_run: SavedRun, is_required: bool) -> Bank | None:
    try:
        return saved_run.open_bank()
    except BankNotFoundError as error:
        if is_required:
            raise UserError(f"{error} Without it, the run can be scored on other images: --eval NAME=SRC.") from None
    log_info("The run's bank is missing, so the Procrustes alignment has no training images to fit on, and is skipped.")
    return None


def _build_temporary_bank(
    bank_directory: Path,
    saved_run: SavedRun,
    manifest: Manifest,
    evals: EvalSpecs,
    options: SourceOptions | None,
    device_context: DeviceContext,
) -> Bank:
    """Build a bank in `bank_directory` that holds only `evals`, embedded by the teacher of `saved_run`."""
    additions = [SourceMatch(bank_input) for bank_input in open_inputs((), evals, None, options or SourceOptions())]
    teacher_root = saved_run.get_teacher_root()
    teacher = load_stored_teacher(teacher_root, manifest.teacher)
    bank_directory.mkdir()
    bank = write_revision(
        bank_directory,
        manifest,
        request_hash="scoring",
        additions=additions,
        view_count=1,
        teacher=teacher,
        options=ExtractionOptions(device_context),
    )
    assert bank is not None
    # Queries are embedded by the bank's teacher.
    (bank_directory / TEACHER_DIRECTORY).symlink_to((teacher_root / TEACHER_DIRECTORY).resolve())
    return bank


def _log_caption_contamination(eval_sets: Sequence[EvalSet], training_text_ids: np.ndarray) -> None:
    for eval_set in eval_sets:
        caption_count = np.isin(eval_set.caption_hashes.numpy(), training_text_ids).sum()
        if caption_count:
            log_info(
                f"{eval_set.name}: the run trained on {caption_count:,} of the {len(eval_set.texts):,} captions, "
                "which inflates its scores."
            )


def _drop_fitted_alignment(row: Row, is_aligned: bool) -> Row:
    """Null the `rotated_` metrics of `row`, which a rotation fitted on the evaluation images inflates.

    If `is_aligned`, the run's stored rotation was applied beforehand, so the plain metrics move to those columns.
    """
    prefix = METRIC_PREFIXES["rotated"]
    row = row | {"frame_pairs": None, "keeps_rotation": is_aligned}
    for rotated_column in [column for column in row if column.startswith(prefix)]:
        plain_column = rotated_column.removeprefix(prefix)
        row |= {rotated_column: row[plain_column], plain_column: None} if is_aligned else {rotated_column: None}
    return row


def _append_to_ledger(
    saved_run: SavedRun, rows: list[Row], device_context: DeviceContext, temporary_directory: Path
) -> list[Row]:
    """Append `rows` to the ledger of `saved_run` or, while it trains, to a ledger in `temporary_directory`."""
    run_config = saved_run.run_config
    run_name = saved_run.run_directory.name
    ledger_path = Workspace(saved_run.workspace_directory).get_ledger_path(run_name)
    training_rows = [
        row for row in read_ledger_rows(ledger_path) if row["kind"] != "eval_only" and row["step"] <= saved_run.step
    ]
    common_columns = {
        "step": saved_run.step,
        "samples": saved_run.step * run_config.batch_size,
        "seconds": training_rows[-1]["seconds"] if training_rows else None,
        "precision": device_context.precision,
        "hardware": device_context.describe_hardware(),
    }
    locked_path = saved_run.run_directory
    if saved_run.checkpoint and is_write_locked(saved_run.run_directory):
        log_info("The run holds its ledger while it trains, so these scores are not added to it.")
        ledger_path = temporary_directory / ledger_path.name
        locked_path = ledger_path
    with acquire_write_lock(locked_path, blocking=True):
        ledger = LedgerWriter(ledger_path, run_config.get_ledger_identity(run_name))
        return [ledger.append("eval_only", **common_columns, **row) for row in rows]
