"""Training of HiVG, and prediction with it.

Training follows Hi-LoRA: a warm-up phase with frozen adapters, then phases that adapt successively more vision blocks.
"""

import math
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from loopclip.evals.adapt.grounding.annotations import Phrase
from loopclip.evals.adapt.grounding.data import GroundingBatch, get_true_corners, make_batch
from loopclip.evals.adapt.grounding.metrics import compute_box_accuracy
from loopclip.evals.adapt.grounding.model import (
    Grounder,
    GrounderConfig,
    GrounderOutput,
    compute_hivg_loss,
    to_corners,
)
from loopclip.evals.adapt.lora import Adapters, LoraConfig
from loopclip.evals.embedder import Embedder
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.parallel import get_default_worker_count, iterate_batches, map_with_prefetch
from loopclip.runtime.seeding import derive_seed

LORA_CONFIG = LoraConfig(rank=32, scale=16 / 32, dropout=0.1, adapt_output_projection=True)
WEIGHT_DECAY = 1e-4
# One value for the warm-up and for each later phase.
PHASE_EPOCHS = (60, 20, 20, 20)
FLICKR_PHASE_EPOCHS = (30, 5, 5, 5)
PHASE_LR_FACTORS = (1, 0.4, 0.2, 0.1)
PHASE_BATCH_SIZES = (640, 480, 480, 320)

BatchSpec = tuple[Sequence[Phrase], random.Random | None]  # the phrases, and the generator that augments them


class GroundingConfig(GrounderConfig):
    epochs: float | None = Field(None, gt=0, le=1e4)  # over all phases
    batch_size: int | None = Field(None, ge=1, le=65536)
    micro_batch: int = Field(64, ge=1, le=65536)
    lr: float = Field(2.5e-4, gt=0, le=1e30)
    augment: bool = True
    flickr: bool = False
    box_format: Literal["xyxy", "xywh"] | None = None


def get_published_settings(dataset_name: str) -> dict[str, object]:
    """Return the settings that HiVG varies by data set, inferred from `dataset_name`."""
    name = dataset_name.lower()
    if re.search("refcocog|gref", name):
        text_layers = "all"
    elif re.search(r"\+|referit|refclef", name):
        text_layers = "two"
    else:
        text_layers = "last"
    return {"text_layers": text_layers, "flickr": bool(re.search("flickr|entities", name))}


def count_adapted_blocks(block_count: int) -> list[int]:
    """Return how many of `block_count` distinct vision blocks are adapted in each phase."""
    if block_count == 12:
        return [0, 5, 8, 12]
    group_count = min(block_count, 3)
    return [math.ceil(block_count * phase / group_count) for phase in range(group_count + 1)]


def parse_vision_block_index(weight_name: str) -> int | None:
    """Return the index of the vision block that owns `weight_name`, or None for any other weight."""
    match = re.search(r"^visual\..*blocks\.(\d+)\.", weight_name)
    return int(match[1]) if match else None


@dataclass
class GroundingPredictor:
    """Runs `grounder` on phrases, with the preprocessing, tokenizer and device of `embedder`."""

    embedder: Embedder
    grounder: Grounder

    def load_batches(self, batch_count: int, get_batch_spec: Callable[[int], BatchSpec]) -> Iterator[GroundingBatch]:
        """Yield `batch_count` batches on the device. `get_batch_spec` gives the contents of each, by index."""

        def load_batch(batch_index: int) -> GroundingBatch:
            phrases, rng = get_batch_spec(batch_index)
            return make_batch(self.embedder, phrases, self.grounder.grid_size, self.grounder.backbone.trim_tokens, rng)

        device = self.embedder.device_context.device
        worker_count = get_default_worker_count(device.type)
        for batch in map_with_prefetch(load_batch, range(batch_count), worker_count, worker_count):
            yield GroundingBatch(*(tensor.to(device) for tensor in batch))

    def forward(self, batch: GroundingBatch) -> GrounderOutput:
        with self.embedder.device_context.autocast():
            return self.grounder(batch.images, batch.patch_padding_mask, batch.tokens)

    @torch.no_grad()
    def predict_corners(self, phrases: Sequence[Phrase]) -> Tensor:
        """Return the predicted box for each of `phrases`, as corners in fractions of the padded square."""
        self.grounder.eval()
        phrase_chunks = list(iterate_batches(phrases, self.embedder.batch_size))
        batches = self.load_batches(len(phrase_chunks), lambda index: (phrase_chunks[index], None))
        return to_corners(torch.cat([self.forward(batch).boxes.cpu() for batch in batches]))


