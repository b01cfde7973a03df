"""Selection of the device and precision, and handling of out-of-memory errors."""

import math
import os
import platform
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from loopclip.runtime.cgroups import read_memory_limit
from loopclip.runtime.console import log_info
from loopclip.runtime.distributed import DistributedContext, init_distributed
from loopclip.runtime.errors import UserError, is_host_memory_error
from loopclip.runtime.parallel import get_local_world_size, retain_freed_memory

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PRECISIONS_BY_GPU_GENERATION = ("fp32", "fp16", "bf16")  # a GPU that supports one also supports those before it
# MPS, cuBLAS and the CUDA runtime raise a plain RuntimeError.
DEVICE_OUT_OF_MEMORY_MESSAGES = (
    "MPS backend out of memory",
    "Invalid buffer size",
    "ALLOC_FAILED",
    "CUDA error: out of memory",
)
MAX_BATCH_SIZE = 65_536
MIN_FP16_CAPABILITY = (7, 0)  # the first compute capability with fp16 tensor cores
MIN_CUDA_13_CAPABILITY = (10, 0)  # the first compute capability that CUDA 12.6 has no kernels for
CONCURRENT_STREAM_COUNT = 8


@dataclass(frozen=True)
class DeviceContext:
    """The device, precision and process group of a command."""

    device: torch.device
    precision: str
    distributed: DistributedContext = DistributedContext()

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def full_range_dtype(self) -> torch.dtype:
        """A dtype with fp32's exponent range, for values that overflow or underflow fp16."""
        return torch.float32 if self.precision == "fp16" else self.dtype

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context for `precision`. It is disabled for fp32."""
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.precision != "fp32")

    def describe_hardware(self) -> str:
        """Return the value of the ledger's `hardware` column: the device's name and the process count."""
        if self.is_cuda:
            name = torch.cuda.get_device_name(self.device)
        elif self.device.type == "mps":
            name = f"Apple GPU ({platform.machine()})"
        else:
            name = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
        world_size = self.distributed.world_size
        return name if world_size == 1 else f"{world_size} × {name}"

    def get_memory_bytes(self) -> float:
        """Return the total memory of the CUDA device, or else this process's part of host memory."""
        return torch.cuda.get_device_properties(self.device).total_memory if self.is_cuda else get_host_memory_bytes()

    def get_free_memory_bytes(self) -> float:
        """Return the memory that new tensors can take on the CUDA device now, or else `get_memory_bytes`."""
        if not self.is_cuda:
            return self.get_memory_bytes()
        cached_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached_bytes

    @contextmanager
    def use_tensor_float32(self) -> Iterator[None]:
        """Run float32 matmuls on CUDA's tensor cores, with 10 bits of mantissa, unless `precision` is fp32."""
        if not self.is_cuda or self.precision == "fp32":
            yield
            return
        # `allow_tf32` also sets `fp32_precision`, but cannot be read once a program has set only the latter.
        was_enabled = torch.backends.cuda.matmul.fp32_precision == "tf32"
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            yield
        finally:
            torch.backends.cuda.matmul.allow_tf32 = was_enabled

    def synchronize(self) -> None:
        """Block until all queued kernels have finished, so that a timer includes them."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    @contextmanager
    def use_deterministic_algorithms(self, enabled: bool = True) -> Iterator[None]:
        """Use deterministic CUDA kernels if `enabled`. The CPU kernels that loopclip calls are always deterministic."""
        if not (enabled and self.is_cuda):
            yield
            return
        deterministic_config: Any = torch.utils.deterministic
        previous_mode = torch.get_deterministic_debug_mode()
        was_filling_memory = deterministic_config.fill_uninitialized_memory
        # Unlike use_deterministic_algorithms, this imports no compiler. Pass torch.compile its `deterministic` option.
        torch.set_deterministic_debug_mode("error")
        # By default this mode fills each new tensor with NaN, which only programs that read uninitialized memory need.
        deterministic_config.fill_uninitialized_memory = False
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(previous_mode)
            deterministic_config.fill_uninitialized_memory = was_filling_memory


def create_device_context(device: str = "auto", precision: str = "auto", distributed: bool = False) -> DeviceContext:
    """Resolve `device` and `precision`. The `auto` precision is bf16 where that is native, and otherwise fp32.

    Bank building and training pass `distributed`, which joins the launcher's process group. Only they check their
    features or scale their loss, so only they default to fp16 on a GPU that has fp16 but no bf16.
    """
    if precision not in ("auto", *DTYPES):
        raise UserError(f"Unknown precision {precision!r}. Use --precision with auto, bf16, fp16 or fp32.")
    torch_device = resolve_device(device)
    has_fp16 = torch_device.type == "cuda" and torch.cuda.get_device_capability(torch_device) >= MIN_FP16_CAPABILITY
    if has_native_bf16(torch_device.type):
        default_precision = "bf16"
    elif has_fp16 and distributed:
        default_precision = "fp16"
    else:
        default_precision = "fp32"
    distributed_context = DistributedContext()
    if distributed:
        retain_freed_memory()
        distributed_context = init_distributed(torch_device)
        default_precision = _agree_on_precision(distributed_context, default_precision)
    return DeviceContext(torch_device, default_precision if precision == "auto" else precision, distributed_context)


@cache  # one all-reduce for each process, however often it is called
def _agree_on_precision(distributed: DistributedContext, local_precision: str) -> str:
    """Return the `local_precision` of the oldest device, so that all ranks scale losses and round features alike."""
    device_counts = torch.tensor([int(name == local_precision) for name in PRECISIONS_BY_GPU_GENERATION])
    distributed.all_reduce_sum([device_counts])
    return PRECISIONS_BY_GPU_GENERATION[int(device_counts.nonzero()[0])]


def has_native_bf16(device_type: str) -> bool:
    """Return whether `device_type` computes in bf16 without emulation."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device_type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def resolve_device(device: str) -> torch.device:
    """Validate and initialize the device named `device`. `auto` prefers CUDA, then MPS, then the CPU."""
    device_counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    available_types = [device_type for device_type, count in device_counts.items() if count]
    if device.startswith(("auto", "cuda")) and not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        install_command = _format_install_command("cu130")
        log_info(f"This torch has no CUDA, so it cannot use an NVIDIA GPU. To change that, run: {install_command}")
    if device == "auto":
        device = available_types[0]
    if device == "cuda" and "LOCAL_RANK" in os.environ:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    device_type, _, index = device.partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= device_counts.get(device_type, 0):
        raise UserError(f"This machine has no device {device!r}. Use --device with auto, {', '.join(available_types)}.")
    return _initialize_gpu(int(index) if index else None) if device_type == "cuda" else torch.device(device)


