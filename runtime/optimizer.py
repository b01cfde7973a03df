"""An optimizer base class, a fused AdamW and Muon's orthogonalization, none of which imports torch._dynamo.

Every torch.optim.Optimizer imports it on construction, which takes longer than importing torch.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

ADAMW_STATE_KEYS = ("exp_avg", "exp_avg_sq", "step")  # torch's names, which checkpoints store
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
MIN_MATRIX_NORM = 1e-7


class Optimizer:
    """The part of torch.optim.Optimizer's interface that training uses. `defaults` complete each of `groups`."""

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
        self.param_groups = [defaults | group for group in groups]
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    def step(self) -> None:
        raise NotImplementedError

    def zero_grad(self) -> None:
        for parameter in self._list_parameters():
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Return, under "state", each parameter's state by the parameter's index across all groups."""
        parameters = enumerate(self._list_parameters())
        return {"state": {index: self.state[parameter] for index, parameter in parameters if parameter in self.state}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace the state by that of `state_dict`, moved to each parameter's device."""
        parameters = self._list_parameters()
        self.state.clear()
        for index, state in state_dict["state"].items():
            parameter = parameters[index]
            self.state[parameter] = {key: tensor.to(parameter.device) for key, tensor in state.items()}

    def _list_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]


class FusedAdamW(Optimizer):
    """torch's fused AdamW kernel. Each of `groups` has its own `lr` and `weight_decay`."""

    # GradScaler then sets `grad_scale` and `found_inf` around a step, instead of synchronizing with the device.
    _step_supports_amp_scaling = True

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, {"betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            states = [self._get_or_create_state(parameter) for parameter in parameters]
            exp_avgs, exp_avg_sqs, state_steps = ([state[key] for state in states] for key in ADAMW_STATE_KEYS)
            beta1, beta2 = group["betas"]
            adamw(
                parameters,
                [parameter.grad for parameter in parameters],
                exp_avgs,
                exp_avg_sqs,
                [],
                state_steps,
                fused=True,
                grad_scale=getattr(self, "grad_scale", None),
                found_inf=getattr(self, "found_inf", None),
                amsgrad=False,
                beta1=beta1,
                beta2=beta2,
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=False,
            )

    def _get_or_create_state(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            state["step"] = parameter.new_zeros((), dtype=torch.float32)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        return state


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` [B, M, N] toward 1 with Muon's Newton-Schulz iteration, in their dtype.

    Each step is one product with a polynomial of the smaller Gram matrix, so no matrix is transposed or copied.
    """
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    matrices = matrices / norms.clamp(min=MIN_MATRIX_NORM)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices.mT @ matrices if is_tall else matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        polynomial.diagonal(dim1=1, dim2=2).add_(linear)
        matrices = matrices @ polynomial if is_tall else polynomial @ matrices
    return matrices
