"""The pool of forked workers: results, errors, crashes and shutdown."""

import faulthandler
import os
import select
import signal
import socket
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from loopclip import UserError
from loopclip.bank.write import preprocessing, workers
from loopclip.runtime.console import Progress
from loopclip.runtime.errors import CorruptDataError
from loopclip.runtime.worker_pool import ForkWorkerPool, set_current_input

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux decodes in processes")

TIMEOUT_SECONDS = 10


def collect_with_timeout(pool, function, items):
    """Return the results of `pool.map`, and close `pool`."""
    with ThreadPoolExecutor(1) as executor:
        try:
            return executor.submit(list, pool.map(function, items)).result(TIMEOUT_SECONDS)
        finally:
            pool.close()


def make_array_or_fail(failure, item):
    if item == 3 and failure == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if item == 3:
        raise CorruptDataError("Row 3 is corrupt.")
    return os.getpid(), np.full(2**20, item)


@pytest.mark.parametrize("failure", ["killed", "corrupt"])
def test_worker_failure_raises_in_order_and_close_reaps_all_workers(failure):
    pool = ForkWorkerPool(failure, 2)
    results = []
    with pytest.raises(UserError, match=failure):
        for pid, array in pool.map(make_array_or_fail, range(9)):
            results.append((pid, array[-1]))
    assert [value for _, value in results] == [0, 1, 2]
    pool.close()
    assert not any(Path(f"/proc/{pid}").exists() for pid, _ in results)


def test_idle_workers_ignore_default_socket_timeout():
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(0.01)
    try:
        pool = ForkWorkerPool(None, 1)
    finally:
        socket.setdefaulttimeout(previous_timeout)
    time.sleep(0.3)
    assert [array[-1] for _, array in collect_with_timeout(pool, make_array_or_fail, range(2))] == [0, 1]


def test_pool_needs_no_shared_memory_files():
    """With a file size limit of 0, nothing can be allocated in /dev/shm, not even a semaphore."""
    import resource  # absent on Windows

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, hard_limit))
    try:
        results = collect_with_timeout(ForkWorkerPool(None, 2), make_array_or_fail, range(3))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert [array[-1] for _, array in results] == [0, 1, 2]


def test_workers_exit_after_parent_is_killed():
    read_descriptor, write_descriptor = os.pipe()  # it reaches end-of-file once the parent and its workers have exited
    parent_pid = os.fork()
    if parent_pid == 0:
        try:
            pool = ForkWorkerPool(None, 3)
            list(pool.map(make_array_or_fail, range(3)))
            os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb") as pipe:
        assert os.waitstatus_to_exitcode(os.waitpid(parent_pid, 0)[1]) == -signal.SIGKILL
        readable_files, _, _ = select.select([pipe], [], [], TIMEOUT_SECONDS)
        assert readable_files == [pipe]


def kill_during_send(state, item):
    main_thread_id = threading.get_ident()

    def kill_on_write():
        while sys._current_frames()[main_thread_id].f_code.co_name != "write":
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=kill_on_write, daemon=True).start()
    return np.zeros(2**28, np.uint8)


def test_worker_killed_while_sending_result_raises_error():
    with pytest.raises(UserError, match="was killed"):
        collect_with_timeout(ForkWorkerPool(None, 2), kill_during_send, [0])


def print_warning(state, item):
    sys.stderr.write(warnings.formatwarning("malformed file", UserWarning, "decoder.py", 1))
    return item


def test_worker_forked_during_redraw_can_print_warning(monkeypatch, capfd):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    is_locked = threading.Event()
    is_forked = threading.Event()

    def hold_redraw_lock():
        with progress.bar.live._lock:
            is_locked.set()
            is_forked.wait()

    with Progress("extracting", 1, "images") as progress:
        threading.Thread(target=hold_redraw_lock).start()
        is_locked.wait()
        pool = ForkWorkerPool(None, 2)
        is_forked.set()
        assert collect_with_timeout(pool, print_warning, range(4)) == [0, 1, 2, 3]
    assert capfd.readouterr().err.count("malformed file") == 4


def receive_signal(signal_number, filename):
    set_current_input(filename)
    if filename == "b.jpg":
        faulthandler.disable()
        os.kill(os.getpid(), signal_number)
        time.sleep(60)


@pytest.mark.parametrize(
    ("signal_name", "message"),
    [
        ("SIGSEGV", r"crashed while it read b\.jpg \(Segmentation fault\)\. Remove or re-encode"),
        ("SIGKILL", r"killed while it read b\.jpg, most likely for lack of memory"),
        ("SIGINT", "killed"),  # Ctrl-C ends a blocked worker, so that the thread that reads from it can be joined
    ],
)
def test_worker_crash_names_its_signal_and_input(signal_name, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # for a core dump
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    pool = ForkWorkerPool(getattr(signal, signal_name), 1)
    signal.signal(signal.SIGINT, previous_handler)
    with pytest.raises(UserError, match=message):
        collect_with_timeout(pool, receive_signal, ["a-long-name.jpg", "b.jpg"])


def test_build_names_file_that_crashed_decoder(build, monkeypatch, tmp_path):
    parent_pid = os.getpid()
    preprocess = preprocessing.SamplePreprocessor.__call__

    def crash_in_worker(*args, **kwargs):
        if os.getpid() != parent_pid:
            faulthandler.disable()
            os.kill(os.getpid(), signal.SIGSEGV)
        return preprocess(*args, **kwargs)

    monkeypatch.chdir(tmp_path)  # for a core dump
    monkeypatch.setattr(workers, "should_fork_workers", lambda device_context: True)
    monkeypatch.setattr(preprocessing.SamplePreprocessor, "__call__", crash_in_worker)
    with pytest.raises(UserError, match=r"crashed while it read .*00000\.png"):
        build(tmp_path)


def reverse_arrays(state, arrays):
    return [array[::-1].copy() for array in arrays]


@pytest.mark.parametrize("worker_count", [1, 3])
def test_shared_memory_carries_arrays_that_fit_and_socket_carries_others(worker_count):
    rng = np.random.default_rng(0)
    items = [[rng.random(size) for size in rng.choice([0, 1, 7, 200, 504, 512, 3000], 4)] for _ in range(40)]
    pool = ForkWorkerPool(None, worker_count, shared_bytes=4096)
    for item, result in zip(items, pool.map(reverse_arrays, items), strict=True):
        time.sleep(0.002)  # the worker's next result must not overwrite this one
        assert [array.tolist() for array in result] == [array[::-1].tolist() for array in item]
    pool.close()
