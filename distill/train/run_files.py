"""The files that training writes to a run directory: the config, the provenance, checkpoints and final weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
from torch import Tensor

from loopclip.bank.store.reader import BankTexts
from loopclip.distill.runs.checkpoint import load_run_config, load_tensors, save_run_config, save_tensors
from loopclip.distill.runs.layout import (
    CHECKPOINT_FILENAME,
    CONFIG_FILENAME,
    QUERIES_FILENAME,
    ROTATION_FILENAME,
    WEIGHTS_FILENAME,
)
from loopclip.distill.runs.provenance import write_provenance
from loopclip.distill.student import TOKENIZER_DIRECTORY, load_student_tokenizer, load_tokenizer
from loopclip.distill.train.decontamination import compute_text_ids, iterate_strings
from loopclip.distill.train.job import Job
from loopclip.distill.train.trainer import Trainer
from loopclip.evals.center_crops import cache_center_crops
from loopclip.ledgers.writer import LedgerWriter, open_tensorboard_logger
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError, import_extra
from loopclip.runtime.workspace import Workspace, acquire_write_lock, write_text_atomically


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]  # from `Trainer.get_checkpoint_state`
    step: int
    stage_index: int
    seconds: float  # the run's elapsed time


@contextmanager
def open_run(job: Job) -> Iterator[LedgerWriter | None]:
    """Lock `job`'s run directory, create its files if it is new, and yield its ledger, or None if the run has ended.

    Inside the context, evaluations share their decoded images. On exit, the checkpoint of a run that has its final
    weights is deleted.
    """
    run_directory = job.run_directory
    ledger_identity = job.run_config.get_ledger_identity(job.name)
    if job.request.tensorboard:
        import_extra("tensorboard", "tensorboard")
    with acquire_write_lock(run_directory), cache_center_crops(job.bank), ExitStack() as stack:
        if not (run_directory / CONFIG_FILENAME).exists():
            _create_run_files(job)
        elif load_run_config(run_directory).get_ledger_identity(job.name) != ledger_identity:
            raise UserError(f"Another command has just taken the name {job.name}. Use another --name.")
        tensorboard_logger = None
        if job.request.tensorboard:
            tensorboard_logger = stack.enter_context(open_tensorboard_logger(run_directory / "tensorboard"))
        ledger = LedgerWriter(job.ledger_path, ledger_identity, tensorboard_logger)
        if any(row["kind"] == "end" for row in ledger.rows):
            log_info(f"The run {job.name}, on the bank {job.run_config.bank}, is already done.")
            if job.request.queries:
                command = f"loopclip eval {job.name} --queries FILE"
                log_info(f"Its scores are as they were recorded. For these queries: {command}")
            yield None
        else:
            yield ledger
        if (run_directory / WEIGHTS_FILENAME).exists():
            (run_directory / CHECKPOINT_FILENAME).unlink(missing_ok=True)


def _create_run_files(job: Job) -> None:
    """Write a new run's tokenizer, provenance and queries. Its config comes last, and marks them complete."""
    run_directory = job.run_directory
    student_config = job.run_config.shape
    if student_config.text and student_config.text.tokenizer == "hf":
        load_tokenizer("hf", None, job.hf_tokenizer).save_pretrained(run_directory / TOKENIZER_DIRECTORY)
    parent_provenance = job.parent.provenance if job.parent else None
    workspace = Workspace(job.request.home)
    text_ids = _compute_training_text_ids(job)
    has_thumbnails = not student_config.frozen_vision
    write_provenance(run_directory, job.bank, job.rows, workspace, parent_provenance, text_ids, has_thumbnails)
    if job.queries:
        write_text_atomically(run_directory / QUERIES_FILENAME, "\n".join(job.queries) + "\n")
    save_run_config(run_directory, job.run_config, job.rows, job.texts)


def _compute_training_text_ids(job: Job) -> np.ndarray | None:
    """Return the ids of all texts that `job`'s text tower trains on, or None if it trains no text tower."""
    student_config = job.run_config.shape
    if student_config.text is None:
        return None
    texts = job.texts if student_config.frozen_vision else job.texts + BankTexts.from_captions(job.bank, job.rows)
    tokenizer = load_student_tokenizer(student_config, job.bank, job.run_directory / TOKENIZER_DIRECTORY)
    return compute_text_ids(iterate_strings(texts), tokenizer).ravel()


def save_checkpoint(job: Job, trainer: Trainer, stage_index: int, seconds: float) -> None:
    """Replace `job`'s checkpoint with `trainer`'s state in the stage `stage_index`, `seconds` into the run."""
    tensors = trainer.get_checkpoint_state()
    save_tensors(
        job.run_directory / CHECKPOINT_FILENAME, tensors, step=trainer.step, stage=stage_index, seconds=seconds
    )


def load_checkpoint(job: Job) -> Checkpoint | None:
    """Return `job`'s last checkpoint, or None if it has none."""
    path = job.run_directory / CHECKPOINT_FILENAME
    if not path.exists():
        return None
    tensors, metadata = load_tensors(path)
    log_info(f"Continuing from step {metadata['step']:,}.")
    return Checkpoint(tensors, metadata["step"], metadata.get("stage", 0), metadata["seconds"])


def save_student(job: Job, trainer: Trainer, rotation: Tensor) -> None:
    """Save `trainer`'s student as `job`'s final weights, with its alignment `rotation` if the run keeps one."""
    if job.run_config.keeps_rotation:
        save_tensors(job.run_directory / ROTATION_FILENAME, {"rotation": rotation})
    save_tensors(job.run_directory / WEIGHTS_FILENAME, trainer.student.state_dict(), step=trainer.step)
