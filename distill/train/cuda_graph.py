"""Replaying a training step as one CUDA graph. Launched one by one, its thousand kernels leave a GPU mostly idle."""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from loopclip.runtime.console import log_info

EAGER_CALL_COUNT = 2  # before the capture, so that optimizer state and compiled kernels exist
MAX_QUEUED_REPLAYS = 3  # the pinned memory of a batch cannot be reused until the device has reached it
MAX_RELATIVE_ERROR = 0.05  # of an update, for kernels that are not deterministic
MIN_AGREEING_FRACTION = 0.9  # of the tensors that move


class CudaGraphRunner:
    """Runs one function on a series of batches: eagerly at first, then by replaying its captured kernels.

    The function must not synchronize, upload, or read a Python value that changes between calls. If the shapes in
    the batches change, as when patch dropout ends, it is captured again.
    """

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.replay_events = deque[torch.cuda.Event]()
        self.release_graph()

    def release_graph(self) -> None:
        """Drop the graph with its inputs. No other tensor can use its memory pool until then."""
        self.graph: torch.cuda.CUDAGraph | None = None
        self.static_batch: Any = None
        self.signature: list[object] = []
        self.call_count = 0  # with this signature

    def run(self, function: Callable[[Any], None], batch: Any, get_state: Callable[[], list[Tensor]]) -> None:
        """Apply `function` to `batch` once. `get_state` returns every tensor that `function` updates in place."""
        leaves = tree_leaves(batch)
        signature = [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if signature != self.signature:
            self.release_graph()
            self.signature = signature
        if self.graph is not None:
            for static, leaf in zip(tree_leaves(self.static_batch), leaves, strict=True):
                if isinstance(leaf, Tensor):
                    static.copy_(leaf)
            self.graph.replay()
            self._limit_queued_replays()
        elif self.call_count == EAGER_CALL_COUNT:
            self._run_and_capture(function, batch, get_state())
        else:
            self._run_on_side_stream(lambda: function(batch))
        self.call_count += 1

    def _limit_queued_replays(self) -> None:
        """Wait until at most MAX_QUEUED_REPLAYS are unfinished, since a replay returns as soon as it is queued."""
        self.replay_events.append(torch.cuda.current_stream().record_event())
        if len(self.replay_events) > MAX_QUEUED_REPLAYS:
            self.replay_events.popleft().synchronize()

    def _run_and_capture(self, function: Callable[[Any], None], batch: Any, state: list[Tensor]) -> None:
        """Take this step eagerly, and keep a graph only if it takes the same step from the same `state`."""
        initial = [tensor.clone() for tensor in state]
        self._run_on_side_stream(lambda: function(batch))
        expected = [tensor.clone() for tensor in state]
        try:
            graph = self._capture(function, batch)
            _copy_tensors(state, initial)
            graph.replay()
            if not is_same_update(initial, expected, state):
                raise RuntimeError("its replay differs from the eager step")
        except RuntimeError as error:
            reason = str(error.__context__ or error).partition("\n")[0]
            log_info(f"The training step runs without a CUDA graph, which is slower: {reason}")
        else:
            self.graph = graph
        _copy_tensors(state, expected)

    def _capture(self, function: Callable[[Any], None], batch: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        self.static_batch = tree_map_only(Tensor, Tensor.clone, batch)
        torch.cuda.synchronize()
        gc.collect()  # freeing an earlier graph during the capture would invalidate it
        torch.cuda.empty_cache()  # the graph has a memory pool of its own

        def record_kernels() -> None:
            graph.capture_begin(capture_error_mode="thread_local")  # the loader's thread goes on pinning memory
            try:
                with _forbid_synchronization():
                    function(self.static_batch)
            finally:
                graph.capture_end()

        self._run_on_side_stream(record_kernels)
        return graph

    def _run_on_side_stream(self, function: Callable[[], None]) -> None:
        """Call `function` on `self.stream`, since CUDA cannot capture the default stream."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            function()
        torch.cuda.current_stream().wait_stream(self.stream)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Make torch raise before it synchronizes. CUDA's own error would leave torch's allocator in capture mode."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def is_same_update(initial: Sequence[Tensor], expected: Sequence[Tensor], actual: Sequence[Tensor]) -> bool:
    """Return whether each of `actual` moved from `initial` as `expected` did: exactly, in deterministic mode."""
    if torch.are_deterministic_algorithms_enabled():
        matches = [(after == reference).all() for reference, after in zip(expected, actual, strict=True)]
        return bool(torch.stack(matches).all())
    # Not all must agree, since an optimizer amplifies rounding errors where a gradient is almost zero.
    errors = [
        (after - reference).float().norm() / (reference - before).float().norm()
        for before, reference, after in zip(initial, expected, actual, strict=True)
    ]
    error = torch.stack(errors).cpu().nanquantile(MIN_AGREEING_FRACTION, interpolation="lower")
    return bool(error <= MAX_RELATIVE_ERROR)


def _copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
