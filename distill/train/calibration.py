"""Calibration of a trained image tower, so that its embeddings compete fairly with the teacher's in one index.

Regression shrinks the directions that a student predicts worst, which are those of low variance. Its unit embeddings
are thus concentrated in the teacher's principal directions, and lie nearer to most queries than the teacher's do.
A partial whitening undoes that for image queries, and a shift along the mean text does so for text queries.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.bank.store.manifest import TRAIN
from loopclip.bank.store.reader import BankTexts
from loopclip.distill.runs.aligned_student import fold_into_head
from loopclip.evals.embedder import Embedder
from loopclip.evals.harness import EvalSet
from loopclip.evals.metrics import to_normalized_tensor
from loopclip.evals.mixed_index import compute_mixed_gaps
from loopclip.evals.neighbor_overlap import MAX_GALLERY_SIZE, NeighborOverlap, create_image_overlap, sample_indices
from loopclip.models.towers import AttentionPool, VisionTower

MIN_CALIBRATION_IMAGES = 50  # with fewer, the standard error of a gap is as large as a gap that matters
MAX_CALIBRATION_IMAGES = 1000
MAX_CALIBRATION_TEXTS = 1000
MAX_EXPONENT = 0.3  # full whitening has 0.5
MAX_TEXT_SHIFT = 0.15
EIGENVALUE_FLOOR = 0.1  # relative to the mean eigenvalue; it bounds the gain of directions that no image uses
MAX_OVERLAP_LOSS = 0.01  # of `index_overlap`; whitening stops there even if a gap remains
TEXT_GAP_TOLERANCE = 0.01  # a smaller gap is noise, and needs no shift
BISECTION_STEPS = 7


class CalibrationData(NamedTuple):
    """The teacher's L2-normalized embeddings, on the CPU."""

    images: Tensor  # held out
    content_hashes: Tensor  # of `images`
    training_images: Tensor
    texts: Tensor | None
    overlap: NeighborOverlap  # the results of `images` as queries


class _Trial(NamedTuple):
    image_gap: float
    text_gap: float
    overlap: float

    @property
    def squared_gap(self) -> float:
        return self.image_gap**2 + self.text_gap**2


@torch.no_grad()
def calibrate_tower(tower: VisionTower, embedder: Embedder, holdout: EvalSet) -> None:
    """Fit a calibration on `holdout`, and fold it into the weights of `tower`, which `embedder` runs.

    The student fits its training images better than any others, so they would understate the bias.
    """
    if len(holdout.rows) < MIN_CALIBRATION_IMAGES or tower.config.head_tanh:
        return
    bank = holdout.bank
    indices = sample_indices(np.arange(len(holdout.rows)), MAX_CALIBRATION_IMAGES)
    images = holdout.teacher.images[indices]
    content_hashes = holdout.content_hashes[indices]
    overlap = create_image_overlap(images, content_hashes, bank)
    if overlap is None or tower.head.shape[1] != images.shape[1]:
        return
    training_rows = sample_indices(bank.get_split_rows(TRAIN), MAX_GALLERY_SIZE).numpy()
    training_images = to_normalized_tensor(bank.read_features("pooled", training_rows))
    texts = _sample_text_queries(holdout, BankTexts.from_captions(bank, training_rows[:MAX_CALIBRATION_TEXTS]))
    data = CalibrationData(images, content_hashes, training_images, texts, overlap)
    rows = holdout.rows[indices.numpy()]
    device = tower.head.device
    pool = tower.attention_pool
    if pool is None or not tower.config.identity_head:
        embeddings = embedder.embed_images(bank, rows)
        fold_into_head(tower, fit_calibration(data, lambda matrix: embeddings @ matrix).to(device))
        return

    pooled_batches = []
    with pool.norm.register_forward_pre_hook(lambda _, inputs: pooled_batches.append(inputs[0])):
        embedder.embed_images(bank, rows)
    pooled = torch.cat(pooled_batches)

    def embed_with_folded_pool(matrix: Tensor) -> Tensor:
        matrix = matrix.to(device)
        return fold_into_attention_pool(pool, matrix, pooled).add_mlp(pooled @ matrix).cpu()

    matrix = fit_calibration(data, embed_with_folded_pool).to(device)
    pool.load_state_dict(fold_into_attention_pool(pool, matrix, pooled).state_dict())


def _sample_text_queries(holdout: EvalSet, training_captions: BankTexts) -> Tensor | None:
    """Return texts that describe an image of `holdout`, and as many that describe none. A real query may be either."""
    matching = holdout.teacher.classes if holdout.teacher.captions is None else holdout.teacher.captions
    if matching is None:
        return None
    matching = matching[sample_indices(np.arange(len(matching)), MAX_CALIBRATION_TEXTS)]
    return torch.cat([matching, to_normalized_tensor(training_captions.sample(len(matching), 0).read_features())])


