"""The images behind an index: the student embeds those that it holds, and a sample of them are the image queries."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from loopclip.bank.images import UnreadableImageError, decode_image, read_image_bytes
from loopclip.bank.sources.records import Record
from loopclip.evals.compare.index_file import IndexFile
from loopclip.evals.compare.key_matching import match_keys
from loopclip.evals.compare.search import StudentItems
from loopclip.evals.contamination import (
    FINGERPRINT_DTYPE,
    TrainingImageIndex,
    compute_fingerprint,
    make_thumbnail_loader,
)
from loopclip.evals.embedder import Embedder
from loopclip.evals.neighbor_overlap import sample_indices
from loopclip.evals.report import encode_thumbnail
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.parallel import iterate_batches
from loopclip.runtime.splits import MIN_EVAL_IMAGES

MAX_IMAGE_QUERIES = 1000
MAX_QUERY_CANDIDATES = 20_000  # if the student trained on all but a 5% hold-out, that leaves MAX_IMAGE_QUERIES
KEY_BATCH_SIZE = 8192

IndexedRecord = tuple[int, Record]


class ImageQueries(NamedTuple):
    image_indices: np.ndarray  # sorted
    student: Tensor


class Catalog:
    """The records that `iterate_records` yields in a fixed order, matched to the rows of `index`."""

    def __init__(self, iterate_records: Callable[[], Iterator[Record]], index: IndexFile) -> None:
        self.iterate_records = iterate_records
        key_chunks = []
        column_chunks: dict[str, list[pa.Array]] = {name: [] for name in index.key_columns}
        keys_and_columns = ((record.key, record.columns) for record in iterate_records())  # no image stays in memory
        for batch in iterate_batches(keys_and_columns, KEY_BATCH_SIZE):
            key_chunks.append(pa.array([key for key, _ in batch], pa.string()))
            for name, chunks in column_chunks.items():
                chunks.append(pa.array([columns.get(name) for _, columns in batch]).cast(pa.string()))
        self.keys = pa.chunked_array(key_chunks, pa.string())
        columns = {name: pa.chunked_array(chunks, pa.string()) for name, chunks in column_chunks.items()}
        shared_columns = {name: values for name, values in columns.items() if values.null_count < len(values)}
        self.rows, self.key_column = match_keys(index, self.keys, shared_columns)
        self.indexed_rows = np.sort(self.rows[self.rows >= 0])

    def embed_items(
        self, student: Embedder, items: StudentItems, training_images: TrainingImageIndex, has_teacher: bool
    ) -> ImageQueries:
        """Write `student`'s embeddings of the indexed images to `items`, and return the image queries.

        Queries exclude `training_images` if enough others remain. One outside the index needs `has_teacher`.
        """
        is_selected = self.rows >= 0
        is_candidate = np.zeros_like(is_selected)
        is_candidate[sample_indices(np.flatnonzero(is_selected), MAX_QUERY_CANDIDATES).numpy()] = True
        if has_teacher:
            is_candidate[sample_indices(np.flatnonzero(~is_selected), MAX_IMAGE_QUERIES).numpy()] = True
        is_selected |= is_candidate
        records = (item for item in enumerate(self.iterate_records()) if is_selected[item[0]])
        candidates = []
        unreadable_count = 0
        with Progress("embedding", int(is_selected.sum()), "images") as progress:
            results = student.iterate_embeddings(records, _open_image, compute_fingerprint)
            for (image_index, _), fingerprint, embedding in progress.track(results):
                if isinstance(fingerprint, UnreadableImageError):
                    unreadable_count += 1
                    continue
                if not embedding.isfinite().all():
                    raise UserError(f"The model's embedding of {self.keys[image_index].as_py()!r} is not finite.")
                if self.rows[image_index] >= 0:
                    items.write_embedding(self.rows[image_index], embedding)
                if is_candidate[image_index]:
                    candidates.append((image_index, fingerprint, embedding.clone()))  # a view would retain its batch
        if not candidates:
            raise UserError(f"None of the {unreadable_count:,} images can be read.")
        if unreadable_count:
            log_info(f"Left out {unreadable_count:,} unreadable images.")

        image_indices, fingerprints, embeddings = zip(*candidates, strict=True)
        load_thumbnails = make_thumbnail_loader(lambda: enumerate(self.iterate_records()), _open_image, image_indices)
        is_eligible = ~training_images.contains(np.array(list(fingerprints), FINGERPRINT_DTYPE), load_thumbnails)
        if is_eligible.sum() < MIN_EVAL_IMAGES and not is_eligible.all():
            log_info("The student trained on nearly all of these images, which inflates the recall of image queries.")
            is_eligible[:] = True
        elif not is_eligible.all():
            log_info(f"Left {(~is_eligible).sum():,} images out of the queries, since the student trained on them.")
        selected = sample_indices(np.flatnonzero(is_eligible), MAX_IMAGE_QUERIES).sort().values
        return ImageQueries(np.array(image_indices)[selected.numpy()], torch.stack(embeddings)[selected])

    def embed_images(self, embedder: Embedder, image_indices: np.ndarray) -> Tensor:
        """Return the embeddings of the readable images at the sorted, nonempty `image_indices`."""
        with Progress("running the teacher", len(image_indices), "images") as progress:
            results = embedder.iterate_embeddings(self._select_records(image_indices), _open_image, lambda _: None)
            return torch.stack([embedding for _, _, embedding in progress.track(results)])

    def encode_thumbnails(self, image_indices: Iterable[int]) -> dict[int, bytes]:
        """Return a JPEG for each readable image at `image_indices`."""
        jpegs = {}
        for item in self._select_records(image_indices):
            with suppress(UnreadableImageError):
                jpegs[item[0]] = encode_thumbnail(_open_image(item))
        return jpegs

    def _select_records(self, image_indices: Iterable[int]) -> Iterator[IndexedRecord]:
        selected = set(map(int, image_indices))
        records = islice(enumerate(self.iterate_records()), max(selected, default=-1) + 1)
        return (item for item in records if item[0] in selected)


def _open_image(item: IndexedRecord) -> Image.Image:
    return decode_image(read_image_bytes(item[1].image))
