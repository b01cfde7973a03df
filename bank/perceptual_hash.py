"""Perceptual hashes of 64 bytes, and a radius search over them. Stored files call such a hash a `signature`.

A hash holds an image's mean color and the lowest DCT coefficients of its thumbnail, so it needs no model. Resized or
recompressed duplicates have close hashes, but so do similar images. Hashes therefore select the candidates for
`deduplication`, and decide alone only where no thumbnail is available.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from loopclip.bank.images import decode_image
from loopclip.runtime.parallel import count_usable_cores, map_with_prefetch

if TYPE_CHECKING:
    from loopclip.bank.store.reader import Bank

# Banks and runs store hashes, so changing any of these changes the format.
PERCEPTUAL_HASH_BYTES = 64
HASH_THUMBNAIL_SIDE = 32
LUMA_TERMS = 51
CHROMA_TERMS = 5
MIN_PATTERN_NORM = 3.0  # in gray levels; a weaker pattern is not scaled up, which would amplify noise

# Distances are in units of a normalized pattern's L2 norm.
MAX_MATCH_RADIUS = 0.28
MIN_MATCH_RADIUS = 0.05
DISTANCE_PER_LEVEL = 0.04
# Indexed images in a dense neighborhood, such as frames from a fixed camera, get a smaller match radius.
DENSITY_NEIGHBOR_RANK = 4
DENSITY_RADIUS_FRACTION = 0.4
DENSITY_SAMPLE_SIZE = 2048
HASH_CHUNK_SIZE = 65_536
DISTANCE_BLOCK_SIZE = 1024

_ROW_FREQUENCIES, _COLUMN_FREQUENCIES = np.array(
    sorted(np.ndindex(9, 9), key=lambda term: np.hypot(*term))[1 : LUMA_TERMS + 1]
).T
_DCT_BASIS = (
    np.cos(np.pi * np.outer(np.arange(9), np.arange(HASH_THUMBNAIL_SIDE) + 0.5) / HASH_THUMBNAIL_SIDE)
    * np.sqrt(2)
    / HASH_THUMBNAIL_SIDE
)
_DCT_BASIS[0] /= np.sqrt(2)
_HASH_SCALES = np.array([DISTANCE_PER_LEVEL] * 3 + [1 / 127] * (PERCEPTUAL_HASH_BYTES - 3), np.float32)


def compute_perceptual_hash(image: Image.Image) -> np.ndarray:
    """Return the int8 [64] hash of `image`, an RGB image from `decode_image`."""
    thumbnail = image.resize((HASH_THUMBNAIL_SIDE, HASH_THUMBNAIL_SIDE), Image.Resampling.BILINEAR).convert("YCbCr")
    spectra = _DCT_BASIS @ np.asarray(thumbnail, np.float64).transpose(2, 0, 1) @ _DCT_BASIS.T  # [3, 9, 9]
    # Higher frequencies are weaker, but they distinguish objects with the same outline, so they are weighted up.
    terms = spectra[:, _ROW_FREQUENCIES, _COLUMN_FREQUENCIES] * np.sqrt(np.hypot(_ROW_FREQUENCIES, _COLUMN_FREQUENCIES))
    pattern = np.concatenate([terms[0], terms[1:, :CHROMA_TERMS].ravel()])
    pattern *= 127 / np.hypot(np.linalg.norm(pattern), MIN_PATTERN_NORM)
    return np.concatenate([spectra[:, 0, 0] - 128, pattern]).round().astype(np.int8)


def load_perceptual_hashes(bank: "Bank", rows: np.ndarray) -> np.ndarray:
    """Return the int8 [N, 64] hashes of `rows` in `bank`, computing those of parts that store none."""

    def hash_stored_image(row: np.ndarray) -> np.ndarray:
        return compute_perceptual_hash(decode_image(bank.read_encoded_images(row)[0]))

    hashes = np.empty((len(rows), PERCEPTUAL_HASH_BYTES), np.int8)
    for start in range(0, len(rows), HASH_CHUNK_SIZE):
        row_chunk = rows[start : start + HASH_CHUNK_SIZE]
        hash_chunk = hashes[start : start + HASH_CHUNK_SIZE]
        is_stored = bank.has_array_for_rows("signature", row_chunk)
        if is_stored.any():
            hash_chunk[is_stored] = bank.read_perceptual_hashes(row_chunk[is_stored])
        if not is_stored.all():
            hash_chunk[~is_stored] = list(
                map_with_prefetch(hash_stored_image, row_chunk[~is_stored, None], count_usable_cores(), 64)
            )
    return hashes


class NearDuplicateIndex:
    """An index of the hashes of evaluation images, which answers any number of queries in bounded memory."""

    def __init__(self, hashes: np.ndarray, radius: float | None = None) -> None:
        """Index `hashes`. `radius` defaults to a per-image radius within which a hash alone identifies a duplicate."""
        self._order, self._points = _sort_by_brightness(hashes.reshape(-1, PERCEPTUAL_HASH_BYTES))
        self._radii = (
            _compute_match_radii(self._points) if radius is None else np.full(len(self._points), radius, np.float32)
        )
        self._max_radius = radius or MAX_MATCH_RADIUS

    def has_duplicate_in(self, query_hashes: np.ndarray) -> np.ndarray:
        """Return, for each indexed image, whether `query_hashes`, which may be memory-mapped, has a duplicate of it."""
        has_duplicate = np.zeros(len(self._order), bool)
        for _, match_indices, distances in self.iterate_matches(query_hashes):
            has_duplicate[match_indices[np.isfinite(distances).any(0)]] = True
        return has_duplicate

    def find_nearest_matches(self, query_hashes: np.ndarray) -> np.ndarray:
        """Return, for each of `query_hashes`, the index of the nearest indexed image within its radius, or -1."""
        nearest_indices = np.full(len(query_hashes), -1)
        min_distances = np.full(len(query_hashes), np.inf, np.float32)
        for query_indices, match_indices, distances in self.iterate_matches(query_hashes):
            block_min_distances = distances.min(1)
            is_closer = block_min_distances < min_distances[query_indices]
            min_distances[query_indices[is_closer]] = block_min_distances[is_closer]
            nearest_indices[query_indices[is_closer]] = match_indices[distances.argmin(1)[is_closer]]
        return nearest_indices

    def iterate_matches(self, query_hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield blocks of indices into `query_hashes`, indices of indexed images, and their squared distances.

        A distance beyond the indexed image's radius is infinite.
        """
        brightness = self._points[:, 0].copy()
        for chunk_start in range(0, len(query_hashes), HASH_CHUNK_SIZE):
            order, points = _sort_by_brightness(query_hashes[chunk_start : chunk_start + HASH_CHUNK_SIZE])
            for block_start in range(0, len(points), DISTANCE_BLOCK_SIZE):
                block = points[block_start : block_start + DISTANCE_BLOCK_SIZE]
                # Only images of about the same brightness can match.
                low, high = brightness.searchsorted([block[0, 0] - self._max_radius, block[-1, 0] + self._max_radius])
                for window_start in range(low, high, DISTANCE_BLOCK_SIZE):
                    window = slice(window_start, min(window_start + DISTANCE_BLOCK_SIZE, high))
                    distances = compute_squared_distances(block, self._points[window])
                    is_match = distances <= self._radii[window] ** 2
                    hits = np.flatnonzero(is_match.any(1))
                    if len(hits):
                        match_distances = np.where(is_match, distances, np.inf)[hits]
                        yield chunk_start + order[block_start + hits], self._order[window], match_distances


