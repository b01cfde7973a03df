"""CLIP-LoRA: few-shot classification by adapting attention in both towers."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from loopclip.bank.store.manifest import AugmentationConfig
from loopclip.bank.transforms import crop_and_resize, preprocess_crops, sample_augmentation
from loopclip.evals.adapt.labeled_data import LabeledData, Shot
from loopclip.evals.adapt.lora import Adapters, LoraConfig
from loopclip.evals.embedder import Embedder
from loopclip.runtime.config import FrozenConfig
from loopclip.runtime.console import Progress
from loopclip.runtime.parallel import get_default_worker_count, map_with_prefetch
from loopclip.runtime.seeding import derive_seed

LORA_CONFIG = LoraConfig(rank=2, scale=2**-0.5, dropout=0.25)
STEPS_PER_SHOT = 500
LOGIT_SCALE = 100
FINAL_LR = 1e-6


class FewShotConfig(FrozenConfig):
    shots: int = Field(16, ge=1, le=10**6)
    steps: int | None = Field(None, ge=0, le=10**9)
    batch_size: int = Field(32, ge=1, le=65536)
    lr: float = Field(2e-4, gt=0, le=1e30)

    @property
    def total_steps(self) -> int:
        return STEPS_PER_SHOT * self.shots if self.steps is None else self.steps


def train_adapters(
    embedder: Embedder, adapters: Adapters, data: LabeledData, shots: list[Shot], config: FewShotConfig, seed: int
) -> None:
    """Train the `adapters` of `embedder` to classify augmented crops of `shots` among the classes of `data`."""
    assert embedder.tokenizer is not None
    preprocess = embedder.preprocess
    device = embedder.device_context.device
    prompt_tokens = embedder.tokenizer(data.format_prompts(data.select_template())).to(device)
    augmentation_config = AugmentationConfig(seed=seed, min_area=0.08, colour_chance=0)
    steps_per_epoch = math.ceil(len(shots) / config.batch_size)

    def load_crop(shot: Shot, epoch: int) -> np.ndarray:
        image = shot.load_image()
        augmentation = sample_augmentation(image, shot.content_hash, epoch + 1, preprocess, augmentation_config)
        return crop_and_resize(image, augmentation, preprocess.size, "bicubic")

    def load_batch(step: int) -> tuple[Tensor, Tensor]:
        epoch, batch_index = divmod(step, steps_per_epoch)
        permutation = np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(len(shots))
        batch = [shots[index] for index in permutation[batch_index * config.batch_size :][: config.batch_size]]
        crops = np.stack([load_crop(shot, epoch) for shot in batch])
        return torch.from_numpy(crops), torch.tensor([shot.label for shot in batch])

    optimizer = torch.optim.AdamW(adapters.parameters(), config.lr, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.total_steps, FINAL_LR)
    worker_count = get_default_worker_count(device.type)
    with Progress("adapting", config.total_steps, "steps") as progress:
        batches = map_with_prefetch(load_batch, range(config.total_steps), worker_count, worker_count)
        for crops, labels in progress.track(batches):
            with embedder.device_context.autocast():
                images = embedder.model.encode_image(preprocess_crops(crops.to(device), None, preprocess))
                classes = embedder.model.encode_text(prompt_tokens)
            logits = LOGIT_SCALE * F.normalize(images.float(), dim=1) @ F.normalize(classes.float(), dim=1).T
            F.cross_entropy(logits, labels.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
