"""An in-memory index from 64-bit hashes to array indices."""

import hashlib

import numpy as np


def hash_to_int64(text: str) -> int:
    """Hash `text` to a signed 64-bit integer."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


class HashIndex:
    """Finds hashes in the array `hashes` by binary search. It takes 16 bytes per hash."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._order = np.argsort(hashes, kind="stable")
        self._sorted_hashes = hashes[self._order]

    def find_indices(self, query_hash: int) -> np.ndarray:
        """Return all indices of `query_hash`, in ascending order."""
        start = self._sorted_hashes.searchsorted(query_hash)
        stop = self._sorted_hashes.searchsorted(query_hash, "right")
        return self._order[start:stop]

    def find_first_indices(self, query_hashes: np.ndarray) -> np.ndarray:
        """Return the first index of each of `query_hashes`, or -1 for one that is absent."""
        positions = self._sorted_hashes.searchsorted(query_hashes).clip(max=len(self._order) - 1)
        return np.where(self._sorted_hashes[positions] == query_hashes, self._order[positions], -1)
