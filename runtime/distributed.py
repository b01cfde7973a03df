"""Multi-process execution: the process group, its collectives, and a launcher that starts one process for each GPU."""

import os
import pickle
import platform
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from loopclip.runtime.errors import UserError
from loopclip.runtime.parallel import count_usable_cores, get_rank_and_world_size

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Long, because ranks block while rank 0 evaluates, and while the slowest rank writes its parts of a bank.
PROCESS_GROUP_TIMEOUT = timedelta(days=2)
RENDEZVOUS_VARIABLE = "LOOPCLIP_RENDEZVOUS"
MAX_CPU_PROCESSES = 64
FAILURE_GRACE_SECONDS = 3  # after one worker fails, for the others to write their errors
NCCL_PROBE_TIMEOUT_SECONDS = 180
WORKER_PROGRAM = f"from {__name__} import run_worker; run_worker()"
# Workers start from a new interpreter. Each function here is called in the parent process, and returns a picklable
# function that recreates some of the parent's state in a worker.
STATE_EXPORTERS: list[Callable[[], Callable[[], None]]] = []


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank, and collectives that are no-ops if `world_size` is 1."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_local_slice(self, row_count: int) -> slice:
        """Return this rank's contiguous part of `row_count` rows."""
        return slice(row_count * self.rank // self.world_size, row_count * (self.rank + 1) // self.world_size)

    def barrier(self) -> None:
        """Block until every rank has called this. It uses a CPU tensor, and so gloo."""
        self.all_reduce_sum([torch.zeros(1)])

    def broadcast_object(self, value: Any) -> Any:
        """Return rank 0's `value` on every rank. A shared file system may show rank 0's files to others only later."""
        objects = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(objects, src=0)
        return objects[0]

    def all_gather_rows(self, local_rows: Tensor, row_count: int) -> Tensor:
        """Concatenate every rank's `local_rows` into `row_count` rows. Gradients flow only to this rank's rows."""
        if self.world_size == 1:
            return local_rows
        local_slice = self.get_local_slice(row_count)
        all_rows = local_rows.new_zeros(row_count, *local_rows.shape[1:])
        all_rows[local_slice] = local_rows.detach()
        dist.all_reduce(all_rows)
        return torch.cat([all_rows[: local_slice.start], local_rows, all_rows[local_slice.stop :]])

    def all_reduce_sum(self, tensors: Sequence[Tensor]) -> None:
        """Sum each of `tensors` over all ranks in place, with a single all-reduce."""
        if self.world_size > 1:
            buffer = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(buffer)
            for tensor, total in zip(tensors, buffer.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view_as(tensor))


def init_distributed(device: torch.device) -> DistributedContext:
    """Initialize the process group for `device`, if a launcher started several processes."""
    rank, world_size = get_rank_and_world_size()
    distributed = DistributedContext(rank, world_size)
    if world_size > 1 and not dist.is_initialized():
        uses_nccl = device.type == "cuda" and dist.is_nccl_available()
        store = None
        if RENDEZVOUS_VARIABLE in os.environ:
            # Not a file:// URL, which torch does not decode, because the path may contain any character.
            store = dist.FileStore(os.environ[RENDEZVOUS_VARIABLE], world_size)
            store.set_timeout(PROCESS_GROUP_TIMEOUT)
        backend = "cpu:gloo,cuda:nccl" if uses_nccl else "gloo"
        dist.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT, world_size=world_size, rank=rank, store=store)
        if uses_nccl:
            distributed.barrier()  # so that a slow start does not count against the probe's timeout
            _probe_nccl(distributed, device)
    return distributed


def _probe_nccl(distributed: DistributedContext, device: torch.device) -> None:
    """Run one small all-reduce on `device` with a timeout. With faulty peer-to-peer access, NCCL hangs silently."""
    future = Future[float]()

    def count_processes() -> None:
        try:
            torch.cuda.set_device(device)
            process_count = torch.ones(1, device=device)
            distributed.all_reduce_sum([process_count])
            future.set_result(process_count.item())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=count_processes, daemon=True).start()  # a blocked call cannot be interrupted
    try:
        actual = future.result(NCCL_PROBE_TIMEOUT_SECONDS)
        if actual == distributed.world_size:
            return
        cause = f"gave {actual:g} instead of {distributed.world_size}"
    except TimeoutError:
        cause = f"did not finish in {NCCL_PROBE_TIMEOUT_SECONDS} s"
    except RuntimeError as error:
        cause = f"failed: {' '.join(str(error).split())}"
    raise UserError(
        f"A test all-reduce between the {distributed.world_size} GPUs {cause}. "
        "Set NCCL_P2P_DISABLE=1 and repeat the command, or use one GPU with --devices 1."
    )


