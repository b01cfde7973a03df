"""Training of the grounding head on frozen features, and prediction with it."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from loopclip.evals.adapt.grounding.annotations import Phrase
from loopclip.evals.adapt.grounding.data import get_true_corners
from loopclip.evals.adapt.grounding.features import FrozenFeatures, count_feature_channels
from loopclip.evals.adapt.grounding.head import GroundingHead, compute_head_loss
from loopclip.models.towers import VisionTower
from loopclip.runtime.config import FrozenConfig
from loopclip.runtime.console import Progress
from loopclip.runtime.parallel import iterate_batches
from loopclip.runtime.seeding import derive_seed

DEFAULT_EPOCHS = 4
MIN_DEFAULT_STEPS = 500  # a small data set needs more epochs
WEIGHT_DECAY = 0.1
WARMUP_FRACTION = 0.05
PREDICTION_BATCH_SIZE = 128


class HeadConfig(FrozenConfig):
    method: Literal["head"] = "head"
    width: int = Field(64, ge=64, le=4096, multiple_of=64)
    layers: int = Field(2, ge=1, le=48)
    epochs: float | None = Field(None, gt=0, le=1e4)
    batch_size: int = Field(128, ge=1, le=65536)
    lr: float = Field(3e-3, gt=0, le=1e30)
    box_format: Literal["xyxy", "xywh"] | None = None

    def count_steps(self, phrase_count: int) -> int:
        """Return the number of training steps for `phrase_count` training phrases."""
        steps_per_epoch = math.ceil(phrase_count / self.batch_size)
        if self.epochs is None:
            return max(DEFAULT_EPOCHS * steps_per_epoch, MIN_DEFAULT_STEPS)
        return math.ceil(self.epochs * steps_per_epoch)


def create_head(tower: VisionTower, config: HeadConfig) -> GroundingHead:
    """Build a randomly initialized head for the features of `tower`, on its device."""
    grid_size = math.isqrt(tower.config.tokens - tower.num_prefix_tokens)
    head = GroundingHead(grid_size, count_feature_channels(tower), tower.head.shape[1], config.width, config.layers)
    return head.to(tower.head.device)


def train_head(
    head: GroundingHead, features: FrozenFeatures, phrases: Sequence[Phrase], config: HeadConfig, seed: int
) -> None:
    """Train `head` on `phrases`, with a linear warm-up and decay of the learning rate."""
    step_count = config.count_steps(len(phrases))
    optimizer = torch.optim.AdamW(head.parameters(), config.lr, weight_decay=WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (WARMUP_FRACTION * step_count), 1 - step / step_count)
    )
    head.train()
    with Progress("training", step_count, "steps") as progress:
        for batch in progress.track(islice(_iterate_training_batches(phrases, config.batch_size, seed), step_count)):
            compute_head_loss(head(features.load_batch(batch)), get_true_corners(batch).to(features.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()


def _iterate_training_batches(phrases: Sequence[Phrase], batch_size: int, seed: int) -> Iterator[list[Phrase]]:
    """Yield batches of `phrases` indefinitely. An image's phrases are consecutive, so that a batch has few images."""
    path_to_phrases = defaultdict(list)
    for phrase in phrases:
        path_to_phrases[phrase.image_path].append(phrase)
    groups = list(path_to_phrases.values())
    for epoch in count():
        random.Random(derive_seed(seed, "order", epoch)).shuffle(groups)
        yield from iterate_batches((phrase for group in groups for phrase in group), batch_size)


@torch.no_grad()
def predict_corners(head: GroundingHead, features: FrozenFeatures, phrases: Sequence[Phrase]) -> Tensor:
    """Return the predicted box for each of `phrases`, as corners in fractions of the padded square."""
    head.eval()
    batches = iterate_batches(phrases, PREDICTION_BATCH_SIZE)
    return torch.cat([head(features.load_batch(batch)).select_best_corners().cpu() for batch in batches])
