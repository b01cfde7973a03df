"""A pool of forked decoding processes. Threads would compete for the GIL with the thread that launches GPU kernels.

The workers are forked, so they never import the user's script again. `ProcessPoolExecutor` can fork too, but it fails
these requirements, which tests/test_worker_pool.py checks:

- A worker that is killed while it sends a result, as by the OOM killer, must raise an error. The executor then blocks
  forever, because its workers share one result pipe that never reaches end-of-file. Each worker here has a socket.
- The pool must not need /dev/shm, where the executor's queues create their semaphores.
- Workers must exit after `kill -9` of the parent. The executor's stay blocked on their task queue.
- A crash must name its signal and its input. `BrokenProcessPool` identifies neither, nor the worker.

A worker also must not deadlock on a terminal, so it replaces the inherited stderr, as it would have to in any pool.
"""

import gc
import mmap
import os
import pickle
import signal
import socket
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stderr
from typing import Any, Generic, NoReturn, TypeVar

import torch

from loopclip.runtime.device import DeviceContext
from loopclip.runtime.errors import UserError
from loopclip.runtime.parallel import Item, Result
from loopclip.runtime.shared_pickle import PickleChannel

State = TypeVar("State")

MAX_INPUT_NAME_BYTES = 4096
_input_name_buffer: mmap.mmap | None = None  # in a worker, memory that its parent can read after a crash


def set_current_input(name: str) -> None:
    """Record the `name` of the input that this worker decodes next, for a crash message. A no-op outside a worker."""
    if _input_name_buffer is not None:
        encoded_name = name.encode(errors="backslashreplace")[:MAX_INPUT_NAME_BYTES]
        _input_name_buffer[:] = encoded_name.ljust(MAX_INPUT_NAME_BYTES, b"\0")


def should_fork_workers(device_context: DeviceContext) -> bool:
    """Return whether to decode in processes: only on Linux, and only if `device_context` has an accelerator.

    Windows has no fork, and on macOS it is unsafe. On the CPU, the model already occupies the cores.
    """
    return sys.platform == "linux" and device_context.device.type != "cpu"