def launch_distributed(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate `command` to run in one process for each of its `devices`, unless a launcher already started them."""

    @wraps(command)
    def launch_command(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        process_count = _resolve_process_count(str(kwargs.get("device", "auto")), kwargs.get("devices"))
        _, world_size = get_rank_and_world_size()
        if process_count == 1 or world_size > 1:
            return command(*args, **kwargs)
        initializers = [export_state() for export_state in STATE_EXPORTERS]
        return _spawn_workers(pickle.dumps((initializers, launch_command, args, kwargs)), process_count)

    return launch_command


def _resolve_process_count(device: str, devices: Any) -> int:
    """Validate the requested count `devices` against `device`, or choose one if it is None."""
    gpu_count = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    is_cpu = device == "cpu" or (device == "auto" and not gpu_count and not torch.backends.mps.is_available())
    max_count = MAX_CPU_PROCESSES if is_cpu else max(gpu_count, 1)
    if devices is not None and not 1 <= devices <= max_count:
        raise UserError(f"--devices is {devices}, but --device {device} allows 1 to {max_count} here.")
    # Windows has no NCCL, and with gloo several GPUs can be slower than one.
    return devices or (gpu_count if gpu_count > 1 and dist.is_nccl_available() else 1)


def _spawn_workers(pickled_call: bytes, world_size: int) -> Any:
    """Run `pickled_call` in `world_size` new interpreters. Return rank 0's result, or raise a worker's error.

    Unlike multiprocessing, this never imports the caller's script again, so that needs no `__main__` guard.
    """
    loopback_interface = {"Linux": "lo", "Darwin": "lo0"}.get(platform.system())
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor(world_size) as executor:
        exchange_directory = Path(temporary_directory)
        (exchange_directory / "call").write_bytes(pickled_call)
        environment = {
            "OMP_NUM_THREADS": str(max(1, count_usable_cores() // world_size)),
            **({"GLOO_SOCKET_IFNAME": loopback_interface} if loopback_interface else {}),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            RENDEZVOUS_VARIABLE: str(exchange_directory / "rendezvous"),
        }
        workers = [
            subprocess.Popen(
                [sys.executable, "-P", "-c", WORKER_PROGRAM, temporary_directory],
                stdin=subprocess.PIPE,
                env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                start_new_session=True,  # Ctrl-C reaches only this process, which kills the workers
            )
            for rank in range(world_size)
        ]
        try:
            rank_by_future = {executor.submit(worker.wait): rank for rank, worker in enumerate(workers)}
            failed_ranks = (rank_by_future[future] for future in as_completed(rank_by_future) if future.result())
            first_failed_rank = next(failed_ranks, None)
            wait(rank_by_future, FAILURE_GRACE_SECONDS)
            killed_ranks = [rank for rank, worker in enumerate(workers) if worker.returncode not in (None, 0, 1)]
        finally:
            for worker in workers:
                worker.kill()
                worker.communicate()
        if first_failed_rank is None:
            return pickle.loads((exchange_directory / "result").read_bytes())
        errors = [pickle.loads(path.read_bytes()) for path in sorted(exchange_directory.glob("error-*.done"))]
        if killed_ranks or not errors:
            rank = killed_ranks[0] if killed_ranks else first_failed_rank
            raise UserError(f"Process {rank} of {world_size} was killed. Repeat the command to continue.")
        # One worker's error breaks the others' connections, so a UserError or an OSError is the likelier cause.
        raise max(errors, key=lambda error: (isinstance(error, UserError), isinstance(error, OSError)))


def run_worker() -> None:
    """Run the call that `_spawn_workers` wrote to the directory `sys.argv[1]`, and write its result or error there."""
    exchange_directory = Path(sys.argv[1])
    rank, _ = get_rank_and_world_size()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        initializers, command, args, kwargs = pickle.loads((exchange_directory / "call").read_bytes())
        for initialize in initializers:
            initialize()
        result = command(*args, **kwargs)
        if rank == 0:
            (exchange_directory / "result").write_bytes(pickle.dumps(result))
    except Exception as error:
        error.add_note(traceback.format_exc())
        temporary_path = exchange_directory / f"error-{rank}"
        temporary_path.write_bytes(pickle.dumps(error))
        temporary_path.rename(temporary_path.with_suffix(".done"))
        os._exit(1)
    sys.stdout.flush()  # a custom loss term may have printed
    os._exit(0)  # a normal exit would wait for peers that may have exited


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent exits, even by kill -9
    os._exit(2)