class GroundingTrainer(nn.Module):
    """Trains the grounder of `predictor` and the `adapters` on `splits`. Its state dict is the checkpoint."""

    def __init__(
        self,
        predictor: GroundingPredictor,
        adapters: Adapters,
        splits: Mapping[str, list[Phrase]],
        config: GroundingConfig,
        seed: int,
    ) -> None:
        super().__init__()
        self.predictor = predictor
        self.adapters = adapters
        self.training_phrases = splits["train"]
        self.validation_phrases = splits["val"]
        self.config = config
        self.seed = seed
        self.grounder = predictor.grounder
        self.adapter_modules = nn.ModuleList(adapters.values())
        self.best_score = nn.Buffer(torch.tensor(-1.0))

        block_count = len({parse_vision_block_index(name) for name in adapters} - {None})
        self.adapted_block_counts = count_adapted_blocks(block_count)
        phase_epochs = (FLICKR_PHASE_EPOCHS if config.flickr else PHASE_EPOCHS)[: len(self.adapted_block_counts)]
        total_epochs = config.epochs or sum(phase_epochs)
        phrase_count = len(self.training_phrases)
        self.batch_sizes = [min(config.batch_size or size, phrase_count) for size in PHASE_BATCH_SIZES]
        self.step_counts = [
            math.ceil(epochs * total_epochs / sum(phase_epochs) * (phrase_count // batch_size))
            for epochs, batch_size in zip(phase_epochs, self.batch_sizes, strict=False)
        ]

    def run_phase(self, phase: int) -> None:
        """Train `phase` from the current weights, then restore the weights with the best validation accuracy so far."""
        torch.manual_seed(derive_seed(self.seed, "phase", phase))
        for name, adapter in self.adapters.items():
            block_index = parse_vision_block_index(name)
            is_in_phase = block_index is None or block_index < self.adapted_block_counts[phase]
            adapter.requires_grad_(phase > 0 and is_in_phase)
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        lr = self.config.lr * PHASE_LR_FACTORS[phase]
        optimizer = torch.optim.AdamW(parameters, lr, weight_decay=WEIGHT_DECAY, fused=True)
        step_count = self.step_counts[phase]
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
        steps_per_epoch = len(self.training_phrases) // self.batch_sizes[phase]
        micro_batch_count = math.ceil(self.batch_sizes[phase] / self.config.micro_batch)
        micro_batches = self._load_micro_batches(phase, steps_per_epoch, micro_batch_count)
        best_state = self._clone_state()

        with Progress(f"phase {phase + 1} of {len(self.step_counts)}", step_count, "steps") as progress:
            for step in progress.track(range(1, step_count + 1)):
                self.train()
                for _ in range(micro_batch_count):
                    (self._compute_loss(next(micro_batches)) / micro_batch_count).backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                if step % steps_per_epoch == 0 or step == step_count:
                    self.eval()
                    corners = self.predictor.predict_corners(self.validation_phrases)
                    accuracy = compute_box_accuracy(corners, get_true_corners(self.validation_phrases))
                    if accuracy > self.best_score:
                        self.best_score.fill_(accuracy)
                        best_state = self._clone_state()
        self.load_state_dict(best_state)
        log_info(f"The best validation accuracy so far is {self.best_score:.4f}.")

    def _load_micro_batches(self, phase: int, steps_per_epoch: int, micro_batch_count: int) -> Iterator[GroundingBatch]:
        """Return the micro-batches of `phase` in order, `micro_batch_count` for each step."""
        batch_size = self.batch_sizes[phase]

        @lru_cache(2)
        def get_permutation(epoch: int) -> np.ndarray:
            rng = np.random.default_rng(derive_seed(self.seed, "order", phase, epoch))
            return rng.permutation(len(self.training_phrases))

        def get_batch_spec(index: int) -> BatchSpec:
            step, micro_batch_index = divmod(index, micro_batch_count)
            epoch, batch_index = divmod(step, steps_per_epoch)
            batch_indices = get_permutation(epoch)[batch_index * batch_size :][:batch_size]
            phrase_indices = batch_indices[micro_batch_index::micro_batch_count]
            rng = random.Random(derive_seed(self.seed, "augment", phase, index)) if self.config.augment else None
            return [self.training_phrases[phrase_index] for phrase_index in phrase_indices], rng

        return self.predictor.load_batches(self.step_counts[phase] * micro_batch_count, get_batch_spec)

    def _compute_loss(self, batch: GroundingBatch) -> Tensor:
        matches = (batch.tokens[:, None] == batch.tokens).all(-1)
        return compute_hivg_loss(self.predictor.forward(batch), batch.corners, matches, batch.images.shape[-1])

    def _clone_state(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.state_dict().items()}
