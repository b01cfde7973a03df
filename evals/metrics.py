"""Metrics on embeddings: standard errors, agreement with a teacher, ranking metrics and the contrastive loss.

Embeddings are L2-normalized rows unless a docstring says otherwise.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.ledgers.schema import RECALL_K_VALUES
from loopclip.runtime.linalg import solve_orthogonal_procrustes

# The accuracy or overlap of a single item is one hit or miss, not a rate, so it is reported as null.
MIN_SCORED_COUNT = 2
SIMILARITY_CHUNK_SIZE = 2**24  # entries of a similarity matrix held in memory

MaskFunction = Callable[[slice], Tensor]  # maps a slice of the queries to a bool [queries, gallery]


class MetricWithError(NamedTuple):
    """A metric's value and standard error. Either is None if it cannot be computed."""

    value: float | None = None
    error: float | None = None


MetricsWithErrors = dict[str, MetricWithError]


def estimate_mean(values: Tensor | None) -> MetricWithError:
    """Return the mean of `values` with its standard error."""
    if values is None:
        return MetricWithError()
    error = values.double().std().item() / math.sqrt(len(values)) if len(values) > 1 else None
    return MetricWithError(values.double().mean().item(), error)


def estimate_proportions(proportions: Mapping[str, float | None], image_count: int) -> MetricsWithErrors:
    """Add a binomial standard error over `image_count` trials to each of `proportions` that is not None.

    The captions of one image are correlated, so they count as one trial.
    """
    return {
        name: MetricWithError(value, math.sqrt(value * (1 - value) / (image_count - 1)) if image_count > 1 else None)
        for name, value in proportions.items()
        if value is not None
    }


def to_normalized_tensor(features: np.ndarray) -> Tensor:
    """Convert a bank's float16 `features` to L2-normalized float32 rows."""
    return F.normalize(torch.from_numpy(features).float(), dim=1)


def make_constant_baseline(embeddings: Tensor) -> Tensor:
    """Replace each of `embeddings` by their normalized mean: the constant output with the highest agreement."""
    return F.normalize(embeddings.mean(0), dim=0).expand_as(embeddings)


def compute_cosine_agreement(student: Tensor, teacher: Tensor, center: Tensor | float = 0.0) -> Tensor | None:
    """Return the row-wise cosine of `student` and `teacher` after subtracting `center`, or None if shapes differ."""
    return F.cosine_similarity(student - center, teacher - center) if student.shape == teacher.shape else None


def compute_effective_rank(embeddings: Tensor) -> float | None:
    """Return exp(entropy) of the normalized singular values of the centered `embeddings`, or None if all are equal."""
    if (embeddings - embeddings[0]).abs().max() < 1e-9:
        return None
    singular_values = torch.linalg.svdvals(embeddings.double() - embeddings.double().mean(0))
    return torch.special.entr(singular_values / singular_values.sum()).sum().exp().item()


