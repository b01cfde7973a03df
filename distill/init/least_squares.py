"""Closed-form least-squares fits for student initialization.

`token_weights` [N, T] scale each token's error. W is the teacher's width, w the student's, and U a channel count.
"""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopclip.bank.store.reader import Bank
from loopclip.evals.embedder import Embedder
from loopclip.evals.metrics import to_normalized_tensor
from loopclip.models.towers import IntermediateSpec, Tower, VisionTower
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.seeding import sample_rows

RIDGE_FRACTION = 0.1  # of each channel's variance
AFFINE_RIDGE_FRACTION = 1e-3  # of the mean variance
VARIANCE_FLOOR = 0.1  # of the mean variance, so that a low-variance channel is not amplified
NEURON_ROUND_COUNT = 8
GCV_RIDGE_STRENGTHS = torch.logspace(-4, 2, 25, dtype=torch.float64)
PROJECTION_TOKEN_COUNT = 24_000
MAX_PROJECTION_IMAGES = 512


def compute_weighted_mean(values: Tensor, token_weights: Tensor) -> Tensor:
    """Return the constant [C] with the least weighted squared error to `values` [N, T, C]."""
    squared_weights = token_weights.flatten().square()
    return squared_weights @ values.flatten(0, -2) / squared_weights.sum()


def center_values(values: Tensor, token_weights: Tensor) -> Tensor:
    return values - compute_weighted_mean(values, token_weights)


def fit_norm_affine(normed: Tensor, token_weights: Tensor) -> Tensor:
    """Fit a LayerNorm's weight and bias [2, w] that standardize each channel of `normed`.

    Loop iterations then have inputs of similar scale, so they can share the matrix that follows the norm.
    """
    mean = compute_weighted_mean(normed, token_weights)
    variance = compute_weighted_mean((normed - mean).square(), token_weights)
    scale = (variance + VARIANCE_FLOOR * variance.mean() + 1e-6).rsqrt()
    scale = scale / (variance * scale.square()).mean().sqrt().clamp(min=0.1)
    return torch.stack([scale, -mean * scale])


def fit_affine_map(student_hidden: Tensor, teacher_hidden: Tensor, token_weights: Tensor) -> Tensor:
    """Fit the affine map [W, w + 1] from `student_hidden` to `teacher_hidden`. Its last column is the bias."""
    student_mean = compute_weighted_mean(student_hidden, token_weights)
    teacher_mean = compute_weighted_mean(teacher_hidden, token_weights)
    rows = (student_hidden - student_mean).flatten(0, -2)
    weighted_rows = rows.T * token_weights.flatten().square()
    gram = weighted_rows @ rows
    gram += (AFFINE_RIDGE_FRACTION * gram.diagonal().mean() + 1e-6) * torch.eye(len(gram), device=gram.device)
    linear = torch.linalg.solve(gram, weighted_rows @ teacher_hidden.flatten(0, -2)).T
    return torch.cat([linear, (teacher_mean - linear @ student_mean)[:, None]], 1)


def compose_affine(weight: Tensor, bias: Tensor, affine_map: Tensor) -> Tensor:
    """Return the affine map [outputs, w + 1] that applies `affine_map`, then the linear layer `weight` and `bias`."""
    return weight.float() @ affine_map + F.pad(bias.float()[:, None], (affine_map.shape[1] - 1, 0))


def fit_gates(
    hidden: Tensor, output_weights: Tensor, targets: Tensor, token_weights: Tensor, prior_gates: Tensor
) -> Tensor:
    """Fit the gates [U] for which `hidden * gates @ output_weights.T` best matches `targets` [..., w].

    `hidden` [..., U] and `targets` are centered. The ridge penalty is on the distance from `prior_gates`.
    """
    hidden, targets = _flatten_and_weight(token_weights, hidden, targets)
    gram = (hidden.T @ hidden) * (output_weights.T @ output_weights)
    ridge = _compute_ridge(gram.diagonal())
    return torch.linalg.solve(gram + ridge.diag(), (hidden * (targets @ output_weights)).sum(0) + ridge * prior_gates)


def fit_output_weights(hidden: Tensor, targets: Tensor, token_weights: Tensor) -> Tensor:
    """Fit a weighted ridge regression [w, U] of `targets` [..., w] on `hidden` [..., U]. Both are centered."""
    hidden, targets = _flatten_and_weight(token_weights, hidden, targets)
    gram = hidden.T @ hidden
    return torch.linalg.solve(gram + _compute_ridge(gram.diagonal()).diag(), hidden.T @ targets).T