def compute_hash_distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.linalg.norm(first * _HASH_SCALES - second * _HASH_SCALES))


def count_neighbors(hashes: np.ndarray, other_hashes: np.ndarray, radius: float) -> np.ndarray:
    """Count, for each of `hashes`, the elements of `other_hashes` within `radius`."""
    counts = np.zeros(len(hashes), np.int64)
    for indices, _, distances in NearDuplicateIndex(other_hashes, radius).iterate_matches(hashes):
        counts[indices] += np.isfinite(distances).sum(1)
    return counts


def _sort_by_brightness(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of `hashes` by mean luma, and the sorted hashes scaled to distance units."""
    order = np.argsort(hashes[:, 0], kind="stable")
    return order, hashes[order] * _HASH_SCALES


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the [N, M] squared Euclidean distances between the rows of `first` [N, D] and `second` [M, D]."""
    distances = (-2 * first) @ second.T
    distances += (first**2).sum(1)[:, None]
    distances += (second**2).sum(1)
    return distances


def _compute_match_radii(points: np.ndarray) -> np.ndarray:
    """Return the match radius of each of `points`: a fraction of the distance to its nearest neighbors."""
    radii = np.full(len(points), MAX_MATCH_RADIUS, np.float32)
    if len(points) > DENSITY_NEIGHBOR_RANK:
        sample = points[:: -(-len(points) // DENSITY_SAMPLE_SIZE)]
        for start in range(0, len(points), DISTANCE_BLOCK_SIZE):
            distances = compute_squared_distances(points[start : start + DISTANCE_BLOCK_SIZE], sample)
            neighbor_distances = np.sqrt(
                np.partition(distances, DENSITY_NEIGHBOR_RANK)[:, DENSITY_NEIGHBOR_RANK].clip(min=0)
            )
            radii[start : start + DISTANCE_BLOCK_SIZE] = (DENSITY_RADIUS_FRACTION * neighbor_distances).clip(
                MIN_MATCH_RADIUS, MAX_MATCH_RADIUS
            )
    return radii
