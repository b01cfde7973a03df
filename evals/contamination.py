"""Detection of test-set contamination: evaluation images that a model was trained on, or near duplicates of them.

An image's fingerprint is its content hash and its perceptual hash (the stored field `signature`). Where distinct images
have similar perceptual hashes, the fingerprint also includes a thumbnail.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from loopclip.bank.deduplication import ArrayLoader, ImageSet, find_near_duplicates, make_thumbnails
from loopclip.bank.images import UnreadableImageError, compute_content_hash
from loopclip.bank.perceptual_hash import (
    PERCEPTUAL_HASH_BYTES,
    NearDuplicateIndex,
    compute_perceptual_hash,
    count_neighbors,
    load_perceptual_hashes,
)
from loopclip.bank.store.reader import Bank, split_into_chunks
from loopclip.bank.thumbnails import THUMBNAIL_DTYPE
from loopclip.evals.embedder import Embedder
from loopclip.runtime.errors import UserError
from loopclip.runtime.parallel import Item

FINGERPRINT_DTYPE = np.dtype([("content", "<i8"), ("signature", "i1", PERCEPTUAL_HASH_BYTES)])
THUMBNAIL_FINGERPRINT_DTYPE = np.dtype([*FINGERPRINT_DTYPE.descr, ("thumbnail", THUMBNAIL_DTYPE)])
CONTENT_HASH_CHUNK_SIZE = 2**20

# A perceptual hash is ambiguous if another one, in a sample of this size, lies within this radius.
LOOKALIKE_RADIUS = 0.4
LOOKALIKE_SAMPLE_SIZE = 2048
# Up to this size, every image gets a thumbnail: so few images may not reveal ambiguity, and the cost is small.
SMALL_SET_SIZE = 256

Fingerprint = tuple[int, np.ndarray]  # one record of FINGERPRINT_DTYPE


class SplitFingerprints(NamedTuple):
    """The fingerprints of a set of images, partitioned by whether they need a thumbnail."""

    without_thumbnails: np.ndarray  # FINGERPRINT_DTYPE
    with_thumbnails: np.ndarray  # THUMBNAIL_FINGERPRINT_DTYPE


def compute_fingerprint(image: Image.Image) -> Fingerprint:
    return compute_content_hash(image), compute_perceptual_hash(image)


def load_bank_fingerprints(bank: Bank, rows: np.ndarray) -> np.ndarray:
    """Return a FINGERPRINT_DTYPE record for each of `rows` in `bank`."""
    fingerprints = np.empty(len(rows), FINGERPRINT_DTYPE)
    fingerprints["content"] = bank.read_content_hashes(rows)
    fingerprints["signature"] = load_perceptual_hashes(bank, rows)
    return fingerprints


def attach_thumbnails(fingerprints: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Join `fingerprints` and `thumbnails` into THUMBNAIL_FINGERPRINT_DTYPE records."""
    records = np.empty(len(fingerprints), THUMBNAIL_FINGERPRINT_DTYPE)
    records[["content", "signature"]] = fingerprints
    records["thumbnail"] = thumbnails
    return records