def select_units_greedily(
    hidden: Tensor, targets: Tensor, token_weights: Tensor, channel_count: int, group_size: int = 1
) -> tuple[Tensor, Tensor]:
    """Select `channel_count` channels of `hidden` [..., U] by greedy weighted ridge regression of `targets` [..., w].

    Both are centered. Channels are taken in whole groups of `group_size`, such as an attention head's.
    Returns the selected channel indices, and the fitted weights [w, channel_count].
    """
    hidden, targets = _flatten_and_weight(token_weights, hidden, targets)
    grouped = hidden.unflatten(1, (-1, group_size))
    variances = hidden.square().sum(0)
    ridge = _compute_ridge(variances)
    # Each group's Gram matrix, and each channel's product with the targets, less what the selection explains.
    grams = variances.view(-1, 1, 1) if group_size == 1 else torch.einsum("ngi,ngj->gij", grouped, grouped)
    grams = grams + ridge.view(-1, group_size).diag_embed()
    cross = hidden.T @ targets
    # A pivoted Cholesky factor of the full Gram matrix, which is never materialized.
    factor = hidden.new_zeros(hidden.shape[1], 0)
    explained = []
    selected = torch.zeros(0, dtype=torch.long, device=hidden.device)
    neurons_per_round = -(-channel_count // NEURON_ROUND_COUNT)
    while len(selected) < channel_count:
        group_cross = cross.unflatten(0, (-1, group_size))
        solved = group_cross / grams if group_size == 1 else torch.linalg.solve_ex(grams, group_cross).result
        gains = (solved * group_cross).sum((1, 2)).nan_to_num(0, 0, 0)
        gains[selected // group_size] = -torch.inf
        group_count = 1 if group_size > 1 else min(neurons_per_round, channel_count - len(selected))
        offsets = torch.arange(group_count * group_size, device=hidden.device)
        added = gains.topk(group_count).indices.repeat_interleave(group_size) * group_size + offsets % group_size
        columns = hidden.T @ hidden[:, added] - factor @ factor[added].T
        columns[added, offsets] += ridge[added]
        pivot = torch.linalg.cholesky(columns[added])
        columns = torch.linalg.solve_triangular(pivot, columns.T, upper=False).T
        explained.append(torch.linalg.solve_triangular(pivot, cross[added], upper=False))
        cross = cross - columns @ explained[-1]
        group_columns = columns.unflatten(0, (-1, group_size))
        grams = grams - group_columns @ group_columns.mT
        factor = torch.cat([factor, columns], 1)
        selected = torch.cat([selected, added])
    fitted = torch.linalg.solve_triangular(factor[selected].tril().T, torch.cat(explained), upper=True)
    return selected, fitted.T


def _flatten_and_weight(token_weights: Tensor, *tensors: Tensor) -> list[Tensor]:
    row_weights = (token_weights / token_weights.norm()).reshape(-1, 1)
    return [tensor.flatten(0, -2) * row_weights for tensor in tensors]


def _compute_ridge(variances: Tensor) -> Tensor:
    return RIDGE_FRACTION * variances + 1e-3 * variances.mean() + 1e-12


def fit_ridge_gcv(features: Tensor, targets: Tensor) -> Tensor:
    """Regress `targets` [N, D] on `features` [N, w], at the ridge with the lowest generalized cross-validation error.

    Returns the weights [w, D].
    """
    left, singular_values, right = torch.linalg.svd(features, full_matrices=False)
    projected = left.T @ targets
    eigenvalues = singular_values.square()
    strengths = GCV_RIDGE_STRENGTHS[:, None] * eigenvalues.mean()
    unexplained = strengths / (eigenvalues + strengths)  # [strengths, components]
    out_of_span_error = (targets.square().sum() - projected.square().sum()).clamp(min=0)
    errors = out_of_span_error + unexplained.square() @ projected.square().sum(1)
    degrees_of_freedom = len(features) - len(singular_values) + unexplained.sum(1)
    best_strength = strengths[(errors / degrees_of_freedom.square()).argmin()]
    return right.T @ ((singular_values / (eigenvalues + best_strength))[:, None] * projected)


@torch.no_grad()
def fit_head(tower: Tower, batches: Iterable[Tensor], teacher_embeddings: np.ndarray) -> None:
    """Correct the head of `tower` by ridge regression onto the stored `teacher_embeddings` of `batches`."""
    features = torch.cat([tower.forward_features(inputs)[0].cpu() for inputs in batches]).double()
    targets = to_normalized_tensor(teacher_embeddings).double()
    head = tower.head.cpu().double()
    if tower.head_bias is not None:
        features = F.pad(features, (0, 1), value=1)
        head = torch.cat([head, tower.head_bias.cpu().double()[None]])
    # Regress only the residual of the best multiple of the current head, so that a good head is not degraded.
    predictions = features @ head
    scale = (predictions * targets).sum() / predictions.square().sum().clamp(min=1e-30)
    fitted = scale * head + fit_ridge_gcv(features, targets - scale * predictions)
    # Embeddings are normalized, so the head's norm is free. The previous norm suits the learning rate.
    fitted = (fitted * head.norm() / fitted.norm()).float()
    tower.head.copy_(fitted[: len(tower.head)])
    if tower.head_bias is not None:
        tower.head_bias.copy_(fitted[-1])


@torch.no_grad()
def fit_layer_projection(
    projection: nn.Linear,
    tower: VisionTower,
    intermediate_spec: IntermediateSpec,
    bank: Bank,
    rows: np.ndarray,
    device_context: DeviceContext,
) -> None:
    """Fit `projection` from the intermediates of `tower` to the teacher's stored layers, on a sample of `rows`.

    With a random projection, the loss on layers would move an inherited tower away from its initial weights.
    """
    tokens_per_image = len(intermediate_spec.layer_indices) * (1 + intermediate_spec.grid**2)
    image_count = min(PROJECTION_TOKEN_COUNT // tokens_per_image + 1, MAX_PROJECTION_IMAGES)
    sampled_rows = sample_rows(rows, image_count, 0)
    batches = Embedder(None, tower.config.preprocess, device_context).iterate_image_batches(bank, sampled_rows)
    student_hidden = torch.cat([tower(images, intermediate_spec)[1] for images in batches])
    teacher_hidden = torch.from_numpy(bank.read_features("layers", sampled_rows)).to(student_hidden)
    affine_map = fit_affine_map(student_hidden, teacher_hidden, torch.ones_like(student_hidden[..., 0]))
    projection.load_state_dict({"weight": affine_map[:, :-1], "bias": affine_map[:, -1]})
