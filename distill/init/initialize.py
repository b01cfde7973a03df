"""Computing a student's initial weights, which do not depend on its training budget."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopclip.bank.store.reader import Bank, BankTexts
from loopclip.bank.teachers.loading import load_bank_teacher
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.init.convolutional import STEM_IMAGE_COUNT, init_convolution_like
from loopclip.distill.init.least_squares import fit_head
from loopclip.distill.init.pruning import copy_tower, inherit_vision_tower, prune_text_tower
from loopclip.distill.student import Student
from loopclip.evals.embedder import Embedder
from loopclip.evals.metrics import to_normalized_tensor
from loopclip.models.towers import TextTower, Tokenizer, VisionTower, trim_to_longest_text
from loopclip.runtime.console import log_info
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.seeding import derive_seed, sample_rows

CALIBRATION_TOKEN_COUNT = 24_000
MAX_CALIBRATION_IMAGES = 256
CALIBRATION_TEXT_COUNT = 384
TRIAL_IMAGE_COUNT = 32  # on which resampled position embeddings are compared
HEAD_SAMPLE_COUNT = 1024
WHITENING_IMAGE_COUNT = 64
WHITENING_TEXT_COUNT = 256
CAPTION_PROBE_ROW_COUNT = 10_000  # the most rows whose captions are read


@torch.no_grad()
def initialize_student(
    run_config: RunConfig,
    bank: Bank,
    rows: np.ndarray,
    tokenizer: Tokenizer | None,
    device_context: DeviceContext,
    texts: BankTexts | None = None,
    previous: Student | None = None,
) -> dict[str, Tensor]:
    """Return the initial state dict of the student of `run_config`, calibrated on the training `rows` of `bank`.

    `texts` are the run's unpaired training texts. `previous` is the student of the previous stage or of
    --inherit-from. Its towers replace the teacher's as the source of weights, and are modified in place.
    """
    config = run_config.shape
    device = device_context.device
    dtype = device_context.full_range_dtype
    student = Student(config, derive_seed(run_config.seed, "student")).set_device_and_dtype(device, dtype)
    embedder = Embedder(student, config.vision.preprocess, device_context, tokenizer)

    vision_source = previous.visual if previous and not config.frozen_vision else None
    text_source = previous.text if previous else None
    if previous:
        student.logit_scale.copy_(previous.logit_scale)
    needs_vision = config.vision.inherited and not vision_source
    needs_text = config.text and config.text.inherited and not text_source
    if needs_vision or needs_text:
        teacher = load_bank_teacher(bank)
        vision_source = teacher.convert_tower("image") if needs_vision else vision_source
        text_source = teacher.convert_tower("text") if needs_text else text_source

    if config.frozen_vision:
        if vision_source:  # the caller supplies a frozen tower that is not the teacher's
            copy_tower(student.visual, vision_source)
    elif vision_source and config.vision.inherited:
        _initialize_vision(embedder, vision_source.set_device_and_dtype(device, dtype), run_config, bank, rows)
    elif run_config.settings.prime:
        stem_rows = sample_rows(rows, STEM_IMAGE_COUNT, derive_seed(run_config.seed, "prime"))
        init_convolution_like(student.visual, _load_images(embedder, bank, stem_rows))

    if student.text and previous and previous.text and previous.text.config == config.text:
        student.text.load_state_dict(previous.text.state_dict())
    elif student.text:
        _initialize_text(embedder, text_source, run_config, bank, rows, texts)

    if run_config.settings.fit_head and not config.frozen_vision and not config.vision.identity_head:
        head_rows = sample_rows(rows, HEAD_SAMPLE_COUNT, derive_seed(run_config.seed, "head"))
        log_info(f"Fitting the head on {len(head_rows):,} images.")
        batches = embedder.iterate_image_batches(bank, head_rows)
        fit_head(student.visual, batches, bank.read_features("pooled", head_rows))
    return {name: tensor.cpu() for name, tensor in student.state_dict().items()}


def _initialize_vision(
    embedder: Embedder, source: VisionTower, run_config: RunConfig, bank: Bank, rows: np.ndarray
) -> None:
    """Initialize the image tower of `embedder`'s student from `source`, on a calibration sample of `rows`."""
    tower = embedder.model.visual
    if copy_tower(tower, source):
        return
    image_count = min(math.ceil(CALIBRATION_TOKEN_COUNT / tower.config.tokens), MAX_CALIBRATION_IMAGES)
    sampled_rows = sample_rows(rows, image_count, derive_seed(run_config.seed, "shrink"))
    log_info(f"Initializing the image tower on {len(sampled_rows):,} images.")
    images = _load_images(embedder, bank, sampled_rows)
    source_images = images
    if tower.config.patch_size != source.config.patch_size:
        preprocess = bank.teacher.preprocess.with_size(tower.config.patches_per_side * source.config.patch_size)
        source_images = _load_images(replace(embedder, preprocess=preprocess), bank, sampled_rows)
    embeddings = to_normalized_tensor(bank.read_features("pooled", sampled_rows))
    resample_position_embeddings(source, source_images, embeddings)
    source_preprocess = bank.teacher.preprocess.with_size(source_images.shape[-1])
    source.config = source.config.model_copy(update={"preprocess": source_preprocess})
    inherit_vision_tower(tower, source, images, source_images)


