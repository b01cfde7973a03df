"""Times loopclip's training steps with their data loading, and prints lines of `rate N` in samples per second.

python -m benchmarks.training_steps STEPS_PER_ROUND KEYWORDS_AS_JSON
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from loopclip.distill.config.recipe import MAX_STEPS
from loopclip.distill.init.initialize import sample_whitening_inputs
from loopclip.distill.student import Student, load_student_tokenizer
from loopclip.distill.train.data import BatchDataset, iterate_device_batches
from loopclip.distill.train.job import prepare_job
from loopclip.distill.train.request import DistillRequest
from loopclip.distill.train.trainer import Trainer

ROUND_COUNT = 3
PLANNED_STEP_COUNT = 1000


@contextmanager
def start_training(**keywords: Any) -> Iterator[tuple[Trainer, Callable[[int], float]]]:
    """Yield a warmed-up trainer for `distill`'s `keywords`, and a function that returns the rate of N more steps.

    The weights are random, since initialization does not change the time of a step.
    """
    keywords = {"steps": PLANNED_STEP_COUNT, "stages": False} | keywords
    job = prepare_job(DistillRequest(**keywords))
    config = job.run_config
    device_context = job.device_context
    tokenizer = load_student_tokenizer(config.shape, job.bank, job.hf_tokenizer)
    arguments = (config, job.bank, job.rows, tokenizer, device_context, job.texts)
    with device_context.use_deterministic_algorithms(config.settings.deterministic):
        trainer = Trainer(config, job.bank, device_context)
        trainer.load_initial_weights(Student(config.shape, 0).state_dict(), sample_whitening_inputs(*arguments))
        batches = iterate_device_batches(BatchDataset(*arguments), range(MAX_STEPS), job.request.workers)

        def measure_rate(step_count: int) -> float:
            start_time = time.perf_counter()
            for _ in range(step_count):
                trainer.train_step(next(batches))
            device_context.synchronize()
            return step_count * config.batch_size / (time.perf_counter() - start_time)

        measure_rate(trainer.warm_up_step_count + 1)
        yield trainer, measure_rate


def main(step_count: str, keywords_json: str) -> None:
    with start_training(**json.loads(keywords_json)) as (_, measure_rate):
        for _ in range(ROUND_COUNT):
            print(f"rate {measure_rate(int(step_count))}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
