"""Selecting and refitting a teacher's units (attention heads or MLP neurons), and reducing the head dimension.

A unit's input weights are [rows, w + 1], with the bias in the last column. A neuron has one row, and a head has
3 · head_dim: its queries, keys and values. `token_weights` [N, T] scale each token's error.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.distill.init.least_squares import (
    center_values,
    compute_weighted_mean,
    fit_gates,
    fit_output_weights,
    select_units_greedily,
)
from loopclip.models.transformer import BlockConfig, compute_attention_output, compute_mlp_hidden

# Candidates from several teacher blocks are first cut to this multiple of the student's unit count.
SHORTLIST_FACTOR = 2
GATE_ROUND_COUNT = 2
MOMENT_SAMPLE_COUNT = 64


@dataclass(frozen=True)
class UnitType:
    channel_count: int  # of one unit's output
    compute_hidden: Callable[[Tensor, Tensor], Tensor]  # (normed tokens, input weights) -> concatenated outputs


def create_neuron_type(config: BlockConfig, dtype: torch.dtype) -> UnitType:
    def compute_hidden(normed: Tensor, input_weights: Tensor) -> Tensor:
        return compute_mlp_hidden(normed.to(dtype), *split_input_weights(input_weights.to(dtype), 1), config)

    return UnitType(1, compute_hidden)


def create_head_type(config: BlockConfig, dtype: torch.dtype) -> UnitType:
    def compute_hidden(normed: Tensor, input_weights: Tensor) -> Tensor:
        return compute_attention_output(normed.to(dtype), *split_input_weights(input_weights.to(dtype), 3), config)

    return UnitType(config.head_dim, compute_hidden)


def split_input_weights(input_weights: Tensor, projection_count: int) -> tuple[Tensor, Tensor]:
    """Convert `input_weights` [units, rows, w + 1] to the weight and bias of a block's linear layer.

    `projection_count` is 1 for neurons. For heads it is 3, and the rows become all queries, all keys, all values.
    """
    rows = input_weights.unflatten(1, (projection_count, -1)).transpose(0, 1).flatten(0, 2)
    return rows[:, :-1].contiguous(), rows[:, -1].contiguous()


class RegressionProblem(NamedTuple):
    """What one loop iteration requires of the units that are being selected."""

    normed: Tensor  # [N, T, w]: the units' input
    residual_target: Tensor  # [N, T, w]: what the units should add to the residual stream
    token_weights: Tensor  # [N, T]
    candidate_weights: Sequence[Tensor]  # the input weights of each teacher block that this iteration replaces


def select_and_refit_units(
    unit_type: UnitType, problems: Sequence[RegressionProblem], unit_count: int
) -> tuple[Tensor, Tensor]:
    """Select the `unit_count` candidate units with the least error on all `problems`.

    Returns their input weights, and their refitted output weights [w, channels].
    """
    source_count = sum(len(problem.candidate_weights) for problem in problems)
    shortlist_size = math.ceil(SHORTLIST_FACTOR * unit_count / source_count)
    shortlists = []
    for problem in problems:
        for candidates in problem.candidate_weights:
            if source_count > 1 and len(candidates) > shortlist_size:
                shortlists.append(_select_units(unit_type, [problem], candidates, shortlist_size)[0])
            else:
                shortlists.append(candidates)
    input_weights, output_weights = _select_units(unit_type, problems, torch.cat(shortlists), unit_count)
    # If the teacher has too few units, some are repeated, with output weights of zero.
    input_weights = input_weights[torch.arange(unit_count, device=input_weights.device) % len(input_weights)]
    return input_weights, F.pad(output_weights, (0, unit_count * unit_type.channel_count - output_weights.shape[1]))


def fit_iteration_gates(
    unit_type: UnitType, problems: Sequence[RegressionProblem], input_weights: Tensor, output_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Fit gates for each of `problems` and their shared `output_weights`, by alternating least squares.

    Returns the gates [iterations, channels] and the new output weights.
    """
    hiddens, targets, token_weights = _compute_regression_data(unit_type, problems, input_weights)
    gates = output_weights.new_ones(len(problems), output_weights.shape[1])
    for _ in range(GATE_ROUND_COUNT):
        gates = torch.stack(
            [
                fit_gates(hiddens[index], output_weights, targets[index], token_weights[index], gates[index])
                for index in range(len(problems))
            ]
        )
        gates = gates / (gates.square().mean(0).sqrt() + 1e-6)  # each channel's scale belongs in the output weights
        gated = torch.cat([hidden * iteration_gates for hidden, iteration_gates in zip(hiddens, gates, strict=True)])
        output_weights = fit_output_weights(gated, torch.cat(targets), torch.cat(token_weights))
    return gates, output_weights


