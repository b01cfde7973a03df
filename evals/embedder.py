"""Batched embedding of images and texts by any model with open_clip's interface."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from loopclip.bank.images import UnreadableImageError
from loopclip.bank.store.crop_loader import CropBatch
from loopclip.bank.store.reader import Bank, split_into_chunks
from loopclip.bank.transforms import preprocess_crops, resize_and_center_crop
from loopclip.evals.center_crops import load_center_crops
from loopclip.evals.metrics import to_normalized_tensor
from loopclip.models.config import PreprocessConfig
from loopclip.models.towers import Tokenizer
from loopclip.runtime.console import Progress
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.parallel import Item, get_default_worker_count, iterate_batches, map_with_prefetch

CPU_BATCH_SIZE = 32
ACCELERATOR_BATCH_SIZE = 256
DECODE_CHUNK_SIZE = 8  # images, so that all threads work on one batch
TEXT_BATCH_MULTIPLIER = 8  # a text batch is this many times the size of an image batch

Metadata = TypeVar("Metadata")


def get_default_batch_size(device_context: DeviceContext) -> int:
    return CPU_BATCH_SIZE if device_context.device.type == "cpu" else ACCELERATOR_BATCH_SIZE


@dataclass
class Embedder:
    """Wraps a model with open_clip's `encode_image` and `encode_text`. Embeddings are L2-normalized, on the CPU.

    If `tokenizer` is None, the model is scored with the teacher's text embeddings.
    """

    model: Any
    preprocess: PreprocessConfig
    device_context: DeviceContext
    tokenizer: Tokenizer | None = None

    @property
    def batch_size(self) -> int:
        return get_default_batch_size(self.device_context)

    def iterate_image_batches(self, bank: Bank, rows: np.ndarray) -> Iterator[Tensor]:
        """Yield view 0 of `rows` in `bank` as preprocessed batches on the model's device."""
        device = self.device_context.device
        size = self.preprocess.size
        chunks_per_batch = self.batch_size // DECODE_CHUNK_SIZE
        chunks = map_with_prefetch(
            lambda chunk: load_center_crops(bank, chunk, size),
            split_into_chunks(rows, DECODE_CHUNK_SIZE),
            get_default_worker_count(device.type),
            prefetch_count=2 * chunks_per_batch,
        )
        for batch_chunks in iterate_batches(chunks, chunks_per_batch):
            crops = torch.from_numpy(np.concatenate(batch_chunks))
            yield CropBatch(crops, None).to_model_input(self.preprocess, device)

    def embed_images(self, bank: Bank, rows: np.ndarray, progress: Progress | None = None) -> Tensor:
        """Embed view 0 of `rows` in `bank`, advancing `progress` by one for each image."""
        embeddings = []
        for images in self.iterate_image_batches(bank, rows):
            embeddings.append(self._encode_normalized(self.model.encode_image, images))
            if progress:
                progress.advance(len(images))
        return torch.cat(embeddings)

    def iterate_embeddings(
        self,
        items: Iterable[Item],
        open_image: Callable[[Item], Image.Image],
        note: Callable[[Image.Image], Metadata],
    ) -> Iterator[tuple[Item, Metadata | UnreadableImageError, Tensor]]:
        """Yield each of `items` with the metadata that `note` computes from its image, and the image's embedding.

        If `open_image` fails, the error replaces the metadata and the embedding is meaningless.
        """

        def load_item(item: Item) -> tuple[Item, Metadata | UnreadableImageError, np.ndarray]:
            try:
                image = open_image(item)
            except UnreadableImageError as error:
                return item, error, np.zeros((self.preprocess.size, self.preprocess.size, 3), np.uint8)
            return item, note(image), resize_and_center_crop(image, self.preprocess)

        worker_count = get_default_worker_count(self.device_context.device.type)
        loaded_items = map_with_prefetch(load_item, items, worker_count, self.batch_size)
        for batch in iterate_batches(loaded_items, self.batch_size):
            batch_items, metadata, crops = zip(*batch, strict=True)
            yield from zip(batch_items, metadata, self.embed_crops(np.stack(crops)), strict=True)

    def embed_crops(self, crops: np.ndarray | Tensor) -> Tensor:
        """Embed the uint8 `crops` [B, S, S, 3] as one batch."""
        images = preprocess_crops(torch.as_tensor(crops).to(self.device_context.device), None, self.preprocess)
        return self._encode_normalized(self.model.encode_image, images)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Embed `texts`, encoding each distinct text once."""
        assert self.tokenizer is not None
        unique_texts = sorted(set(texts), key=lambda text: (len(text), text))  # similar lengths share a batch
        token_batches = self.tokenizer(unique_texts).split(self.batch_size * TEXT_BATCH_MULTIPLIER)
        device = self.device_context.device
        embeddings = [self._encode_normalized(self.model.encode_text, tokens.to(device)) for tokens in token_batches]
        text_to_index = {text: index for index, text in enumerate(unique_texts)}
        return torch.cat(embeddings)[[text_to_index[text] for text in texts]]

    def embed_classes(self, prompts: Sequence[Sequence[str]]) -> Tensor:
        """Return the normalized mean embedding of each class's `prompts`."""
        embeddings = self.embed_texts([prompt for class_prompts in prompts for prompt in class_prompts])
        by_class = embeddings.split([len(class_prompts) for class_prompts in prompts])
        return F.normalize(torch.stack([class_embeddings.mean(0) for class_embeddings in by_class]), dim=1)

    @torch.no_grad()
    def _encode_normalized(self, encode: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        with self.device_context.autocast():
            return F.normalize(encode(inputs).float(), dim=1).cpu()


class TextOnlyEmbedder(Embedder):
    """An embedder whose image tower is the teacher's, so that its image embeddings are read from the bank."""

    def embed_images(self, bank: Bank, rows: np.ndarray, progress: Progress | None = None) -> Tensor:
        return to_normalized_tensor(bank.read_features("pooled", rows))