def _initialize_text(
    embedder: Embedder,
    source: TextTower | None,
    run_config: RunConfig,
    bank: Bank,
    rows: np.ndarray,
    texts: BankTexts | None,
) -> None:
    """Initialize the text tower of `embedder`'s student from `source`, if it inherits, and fit its head."""
    tower = embedder.model.text
    tokenizer = embedder.tokenizer
    device = embedder.device_context.device
    dtype = embedder.device_context.full_range_dtype
    if source and tower.config.inherited and not copy_tower(tower, source.set_device_and_dtype(device, dtype)):
        assert tokenizer is not None
        seed = derive_seed(run_config.seed, "shrink")
        strings = _collect_texts(run_config, bank, rows, texts).sample(CALIBRATION_TEXT_COUNT, seed).read_strings()
        log_info(f"Pruning the teacher's text tower on {len(strings):,} texts.")
        prune_text_tower(tower, source, tower.trim_tokens(tokenizer(strings)).to(device))
    if run_config.settings.fit_head and texts:
        assert tokenizer is not None
        seed = derive_seed(run_config.seed, "head")
        sample = _collect_texts(run_config, bank, rows, texts).sample(HEAD_SAMPLE_COUNT, seed)
        log_info(f"Fitting the text head on {len(sample):,} texts.")
        token_batches = tokenizer(sample.read_strings()).split(embedder.batch_size)
        fit_head(tower, (tower.trim_tokens(tokens).to(device) for tokens in token_batches), sample.read_features())


@torch.no_grad()
def resample_position_embeddings(teacher: VisionTower, images: Tensor, embeddings: Tensor) -> None:
    """Adapt `teacher` in place to the size of `images`, so that its tokens match a student's one to one.

    Of several resampling methods, this takes the one that best reproduces the full-size `embeddings` of `images`.
    """
    images = images[:TRIAL_IMAGE_COUNT]
    mean = embeddings.mean(0)
    centered_targets = embeddings[:TRIAL_IMAGE_COUNT] - mean
    old_config = teacher.config
    old_positions = teacher.positions.cpu()
    teacher.config = old_config.with_image_size(images.shape[-1])
    if teacher.config.patches_per_side == old_config.patches_per_side:
        return

    def measure_agreement(positions: nn.Parameter) -> float:
        teacher.positions = positions
        return F.cosine_similarity(F.normalize(teacher(images)[0].cpu()) - mean, centered_targets).mean().item()

    old_grid = old_positions[old_config.prefix :].T.unflatten(1, (old_config.patches_per_side, -1))
    candidates = (
        nn.Parameter(torch.cat([old_positions[: old_config.prefix], grid.flatten(1).T]).to(images.device))
        for grid in _iterate_resampled_grids(old_grid, teacher.config.patches_per_side)
    )
    teacher.positions = max(candidates, key=measure_agreement)


def _iterate_resampled_grids(grid: Tensor, side: int) -> Iterator[Tensor]:
    """Yield `grid` [W, old side, old side] resampled to [W, side, side] by each method.

    Bicubic interpolation is the usual one, but SigLIP fails with position embeddings that it was not trained on.
    """
    for mode in ("bicubic", "nearest-exact"):
        yield F.interpolate(grid[None], side, mode=mode)[0]
    old_side = grid.shape[1]
    if side < old_side:
        outer_indices = [*range(side // 2), *range(old_side - side + side // 2, old_side)]
        yield grid[:, outer_indices][:, :, outer_indices]


def sample_whitening_inputs(
    run_config: RunConfig,
    bank: Bank,
    rows: np.ndarray,
    tokenizer: Tokenizer | None,
    device_context: DeviceContext,
    texts: BankTexts | None,
) -> dict[str, Tensor]:
    """Sample inputs from `rows` and `texts` for each tower that the optimizer preconditions, by attribute name."""
    samples: dict[str, Tensor] = {}
    if run_config.settings.optimiser != "whitened":
        return samples
    config = run_config.shape
    seed = derive_seed(run_config.seed, "whitening")
    if config.vision.inherited and not config.frozen_vision:
        embedder = Embedder(None, config.vision.preprocess, device_context)
        samples["visual"] = _load_images(embedder, bank, sample_rows(rows, WHITENING_IMAGE_COUNT, seed))
    if config.text and config.text.inherited and tokenizer:
        strings = _collect_texts(run_config, bank, rows, texts).sample(WHITENING_TEXT_COUNT, seed).read_strings()
        samples["text"] = trim_to_longest_text(tokenizer(strings), config.text).to(device_context.device)
    return samples


def _collect_texts(run_config: RunConfig, bank: Bank, rows: np.ndarray, texts: BankTexts | None) -> BankTexts:
    """Return the captions of a sample of `rows`, followed by the unpaired `texts`."""
    row_count = 0 if run_config.shape.frozen_vision else CAPTION_PROBE_ROW_COUNT
    captions = BankTexts.from_captions(bank, sample_rows(rows, row_count, 0))
    return captions + texts if texts else captions


def _load_images(embedder: Embedder, bank: Bank, rows: np.ndarray) -> Tensor:
    return torch.cat(list(embedder.iterate_image_batches(bank, rows)))
