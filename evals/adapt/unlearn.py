"""Unlearning by a margin loss on the forgotten classes, while other classes' images keep their embeddings.

The config and the inputs are also those of DIET, in `diet.py`.
"""

from collections.abc import Sequence
from itertools import cycle
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from loopclip.bank.transforms import preprocess_crops, resize_and_center_crop
from loopclip.evals.adapt.labeled_data import LabeledData, Shot
from loopclip.evals.adapt.lora import Adapters, LoraConfig
from loopclip.evals.embedder import Embedder
from loopclip.runtime.config import FrozenConfig
from loopclip.runtime.console import Progress
from loopclip.runtime.parallel import iterate_batches

LORA_CONFIG = LoraConfig(rank=4, scale=4**-0.5, dropout=0, adapt_text_tower=False, last_block_only=True)
REFERENCE_LR = 1e-2  # for a tower of REFERENCE_WIDTH
REFERENCE_STEP_COUNT = 30
REFERENCE_WIDTH = 768
COSINE_MARGIN = 0.05
RETENTION_WEIGHT = 1
RETAINED_IMAGE_COUNT = 256
RETAINED_BATCH_SIZE = 16


class UnlearningConfig(FrozenConfig):
    # Formats 1 and 2 had only DIET. Its config omits this field, so that their adaptations keep their hash.
    method: Literal["margin", "diet"] = Field("margin", exclude_if=lambda method: method == "diet")
    forget: tuple[str, ...] = ()
    shots: int = Field(16, ge=1, le=10**6)
    steps: int = Field(REFERENCE_STEP_COUNT, ge=0, le=10**9)
    lr: float | None = Field(None, gt=0, le=1e30)  # None: derived from the tower's width


class UnlearningInputs(NamedTuple):
    images: Tensor  # of the classes to forget, preprocessed
    labels: Tensor
    classes: Tensor  # the unnormalized text embeddings of all classes
    is_retained: Tensor  # a bool for each class


def choose_step_count(width: int | None) -> int:
    """Return the default steps for a tower of `width`. A narrow one needs more to restore the other classes."""
    return max(REFERENCE_STEP_COUNT * REFERENCE_WIDTH // (width or REFERENCE_WIDTH), REFERENCE_STEP_COUNT)


def load_inputs(embedder: Embedder, data: LabeledData, shots: Sequence[Shot]) -> UnlearningInputs:
    """Return the tensors for forgetting the classes of `shots`, on the device of `embedder`."""
    assert embedder.tokenizer is not None
    device = embedder.device_context.device
    labels = torch.tensor([shot.label for shot in shots], device=device)
    prompt_tokens = embedder.tokenizer(data.format_prompts(data.select_template())).to(device)
    with torch.no_grad():
        classes = embedder.model.encode_text(prompt_tokens).float()
    is_retained = ~torch.isin(torch.arange(len(classes), device=device), labels)
    return UnlearningInputs(_load_images(embedder, shots), labels, classes, is_retained)


def _load_images(embedder: Embedder, shots: Sequence[Shot]) -> Tensor:
    crops = np.stack([resize_and_center_crop(shot.load_image(), embedder.preprocess) for shot in shots])
    return preprocess_crops(torch.from_numpy(crops).to(embedder.device_context.device), None, embedder.preprocess)


def compute_margin_loss(cosines: Tensor, labels: Tensor, is_retained: Tensor) -> Tensor:
    """Return a hinge loss on image-to-class `cosines` [B, K].

    It is zero once each image's own class, in `labels`, is COSINE_MARGIN below the mean of the retained classes.
    """
    own_cosines = cosines[F.one_hot(labels, cosines.shape[1]).bool()]
    return F.relu(own_cosines - cosines[:, is_retained].mean(1) + COSINE_MARGIN).mean()


def train_adapters(
    embedder: Embedder,
    adapters: Adapters,
    inputs: UnlearningInputs,
    retained_shots: Sequence[Shot],
    config: UnlearningConfig,
) -> None:
    """Train the `adapters` of `embedder` to forget the classes of `inputs` and to leave `retained_shots` unchanged."""

    def embed_images(images: Tensor) -> Tensor:
        with embedder.device_context.autocast():
            return F.normalize(embedder.model.encode_image(images).float(), dim=1)

    retained_images = [_load_images(embedder, batch) for batch in iterate_batches(retained_shots, RETAINED_BATCH_SIZE)]
    with torch.no_grad():  # new adapters are the identity
        retained_batches = cycle([(images, embed_images(images)) for images in retained_images[: config.steps]])
    classes = F.normalize(inputs.classes, dim=1)
    # Under Adam, an adapter's output grows as lr² × width, so a narrower tower needs a higher rate.
    width = next(iter(adapters.values())).down.shape[-1]
    lr = config.lr or REFERENCE_LR * (REFERENCE_WIDTH / width) ** 0.5
    optimizer = torch.optim.AdamW(adapters.parameters(), lr, weight_decay=0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.steps)
    with Progress("unlearning", config.steps, "steps") as progress:
        for _ in progress.track(range(config.steps)):
            margin_loss = compute_margin_loss(
                embed_images(inputs.images) @ classes.T, inputs.labels, inputs.is_retained
            )
            images, initial_embeddings = next(retained_batches)
            retention_loss = 1 - (embed_images(images) * initial_embeddings).sum(1).mean()
            (margin_loss + RETENTION_WEIGHT * retention_loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
