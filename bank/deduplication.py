"""Finding near duplicates of evaluation images: perceptual hashes select candidates, and thumbnails confirm them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from loopclip.bank.images import decode_image
from loopclip.bank.perceptual_hash import (
    HASH_CHUNK_SIZE,
    NearDuplicateIndex,
    compute_hash_distance,
    compute_squared_distances,
    load_perceptual_hashes,
)
from loopclip.bank.store.reader import Bank
from loopclip.bank.thumbnails import (
    LUMA_SIDE,
    THUMBNAIL_DTYPE,
    differs_only_by_noise,
    lacks_distinctive_detail,
    make_thumbnail,
)
from loopclip.runtime.console import Progress
from loopclip.runtime.parallel import Item, count_usable_cores, map_with_prefetch

# Distances between perceptual hashes.
CANDIDATE_RADIUS = 0.75  # wide enough for small text and thin lines that were resampled without a filter
RESIZED_RADIUS = 0.35
RECOMPRESSED_RADIUS = 0.28

THUMBNAIL_CHUNK_SIZE = 2048
NEIGHBOR_COUNT = 8
TESTED_NEIGHBOR_COUNT = 2


ArrayLoader = Callable[[np.ndarray], np.ndarray]  # takes an array of ascending indices


@dataclass(frozen=True)
class ImageSet:
    """Images whose perceptual hashes and thumbnails are loaded on demand."""

    image_count: int
    load_hashes: ArrayLoader
    load_thumbnails: ArrayLoader

    @classmethod
    def from_bank(cls, bank: Bank, rows: np.ndarray) -> "ImageSet":
        return cls(
            len(rows),
            lambda indices: load_perceptual_hashes(bank, rows[indices]),
            lambda indices: load_bank_thumbnails(bank, rows[indices]),
        )

    def iterate_hashes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices and the perceptual hashes of each chunk."""
        for start in range(0, self.image_count, HASH_CHUNK_SIZE):
            indices = np.arange(start, min(start + HASH_CHUNK_SIZE, self.image_count))
            yield indices, self.load_hashes(indices)


def make_thumbnails(items: Iterable[Item], open_image: Callable[[Item], Image.Image]) -> np.ndarray:
    """Return the thumbnail of `open_image(item)` for each of `items`, computed in parallel."""
    thumbnails = map_with_prefetch(lambda item: make_thumbnail(open_image(item)), items, count_usable_cores(), 64)
    return np.fromiter(thumbnails, THUMBNAIL_DTYPE)


def load_bank_thumbnails(bank: Bank, rows: np.ndarray) -> np.ndarray:
    return make_thumbnails(rows[:, None], lambda row: decode_image(bank.read_encoded_images(row)[0]))


def find_near_duplicates(training: ImageSet, evaluation: ImageSet) -> np.ndarray:
    """Return int64 [pairs, 2]: an index into `training`, and the index of an image in `evaluation` that it duplicates.

    `evaluation.load_thumbnails` is called at most once. Each image is tested against a fixed number of neighbors.
    """
    training_indices, evaluation_indices = _select_candidates(training, evaluation)
    pairs = []
    if len(training_indices):
        evaluation_hashes = evaluation.load_hashes(evaluation_indices)
        evaluation_thumbnails = evaluation.load_thumbnails(evaluation_indices)
        min_distances = np.full(len(evaluation_indices), np.inf, np.float32)
        with Progress("comparing similar images", len(training_indices), "images") as progress:
            # Chunks are of equal size, since a short last one would have too few neighbors to compare with.
            for indices in np.array_split(training_indices, math.ceil(len(training_indices) / THUMBNAIL_CHUNK_SIZE)):
                hashes = training.load_hashes(indices)
                thumbnails = training.load_thumbnails(indices)
                for row, column in _confirm_duplicates(thumbnails, evaluation_thumbnails, min_distances):
                    radius = _get_pair_radius(thumbnails["size"][row], evaluation_thumbnails["size"][column])
                    if compute_hash_distance(hashes[row], evaluation_hashes[column]) <= radius:
                        pairs.append((indices[row], evaluation_indices[column]))
                progress.advance(len(indices))
    return np.array(pairs, np.int64).reshape(-1, 2)


def _get_pair_radius(first_size: np.ndarray, second_size: np.ndarray) -> float:
    """Return the maximum hash distance of duplicates of these sizes. Only aliased fine detail changes a hash much."""
    if (first_size == second_size).all():
        return RECOMPRESSED_RADIUS
    has_fine_detail = max(first_size.min(), second_size.min()) >= LUMA_SIDE
    return CANDIDATE_RADIUS if has_fine_detail else RESIZED_RADIUS


