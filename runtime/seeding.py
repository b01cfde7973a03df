"""Deterministic seeds, hashes, permutations and samples."""

import hashlib
import json
import zlib

import numpy as np

from loopclip.runtime.errors import UserError

FEISTEL_ROUND_COUNT = 6


def validate_seed(seed: int) -> int:
    """Return `seed`, or raise UserError if it is negative or does not fit in an int64."""
    if not 0 <= seed < 2**63:
        raise UserError(f"--seed is {seed}. Give a whole number from 0 to 2^63 - 1.")
    return seed


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Derive the seed of one random stream from `seed` and `purpose`, as the CRC32 of a string such as "0/order/3"."""
    return zlib.crc32("/".join(map(str, (seed, *purpose))).encode())


def hash_json(*values: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `values` as JSON. The order of dict keys does not matter."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def permute_indices(indices: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Apply to `indices` the permutation of range(`size`) that `seed` selects, in memory independent of `size`.

    A Feistel network permutes a power of four. Results of `size` or more are permuted again (cycle walking).
    """
    half_bit_count = np.uint64(((size - 1).bit_length() + 1) // 2)
    half_mask = (np.uint64(1) << half_bit_count) - np.uint64(1)
    round_keys = np.random.SeedSequence(seed).generate_state(FEISTEL_ROUND_COUNT, np.uint64)
    values = indices.astype(np.uint64)
    is_pending = np.ones(len(indices), bool)
    while is_pending.any():
        left = values[is_pending] >> half_bit_count
        right = values[is_pending] & half_mask
        for round_key in round_keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            next_right = left ^ ((mixed >> np.uint64(32)) & half_mask)
            left = right
            right = next_right
        values[is_pending] = (left << half_bit_count) | right
        is_pending = values >= size
    return values.astype(np.int64)


def sample_rows(rows: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return up to `max_count` of `rows`, sampled without replacement by `seed`, in ascending order."""
    return np.sort(rows[permute_indices(np.arange(min(max_count, len(rows))), len(rows), seed)])
