"""The training loop of one run."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.init.initialize import initialize_student, sample_whitening_inputs
from loopclip.distill.init.least_squares import fit_layer_projection
from loopclip.distill.runs.aligned_student import load_aligned_student
from loopclip.distill.runs.checkpoint import BankNotFoundError, load_run_config
from loopclip.distill.runs.layout import WEIGHTS_FILENAME
from loopclip.distill.runs.saved_run import SavedRun
from loopclip.distill.student import TOKENIZER_DIRECTORY, Student, load_student_tokenizer
from loopclip.distill.train.advice import build_advice_columns
from loopclip.distill.train.data import BatchDataset, iterate_device_batches
from loopclip.distill.train.job import Job, prepare_job
from loopclip.distill.train.recorder import Recorder, is_log_step
from loopclip.distill.train.request import DistillRequest
from loopclip.distill.train.run_files import load_checkpoint, open_run, save_checkpoint, save_student
from loopclip.distill.train.trainer import Trainer
from loopclip.ledgers.writer import read_ledger_rows
from loopclip.models.towers import Tokenizer
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.device import handle_out_of_memory
from loopclip.runtime.errors import UserError
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import Workspace


class TrainingDivergedError(UserError):
    """A run's loss or weights are not finite."""


@dataclass(frozen=True)
class RunResult:
    """A finished run. Every function that takes a run accepts this object."""

    name: str
    folder: Path  # the run directory
    bank: Path  # the bank directory
    scores: list[Row]  # the last `eval` row of each data set
    advice: str | None = None  # what would improve the student most
    # Only for a run with a target: a row for each stage, and a statement of which one the run holds.
    frontier: list[Row] = field(default_factory=list)
    verdict: str | None = None

    def __fspath__(self) -> str:
        return str(self.folder.resolve())


def train_run(request: DistillRequest) -> RunResult:
    """Train the one student of `request`, resume it, or return its finished run."""
    try:
        job = prepare_job(request)
    except BankNotFoundError:
        workspace = Workspace(request.home)
        if request.name is None or not (workspace.get_run_directory(request.name) / WEIGHTS_FILENAME).exists():
            raise
        result = load_run_result(request.name, workspace)
        log_info(f"The run {result.name} is already done. Its bank, {result.bank.name}, is gone.")
        return result
    return execute_job(job)


def execute_job(job: Job) -> RunResult:
    """Train `job`'s run unless it has ended. Rank 0 writes the files and evaluates; the other ranks only train."""
    run_config = job.run_config
    distributed = job.device_context.distributed
    memory_advice = (
        f"Repeat the command with --micro-batch below {run_config.settings.micro_batch}: "
        "the batch and its negatives stay the same."
    )
    distributed.barrier()  # no rank may still be checking whether the run exists when rank 0 creates it
    with (
        job.device_context.use_deterministic_algorithms(run_config.settings.deterministic),
        handle_out_of_memory(memory_advice),
        ExitStack() as stack,
    ):
        ledger = stack.enter_context(open_run(job)) if distributed.is_main_process else None
        recorder = None if ledger is None else Recorder(job, ledger)
        if distributed.broadcast_object(recorder is not None):
            _train_stages(job, recorder)
    ledger_rows = distributed.broadcast_object(read_ledger_rows(job.ledger_path))
    end_row = next(row for row in ledger_rows if row["kind"] == "end")
    if end_row["status"] == "diverged":
        raise TrainingDivergedError(
            f"The run {job.name} diverged by step {end_row['step']:,}: its loss or weights are not finite. "
            f"Any good checkpoint is kept. Try a {_suggest_lower_learning_rate(run_config)}."
        )
    return _build_run_result(job.run_directory, job.bank.root, ledger_rows)


def _train_stages(job: Job, recorder: Recorder | None) -> None:
    """Train each remaining stage of `job`, then evaluate and save the student. Only rank 0 has a `recorder`."""
    distributed = job.device_context.distributed
    tokenizer_source = job.hf_tokenizer or job.run_directory / TOKENIZER_DIRECTORY
    tokenizer = load_student_tokenizer(job.run_config.shape, job.bank, tokenizer_source)
    checkpoint = None
    if recorder:
        checkpoint = load_checkpoint(job)
        recorder.add_earlier_seconds(checkpoint.seconds if checkpoint else 0.0)
    first_stage_index = distributed.broadcast_object(checkpoint.stage_index if checkpoint else 0)

    stage_configs = job.run_config.split_stages()
    previous_trainer: Trainer | None = None
    for stage_index in range(first_stage_index, len(stage_configs)):
        trainer = Trainer(stage_configs[stage_index], job.bank, job.device_context)
        if checkpoint:
            trainer.load_checkpoint_state(checkpoint.tensors, checkpoint.step)
            checkpoint = None
        elif recorder:
            _initialize_trainer(trainer, job, tokenizer, previous_trainer)
            previous_trainer = None  # frees its optimizer state
            if recorder.is_checkpoint_due():  # otherwise, a resumed run repeats the initialization sooner
                _save_timed_checkpoint(job, trainer, stage_index, recorder)
        if distributed.world_size > 1:  # only rank 0 has the weights so far
            trainer.load_checkpoint_state(*distributed.broadcast_object((trainer.get_checkpoint_state(), trainer.step)))
        _train_stage(job, trainer, stage_index, tokenizer, recorder)
        trainer.release_step_memory()
        if not trainer.is_finite():
            if recorder:
                recorder.log_divergence(trainer.step)
            return
        previous_trainer = trainer

    if recorder:
        recorder.calibrate_student(trainer)
        _, rotation = recorder.evaluate_student(trainer)
        training_data = job.texts if job.run_config.shape.frozen_vision else job.rows
        advice_columns = build_advice_columns(
            recorder.evaluator, trainer.student, rotation, training_data, recorder.ledger.rows
        )
        save_student(job, trainer, rotation)
        recorder.log_end(trainer.step, **advice_columns)


