"""Muon with input-whitening preconditioners. It updates the matrices of one shape as a batch, with few kernels."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from loopclip.models.moments import compute_input_moments
from loopclip.models.towers import Tower
from loopclip.models.transformer import MATRIX_NAMES
from loopclip.runtime.optimizer import Optimizer, orthogonalize

MUON_MOMENTUM = 0.95
ADAMW_RMS = 0.2  # of a typical AdamW update. Muon matches it, so that one learning rate suits both
PRECONDITIONER_DAMPING = 0.1  # of the mean eigenvalue. Weaker input directions are left unscaled

WeightWithGroup = tuple[Tensor, dict[str, Any]]


class Muon(Optimizer):
    """Muon that computes in `dtype`. torch's always uses bf16, which is very slow where that is emulated.

    A weight with a preconditioner, `whitening` in its state, takes the step that it would on whitened inputs.
    Each group's `lr` is a scalar tensor on the weights' device.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {"momentum": MUON_MOMENTUM})
        self.dtype = dtype
        self._batches: list[_MatrixBatch] = []
        self._batched_ids: list[int] = []

    def step(self) -> None:
        for update_weights in self.list_updates():
            update_weights()

    def list_updates(self) -> list[Callable[[], None]]:
        """Return the independent functions that make up one step."""
        weights = [(weight, group) for group in self.param_groups for weight in group["params"]]
        weights = [(weight, group) for weight, group in weights if weight.grad is not None]
        weight_ids = [id(weight) for weight, _ in weights]
        if weight_ids != self._batched_ids:
            weights_by_kind: dict[object, list[WeightWithGroup]] = defaultdict(list)
            for weight, group in weights:
                kind = (weight.shape, group["momentum"], "whitening" in self.state[weight])
                weights_by_kind[kind].append((weight, group))
            self._batches = [_MatrixBatch(batch, self.state, self.dtype) for batch in weights_by_kind.values()]
            self._batched_ids = weight_ids
        return [batch.update_weights for batch in self._batches]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._batched_ids = []


class _MatrixBatch:
    """N `weights` of one shape and momentum. Their tensors in `state` become views of stacked tensors in `dtype`."""

    def __init__(self, weights: list[WeightWithGroup], state: dict[Tensor, Any], dtype: torch.dtype) -> None:
        self.weights = weights
        states = [state[weight] for weight, _ in weights]
        first_weight, first_group = weights[0]
        for weight_state in states:
            weight_state.setdefault("momentum", first_weight.new_zeros(first_weight.flatten(1).shape, dtype=dtype))
        self.momentum = first_group["momentum"]
        self.momentum_buffers = _stack_state(states, "momentum", dtype)  # [N, out, in]
        self.preconditioners = _stack_state(states, "whitening", dtype) if "whitening" in states[0] else None

    @torch.no_grad()
    def update_weights(self) -> None:
        gradients = torch.empty_like(self.momentum_buffers)
        weight_gradients: list[Any] = [weight.grad for weight, _ in self.weights]
        torch._foreach_copy_(list(gradients), [gradient.flatten(1) for gradient in weight_gradients])
        if self.preconditioners is not None:
            gradients = gradients @ self.preconditioners
        self.momentum_buffers.lerp_(gradients, 1 - self.momentum)
        directions = orthogonalize(gradients.lerp_(self.momentum_buffers, self.momentum))  # Nesterov
        if self.preconditioners is not None:
            directions = directions @ self.preconditioners.mT
        scale = ADAMW_RMS * math.sqrt(max(directions.shape[1:]))
        for (weight, group), direction in zip(self.weights, directions, strict=True):
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.addcmul_(direction.view_as(weight), group["lr"], value=-scale)


def _stack_state(states: list[dict[str, Tensor]], key: str, dtype: torch.dtype) -> Tensor:
    """Stack the entry `key` of `states` in `dtype`, and replace each by its view of the result."""
    stacked = torch.stack([state[key].to(dtype) for state in states])
    for state, view in zip(states, stacked, strict=True):
        state[key] = view
    return stacked


@torch.no_grad()
def compute_preconditioners(tower: Tower, inputs: Tensor) -> dict[Tensor, Tensor]:
    """Map each stem and block matrix of `tower` to a P [in, in] that whitens its input X on `inputs`, as X · P.

    An inherited matrix's input is far from white: a few directions, such as the mean of a layer's neurons or a patch's
    brightness, have hundreds of times the power of the rest. A step that is small enough for those leaves the others
    untrained.
    """
    moments_by_weight = compute_input_moments(tower, inputs)
    preconditioners = {weight: _compute_whitening_matrix(moments) for weight, moments in moments_by_weight.items()}
    for block in tower.stack.blocks:
        for deltas, name in product(block.deltas, MATRIX_NAMES):  # a delta has the same input as its matrix
            preconditioners[getattr(deltas, name).right] = preconditioners[getattr(block, f"{name}_weight")].clone()
    return preconditioners


def _compute_whitening_matrix(moments: Tensor) -> Tensor:
    """Return the inverse Cholesky factor P of the damped second `moments`.

    Muon takes the same step with any root of P · Pᵀ, and this is the cheapest.
    """
    identity = torch.eye(len(moments), device=moments.device)
    moments = moments.nan_to_num(0, 0, 0)
    damped = moments / (PRECONDITIONER_DAMPING * moments.diagonal().mean() + 1e-30) + identity
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(damped).L, identity, upper=False).T.contiguous()
