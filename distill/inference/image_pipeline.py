"""Decoding and embedding a stream of images as stage one does: workers pack chunks, and the device crops them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loopclip.bank.images import UnreadableImageError, compute_content_hash, decode_image, read_image_bytes
from loopclip.bank.packed_images import ImagePacker, PackedImages, ViewRenderer
from loopclip.bank.sources import Record
from loopclip.bank.sources.prefetch import Download, download_images
from loopclip.bank.transforms import get_center_crop_params
from loopclip.bank.write.source_diff import StoredImages
from loopclip.bank.write.workers import SHARED_BYTES, get_chunk_size
from loopclip.distill.inference.embedding_log import compute_checksum
from loopclip.evals.embedder import Embedder
from loopclip.models.config import PreprocessConfig
from loopclip.runtime.device import DeviceContext, handle_out_of_memory
from loopclip.runtime.errors import UserError
from loopclip.runtime.parallel import get_default_worker_count, iterate_batches, map_with_prefetch, prefetch_in_thread
from loopclip.runtime.worker_pool import ForkWorkerPool, set_current_input, should_fork_workers

PREFETCH_BATCH_COUNT = 2


class ImageResult(NamedTuple):
    """The outcome for one image. It has neither an `embedding` nor an `error` while it waits for the model."""

    key: str
    checksum: int = 0  # of the bytes that were decoded
    error: UnreadableImageError | None = None
    embedding: np.ndarray | None = None  # float32 [D], L2-normalized
    is_from_bank: bool = False


class DecodedChunk(NamedTuple):
    results: list[ImageResult]
    images: PackedImages  # of the results that wait for the model

    def copy_for_upload(self, device_context: DeviceContext) -> "DecodedChunk":
        """Return a copy that outlives its worker's shared memory."""
        results = [
            result if result.embedding is None else result._replace(embedding=result.embedding.copy())
            for result in self.results
        ]
        return DecodedChunk(results, self.images.copy_for_upload(device_context))


@dataclass(frozen=True)
class ImageDecoder:
    """The state of a decoding worker. An image that is among `stored_images` gets its bank's embedding."""

    preprocess: PreprocessConfig
    device_context: DeviceContext
    stored_images: StoredImages | None = None

    def decode_chunk(self, downloads: list[Download]) -> DecodedChunk:
        packer = ImagePacker(self.preprocess, range(1), self.device_context)
        results = []
        for record, download_error in downloads:
            try:
                if download_error:
                    raise download_error
                results.append(self._decode_record(record, packer))
            except UnreadableImageError as error:
                results.append(ImageResult(record.key, error=error))
        return DecodedChunk(results, packer.pack_images())

    def _decode_record(self, record: Record, packer: ImagePacker) -> ImageResult:
        set_current_input(str(record.image) if isinstance(record.image, Path) else record.key)
        data = read_image_bytes(record.image)
        result = ImageResult(record.key, compute_checksum(data))
        image = None
        if self.stored_images:
            bank = self.stored_images.bank
            hashed_image, is_reduced = bank.decode_for_hash(data)
            rows = self.stored_images.content_index.find_indices(compute_content_hash(hashed_image))
            if len(rows):
                embedding = bank.read_features("pooled", rows[-1:])[0].astype(np.float32)
                return result._replace(embedding=embedding / np.linalg.norm(embedding), is_from_bank=True)
            image = None if is_reduced else hashed_image
        image = image or decode_image(data)
        packer.add_image(image, np.array([get_center_crop_params(*image.size, self.preprocess)], np.float32))
        return result


@contextmanager
def start_image_pipeline(
    records: Iterable[Record], decoder: ImageDecoder, get_embedder: Callable[[], Embedder], batch_size: int
) -> Iterator[Iterator[list[ImageResult]]]:
    """Yield an iterator over the results of `records`, in order and in batches of at most `batch_size`.

    `get_embedder` is called only for a batch that needs the model. Enter this before other threads start, because a
    forked worker would inherit the locks that they hold.
    """
    device_context = decoder.device_context
    worker_count = get_default_worker_count(device_context.device.type)
    chunk_size = get_chunk_size(batch_size)
    messages = iterate_batches(download_images(records), chunk_size)
    with ExitStack() as stack:
        if should_fork_workers(device_context):
            pool = stack.enter_context(closing(ForkWorkerPool(decoder, worker_count, SHARED_BYTES)))
            chunks = pool.map(ImageDecoder.decode_chunk, messages)
        else:
            chunks = map_with_prefetch(decoder.decode_chunk, messages, worker_count, worker_count)
        batches = iterate_batches((chunk.copy_for_upload(device_context) for chunk in chunks), batch_size // chunk_size)
        batches = stack.enter_context(closing(prefetch_in_thread(batches, PREFETCH_BATCH_COUNT)))
        stack.enter_context(handle_out_of_memory("Free it, or give `embed` a smaller --batch-size."))
        yield (_embed_batch(batch, get_embedder) for batch in batches)


def _embed_batch(chunks: list[DecodedChunk], get_embedder: Callable[[], Embedder]) -> list[ImageResult]:
    results = [result for chunk in chunks for result in chunk.results]
    pending_indices = [index for index, result in enumerate(results) if result.embedding is None and not result.error]
    if not pending_indices:
        return results
    embedder = get_embedder()
    renderer = ViewRenderer([chunk.images for chunk in chunks], embedder.preprocess, embedder.device_context)
    crops, _ = renderer.render_view(0)
    embeddings = embedder.embed_crops(crops).numpy()
    if not np.isfinite(embeddings).all():
        raise UserError("The model gave an embedding that is not finite. Try --precision fp32.")
    for image_index, embedding in zip(renderer.get_image_indices(0).tolist(), embeddings, strict=True):
        index = pending_indices[image_index]
        results[index] = results[index]._replace(embedding=embedding)
    return results