def _train_stage(
    job: Job, trainer: Trainer, stage_index: int, tokenizer: Tokenizer | None, recorder: Recorder | None
) -> None:
    """Run `trainer`'s remaining steps, or stop early if it diverges."""
    stage_config = trainer.run_config
    # An earlier stage's student is not the one that the ledger's rows describe, so it is not evaluated.
    is_last_stage = stage_index == len(job.run_config.earlier_stages)
    dataset = BatchDataset(stage_config, job.bank, job.rows, tokenizer, job.device_context, job.texts)
    steps = range(trainer.step, stage_config.first_step + stage_config.steps)
    # Stages differ severalfold in the cost of a step, so the remaining time is estimated for one stage.
    stage_count = len(job.run_config.earlier_stages) + 1
    title = "training" if stage_count == 1 else f"training stage {stage_index + 1} of {stage_count}"
    with Progress(title, stage_config.steps, "steps", trainer.step - stage_config.first_step) as progress:
        for batch in iterate_device_batches(dataset, steps, job.request.workers):
            if recorder and is_last_stage:
                recorder.evaluate_if_due(trainer)
            if trainer.step in (stage_config.first_step, stage_config.settings.light_steps):
                progress.reset_rate()  # the cost of a step changes here

            trainer.train_step(batch)

            if is_log_step(job.run_config, trainer.step):
                if not trainer.is_finite():
                    return
                if recorder:
                    progress.suffix = f", loss {recorder.log_losses(trainer):.4g}"
            if recorder:
                if recorder.is_checkpoint_due() and trainer.is_finite():
                    _save_timed_checkpoint(job, trainer, stage_index, recorder)
                progress.advance()


def _save_timed_checkpoint(job: Job, trainer: Trainer, stage_index: int, recorder: Recorder) -> None:
    elapsed_seconds = recorder.get_elapsed_seconds()
    start_time = time.monotonic()
    save_checkpoint(job, trainer, stage_index, elapsed_seconds)
    recorder.schedule_checkpoint(write_seconds=time.monotonic() - start_time)


def _initialize_trainer(
    trainer: Trainer, job: Job, tokenizer: Tokenizer | None, previous_trainer: Trainer | None
) -> None:
    """Load `trainer`'s initial weights: from `previous_trainer`'s stage, the parent run, or the teacher."""
    stage_config = trainer.run_config
    arguments = (stage_config, job.bank, job.rows, tokenizer, job.device_context, job.texts)
    if previous_trainer and not stage_config.shape.frozen_vision:
        state_dict = initialize_student(*arguments, previous_trainer.student)
    elif job.initial_state_dict:
        state_dict = job.initial_state_dict
    elif stage_config.settings.init:
        state_dict = _load_parent_student(job).state_dict()
    elif stage_config.settings.inherit_from:
        state_dict = initialize_student(*arguments, _load_parent_student(job))
    else:
        state_dict = initialize_student(*arguments)
    if previous_trainer:
        trainer.term_sums.copy_(previous_trainer.term_sums)
        if stage_config.shape.frozen_vision:
            state_dict = state_dict | previous_trainer.student.state_dict()
    # With separate towers, an image stage has no use for the text tower's tensors.
    state_dict = {name: state_dict[name] for name in trainer.student.state_dict()}
    trainer.load_initial_weights(state_dict, sample_whitening_inputs(*arguments))
    projection = trainer.objective.layer_projection
    if stage_config.shape.vision.inherited and isinstance(projection, nn.Linear):
        tower = trainer.student.visual
        fit_layer_projection(projection, tower, trainer.intermediates, job.bank, job.rows, job.device_context)


def _load_parent_student(job: Job) -> Student:
    parent_name = job.run_config.settings.parent_name or ""
    parent = job.parent or SavedRun.find(parent_name, None, job.request.home, require_finished=True)
    if parent.content_hash != job.run_config.parent_identity:
        raise UserError(f"The run {job.name} starts from other weights than {parent_name} has now. Use another --name.")
    log_info(f"Starting from the weights of {parent_name}.")
    return load_aligned_student(parent, job.device_context)


def load_run_result(run_name: str, workspace: Workspace) -> RunResult:
    """Return the result of the finished run `run_name` in `workspace`, without opening its bank."""
    run_directory = workspace.get_run_directory(run_name)
    bank_directory = workspace.get_bank_directory(load_run_config(run_directory).bank)
    return _build_run_result(run_directory, bank_directory, read_ledger_rows(workspace.get_ledger_path(run_name)))


def _build_run_result(run_directory: Path, bank_directory: Path, ledger_rows: list[Row]) -> RunResult:
    eval_rows = [row for row in ledger_rows if row["kind"] == "eval"]
    last_step = max((row["step"] for row in eval_rows), default=0)
    scores = [row for row in eval_rows if row["step"] == last_step]
    advice = next((row.get("advice") for row in ledger_rows if row["kind"] == "end"), None)
    return RunResult(run_directory.name, run_directory, bank_directory, scores, advice)


def _suggest_lower_learning_rate(run_config: RunConfig) -> str:
    settings = run_config.settings
    if settings.relative_lr and run_config.shape.trained_towers[0].inherited:
        return f"--relative-lr below {settings.relative_lr:g}"
    return f"--lr below {settings.lr:g}"
