"""The threaded pipeline that writes parts: ordering, overlap, and what it keeps after a failure."""

import random
import threading
import time
from functools import partial

import pytest

from loopclip.bank.write.pipeline import PipelineStep, write_parts

TIMEOUT_SECONDS = 20


def create_work(step_counts, compute=lambda value: value, store=lambda value: None):
    """Yield one part for each of `step_counts`. Its finalizer returns the list of values that were stored for it."""
    for part_index, step_count in enumerate(step_counts):
        stored_values = []

        def store_and_record(value, stored_values=stored_values):
            store(value)
            stored_values.append(value)

        for step_index in range(step_count):
            yield PipelineStep(partial(compute, (part_index, step_index)), store_and_record)
        yield stored_values.copy


def create_slow_function(failing_value=None, error=None):
    def return_or_raise(value):
        time.sleep(0.002)
        if value == failing_value:
            raise error
        return value

    return return_or_raise


@pytest.mark.parametrize("seed", range(5))
def test_write_parts_keeps_order_under_random_delays(seed):
    rng = random.Random(seed)
    step_counts = [rng.randrange(6) for _ in range(8)]
    written_parts = []

    def delay_value(value):
        time.sleep(rng.random() / 300)
        return value

    write_parts(
        create_work(step_counts, delay_value, delay_value), lambda part: written_parts.append(delay_value(part))
    )
    assert written_parts == [
        [(part_index, step_index) for step_index in range(step_count)]
        for part_index, step_count in enumerate(step_counts)
    ]


def test_write_parts_computes_next_part_during_finalization():
    next_part_computed = threading.Event()
    compute_threads = set()
    wait_results = []

    def compute_step(value):
        compute_threads.add(threading.current_thread())
        if value == (1, 9):
            next_part_computed.set()

    write_parts(
        create_work([1, 10], compute_step), lambda _: wait_results.append(next_part_computed.wait(TIMEOUT_SECONDS))
    )
    assert wait_results == [True, True]
    assert compute_threads == {threading.current_thread()}


@pytest.mark.parametrize("step_index", range(3))
def test_write_parts_drops_part_whose_store_fails(step_index):
    written_parts = []
    store = create_slow_function((1, step_index), OSError("disk"))
    with pytest.raises(OSError, match="disk"):
        write_parts(create_work([3, 3], store=store), written_parts.append)
    assert written_parts == [[(0, 0), (0, 1), (0, 2)]]


def test_interrupt_keeps_completed_parts_and_joins_threads():
    written_parts = []
    thread_count = threading.active_count()
    compute = create_slow_function((2, 0), KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        write_parts(create_work([2, 2, 2], compute, create_slow_function()), written_parts.append)
    assert [len(part) for part in written_parts] == [2, 2]
    assert threading.active_count() == thread_count
