"""The tensors of a training batch. Until the step gathers them, `TableRows` may stand for those from the bank."""

from typing import NamedTuple

from torch import Tensor

from loopclip.bank.store.crop_loader import CropBatch, ViewBatch
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.losses.terms import are_terms_capturable
from loopclip.runtime.device import DeviceContext


class CaptionBatch(NamedTuple):
    """One caption for each of C images: those that have any or, in a static batch, all of them."""

    batch_indices: Tensor | None  # [C]: those images' indices in the batch, or None if they are all
    match_mask: Tensor  # [C, C]: image i has a caption identical to caption j
    same_text: Tensor  # [C, C]: captions i and j are identical
    pooled: Tensor | None  # the teacher's embeddings
    tokens: Tensor | None
    is_padding: Tensor | None = None  # [C]: in a static batch, the image has no caption of its own


class TextBatch(NamedTuple):
    """Distinct texts that are paired with no image."""

    tokens: Tensor
    pooled: Tensor  # the teacher's embeddings


class Batch(NamedTuple):
    """B images with their targets. `crop_batch`, `keep_indices` and `layers` hold only this rank's slice."""

    crop_batch: CropBatch | ViewBatch
    keep_indices: Tensor | None  # the tokens that a patch dropout step computes
    pooled: Tensor  # the teacher's embeddings
    same_image: Tensor  # [B, B]: images i and j have the same content
    layers: Tensor | None  # the teacher's intermediate features
    consensus: Tensor | None
    captions: CaptionBatch | None
    texts: TextBatch | None = None


def has_static_batches(run_config: RunConfig, device_context: DeviceContext) -> bool:
    """Return whether captions and texts are padded to the same shapes in every batch, as a CUDA graph needs."""
    return device_context.device.type != "cpu" and are_terms_capturable(run_config.loss)
