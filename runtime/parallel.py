"""This process's rank and CPU cores, and prefetching on threads. It does not import torch."""

import ctypes
import math
import os
import platform
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice, repeat
from typing import TypeVar

from loopclip.runtime.cgroups import read_cpu_limit

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_DEFAULT_WORKERS = 16
# mallopt parameters, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def get_rank_and_world_size() -> tuple[int, int]:
    """Return the RANK and WORLD_SIZE that torchrun sets, or (0, 1) if RANK is unset."""
    if "RANK" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))


def get_local_world_size() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def count_usable_cores() -> int:
    """Return the number of cores in this process's affinity mask, capped by its cgroup's CPU quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(core_count, read_cpu_limit()))


def count_local_cores() -> int:
    """Return this rank's share of the usable cores."""
    return max(1, count_usable_cores() // get_local_world_size())


def get_default_worker_count(device_type: str) -> int:
    """Return the number of decoding workers: all cores but one, or a quarter of them if `device_type` is the CPU."""
    core_count = count_local_cores()
    return max(1, min(MAX_DEFAULT_WORKERS, core_count // 4 if device_type == "cpu" else core_count - 1))


def retain_freed_memory() -> None:
    """Stop glibc from returning each freed array to the kernel, which causes page faults in every batch.

    The setting lasts for the whole process, so only the command line and the two stages call this.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def map_with_prefetch(
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int, prefetch_count: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each of `items` in order, at most `prefetch_count` items ahead of the consumer.

    It uses `worker_count` threads, or the calling thread if that is 0.
    """
    if worker_count == 0:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(worker_count)
    futures: deque[Future[Result]] = deque()
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > prefetch_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def prefetch_in_thread(items: Iterator[Item], prefetch_count: int) -> Generator[Item, None, None]:
    """Yield `items`, which another thread reads up to `prefetch_count` ahead. Closing the generator ends the thread."""

    def read_next_item(_: None) -> list[Item]:
        return list(islice(items, 1))  # empty once `items` is exhausted

    with closing(map_with_prefetch(read_next_item, repeat(None), 1, prefetch_count)) as results:
        for result in results:
            if not result:
                return
            yield result[0]


def iterate_batches(items: Iterable[Item], batch_size: int) -> Iterator[list[Item]]:
    """Yield `items` in lists of `batch_size`. The last list may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, batch_size)):
        yield batch