def _initialize_gpu(index: int | None) -> torch.device:
    """Select GPU `index`, or the current one, and run a kernel: torch also counts GPUs that it cannot run on."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic cuBLAS needs it before its first call
    try:
        with handle_out_of_memory("Stop the other programs on it, or choose another with --device cuda:N."):
            gpu = torch.device("cuda", torch.cuda.current_device() if index is None else index)
            torch.cuda.set_device(gpu)
            torch.ones(1, device=gpu).item()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        if "no kernel image" in reason:
            cuda_build = "cu130" if torch.cuda.get_device_capability(gpu) >= MIN_CUDA_13_CAPABILITY else "cu126"
            cause = f"it has no kernels for the {torch.cuda.get_device_name(gpu)}"
            fix = f"run: {_format_install_command(cuda_build)}"
        elif "too old" in reason or "insufficient" in reason:
            cause = f"the NVIDIA driver is too old for CUDA {torch.version.cuda}"
            fix = f"update the driver or, if `nvidia-smi` shows CUDA 12, run: {_format_install_command('cu126')}"
        else:
            cause = reason.rstrip(". ")
            fix = "check that `nvidia-smi` shows it as idle and without errors."
        raise UserError(
            f"torch {torch.__version__} cannot use the GPU: {cause}. "
            f"To run without it, pass --device cpu. Otherwise, {fix}"
        ) from error
    return gpu


def _format_install_command(cuda_build: str) -> str:
    return f"pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{cuda_build}"


def get_host_memory_bytes() -> float:
    """Return the physical memory, capped by the cgroup limit and divided among this machine's ranks."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    return min(physical_bytes, read_memory_limit()) / get_local_world_size()


def select_thread_device(device: torch.device) -> None:
    """Make a CUDA `device` this thread's current one. A new thread's CUDA calls would create a context on GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`. Only a CUDA copy is asynchronous: MPS could read `tensor` after it is freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def run_concurrently(functions: Sequence[Callable[[], object]], device: torch.device) -> None:
    """Call `functions`, which share no output. On CUDA they use several streams, so that small kernels overlap."""
    if device.type != "cuda":
        for function in functions:
            function()
        return
    current_stream = torch.cuda.current_stream(device)
    streams = _get_concurrent_streams(device)[: len(functions)]
    for stream in streams:
        stream.wait_stream(current_stream)
    try:
        for function, stream in zip(functions, cycle(streams)):
            with torch.cuda.stream(stream):
                function()
    finally:  # a capture can end only once every stream has joined
        for stream in streams:
            current_stream.wait_stream(stream)


@cache  # each stream keeps its own cuBLAS workspace and cached memory
def _get_concurrent_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(CONCURRENT_STREAM_COUNT)]


def check_batch_size(batch_size: int | None) -> None:
    """Raise UserError if `batch_size` is given and out of range."""
    if batch_size is not None and not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise UserError(f"--batch-size is {batch_size}. Give 1 to {MAX_BATCH_SIZE:,}.")


@contextmanager
def handle_out_of_memory(advice: str) -> Iterator[None]:
    """Convert a device or host out-of-memory error into a UserError that ends with `advice`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        has_device_message = any(message in str(error) for message in DEVICE_OUT_OF_MEMORY_MESSAGES)
        if isinstance(error, torch.OutOfMemoryError) or has_device_message:
            raise UserError(f"The device ran out of memory. {advice}") from error
        if is_host_memory_error(error):
            raise UserError(f"This machine ran out of memory. {advice}") from error
        raise