def fit_calibration(data: CalibrationData, embed_images: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the [D, D] matrix that minimizes a student's mean gaps in an index mixed with `data.images`.

    `embed_images` returns the student's embeddings of those images under a matrix. They are also the image queries,
    since a deployed student embeds those. The result is the identity if no other matrix narrows the gaps.
    """
    build_matrix = _create_matrix_builder(data)

    @cache
    def measure_trial(exponent: float, text_shift: float) -> _Trial:
        student = F.normalize(embed_images(build_matrix(exponent, text_shift)), dim=1)
        image_gaps = compute_mixed_gaps(student, data.images, student, (data.content_hashes, data.content_hashes))
        text_gap = 0.0 if data.texts is None else compute_mixed_gaps(data.texts, data.images, student).mean().item()
        return _Trial(image_gaps.mean().item(), text_gap, data.overlap.compute_overlap(student).mean().item())

    min_overlap = measure_trial(0, 0).overlap - MAX_OVERLAP_LOSS

    def fit_exponent(text_shift: float) -> float:
        def is_too_small(exponent: float) -> bool:
            trial = measure_trial(exponent, text_shift)
            return trial.image_gap > 0 and trial.overlap >= min_overlap

        return _bisect(is_too_small, 0, MAX_EXPONENT)

    exponent = fit_exponent(0)
    candidates = [(exponent, 0.0)]
    if abs(measure_trial(exponent, 0).text_gap) > TEXT_GAP_TOLERANCE:
        shift = _bisect(lambda shift: measure_trial(exponent, shift).text_gap < 0, -MAX_TEXT_SHIFT, MAX_TEXT_SHIFT)
        candidates.append((fit_exponent(shift), shift))
    # Bisection assumes that the gaps are monotonic, which they are not if the teacher's mean image is near zero.
    candidates = [(0, 0), *(candidate for candidate in candidates if measure_trial(*candidate).overlap >= min_overlap)]
    return build_matrix(*min(candidates, key=lambda candidate: measure_trial(*candidate).squared_gap))


def _create_matrix_builder(data: CalibrationData) -> Callable[[float, float], Tensor]:
    """Return a function from a whitening exponent and a text shift to a calibration matrix.

    Each matrix commutes with centering, as `fold_into_attention_pool` requires.
    """
    embed_dim = data.images.shape[1]
    identity = torch.eye(embed_dim)
    centering = identity - 1 / embed_dim
    images = data.training_images @ centering
    moments = images.T @ images / len(images) + 1 / embed_dim**2  # the centered-out direction gets a mean eigenvalue
    eigenvalues, eigenvectors = torch.linalg.eigh(moments)
    # The largest belongs to the mean image. A smaller gain for it would move every embedding towards the texts.
    eigenvalues = eigenvalues.clamp(0, eigenvalues[-2].item()) / eigenvalues.mean() + EIGENVALUE_FLOOR
    image_direction = F.normalize(images.mean(0), dim=0)
    text_mean = torch.zeros(embed_dim) if data.texts is None else data.texts.mean(0) @ centering
    text_direction = F.normalize(text_mean - (text_mean @ image_direction) * image_direction, dim=0)

    def build_matrix(exponent: float, text_shift: float) -> Tensor:
        whitening = identity + (eigenvectors * (eigenvalues**-exponent - 1)) @ eigenvectors.T
        # Every embedding has a similar component along the mean image, so this is a shift that needs no bias.
        return whitening @ (identity + text_shift * image_direction.outer(text_direction))

    return build_matrix


def _bisect(is_too_small: Callable[[float], bool], low: float, high: float) -> float:
    """Return the largest value found between `low` and `high` for which `is_too_small` holds, or else `low`."""
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (middle, high) if is_too_small(middle) else (low, middle)
    return low


@torch.no_grad()
def fold_into_attention_pool(pool: AttentionPool, matrix: Tensor, pooled: Tensor) -> AttentionPool:
    """Return a copy of `pool` whose output is multiplied by `matrix`, for a tower whose head must stay the identity.

    The MLP's first layer undoes `matrix`. That is approximate, since the norm before it now divides by another standard
    deviation: the ratio of the two is taken as constant, at its mean over the norm's earlier inputs `pooled` [N, W].
    """
    pool = deepcopy(pool)
    deviation_ratio = ((pooled @ matrix).std(1) / pooled.std(1)).mean()
    pool.up_bias.add_(pool.up_weight @ pool.norm.bias)
    pool.up_weight.copy_(deviation_ratio * (pool.up_weight * pool.norm.weight) @ matrix.inverse().T)
    pool.norm.reset_parameters()
    for weight, bias in ((pool.out_weight, pool.out_bias), (pool.down_weight, pool.down_bias)):
        weight.copy_(matrix.T @ weight)
        bias.copy_(bias @ matrix)
    return pool