def _select_units(
    unit_type: UnitType, problems: Sequence[RegressionProblem], candidates: Tensor, unit_count: int
) -> tuple[Tensor, Tensor]:
    """Return the input and output weights of the best `unit_count` of `candidates`, or of all if there are fewer."""
    hidden, targets, token_weights = map(torch.cat, _compute_regression_data(unit_type, problems, candidates))
    group_size = unit_type.channel_count
    channel_count = min(unit_count, len(candidates)) * group_size
    channel_indices, output_weights = select_units_greedily(hidden, targets, token_weights, channel_count, group_size)
    return candidates[channel_indices[::group_size] // group_size], output_weights


def _compute_regression_data(
    unit_type: UnitType, problems: Sequence[RegressionProblem], input_weights: Tensor
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Return the units' centered outputs, the centered targets and the token weights, for each of `problems`."""
    hiddens = []
    targets = []
    token_weights = []
    for index, problem in enumerate(problems):
        # The iterations partition the calibration sample, so that a loop needs no more memory than one layer.
        sample_slice = slice(index % len(problem.normed), None, len(problems))
        hidden = unit_type.compute_hidden(problem.normed[sample_slice], input_weights).float()
        sample_weights = problem.token_weights[sample_slice]
        # Each iteration is centered separately, because it has its own output bias.
        hiddens.append(hidden.sub_(compute_weighted_mean(hidden, sample_weights)))
        targets.append(center_values(problem.residual_target[sample_slice], sample_weights))
        token_weights.append(sample_weights)
    return hiddens, targets, token_weights


def reduce_head_dim(
    normed: Tensor, token_weights: Tensor, input_weights: Tensor, out_weight: Tensor, config: BlockConfig, head_dim: int
) -> Tensor:
    """Project each head's `input_weights` [heads, 3 · config.head_dim, w + 1] on its `head_dim` principal directions.

    A student can then keep most heads at a lower rank, and not a few at full rank. `normed` [N, T, w] is the
    heads' input, and `out_weight` [w, channels] is their output projection.
    """
    normed = normed[:MOMENT_SAMPLE_COUNT]
    token_weights = token_weights[:MOMENT_SAMPLE_COUNT]
    source_dim = config.head_dim
    qkv = F.linear(normed.float(), *split_input_weights(input_weights.float(), 3))
    queries, keys, _ = qkv.unflatten(-1, (3, -1, source_dim)).unbind(2)
    token_mask = (token_weights > 0).float()
    # The best low-rank approximation of the scores. Keys are centered, since softmax is invariant to their mean.
    query_root = _compute_matrix_sqrt(_compute_head_moments(queries, token_mask))
    key_root = _compute_matrix_sqrt(_compute_head_moments(keys, token_mask, center_dims=(1,)))
    left, singular_values, right = torch.linalg.svd(query_root @ key_root)
    # Attention divides the scores by sqrt(head_dim), which changes.
    scale = singular_values[:, None, :head_dim].sqrt() * (head_dim / source_dim) ** 0.25
    query_map = _pad_directions(torch.linalg.solve(query_root, left[..., :head_dim]) * scale, head_dim)
    key_map = _pad_directions(torch.linalg.solve(key_root, right.mT[..., :head_dim]) * scale, head_dim)
    hidden = create_head_type(config, torch.float32).compute_hidden(normed, input_weights)
    value_map = compute_value_directions(hidden.unflatten(-1, (-1, source_dim)), token_weights, out_weight, head_dim)
    projection = torch.stack([query_map, key_map, value_map.cpu()], 1).mT
    return (projection.to(input_weights.device) @ input_weights.unflatten(1, (3, source_dim))).flatten(1, 2)


def compute_value_directions(head_outputs: Tensor, token_weights: Tensor, out_weight: Tensor, head_dim: int) -> Tensor:
    """Compute the `head_dim` principal directions of `head_outputs` [N, T, heads, D], as measured after `out_weight`.

    Returns [heads, D, head_dim].
    """
    head_weights = out_weight.cpu().double().T.unflatten(0, head_outputs.shape[-2:])
    out_root = _compute_matrix_sqrt(head_weights @ head_weights.mT)
    moments = _compute_head_moments(head_outputs, token_weights, center_dims=(0, 1))
    eigenvectors = torch.linalg.eigh(out_root @ moments @ out_root).eigenvectors
    directions = torch.linalg.qr(out_root @ eigenvectors.flip(-1)[..., :head_dim]).Q
    return _pad_directions(directions, head_dim).to(head_outputs.device)


def _compute_head_moments(values: Tensor, token_weights: Tensor, center_dims: tuple[int, ...] = ()) -> Tensor:
    """Compute the second moments [heads, D, D] of `values` [N, T, heads, D], centered over `center_dims`."""
    values = values.float()
    token_weights = token_weights[..., None, None]
    squared_weights = token_weights.square()
    if center_dims:
        values = values - (values * squared_weights).sum(center_dims, True) / squared_weights.sum(center_dims, True)
    head_rows = (values * token_weights).flatten(0, 1).transpose(0, 1)
    return (head_rows.mT @ head_rows).cpu().double() / squared_weights.sum().item()


def _pad_directions(directions: Tensor, head_dim: int) -> Tensor:
    """Pad `directions` with zero columns, if `head_dim` is larger than the teacher's."""
    return F.pad(directions.float(), (0, head_dim - directions.shape[-1]))


def _compute_matrix_sqrt(matrices: Tensor) -> Tensor:
    """Compute the square roots of positive semi-definite `matrices`, damped so that they are invertible."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrices)
    eigenvalues = eigenvalues.clamp(min=0) + 1e-4 * eigenvalues.mean(-1, keepdim=True) + 1e-12
    return eigenvectors * eigenvalues.sqrt()[:, None] @ eigenvectors.mT
