"""Low-rank adapters (LoRA).

An adapter parametrizes a weight and not a call, so a looped block has one adapter for all its iterations.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from loopclip.runtime.errors import UserError

# The names of attention weights in loopclip, open_clip, timm and transformers.
FUSED_QKV_PATTERN = re.compile(r"(qkv_weight|in_proj_weight|qkv\.weight)$")
SEPARATE_QKV_PATTERN = re.compile(r"\.(query|key|value|[qkv](_proj|_lin)?)\.weight$")
OUTPUT_PROJECTION_PATTERN = re.compile(r"(out_weight|(out_proj|out_lin|attn\.proj|attention\.output\.dense)\.weight)$")
BLOCK_INDEX_PATTERN = re.compile(r"\.(\d+)\.")


class LoraConfig(NamedTuple):
    rank: int
    scale: float
    dropout: float
    adapt_text_tower: bool = True
    adapt_output_projection: bool = False
    last_block_only: bool = False


class Adapter(nn.Module):
    """Adds scale · up · down to each of the `matrix_count` matrices that are stacked in `weight`."""

    def __init__(self, weight: Tensor, matrix_count: int, config: LoraConfig) -> None:
        super().__init__()
        out_features, in_features = weight.shape
        self.config = config
        initial_down = (torch.rand(matrix_count, config.rank, in_features) * 2 - 1) * in_features**-0.5
        self.down = nn.Parameter(initial_down.to(weight.device))
        self.up = nn.Parameter(weight.new_zeros(matrix_count, out_features // matrix_count, config.rank))

    def forward(self, weight: Tensor) -> Tensor:
        # Dropping a column of `down` drops that input channel for the whole batch.
        dropout_mask = F.dropout(torch.ones_like(self.down[:, :1]), self.config.dropout, self.training)
        return weight + self.config.scale * (self.up @ (self.down * dropout_mask)).flatten(0, 1)


class Adapters(dict[str, Adapter]):
    """A model's adapters, keyed by the name of the weight that each one adapts."""

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for adapter in self.values() for parameter in adapter.parameters()]

    def train(self, mode: bool) -> None:
        for adapter in self.values():
            adapter.train(mode)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the factors that `merge_adapters` takes. The scale is folded into `up`."""
        down_factors = {f"{name}/down": adapter.down.detach() for name, adapter in self.items()}
        up_factors = {f"{name}/up": adapter.config.scale * adapter.up.detach() for name, adapter in self.items()}
        return down_factors | up_factors


@contextmanager
def attach_adapters(model: nn.Module, config: LoraConfig) -> Iterator[Adapters]:
    """Freeze `model` and attach adapters to its attention weights. On exit, the original weights are restored."""
    adapters = Adapters()
    parametrized = []
    for name, weight in _select_adapted_weights(model.requires_grad_(False), config).items():
        adapters[name] = Adapter(weight, 3 if FUSED_QKV_PATTERN.search(name) else 1, config)
        module_name, _, attribute = name.rpartition(".")
        module = model.get_submodule(module_name)
        parametrized.append((module, attribute))
        parametrize.register_parametrization(module, attribute, adapters[name])
    if not adapters:
        raise UserError("This model has no attention layers to adapt. Choose a transformer.")
    adapters.train(False)
    try:
        yield adapters
    finally:
        for module, attribute in parametrized:
            parametrize.remove_parametrizations(module, attribute, leave_parametrized=False)


def _select_adapted_weights(model: nn.Module, config: LoraConfig) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {
        name: weight
        for name, weight in model.named_parameters()
        if weight.ndim == 2 and _is_adapted_weight(name, config)
    }
    if not config.last_block_only:
        return weights
    last_index = max(map(_parse_block_index, weights), default=-1)
    return {name: weight for name, weight in weights.items() if _parse_block_index(name) == last_index}


def _parse_block_index(name: str) -> int:
    """Return the index of the block that owns the weight `name`, or -1 if it is outside the blocks."""
    match = BLOCK_INDEX_PATTERN.search(name)
    return int(match[1]) if match else -1


def _is_adapted_weight(name: str, config: LoraConfig) -> bool:
    if not (config.adapt_text_tower or name.startswith("visual.")):
        return False
    if OUTPUT_PROJECTION_PATTERN.search(name):
        return config.adapt_output_projection
    return bool(FUSED_QKV_PATTERN.search(name) or SEPARATE_QKV_PATTERN.search(name))


def get_adapted_names(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the weights that have an adapter in `tensors`."""
    return [key.removesuffix("/up") for key in tensors if key.endswith("/up")]


@torch.no_grad()
def merge_adapters(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Add the adapters in `tensors`, from `Adapters.get_tensors`, to the weights of `model` in place."""
    for name in get_adapted_names(tensors):
        weight = model.get_parameter(name)
        weight.add_((tensors[f"{name}/up"] @ tensors[f"{name}/down"]).flatten(0, 1).to(weight.device))