def select_for_thumbnails(images: ImageSet) -> np.ndarray:
    """Return a mask of the `images` whose perceptual hash is ambiguous, because another image's is near it."""
    needs_thumbnail = np.ones(images.image_count, bool)
    if images.image_count > SMALL_SET_SIZE:
        stride = -(-images.image_count // LOOKALIKE_SAMPLE_SIZE)
        sampled_hashes = images.load_hashes(np.arange(0, images.image_count, stride))
        for indices, hashes in images.iterate_hashes():
            is_sampled = indices % stride == 0  # such an image is its own neighbor
            needs_thumbnail[indices] = count_neighbors(hashes, sampled_hashes, LOOKALIKE_RADIUS) > is_sampled
    return needs_thumbnail


def split_fingerprints(fingerprints: np.ndarray, load_thumbnails: ArrayLoader) -> SplitFingerprints:
    """Partition `fingerprints`, and attach thumbnails from `load_thumbnails` to those that need one."""
    needs_thumbnail = select_for_thumbnails(_create_image_set(fingerprints, load_thumbnails))
    thumbnails = load_thumbnails(np.flatnonzero(needs_thumbnail))
    return SplitFingerprints(
        fingerprints[~needs_thumbnail], attach_thumbnails(fingerprints[needs_thumbnail], thumbnails)
    )


def _create_image_set(fingerprints: np.ndarray, load_thumbnails: ArrayLoader) -> ImageSet:
    return ImageSet(len(fingerprints), fingerprints["signature"].__getitem__, load_thumbnails)


@dataclass(frozen=True)
class TrainingImageIndex:
    """The fingerprints of the images that a model was trained on.

    The arrays may be memory-mapped, so they are never concatenated. Formats 1 and 2 stored no thumbnails, and
    adaptations of format 1 stored no perceptual hashes.
    """

    content_hashes: tuple[np.ndarray, ...] = ()
    signatures: tuple[np.ndarray, ...] = ()  # perceptual hashes of the images that have no thumbnail
    thumbnail_fingerprints: tuple[np.ndarray, ...] = ()

    @classmethod
    def from_fingerprints(cls, *arrays: np.ndarray) -> "TrainingImageIndex":
        """Index `arrays`, each of FINGERPRINT_DTYPE or THUMBNAIL_FINGERPRINT_DTYPE."""
        return cls(
            tuple(records["content"] for records in arrays),
            tuple(records["signature"] for records in arrays if records.dtype == FINGERPRINT_DTYPE),
            tuple(records for records in arrays if records.dtype == THUMBNAIL_FINGERPRINT_DTYPE),
        )

    def __add__(self, other: "TrainingImageIndex") -> "TrainingImageIndex":
        return TrainingImageIndex(
            self.content_hashes + other.content_hashes,
            self.signatures + other.signatures,
            self.thumbnail_fingerprints + other.thumbnail_fingerprints,
        )

    def contains(self, fingerprints: np.ndarray, load_thumbnails: ArrayLoader) -> np.ndarray:
        """Return a mask of the `fingerprints` whose image is a training image or a near duplicate of one.

        `load_thumbnails` takes indices into `fingerprints`. It is called only for images that resemble a training one.
        """
        is_contained = np.zeros(len(fingerprints), bool)
        for content_hashes in self.content_hashes:
            for hash_chunk in split_into_chunks(content_hashes, CONTENT_HASH_CHUNK_SIZE):
                is_contained |= np.isin(fingerprints["content"], hash_chunk)
        if self.signatures and len(fingerprints):
            duplicate_index = NearDuplicateIndex(fingerprints["signature"])
            for perceptual_hashes in self.signatures:
                is_contained |= duplicate_index.has_duplicate_in(perceptual_hashes)
        eval_images = _create_image_set(fingerprints, load_thumbnails)
        for records in self.thumbnail_fingerprints:
            training_images = _create_image_set(records, records["thumbnail"].__getitem__)
            is_contained[find_near_duplicates(training_images, eval_images)[:, 1]] = True
        return is_contained


def embed_with_fingerprints(
    embedder: Embedder, items: Iterable[Item], open_image: Callable[[Item], Image.Image]
) -> Iterator[tuple[Item, Fingerprint | None, Tensor]]:
    """Yield each of `items` with its image's fingerprint and embedding. An unreadable image's fingerprint is None."""
    for item, fingerprint, embedding in embedder.iterate_embeddings(items, open_image, compute_fingerprint):
        yield item, None if isinstance(fingerprint, UnreadableImageError) else fingerprint, embedding


def make_thumbnail_loader(
    iterate_items: Callable[[], Iterable[Item]], open_image: Callable[[Item], Image.Image], item_indices: Iterable[int]
) -> ArrayLoader:
    """Return a loader that reads the items again, so that no image stays in memory. Image N is `item_indices[N]`."""
    item_index_array = np.fromiter(item_indices, np.int64)

    def load_thumbnails(indices: np.ndarray) -> np.ndarray:
        requested = set(item_index_array[indices].tolist())
        items = (item for item_index, item in enumerate(iterate_items()) if item_index in requested)
        try:
            return make_thumbnails(items, open_image)
        except UnreadableImageError as error:
            raise UserError(f"An image became unreadable while it was scored ({error}). Repeat the command.") from error

    return load_thumbnails
