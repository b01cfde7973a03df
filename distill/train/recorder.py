"""A run's ledger rows and console messages, its evaluation schedule and its checkpoint timer."""

import time
from typing import Any

from torch import Tensor

from loopclip.bank.teachers.loading import get_teacher_info
from loopclip.distill.config.architecture import FROZEN
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.runs.saved_run import SavedRun
from loopclip.distill.student import TOKENIZER_DIRECTORY, load_student_tokenizer
from loopclip.distill.train.decontamination import (
    build_decontaminated_sets,
    filter_holdout_texts,
    filter_unseen_queries,
)
from loopclip.distill.train.eval_subsets import select_eval_queries
from loopclip.distill.train.evaluator import Evaluator
from loopclip.distill.train.job import Job
from loopclip.distill.train.optimizers import compute_lr_factor
from loopclip.distill.train.size import build_size_table, measure_text_latencies, measure_vision_latencies
from loopclip.distill.train.trainer import Trainer
from loopclip.ledgers.schema import LOSS_COLUMN_PREFIX
from loopclip.ledgers.summary import format_progress_line
from loopclip.ledgers.writer import LedgerWriter, get_library_versions
from loopclip.models.config import TeacherInfo
from loopclip.runtime.console import log_info
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import Workspace

TRAIN_ROW_COUNT = 50  # `train` rows in a run's ledger
MAX_LOG_INTERVAL = 200  # steps
CHECKPOINT_SECONDS = 60.0
# A slower write lengthens the checkpoint interval in proportion, so that checkpoints take about 1% of a run.
FAST_WRITE_SECONDS = 0.6
MAX_CHECKPOINT_INTERVAL_FACTOR = 10


def is_log_step(run_config: RunConfig, step: int) -> bool:
    """Return whether a `train` row is due once `step` steps of `run_config` are done."""
    return step % _get_log_interval(run_config) == 0 or step == run_config.steps


