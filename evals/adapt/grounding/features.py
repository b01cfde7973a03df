"""The frozen features that the grounding head reads. Each distinct image and text is encoded once."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.bank.transforms import crop_and_resize, preprocess_crops
from loopclip.evals.adapt.grounding.annotations import Phrase
from loopclip.evals.adapt.grounding.data import get_square_view, open_image
from loopclip.evals.embedder import Embedder
from loopclip.models.towers import VisionTower
from loopclip.models.transformer import forward_attention
from loopclip.runtime.console import Progress
from loopclip.runtime.parallel import get_default_worker_count, iterate_batches, map_with_prefetch

RELATIVE_LAYER_DEPTHS = (2 / 3, 11 / 12)  # of the hidden states that the head reads, as fractions of the tower's depth


class FeatureBatch(NamedTuple):
    patches: Tensor  # [images, patches, channels], from `compute_patch_features`
    image_indices: Tensor  # [phrases]: indices into `patches`
    texts: Tensor  # [phrases, embed_dim], L2-normalized


def count_feature_channels(tower: VisionTower) -> int:
    return len(RELATIVE_LAYER_DEPTHS) * tower.config.width + tower.head.shape[1]


@torch.no_grad()
def compute_patch_features(tower: VisionTower, images: Tensor) -> Tensor:
    """Return features [B, patches, channels] of `images`: some layers' hidden states, then a patch embedding.

    Each part has a root mean square of 1.
    """
    states = [tower.embed_tokens(images), *tower.forward_intermediates(images)]
    patch_states = [state[:, tower.num_prefix_tokens :] for state in states]
    depth = len(states) - 1
    hidden_states = [patch_states[round(depth * fraction)] for fraction in RELATIVE_LAYER_DEPTHS]
    # As in MaskCLIP, the last attention layer's values match text better than the tower's output patches do.
    # A patch attends only to itself when it is a sequence of length 1.
    inputs = patch_states[-2].flatten(0, 1)[:, None]
    values = forward_attention(inputs, tower.stack.get_layer_weights()[-1], tower.stack.block_config).output - inputs
    embeddings = tower.project_tokens(values).view(*patch_states[-2].shape[:2], -1)
    return torch.cat([F.rms_norm(part, part.shape[-1:]) for part in (*hidden_states, embeddings)], -1)


class FrozenFeatures:
    """The features that `embedder` gives the images and texts of `phrases`.

    Patch features are in a memory-mapped temporary file, because a large data set's do not fit in memory.
    """

    def __init__(self, embedder: Embedder, phrases: Sequence[Phrase]) -> None:
        self.device = embedder.device_context.device
        image_paths = list(dict.fromkeys(phrase.image_path for phrase in phrases))
        texts = list(dict.fromkeys(phrase.text.lower() for phrase in phrases))
        self.path_to_row = {path: row for row, path in enumerate(image_paths)}
        self.text_to_row = {text: row for row, text in enumerate(texts)}
        self.patches = _encode_images(embedder, image_paths)
        self.texts = embedder.embed_texts(texts)

    def load_batch(self, phrases: Sequence[Phrase]) -> FeatureBatch:
        """Return the features of `phrases` on the device, with each distinct image once."""
        image_rows, image_indices = np.unique(
            [self.path_to_row[phrase.image_path] for phrase in phrases], return_inverse=True
        )
        return FeatureBatch(
            torch.from_numpy(self.patches[image_rows]).to(self.device).float(),
            torch.from_numpy(image_indices).to(self.device),
            self.texts[[self.text_to_row[phrase.text.lower()] for phrase in phrases]].to(self.device),
        )


def _encode_images(embedder: Embedder, image_paths: Sequence[Path]) -> np.ndarray:
    """Return the float16 patch features of `image_paths`, each fitted into a padded square."""
    preprocess = embedder.preprocess
    device = embedder.device_context.device
    tower = embedder.model.visual

    def load_crop(path: Path) -> np.ndarray:
        image = open_image(path)
        return crop_and_resize(image, get_square_view(*image.size), preprocess.size, preprocess.interpolation)

    crops = map_with_prefetch(load_crop, image_paths, get_default_worker_count(device.type), embedder.batch_size)
    with tempfile.TemporaryFile() as file, Progress("encoding", len(image_paths), "images") as progress:
        for batch in iterate_batches(progress.track(crops), embedder.batch_size):
            images = preprocess_crops(torch.from_numpy(np.stack(batch)).to(device), None, preprocess)
            features = compute_patch_features(tower, images).half().cpu().numpy()
            file.write(features.tobytes())
        file.flush()
        return np.memmap(file, np.float16, "r", shape=(len(image_paths), *features.shape[1:]))
