"""Nearest-neighbor overlap: the fraction of the teacher's search results that another model retrieves.

It needs no labels. Images are searched in a gallery of the teacher's embeddings, and texts among a set's images.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopclip.bank.store.manifest import TRAIN
from loopclip.bank.store.reader import Bank, BankTexts
from loopclip.bank.teachers.encoder import TeacherEncoder
from loopclip.bank.teachers.loading import load_bank_teacher
from loopclip.evals.metrics import to_normalized_tensor
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.seeding import derive_seed, sample_rows

NEIGHBOR_COUNT = 10
ITEMS_PER_NEIGHBOR = 10  # a smaller gallery gets fewer neighbors, so that chance overlap is about 0.1 at most
MAX_GALLERY_SIZE = 10_000
MAX_TEXT_QUERIES = 2000
SIMILARITY_CHUNK_SIZE = 2**22
TIE_TOLERANCE = 1e-6  # a matrix product can round equal rows differently


class NeighborOverlap:
    """The nearest `gallery` items to each of the teacher's `queries`, for comparison with another model's.

    `ids` holds the ids of the queries and of the gallery items. A query never retrieves an item with its own id.
    """

    def __init__(self, queries: Tensor, gallery: Tensor, ids: tuple[Tensor, Tensor] | None = None) -> None:
        self.gallery = gallery
        self.ids = ids
        self.query_count = len(queries)
        self.neighbor_count = min(max(len(gallery) // ITEMS_PER_NEIGHBOR, 1), NEIGHBOR_COUNT)
        # The extra candidates count as neighbors if they tie with the last neighbor, as duplicates of one image do.
        top_candidates = [
            similarities.topk(2 * self.neighbor_count)
            for _, similarities in self._iterate_similarities(queries, gallery, torch.arange(len(queries)))
        ]
        cosines = torch.cat([candidates.values for candidates in top_candidates])
        threshold = cosines[:, self.neighbor_count - 1, None] - 2 * TIE_TOLERANCE
        self.candidate_indices = torch.cat([candidates.indices for candidates in top_candidates])
        self.is_neighbor = (cosines >= threshold) & cosines.isfinite()

    def compute_overlap(
        self, queries: Tensor, gallery: Tensor | None = None, query_indices: Tensor | None = None
    ) -> Tensor:
        """Return, for each of `queries`, the fraction of the teacher's neighbors that it retrieves from `gallery`.

        `gallery` defaults to the teacher's. `query_indices` identifies `queries` if they are a subset of the teacher's.
        Items that tie for the last ranks get equal fractional credit, so a collapsed model scores exactly chance.
        """
        if gallery is None:
            gallery = self.gallery
        if query_indices is None:
            query_indices = torch.arange(self.query_count)
        overlaps = []
        for chunk_indices, similarities in self._iterate_similarities(queries, gallery, query_indices):
            threshold = similarities.topk(self.neighbor_count).values[:, -1:]
            is_above = similarities > threshold + TIE_TOLERANCE
            is_tied = (similarities >= threshold - TIE_TOLERANCE) & ~is_above
            candidate_indices = self.candidate_indices[chunk_indices]
            is_neighbor = self.is_neighbor[chunk_indices]
            hit_count = (is_above.gather(1, candidate_indices) & is_neighbor).sum(1).double()
            tied_hit_count = (is_tied.gather(1, candidate_indices) & is_neighbor).sum(1).double()
            tie_credit = tied_hit_count * (self.neighbor_count - is_above.sum(1)) / is_tied.sum(1)
            overlaps.append((hit_count + tie_credit) / self.neighbor_count)
        return torch.cat(overlaps)

    def _iterate_similarities(
        self, queries: Tensor, gallery: Tensor, query_indices: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield chunks of `query_indices` with their similarities to `gallery`, which are -inf for equal ids."""
        chunk_size = max(1, SIMILARITY_CHUNK_SIZE // len(gallery))
        for chunk_indices, chunk in zip(query_indices.split(chunk_size), queries.split(chunk_size), strict=True):
            similarities = chunk @ gallery.T
            if self.ids:
                query_ids, gallery_ids = self.ids
                similarities.masked_fill_(query_ids[chunk_indices, None] == gallery_ids, -torch.inf)
            yield chunk_indices, similarities


class Queries(NamedTuple):
    """A user's search texts, with the teacher's embeddings of them."""

    texts: Sequence[str]
    teacher: Tensor

    @classmethod
    def from_texts(cls, texts: BankTexts) -> "Queries":
        """Read `texts` and their embeddings from their bank."""
        return cls(texts.read_strings(), to_normalized_tensor(texts.read_features()))

    @classmethod
    def from_strings(cls, texts: Sequence[str], bank: Bank, device_context: DeviceContext) -> "Queries":
        """Embed the distinct `texts` with the teacher of `bank`."""
        unique_texts = list(dict.fromkeys(texts))
        encoder = TeacherEncoder(load_bank_teacher(bank), bank.teacher, device_context)
        return cls(unique_texts, to_normalized_tensor(encoder.encode_texts(unique_texts)))


def sample_indices(indices: np.ndarray, max_count: int) -> Tensor:
    """Sample at most `max_count` of `indices`. The seed is fixed, so that the scores of all runs are comparable."""
    return torch.from_numpy(sample_rows(indices, max_count, derive_seed(0, "searches")))


def select_gallery_indices(image_count: int) -> Tensor:
    """Return the indices of the images that form the gallery of a set of `image_count` images."""
    return sample_indices(np.arange(image_count), MAX_GALLERY_SIZE)


def create_image_overlap(images: Tensor, content_hashes: Tensor, gallery_bank: Bank) -> NeighborOverlap | None:
    """Create the image-to-image search for the teacher's embeddings `images`. Returns None if too few are distinct.

    Training images of `gallery_bank` fill the gallery, as in deployment. In a small hold-out alone, most images would
    be neighbors.
    """
    gallery_indices = select_gallery_indices(len(images))
    gallery = images[gallery_indices]
    gallery_ids = content_hashes[gallery_indices]
    training_rows = sample_indices(gallery_bank.get_split_rows(TRAIN), MAX_GALLERY_SIZE - len(gallery)).numpy()
    if len(training_rows):
        gallery = torch.cat([gallery, to_normalized_tensor(gallery_bank.read_features("pooled", training_rows))])
        gallery_ids = torch.cat([gallery_ids, torch.from_numpy(gallery_bank.read_content_hashes(training_rows))])
    return NeighborOverlap(images, gallery, (content_hashes, gallery_ids)) if len(gallery_ids.unique()) > 2 else None
