"""--minutes: initialize the student, time a few steps, then fix the batch size and the number of steps that fit."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from loopclip.bank.store.reader import BankTexts
from loopclip.distill.config.recipe import MAX_STEPS
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.init.initialize import initialize_student, sample_whitening_inputs
from loopclip.distill.runs.aligned_student import load_aligned_student
from loopclip.distill.student import Student, StudentConfig, load_student_tokenizer
from loopclip.distill.train.advice import ADVICE_IMAGE_COUNT, ADVICE_TEXT_COUNT
from loopclip.distill.train.batches import Batch, TextBatch
from loopclip.distill.train.data import BatchDataset, iterate_device_batches
from loopclip.distill.train.evaluator import Evaluator
from loopclip.distill.train.planner import RunConfigResolver
from loopclip.distill.train.trainer import Trainer
from loopclip.evals.harness import EvalSet
from loopclip.models.config import LoopSchedule
from loopclip.models.towers import Tokenizer
from loopclip.runtime.device import handle_out_of_memory
from loopclip.runtime.errors import UserError

PROBE_TIME_FRACTION = 0.03  # of the time budget, spent on timing steps
MAX_PROBE_SECONDS = 60.0
MIN_PROBE_STEPS = 2
TIMED_TEXT_COUNT = 256
TIMED_LAYER_COUNT = 2  # of a later stage's initialization
CHECKPOINT_TIME_MARGIN = 1.01  # a factor on the time of the steps
TARGET_STEP_COUNT = 300  # with fewer steps, a smaller batch gives a better student
MIN_BATCH_SIZE = 8
MIN_STEP_GAIN = 1.3  # half the batch must give this many times the steps, or a step's fixed cost dominates


@dataclass
class StageTiming:
    """The measured times of one stage."""

    setup_seconds: float  # the initialization, preconditioners and data tables that the run must still compute
    sample_seconds: float
    dropout_sample_seconds: float  # for one sample in a patch dropout step


def fit_steps_to_deadline(
    deadline: float, resolver: RunConfigResolver, worker_count: int | None
) -> tuple[RunConfig, dict[str, Tensor]]:
    """Return `resolver`'s longest run that should end by `deadline`, and its initial weights.

    `deadline` is a value of time.monotonic(). `worker_count` is that of the run's data loader.
    """
    recipe = resolver.resolved_request.recipe
    with (
        resolver.device_context.use_deterministic_algorithms(recipe.deterministic),
        handle_out_of_memory("Set a smaller --micro-batch."),
    ):
        profiler = _Profiler(deadline, resolver, worker_count)
        probe_config = resolver.resolve_config(steps=1)
        config = profiler.time_and_fit_steps(probe_config, None)
        if (config.batch_size, config.settings.compile) != (probe_config.batch_size, probe_config.settings.compile):
            config = profiler.time_and_fit_steps(config, None)  # the timed steps do not represent so long a run
        while not recipe.batch_size and config.steps < TARGET_STEP_COUNT and config.batch_size >= 2 * MIN_BATCH_SIZE:
            batch_size = config.batch_size // 2
            if not profiler.should_time_batch_size(config, batch_size):
                break
            halved_config = profiler.time_and_fit_steps(resolver.resolve_config(1, batch_size), batch_size)
            if halved_config.steps < MIN_STEP_GAIN * config.steps:
                config = profiler.refit_steps(config.batch_size)
                break
            config = halved_config
    stage_count = len(profiler.stage_configs)
    if config.steps == 0 or len(config.earlier_stages) + 1 < stage_count:
        stage_advice = ", add --no-stages" if stage_count > 1 else ""
        raise UserError(
            f"--minutes {recipe.minutes:g} leaves no time to train: initializing, timing and scoring this student "
            f"take all of it here. Raise --minutes{stage_advice}, or give --steps."
        )
    text_tensors = {
        name: tensor for name, tensor in profiler.initial_state_dicts[-1].items() if name.startswith("text.")
    }
    return config, text_tensors | profiler.initial_state_dicts[0]


class _Profiler:
    """Times each stage of a run. Every rank gets rank 0's times, so that all reach the same run config."""

    def __init__(self, deadline: float, resolver: RunConfigResolver, worker_count: int | None) -> None:
        self.deadline = deadline
        self.resolver = resolver
        self.worker_count = worker_count
        self.distributed = resolver.device_context.distributed
        self.stage_configs = resolver.resolve_config(MAX_STEPS).split_stages()
        tokenizer_name = resolver.resolved_request.recipe.tokenizer.removeprefix("hf:")
        self.tokenizer = load_student_tokenizer(resolver.student_config, resolver.bank, tokenizer_name)
        # The arguments that follow the run config in a call that initializes a student or creates its dataset.
        self.data_arguments = (resolver.bank, resolver.rows, self.tokenizer, resolver.device_context, resolver.texts)
        total_probe_seconds = min(PROBE_TIME_FRACTION * (deadline - time.monotonic()), MAX_PROBE_SECONDS)
        self.probe_seconds = total_probe_seconds / len(self.stage_configs)
        self.timings_by_batch_size: dict[int, list[StageTiming]] = {}
        self.initial_state_dicts, self.initialization_seconds = self.distributed.broadcast_object(
            self._initialize_stages() if self.distributed.is_main_process else None
        )
        self.evaluation_timer = _EvaluationTimer(resolver, self.initial_state_dicts[-1], self.tokenizer)

    def time_and_fit_steps(self, probe_config: RunConfig, batch_size: int | None) -> RunConfig:
        """Time steps like those of `probe_config`, and return the longest run of `batch_size` that fits."""
        # `probe_config` may have too few steps for stages.
        long_config = self.resolver.resolve_config(MAX_STEPS, probe_config.batch_size)
        stage_configs = long_config.with_settings(compile=probe_config.settings.compile).split_stages()
        local_timings = [self._time_stage(index, config) for index, config in enumerate(stage_configs)]
        timings = self.distributed.broadcast_object(local_timings)
        self.timings_by_batch_size[probe_config.batch_size] = timings
        return self._search_steps(timings, batch_size)

    def refit_steps(self, batch_size: int) -> RunConfig:
        """Return the longest run for the remaining time, at a `batch_size` that has been timed."""
        return self._search_steps(self.timings_by_batch_size[batch_size], batch_size)

    def should_time_batch_size(self, run_config: RunConfig, batch_size: int) -> bool:
        """Return whether `batch_size` feeds every rank, and timing it would cost few of `run_config`'s steps."""
        probe_step_count = len(self.stage_configs) * (2 + MIN_PROBE_STEPS)
        return batch_size >= self.distributed.world_size and run_config.steps > 2 * probe_step_count

    def _initialize_stages(self) -> tuple[list[dict[str, Tensor]], list[float]]:
        """Return weights to time each stage with, and the seconds that the run must still spend on initializing it.

        The run reuses each tower's first weights. A later stage's depend on training, so random ones replace them here.
        """
        request = self.resolver.resolved_request
        parent_student = load_aligned_student(request.parent, self.resolver.device_context) if request.parent else None
        parent_state_dict = parent_student.cpu().state_dict() if parent_student and request.recipe.init else None
        state_dicts: list[dict[str, Tensor]] = []
        durations = []
        for index, config in enumerate(self.stage_configs):
            if index > 0 and not config.shape.frozen_vision:
                state_dicts.append(Student(config.shape, seed=0).state_dict())
                durations.append(self._estimate_pruning_seconds(self.stage_configs[index - 1], config))
                continue
            state_dict = parent_state_dict or initialize_student(config, *self.data_arguments, parent_student)
            state_dicts.append({name: state_dict[name] for name in Student(config.shape, None).state_dict()})
            durations.append(0.0)
        return state_dicts, durations

    def _estimate_pruning_seconds(self, source_config: RunConfig, stage_config: RunConfig) -> float:
        """Estimate the time of pruning `source_config`'s image tower to `stage_config`'s, from that of a few layers."""
        depth = stage_config.shape.vision.layout.depth
        schedule = LoopSchedule(phases=((min(TIMED_LAYER_COUNT, depth), 1),))

        def truncate_student(config: StudentConfig) -> StudentConfig:
            vision = config.vision.without_loops().model_copy(update={"layout": schedule})
            return config.model_copy(update={"vision": vision, "text": None})

        source = Student(truncate_student(source_config.shape), seed=0)
        config = stage_config.model_copy(update={"shape": truncate_student(stage_config.shape)})
        start_time = time.monotonic()
        initialize_student(config, *self.data_arguments, source)
        return (time.monotonic() - start_time) * depth / schedule.depth

    def _time_stage(self, stage_index: int, stage_config: RunConfig) -> StageTiming:
        def time_steps(dropout_step_count: int) -> tuple[float, float]:
            """Return the seconds of creating a trainer with its data, and of training on one sample."""
            start_time = time.monotonic()
            config = stage_config.with_settings(light_steps=dropout_step_count)
            trainer = Trainer(config, self.resolver.bank, self.resolver.device_context)
            whitening_inputs = sample_whitening_inputs(config, *self.data_arguments)
            trainer.load_initial_weights(self.initial_state_dicts[stage_index], whitening_inputs)
            dataset = BatchDataset(config, *self.data_arguments)
            batches = iterate_device_batches(dataset, range(config.first_step, MAX_STEPS), self.worker_count)
            next(batches)  # on a GPU, this decodes and uploads the bank
            trainer_seconds = time.monotonic() - start_time
            return trainer_seconds, _measure_step_seconds(trainer, batches, self.probe_seconds) / config.batch_size

        trainer_seconds, sample_seconds = time_steps(0)
        dropout_sample_seconds = time_steps(MAX_STEPS)[1] if stage_config.settings.light_steps else sample_seconds
        setup_seconds = self.initialization_seconds[stage_index] + trainer_seconds
        return StageTiming(setup_seconds, sample_seconds, dropout_sample_seconds)

    def _search_steps(self, timings: list[StageTiming], batch_size: int | None) -> RunConfig:
        """Find by bisection the most steps of `batch_size` that end by the deadline, at these `timings`."""
        remaining_seconds = self.distributed.broadcast_object(self.deadline - time.monotonic())

        def estimate_seconds(step_count: int) -> float:
            config = self.resolver.resolve_config(step_count, batch_size)
            seconds = self.evaluation_timer.estimate_seconds(config) + sum(timing.setup_seconds for timing in timings)
            # A very short run has only its last stage.
            for stage_config, timing in zip(reversed(config.split_stages()), reversed(timings), strict=False):
                dropout_step_count = stage_config.settings.light_steps
                dropout_seconds = timing.dropout_sample_seconds * dropout_step_count
                full_seconds = timing.sample_seconds * (stage_config.steps - dropout_step_count)
                seconds += CHECKPOINT_TIME_MARGIN * config.batch_size * (dropout_seconds + full_seconds)
            return seconds

        step_count = max(bisect_right(range(MAX_STEPS), remaining_seconds, key=estimate_seconds) - 1, 0)
        return self.resolver.resolve_config(step_count, batch_size)