class ForkWorkerPool(Generic[State]):
    """`worker_count` processes that each inherit `state`. They end on `close` or when the pool is garbage-collected.

    Up to `shared_bytes` of the arrays in each message go through shared memory. Copy them to keep them: a result's
    are valid until the next result is requested, and an item's until `function` returns. With `is_writer`, the workers
    survive Ctrl-C, so that they can finish their files.
    """

    def __init__(self, state: State, worker_count: int, shared_bytes: int = 0, is_writer: bool = False) -> None:
        self._workers = list[_Worker]()
        self.close = weakref.finalize(self, _terminate_workers, self._workers)
        for _ in range(worker_count):
            self._workers.append(_Worker(state, shared_bytes, is_writer))

    def call(self, worker_index: int, function: Callable[[State, Item], Result], item: Item) -> Result:
        """Return `function(state, item)` from the worker `worker_index`, which no other thread may be using."""
        worker = self._workers[worker_index]
        worker.send_task((function, item))
        return worker.receive_result()

    def map(self, function: Callable[[State, Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `function(state, item)` for each of `items`, in order.

        `function` must be picklable. The pool cannot be used again after an iterator that was not exhausted.
        """
        idle_workers = deque(self._workers)
        busy_workers = deque[_Worker]()
        for item in items:
            results = [] if idle_workers else [busy_workers[0].receive_result()]
            worker = (idle_workers or busy_workers).popleft()
            worker.send_task((function, item))  # before the yield, so that the worker runs while the consumer does
            busy_workers.append(worker)
            yield from results
        for worker in busy_workers:
            yield worker.receive_result()


class _Worker:
    """The parent's handle on one forked process."""

    def __init__(self, state: object, shared_bytes: int, is_writer: bool) -> None:
        self.is_writer = is_writer
        self.task_channel = PickleChannel(shared_bytes)
        self.result_channel = PickleChannel(shared_bytes)
        self.socket, child_socket = socket.socketpair()
        for endpoint in (self.socket, child_socket):
            endpoint.settimeout(None)  # the user's script may have set a default timeout
        self.input_name_buffer = mmap.mmap(-1, MAX_INPUT_NAME_BYTES)
        self.pid = os.fork()
        if self.pid == 0:
            self.socket.close()  # so that the child reads end-of-file when the parent exits
            _run_worker(state, child_socket, self)
        child_socket.close()
        self.result_stream = self.socket.makefile("rb")

    def send_task(self, task: object) -> None:
        try:
            self.task_channel.send_object(self.socket, task)
        except ConnectionError as error:
            raise self._build_exit_error() from error

    def receive_result(self) -> Any:
        """Return the result of the last task, or raise the exception that it raised."""
        try:
            result, task_error = self.result_channel.receive_object(self.result_stream)
        except (EOFError, ConnectionError, pickle.UnpicklingError) as error:
            raise self._build_exit_error() from error
        if task_error:
            raise task_error
        return result

    def _build_exit_error(self) -> UserError:
        """Return an error that gives the worker's exit status or signal, and its current input."""
        os.kill(self.pid, signal.SIGKILL)  # so that waitid cannot block; a process that is exiting keeps its status
        status = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)  # `_terminate_workers` reaps it
        assert status is not None
        input_name = self.input_name_buffer[:].rstrip(b"\0").decode(errors="replace")
        subject = "A writing process" if self.is_writer else "A decoding process"
        location = f" while it read {input_name}" if input_name else ""
        if status.si_code == os.CLD_EXITED:
            cause = f"exit status {status.si_status}"
        elif status.si_status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
            cause = "most likely for lack of memory" if status.si_status == signal.SIGKILL else "by another program"
            return UserError(f"{subject} was killed{location}, {cause}. Repeat the command to continue.")
        else:
            cause = signal.strsignal(status.si_status) or f"signal {status.si_status}"
        fix = "Remove or re-encode that file, and repeat the command." if input_name else "Repeat the command."
        return UserError(f"{subject} crashed{location} ({cause}). {fix}")


def _run_worker(state: object, parent_socket: socket.socket, worker: _Worker) -> NoReturn:
    """Initialize a forked worker, and run tasks until `parent_socket` closes."""
    global _input_name_buffer
    try:
        gc.freeze()  # collecting the parent's garbage could free CUDA tensors, which a forked process must not do
        _input_name_buffer = worker.input_name_buffer
        # If Ctrl-C interrupts the parent, it ends the workers too, so that no thread stays blocked on a result.
        interrupts_parent = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        signal.signal(signal.SIGINT, signal.SIG_DFL if interrupts_parent and not worker.is_writer else signal.SIG_IGN)
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        # A new stream: the progress bar's thread may have held the locks of the inherited one at the fork.
        with open(2, "w", buffering=1, errors="backslashreplace", closefd=False) as stderr, redirect_stderr(stderr):
            _run_tasks(state, parent_socket, worker)
    finally:
        os._exit(0)


def _run_tasks(state: object, parent_socket: socket.socket, worker: _Worker) -> NoReturn:
    task_stream = parent_socket.makefile("rb")
    while True:
        function, item = worker.task_channel.receive_object(task_stream)
        try:
            reply: tuple[object, Exception | None] = (function(state, item), None)
        except Exception as error:
            error.add_note(traceback.format_exc())
            reply = (None, error)
        worker.result_channel.send_object(parent_socket, reply)
        del reply  # or two results would be in memory during the next task
        set_current_input("")


def _terminate_workers(workers: list[_Worker]) -> None:
    for worker in workers:
        os.kill(worker.pid, signal.SIGKILL)
    for worker in workers:
        os.waitpid(worker.pid, 0)
        worker.result_stream.close()
        worker.socket.close()
