"""The threads that prefetch, compute and store the steps of each part, and then finalize it."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

from loopclip.bank.store.manifest import Part
from loopclip.runtime.parallel import prefetch_in_thread

PREFETCH_STEP_COUNT = 3
MAX_PENDING_STORE_COUNT = 3  # on CUDA, this bounds the batches that are queued on the device


class PipelineStep(NamedTuple):
    """`store` receives the result of `compute`. Each is called in step order."""

    compute: Callable[[], Any]
    store: Callable[[Any], None]


PartFinalizer = Callable[[], Part]
WorkStream = Iterator[PipelineStep | PartFinalizer]  # each part's steps, followed by its finalizer


def write_parts(work: WorkStream, on_part_written: Callable[[Part], None], finalizer_count: int = 1) -> None:
    """Execute `work` on several threads, so that the teacher waits for nothing else.

    One thread prefetches steps, also those of the next part. The calling thread computes them, and a third stores the
    results. Up to `finalizer_count` earlier parts are finalized meanwhile, and passed in order to `on_part_written`.
    A part whose steps were all computed is finalized even if a later step fails or is interrupted.
    """
    store_futures = deque[Future[None]]()
    report_futures = deque[Future[None]]()

    def finalize_part(pending_stores: list[Future[None]], finalize: PartFinalizer) -> Part:
        for future in pending_stores:
            future.result()  # raises if a batch was lost, so that an incomplete part is never recorded
        return finalize()

    def report_part(part_future: Future[Part]) -> None:
        on_part_written(part_future.result())

    with (
        ThreadPoolExecutor(1) as report_executor,
        ThreadPoolExecutor(finalizer_count) as finalize_executor,
        ThreadPoolExecutor(1) as store_executor,
        closing(prefetch_in_thread(work, PREFETCH_STEP_COUNT)) as items,
    ):
        for item in items:
            if isinstance(item, PipelineStep):
                store_futures.append(store_executor.submit(item.store, item.compute()))
            else:
                part_future = finalize_executor.submit(finalize_part, list(store_futures), item)
                report_futures.append(report_executor.submit(report_part, part_future))
            _drain_futures(store_futures, max_pending=MAX_PENDING_STORE_COUNT)
            _drain_futures(report_futures, max_pending=finalizer_count)
        _drain_futures(report_futures, max_pending=0)


def _drain_futures(futures: deque[Future[None]], max_pending: int) -> None:
    """Remove the finished `futures`, raising their errors, and wait until at most `max_pending` remain."""
    while len(futures) > max_pending or (futures and futures[0].done()):
        futures.popleft().result()