def fit_rotation(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the orthogonal [Ds, Dt] matrix that best maps `student` onto `teacher` (Procrustes alignment)."""
    cross_covariance = student.double().T @ teacher.double()
    # With fewer pairs than dimensions, some directions are undetermined. This maps them to themselves, where rounding
    # errors would map them arbitrarily.
    cross_covariance += 1e-9 * torch.eye(*cross_covariance.shape)
    return torch.from_numpy(solve_orthogonal_procrustes(cross_covariance.numpy())).float()


def compute_linear_cka(first: Tensor, second: Tensor) -> float | None:
    """Return the linear CKA, from 0 to 1, of the unnormalized features `first` and `second`.

    It is invariant to scale and rotation, and the two widths may differ.
    """
    first = first.double() - first.double().mean(0)
    second = second.double() - second.double().mean(0)
    scale = (first.T @ first).norm() * (second.T @ second).norm()
    return ((first.T @ second).norm() ** 2 / scale).item() if scale > 0 else None


def compute_ranks(
    queries: Tensor, gallery: Tensor, get_matches: MaskFunction, get_excluded: MaskFunction | None = None
) -> Tensor:
    """Count, for each of `queries`, the non-matching `gallery` items that score at least as high as its best match.

    `get_matches` masks the correct items, and `get_excluded` those that a query may not retrieve. Ties and NaN count
    against the model, or else one that maps everything to a single point would be perfect.
    """
    ranks = []
    chunk_size = max(1, SIMILARITY_CHUNK_SIZE // len(gallery))
    for start in range(0, len(queries), chunk_size):
        chunk = slice(start, start + chunk_size)
        similarities = queries[chunk] @ gallery.T
        is_match = get_matches(chunk)
        if get_excluded:
            similarities.masked_fill_(get_excluded(chunk), -torch.inf)
        best_match_similarity = similarities.masked_fill(~is_match, -torch.inf).amax(1, keepdim=True)
        ranks.append((~(similarities < best_match_similarity) & ~is_match).sum(1))
    return torch.cat(ranks)


def compute_zero_shot_accuracy(images: Tensor, classes: Tensor, labels: Tensor) -> dict[str, float | None]:
    """Return the top-1 and top-5 accuracy of `images` against the class embeddings `classes`, given `labels`."""
    class_indices = torch.arange(len(classes))
    embedding_ids = classes.unique(dim=0, return_inverse=True)[1]

    def get_later_duplicates(chunk: slice) -> Tensor:
        # Two of ImageNet's class names occur twice. As with argmax, the first class of such a pair wins the tie.
        return (embedding_ids[labels[chunk], None] == embedding_ids) & (labels[chunk, None] < class_indices)

    ranks = compute_ranks(images, classes, _make_equality_mask(labels, class_indices), get_later_duplicates)
    return {
        "zero_shot": _compute_hit_rate(ranks, 1),
        "zero_shot_top5": _compute_hit_rate(ranks, 5) if len(classes) >= 5 else None,
    }


def compute_knn_accuracy(images: Tensor, labels: Tensor, content_hashes: Tensor) -> float:
    """Return the fraction of `images` whose nearest neighbor has their label. Equal `content_hashes` are excluded."""
    get_duplicates = _make_equality_mask(content_hashes, content_hashes)
    return _compute_hit_rate(compute_ranks(images, images, _make_equality_mask(labels, labels), get_duplicates), 1)


def compute_retrieval_recall(
    images: Tensor, texts: Tensor, caption_to_image: Tensor, content_hashes: Tensor, caption_hashes: Tensor
) -> dict[str, float]:
    """Return recall at k from `images` to `texts` and back.

    Text t describes image `caption_to_image[t]`. Images with equal `content_hashes` count as one item, and so do texts
    with equal `caption_hashes`.
    """
    image_ids = content_hashes.unique(return_inverse=True)[1]
    text_ids = caption_hashes.unique(return_inverse=True)[1]
    paired_image_ids = image_ids[caption_to_image]
    ranks_by_direction = {
        "i2t": compute_ranks(images, texts, _make_pair_mask(image_ids, text_ids, paired_image_ids, text_ids)),
        "t2i": compute_ranks(texts, images, _make_pair_mask(text_ids, image_ids, text_ids, paired_image_ids)),
    }
    return {
        f"{direction}_r{k}": _compute_hit_rate(ranks, k)
        for direction, ranks in ranks_by_direction.items()
        for k in RECALL_K_VALUES
    }


def _make_equality_mask(query_ids: Tensor, gallery_ids: Tensor) -> MaskFunction:
    return lambda chunk: query_ids[chunk, None] == gallery_ids


def _make_pair_mask(
    query_ids: Tensor, gallery_ids: Tensor, paired_query_ids: Tensor, paired_gallery_ids: Tensor
) -> MaskFunction:
    """Match a query and an item if their ids occur at one index of `paired_query_ids` and `paired_gallery_ids`."""

    def get_matches(chunk: slice) -> Tensor:
        unique_ids, inverse_indices = query_ids[chunk].unique(return_inverse=True)
        is_relevant = torch.isin(paired_query_ids, unique_ids)
        is_pair = torch.zeros(len(unique_ids), len(gallery_ids), dtype=torch.bool)
        is_pair[torch.searchsorted(unique_ids, paired_query_ids[is_relevant]), paired_gallery_ids[is_relevant]] = True
        return is_pair[inverse_indices][:, gallery_ids]

    return get_matches


def _compute_hit_rate(ranks: Tensor, k: int) -> float:
    return (ranks < k).double().mean().item()


def compute_cross_entropy(logits: Tensor, matches: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` against a uniform distribution over each row's true `matches`."""
    return F.cross_entropy(logits, matches / matches.sum(1, keepdim=True))


def compute_contrastive_loss(logits: Tensor, matches: Tensor) -> Tensor:
    """Return the symmetric InfoNCE loss of `logits`. `matches[i, j]` is true if item j is correct for query i."""
    return (compute_cross_entropy(logits, matches) + compute_cross_entropy(logits.T, matches.T)) / 2