def _get_log_interval(run_config: RunConfig) -> int:
    return min(max(run_config.steps // TRAIN_ROW_COUNT, 1), MAX_LOG_INTERVAL)


class Recorder:
    """Logs and evaluates `job`'s run in `ledger`, and says when a checkpoint is due. Creating it logs the start."""

    def __init__(self, job: Job, ledger: LedgerWriter) -> None:
        self.start_time = time.monotonic() - job.planning_seconds  # each evaluation advances it, and so is not counted
        self.job = job
        self.run_config = job.run_config
        self.ledger = ledger
        _log_run_summary(job)
        ledger.append("start", step=0, samples=0, seconds=0.0, **_build_start_row(job))
        self.evaluator = create_evaluator(job)
        self.eval_steps = self.evaluator.get_eval_steps()
        self.schedule_checkpoint(write_seconds=0.0)

    def get_elapsed_seconds(self) -> float:
        """Return the run's time so far, without evaluations. This synchronizes the device."""
        self.job.device_context.synchronize()
        return round(time.monotonic() - self.start_time, 3)

    def add_earlier_seconds(self, checkpoint_seconds: float) -> None:
        """Count the time of interrupted attempts: the greater of `checkpoint_seconds` and the ledger's."""
        ledger_seconds = max(row["seconds"] for row in self.ledger.rows if row["kind"] != "eval_only")
        self.start_time -= max(ledger_seconds, checkpoint_seconds)

    def is_checkpoint_due(self) -> bool:
        return time.monotonic() >= self.next_checkpoint_time

    def schedule_checkpoint(self, write_seconds: float) -> None:
        """Restart the checkpoint timer after a checkpoint that took `write_seconds` to write."""
        interval_factor = min(max(write_seconds / FAST_WRITE_SECONDS, 1), MAX_CHECKPOINT_INTERVAL_FACTOR)
        self.next_checkpoint_time = time.monotonic() + interval_factor * CHECKPOINT_SECONDS

    def log_losses(self, trainer: Trainer) -> float:
        """Append a `train` row of `trainer`'s mean losses since the last, reset their sums, and return the total."""
        last_step = trainer.step - 1
        summed_step_count = last_step % _get_log_interval(self.run_config) + 1
        term_means = dict(zip(self.run_config.loss, (trainer.term_sums / summed_step_count).tolist(), strict=True))
        trainer.term_sums.zero_()
        loss = sum(self.run_config.loss[term] * mean for term, mean in term_means.items())
        stage_config = trainer.run_config
        lr = stage_config.settings.lr * compute_lr_factor(last_step - stage_config.first_step, stage_config.settings)
        term_columns = {LOSS_COLUMN_PREFIX + term: mean for term, mean in term_means.items()}
        self._append_row("train", trainer.step, lr=lr, loss=loss, **term_columns)
        return loss

    def evaluate_if_due(self, trainer: Trainer) -> None:
        """Evaluate `trainer`'s student if its step is scheduled, unless an interrupted attempt logged those rows."""
        if trainer.step not in self.eval_steps:
            return
        if all(self.ledger.has_row("eval", trainer.step, name) for name in self.evaluator.dataset_names):
            return
        eval_rows, _ = self.evaluate_student(trainer)
        for row in eval_rows:
            log_info(format_progress_line(row))

    def evaluate_student(self, trainer: Trainer) -> tuple[list[Row], Tensor]:
        """Append the `eval` rows of `trainer`'s student. Return them and its alignment rotation."""
        seconds = self.get_elapsed_seconds()
        eval_rows, rotation = self.evaluator.evaluate_student(trainer.student)
        eval_rows = [self._append_row("eval", trainer.step, seconds=seconds, **row) for row in eval_rows]
        self.start_time = time.monotonic() - seconds
        return eval_rows, rotation

    def calibrate_student(self, trainer: Trainer) -> None:
        """Calibrate `trainer`'s student for a mixed index. This changes its weights, so it must train no further."""
        self.evaluator.calibrate_student(trainer.student)

    def log_divergence(self, step: int) -> None:
        """Append the `end` row of a run that diverged by `step`."""
        self._append_row("end", step, status="diverged")

    def log_end(self, step: int, **advice_columns: Any) -> None:
        """Append the `end` row of a run that finished at `step`, with the latency of its towers."""
        student_config = self.run_config.shape
        seconds = self.get_elapsed_seconds()
        arguments = (student_config, get_teacher_info(self.job.bank), self.job.device_context)
        latencies = {} if student_config.frozen_vision else {"vision": measure_vision_latencies(*arguments)}
        latencies["text"] = measure_text_latencies(*arguments)
        latency_columns: Row = {}
        for tower, latency in latencies.items():
            latency_columns |= {f"{tower}_ms": latency["ms"], f"teacher_{tower}_ms": latency["teacher_ms"]}
        self._append_row("end", step, status="finished", seconds=seconds, **latency_columns, **advice_columns)
        for row in build_size_table(student_config, self.job.bank.teacher):
            if row["tower"] in latencies and row["mb"]:
                log_info(_format_cost_line(row | latencies[row["tower"]], self.job.device_context.is_cuda))

    def _append_row(self, kind: str, step: int, **columns: Any) -> Row:
        counters = {"step": step, "samples": step * self.run_config.batch_size, "seconds": self.get_elapsed_seconds()}
        return self.ledger.append(kind, **counters | columns)


def create_evaluator(job: Job) -> Evaluator:
    """Create `job`'s evaluator, without the images that its ancestors trained on or any text that was trained on."""
    bank = job.bank
    tokenizer = load_student_tokenizer(job.run_config.shape, bank, job.run_directory / TOKENIZER_DIRECTORY)
    saved_run = SavedRun(job.run_directory, job.run_config, Workspace(job.request.home).directory, bank.root, step=0)
    ancestor_images = saved_run.provenance.load_training_images(include_own=False)
    training_text_ids = saved_run.provenance.load_training_text_ids()
    queries = select_eval_queries(job.queries, job.run_config.settings.eval_subset)
    return Evaluator(
        run_config=job.run_config,
        bank=bank,
        rows=job.rows,
        eval_sets=build_decontaminated_sets(bank, ancestor_images),
        tokenizer=tokenizer,
        device_context=job.device_context,
        queries=filter_unseen_queries(queries, training_text_ids, tokenizer),
        holdout_texts=filter_holdout_texts(bank, training_text_ids, tokenizer),
    )


def _log_run_summary(job: Job) -> None:
    """Print `job`'s hardware, towers and budget."""
    run_config = job.run_config
    settings = run_config.settings
    mode = f"{settings.precision}, compiled" if settings.compile else settings.precision
    hardware = job.device_context.describe_hardware()
    log_info(f"Run {job.name}, from the bank {run_config.bank}, on {hardware}, in {mode}.")
    for row in build_size_table(run_config.shape, job.bank.teacher):
        _log_tower_summary(row)

    def log_budget(step_count: int, input_count: int, unit: str) -> None:
        epochs = step_count / max(input_count // run_config.batch_size, 1)
        log_info(f"  {step_count:,} steps of {run_config.batch_size:,}: {epochs:.3g} epochs of {input_count:,} {unit}")

    image_stages = run_config.list_image_stages()
    if image_stages:
        log_budget(sum(stage.steps for stage in image_stages), run_config.train_images, "images")
    for stage in image_stages[:-1]:
        size = f"width {stage.shape.vision.width} at {stage.shape.vision.preprocess.size} px"
        log_info(f"  Of those, {stage.steps:,} first train a stage of {size}, from which the next one starts.")
    last_stage = run_config.split_stages()[-1]
    if last_stage.shape.frozen_vision:
        log_budget(last_stage.steps, run_config.train_texts, "texts")
    elif run_config.train_texts:
        log_info(f"  Each step also takes a batch of the {run_config.train_texts:,} listed texts.")
    if settings.light_steps:
        log_info(f"  The first {settings.light_steps:,} steps use patch dropout, and the rest take longer.")


def _log_tower_summary(row: Row) -> None:
    """Print one `row` of the size table."""
    if row["params"]:
        line = f"  {row['tower']:6} {row['params'] / 1e6:7.2f}M parameters {row['gmacs']:7.3f} GMACs  {row['start']:9}"
        if row["teacher_params"]:
            line += f"  teacher: {row['teacher_params'] / 1e6:.2f}M, {row['teacher_gmacs']:.3f} GMACs"
        log_info(line)
    if row["layout"]:
        line = f"         {row['layout']}, width {row['width']}, {row['heads']} heads, {row['neurons']:,} neurons"
        log_info(f"{line}, at {row['image_size']} px" if row["image_size"] else line)


def _format_cost_line(tower_row: Row, is_batched: bool) -> str:
    """Describe the size and latency in `tower_row`, the student's and then the teacher's. `is_batched` gives rates."""
    modality = "image" if tower_row["tower"] == "vision" else "text"

    def format_cost(prefix: str) -> str:
        size = f"{tower_row[f'{prefix}mb']:,.1f} MB"
        latency_ms = tower_row[f"{prefix}ms"]
        if latency_ms is None:
            return size
        speed = f"embeds {1000 / latency_ms:,.0f} {modality}s a second" if is_batched else f"{latency_ms:,.1f} ms"
        return f"{size} and {speed}"

    condition = "in batches" if is_batched else f"for one {modality} at a time"
    line = f"Here, {condition}, the {modality} tower takes {format_cost('')}"
    if modality == "text" and tower_row["start"] == FROZEN:
        return f"{line}. It is the teacher's."
    return f"{line}; the teacher's takes {format_cost('teacher_')}." if tower_row["teacher_mb"] else f"{line}."


def _build_start_row(job: Job) -> Row:
    run_config = job.run_config
    settings = run_config.settings
    embed_dim = run_config.shape.embed_dim
    text_config = run_config.shape.text
    teacher = get_teacher_info(job.bank)
    score_fraction, params_fraction = run_config.acceptance_threshold or (None, None)
    row = {
        "config": run_config.model_dump(mode="json"),
        "versions": get_library_versions(),
        "parent": settings.parent_name,
        "hardware": job.device_context.describe_hardware(),
        "precision": settings.precision,
        "deterministic": settings.deterministic,
        "compiled": settings.compile,
        "bank_revision": run_config.bank_revision,
        "train_images": run_config.train_images,
        "train_texts": run_config.train_texts,
        "vision_gmacs": run_config.shape.vision.count_gmacs(embed_dim, all_tokens=False),
        "text_gmacs": text_config.count_gmacs(embed_dim, all_tokens=False) if text_config else teacher.text_gmacs,
        "reuse": run_config.shape.trained_towers[0].layout.reuse,
        "teacher_vision_gmacs": _count_teacher_gmacs(teacher),
        "teacher_vision_params": teacher.vision_params,
        "teacher_text_params": teacher.text_params,
        "teacher_text_gmacs": teacher.text_gmacs,
        "bar_score": score_fraction,
        "bar_params": params_fraction,
    }
    if "layers" in run_config.required_inputs:
        manifest = job.bank.manifest
        row |= {"am_layers": ",".join(map(str, manifest.layers)), "am_tokens": manifest.tokens}
    return row | dict.fromkeys(LOSS_COLUMN_PREFIX + term for term in run_config.loss)


def _count_teacher_gmacs(teacher: TeacherInfo) -> float | None:
    """Count the GMACs of `teacher`'s image tower as a student's are counted, if its config is known."""
    vision_config = teacher.towers and teacher.towers.vision
    return vision_config.count_gmacs(teacher.embed_dim, all_tokens=False) if vision_config else teacher.vision_gmacs