def _select_candidates(training: ImageSet, evaluation: ImageSet) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices, in each set, of the images within CANDIDATE_RADIUS of one in the other set."""
    is_training_candidate = np.zeros(training.image_count, bool)
    is_evaluation_candidate = np.zeros(evaluation.image_count, bool)
    if training.image_count and evaluation.image_count:
        hash_index = NearDuplicateIndex(evaluation.load_hashes(np.arange(evaluation.image_count)), CANDIDATE_RADIUS)
        with Progress("searching for duplicates", training.image_count, "images") as progress:
            for indices, hashes in training.iterate_hashes():
                for near_indices, evaluation_indices, distances in hash_index.iterate_matches(hashes):
                    is_training_candidate[indices[near_indices]] = True
                    is_evaluation_candidate[evaluation_indices[np.isfinite(distances).any(0)]] = True
                progress.advance(len(indices))
    return np.flatnonzero(is_training_candidate), np.flatnonzero(is_evaluation_candidate)


def _confirm_duplicates(
    training: np.ndarray, evaluation: np.ndarray, min_distances: np.ndarray
) -> list[tuple[int, int]]:
    """Return the index pairs of duplicates between the thumbnail arrays `training` and `evaluation`.

    `min_distances` holds each evaluation image's distance to the earlier chunks of training images, and is updated.
    """
    evaluation_neighbors, training_neighbors, distances = _find_neighbors(training, evaluation)
    pairs = {
        (row, column) for row, columns in enumerate(evaluation_neighbors) for column in columns[:TESTED_NEIGHBOR_COUNT]
    }
    # A noisy evaluation image can be further from its original than similar clean images are, so search both ways.
    for column in np.flatnonzero(distances <= min_distances):
        pairs.update((row, column) for row in training_neighbors[column, :TESTED_NEIGHBOR_COUNT])
    np.minimum(min_distances, distances, out=min_distances)

    def is_duplicate(row: int, column: int) -> bool:
        if not differs_only_by_noise(training[row], evaluation[column]):
            return False
        similar_evaluation = evaluation[evaluation_neighbors[row][evaluation_neighbors[row] != column]]
        similar_training = training[training_neighbors[column][training_neighbors[column] != row]]
        # Either image may be the noisy one, so each must lack the other's detail.
        if not lacks_distinctive_detail(training[row], evaluation[column], similar_evaluation):
            return True
        if not lacks_distinctive_detail(evaluation[column], training[row], similar_training):
            return True
        # If even the furthest neighbors are duplicates, that detail was only noise.
        return differs_only_by_noise(evaluation[column], similar_evaluation[-1]) and differs_only_by_noise(
            training[row], similar_training[-1]
        )

    return [pair for pair in sorted(pairs) if is_duplicate(*pair)]


def _find_neighbors(training: np.ndarray, evaluation: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find each other's nearest neighbors, nearest first, in the thumbnail arrays `training` and `evaluation`.

    Returns the evaluation neighbors of each training image, the training neighbors of each evaluation image, and each
    evaluation image's squared distance to its nearest neighbor.
    """
    training_vectors = _to_vectors(training)
    center = training_vectors.mean(0)  # without it, float32 rounding exceeds the distances between similar images
    training_vectors -= center
    blocks = []
    for start in range(0, len(evaluation), THUMBNAIL_CHUNK_SIZE):
        evaluation_vectors = _to_vectors(evaluation[start : start + THUMBNAIL_CHUNK_SIZE]) - center
        blocks.append(compute_squared_distances(training_vectors, evaluation_vectors))
    distances = np.concatenate(blocks, 1)  # [training, evaluation]
    return _argsort_nearest(distances), _argsort_nearest(distances.T), distances.min(0)


def _argsort_nearest(distances: np.ndarray) -> np.ndarray:
    """Return the columns of each row's NEIGHBOR_COUNT smallest distances, in ascending order of distance."""
    neighbor_count = min(NEIGHBOR_COUNT, distances.shape[1])
    columns = np.array([np.argpartition(row, neighbor_count - 1)[:neighbor_count].copy() for row in distances])
    return np.take_along_axis(columns, np.take_along_axis(distances, columns, 1).argsort(1), 1)


def _to_vectors(thumbnails: np.ndarray) -> np.ndarray:
    """Return float32 [N, 4608]: the sums of 2 x 2 blocks of luma and of chroma."""
    channels = []
    for name in ("luma", "chroma"):
        row_sums = thumbnails[name][..., ::2, :].astype(np.uint16) + thumbnails[name][..., 1::2, :]
        channels.append((row_sums[..., ::2] + row_sums[..., 1::2]).reshape(len(thumbnails), -1))
    return np.concatenate(channels, 1, dtype=np.float32)
