"""Grounding accuracy, and its two baselines. Boxes are corners, in fractions of the padded square."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torchvision.ops import box_iou

from loopclip.evals.adapt.grounding.annotations import Phrase
from loopclip.evals.adapt.grounding.data import get_true_corners
from loopclip.runtime.seeding import derive_seed

IOU_THRESHOLD = 0.5
# Sample sizes in the search for the best constant box.
MAX_CANDIDATE_BOXES = 2000
MAX_TARGET_BOXES = 10_000


def compute_paired_iou(first_corners: Tensor, second_corners: Tensor) -> Tensor:
    """Return the IoU [...] of corresponding boxes in two broadcastable tensors [..., 4]."""
    intersection_starts = torch.maximum(first_corners[..., :2], second_corners[..., :2])
    intersection_ends = torch.minimum(first_corners[..., 2:], second_corners[..., 2:])
    intersection = (intersection_ends - intersection_starts).clamp(min=0).prod(-1)
    area_sum = sum((corners[..., 2:] - corners[..., :2]).prod(-1) for corners in (first_corners, second_corners))
    return intersection / (area_sum - intersection).clamp(min=1e-12)


def compute_box_accuracy(predicted_corners: Tensor, true_corners: Tensor) -> float:
    """Return the fraction of `predicted_corners` whose IoU with `true_corners` is at least IOU_THRESHOLD."""
    return (compute_paired_iou(predicted_corners, true_corners) >= IOU_THRESHOLD).double().mean().item()


def find_best_constant_box(corners: Tensor) -> Tensor:
    """Return the box, among a sample of `corners`, with the highest accuracy as a constant prediction."""
    candidates = corners[:: len(corners) // MAX_CANDIDATE_BOXES + 1]
    targets = corners[:: len(corners) // MAX_TARGET_BOXES + 1]
    return candidates[(box_iou(candidates, targets) >= IOU_THRESHOLD).sum(1).argmax()]


def score_with_baselines(
    predict_corners: Callable[[Sequence[Phrase]], Tensor],
    test_phrases: Sequence[Phrase],
    training_phrases: Sequence[Phrase],
    seed: int,
) -> dict[str, float]:
    """Return the accuracy of `predict_corners` on `test_phrases`, and that of two baselines.

    One gives the same model shuffled texts. The other always predicts the best box for `training_phrases`.
    """
    texts = [phrase.text for phrase in test_phrases]
    shuffled_texts = random.Random(derive_seed(seed, "shuffle")).sample(texts, len(texts))
    shuffled_phrases = [phrase._replace(text=text) for phrase, text in zip(test_phrases, shuffled_texts, strict=True)]
    predictions = {
        "box_accuracy": predict_corners(test_phrases),
        "shuffled_phrases": predict_corners(shuffled_phrases),
        "constant_box": find_best_constant_box(get_true_corners(training_phrases)),
    }
    true_corners = get_true_corners(test_phrases)
    return {metric: compute_box_accuracy(corners, true_corners) for metric, corners in predictions.items()}
