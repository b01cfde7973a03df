"""Loading view 0 of a bank's images, with a cache for a run that evaluates them several times."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from loopclip.bank.store.crop_loader import load_crops
from loopclip.bank.store.reader import Bank
from loopclip.runtime.device import get_host_memory_bytes

CACHE_MEMORY_FRACTION = 1 / 16  # of host memory


@dataclass
class _CenterCropCache:
    """It evicts nothing, because each evaluation reads its images in the same order."""

    free_bytes: float
    crops: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)  # by row and size


_caches: dict[Bank, _CenterCropCache] = {}


@contextmanager
def cache_center_crops(bank: Bank) -> Iterator[None]:
    """Keep the crops that `load_center_crops` decodes from `bank` inside this context, as far as they fit."""
    _caches[bank] = _CenterCropCache(CACHE_MEMORY_FRACTION * get_host_memory_bytes())
    try:
        yield
    finally:
        _caches.pop(bank, None)


def load_center_crops(bank: Bank, rows: np.ndarray, size: int) -> np.ndarray:
    """Return view 0 of `rows` in `bank` at `size` pixels, as uint8 [N, size, size, 3]."""
    cache = _caches.get(bank) or _CenterCropCache(0)
    crops = {row: cache.crops[row, size] for row in rows.tolist() if (row, size) in cache.crops}
    missing_rows = [row for row in rows.tolist() if row not in crops]
    if missing_rows:
        decoded = load_crops(bank, np.array(missing_rows), 0, size).crops.numpy()
        crops |= zip(missing_rows, decoded, strict=True)
        if decoded.nbytes <= cache.free_bytes:
            cache.free_bytes -= decoded.nbytes
            cache.crops |= {(row, size): crops[row] for row in missing_rows}
    return np.stack([crops[row] for row in rows.tolist()])
