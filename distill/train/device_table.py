"""Training data that may stay on the device. A batch then holds only indices, and the step gathers their rows."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from loopclip.runtime.parallel import map_with_prefetch

UPLOAD_CHUNK_BYTES = 2**22


@dataclass(frozen=True, eq=False)
class UploadedRows:
    """One upload of a table. A captured CUDA graph references it, and so keeps the memory that it reads."""

    sorted_keys: np.ndarray
    tensors: Any


class DeviceTable:
    """The rows that `read_rows` returns for integer keys, as a tensor or a named tuple of tensors.

    They are the same before and after `upload_rows`. `list_keys` returns every key that a run may look up. Both take
    `owner` first. It is held weakly, since a reference cycle would keep its bank locked and its caches in memory.
    """

    def __init__(
        self, owner: Any, read_rows: Callable[[Any, np.ndarray], Any], list_keys: Callable[[Any], np.ndarray]
    ) -> None:
        self.read_rows = partial(read_rows, weakref.proxy(owner))
        self.list_keys = partial(list_keys, weakref.proxy(owner))
        self.uploaded_rows: UploadedRows | None = None

    def look_up_rows(self, keys: np.ndarray) -> Any:
        """Return the rows of `keys` on the host or, once they are on the device, as `TableRows`."""
        if self.uploaded_rows is None:
            return self.read_rows(keys)
        return TableRows(self.uploaded_rows, torch.from_numpy(self.uploaded_rows.sorted_keys.searchsorted(keys)))

    def count_bytes(self) -> int:
        keys = self.list_keys()
        return len(keys) * _count_tensor_bytes(self.read_rows(keys[:1]))

    def upload_rows(self, device: torch.device, thread_count: int) -> None:
        """Read all rows on `thread_count` threads, and keep them on `device`."""
        keys = np.sort(self.list_keys())
        first_row = self.read_rows(keys[:1])
        rows = tree_map(lambda tensor: tensor.new_empty(len(keys), *tensor.shape[1:], device=device), first_row)
        chunk_size = max(UPLOAD_CHUNK_BYTES // _count_tensor_bytes(first_row), 1)
        starts = range(0, len(keys), chunk_size)
        key_chunks = (keys[start : start + chunk_size] for start in starts)
        chunks = map_with_prefetch(self.read_rows, key_chunks, thread_count, 2 * thread_count)
        for start, chunk in zip(starts, chunks, strict=True):
            for destination, source in zip(tree_leaves(rows), tree_leaves(chunk), strict=True):
                destination[start : start + chunk_size].copy_(source)
        self.uploaded_rows = UploadedRows(keys, rows)

    def release_rows(self) -> None:
        self.uploaded_rows = None


def _count_tensor_bytes(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(tensors))


class TableRows(NamedTuple):
    """Stands in a batch for the rows of `table` at `indices`."""

    table: UploadedRows
    indices: Tensor


def gather_table_rows(batch: Any) -> Any:
    """Replace each `TableRows` in the nested named tuple `batch` by its rows."""

    def is_table_rows(value: Any) -> bool:
        return isinstance(value, TableRows)

    def gather_rows(value: Any) -> Any:
        if not is_table_rows(value):
            return value
        return tree_map(lambda tensor: tensor[value.indices], value.table.tensors)

    return tree_map(gather_rows, batch, is_leaf=is_table_rows)