class _EvaluationTimer:
    """Estimates the time of a run's evaluations from one batch of images and one of texts."""

    def __init__(self, resolver: RunConfigResolver, state_dict: dict[str, Tensor], tokenizer: Tokenizer | None) -> None:
        bank = resolver.bank
        device_context = resolver.device_context
        student = Student(resolver.student_config, None)
        student.load_state_dict(state_dict)
        self.create_evaluator = partial(
            Evaluator,
            bank=bank,
            rows=resolver.rows,
            eval_sets=[EvalSet(bank, split) for split in bank.eval_splits],
            tokenizer=tokenizer,
            device_context=device_context,
            holdout_texts=BankTexts.from_text_files(bank, held_out=True),
        )
        evaluator = self.create_evaluator(run_config=resolver.resolve_config(steps=0))
        embedder = evaluator.create_embedder(student.set_device_and_dtype(device_context.device, device_context.dtype))
        timed_rows = evaluator.alignment_rows[: embedder.batch_size]
        timed_texts = list(set(evaluator.texts))[:TIMED_TEXT_COUNT]
        image_seconds = _measure_seconds_per_input(partial(embedder.embed_images, bank), timed_rows)
        text_seconds = _measure_seconds_per_input(embedder.embed_texts, timed_texts)
        self.image_seconds, self.text_seconds = device_context.distributed.broadcast_object(
            (image_seconds, text_seconds)
        )

    def estimate_seconds(self, run_config: RunConfig) -> float:
        """Estimate the time of all of `run_config`'s evaluations, with the random-initialization baseline."""
        evaluator = self.create_evaluator(run_config=run_config)
        all_text_seconds = self.text_seconds * len(set(evaluator.texts))
        evaluation_seconds = self.image_seconds * evaluator.image_count + all_text_seconds
        baseline_seconds = self.image_seconds * sum(evaluator.baseline_image_counts.values()) + all_text_seconds
        advice_seconds = self.image_seconds * ADVICE_IMAGE_COUNT
        if run_config.shape.frozen_vision:
            advice_seconds = self.text_seconds * 2 * ADVICE_TEXT_COUNT
        return (len(evaluator.get_eval_steps()) + 1) * evaluation_seconds + baseline_seconds + advice_seconds


def _measure_seconds_per_input(embed: Callable[[Any], Tensor], inputs: Sized) -> float:
    if not len(inputs):
        return 0.0
    start_time = time.monotonic()
    embed(inputs)
    return (time.monotonic() - start_time) / len(inputs)


def _measure_step_seconds(trainer: Trainer, batches: Iterator[Batch | TextBatch], probe_seconds: float) -> float:
    """Return the mean time of `trainer`'s step on `batches`, over about `probe_seconds` after a warm-up."""

    def time_steps(step_count: int) -> float:
        start_time = time.monotonic()
        for _ in range(step_count):
            trainer.train_step(next(batches))
        trainer.device_context.synchronize()
        return (time.monotonic() - start_time) / step_count

    time_steps(trainer.warm_up_step_count)
    step_count = max(int(probe_seconds / time_steps(1)), MIN_PROBE_STEPS)
    return time_steps(trainer.device_context.distributed.broadcast_object(step_count))
