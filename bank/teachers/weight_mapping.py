"""Building a native tower from the weights and settings that a converter has found in a library's model."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, get_args

import torch
from torch import Tensor, nn

from loopclip.models.config import Activation, LoopSchedule, Pooling, PreprocessConfig, TextConfig, VisionConfig
from loopclip.models.towers import AttentionPool, TextTower, Tower, VisionTower
from loopclip.models.transformer import BlockWeights, apply_activation

Affine = tuple[Tensor, Tensor]  # a weight [outputs, inputs] and a bias


def nest_state_dict(state_dict: Mapping[str, Tensor]) -> Any:
    """Return the tensors of `state_dict` as nested attributes and lists, as in `model.blocks[0].norm.weight`.

    A module without tensors, such as nn.Identity, is absent, and so is a bias of None.
    """
    if "" in state_dict:
        return state_dict[""]
    child_states: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in state_dict.items():
        name, _, child_key = key.partition(".")
        child_states[name][child_key] = tensor
    children = {name: nest_state_dict(child_state) for name, child_state in child_states.items()}
    if all(name.isdecimal() for name in children):
        return [children[name] for name in sorted(children, key=int)]
    return SimpleNamespace(**children)


def get_optional(node: Any, path: str) -> Any:
    """Return the attribute of `node` at the dotted `path`, or None if any part of it is absent."""
    for name in path.split("."):
        node = getattr(node, name, None)
    return node


def concatenate_linear_layers(*layers: Any, scale: Tensor | None = None) -> Affine:
    """Concatenate `layers` along their outputs, and fold in `scale`, a LayerScale that follows them."""
    weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
    bias = torch.cat([getattr(layer, "bias", layer.weight.new_zeros(len(layer.weight))) for layer in layers])
    return (weight, bias) if scale is None else (weight * scale[:, None], bias * scale)


def build_block_weights(*, norms: tuple[Any, Any], qkv: Affine, out: Affine, up: Affine, down: Affine) -> BlockWeights:
    """Collect one block's weights. `norms` are the LayerNorms before attention and before the MLP."""
    attention_norm, mlp_norm = norms
    return BlockWeights(
        attention_norm.weight, attention_norm.bias, mlp_norm.weight, mlp_norm.bias, *qkv, *out, *up, *down
    )


@dataclass(kw_only=True)
class TowerSettings:
    """The part of a tower's config that the shapes of its weights do not determine."""

    head_count: int
    activation: Activation
    eps: float
    pooling: Pooling
    pool_head_count: int = 0
    head_tanh: bool = False
    causal: bool = False


@dataclass(kw_only=True)
class AttentionPoolWeights:
    """Attention pooling: attention from one learned query, then a residual MLP."""

    query: Tensor  # [W], after its projection
    keys_and_values: Affine
    out: Affine
    norm: Any
    up: Affine
    down: Affine


@dataclass(kw_only=True)
class TowerWeights:
    """The weights that image and text towers share."""

    positions: Tensor  # [T, W]. An image tower's may lack the rows of its prefix tokens
    blocks: Sequence[BlockWeights]
    norm: Any
    pool: AttentionPoolWeights | None = None
    head: Tensor | None = None  # [W, D]
    head_bias: Tensor | None = None

    @property
    def embed_dim(self) -> int:
        return len(self.norm.weight) if self.head is None else self.head.shape[1]


@dataclass(kw_only=True)
class VisionWeights(TowerWeights):
    patches: Any  # the convolution that embeds patches
    prefix: Tensor  # [P, W]: the learned tokens
    pre_norm: Any = None


@dataclass(kw_only=True)
class TextWeights(TowerWeights):
    words: Tensor  # [vocabulary, W]


def build_vision_config(weights: VisionWeights, settings: TowerSettings, preprocess: PreprocessConfig) -> VisionConfig:
    return VisionConfig(
        **_get_config_fields(weights, settings),
        preprocess=preprocess,
        patch_size=weights.patches.weight.shape[-1],
        pre_norm=weights.pre_norm is not None,
        prefix=len(weights.prefix),
    )


def build_text_config(weights: TextWeights, settings: TowerSettings, tokenizer: Any) -> TextConfig:
    """Return the config of `weights` and `settings`, with the context length and padding of `tokenizer`."""
    fields: dict[str, Any] = _get_config_fields(weights, settings) | get_padding_config(tokenizer)
    return TextConfig(**fields, vocabulary=len(weights.words))


@torch.no_grad()
def build_vision_tower(weights: VisionWeights, config: VisionConfig) -> VisionTower:
    """Build a VisionTower with `config` and a copy of `weights`."""
    tower = VisionTower(config, weights.embed_dim, None)
    tower.kernel.copy_(weights.patches.weight)
    tower.positions.zero_()
    tower.positions[-len(weights.positions) :] = weights.positions
    tower.positions[config.prefix :] += getattr(weights.patches, "bias", 0)
    if tower.class_token is not None:
        tower.class_token.copy_(weights.prefix.flatten())
    if config.pre_norm:
        tower.pre_norm.load_state_dict(vars(weights.pre_norm))
    _load_tower_weights(tower, weights)
    return tower


@torch.no_grad()
def build_text_tower(weights: TextWeights, config: TextConfig) -> TextTower:
    """Build a TextTower with `config` and a copy of `weights`. It shares `words`, which can be most of the model."""
    tower = TextTower(config, weights.embed_dim, None)
    tower.words = nn.Parameter(weights.words, requires_grad=False)
    tower.positions.copy_(weights.positions[: config.tokens])
    _load_tower_weights(tower, weights)
    return tower


def get_padding_config(tokenizer: Any) -> dict[str, int]:
    """Return the TextConfig fields that describe the padding of `tokenizer`."""
    padded = tokenizer(["a"])[0]
    pad_id = int(padded[-1])
    return {"tokens": len(padded), "pad_id": pad_id, "pad_ends": pad_id == tokenizer.eot_token_id}


def identify_activation(function: Callable[[Tensor], Tensor]) -> Activation:
    """Return the activation that is numerically closest to `function`, since the libraries' names differ."""
    inputs = torch.linspace(-4, 4, 33)
    return min(
        get_args(Activation), key=lambda name: float((apply_activation(inputs, name) - function(inputs)).abs().max())
    )


def _get_config_fields(weights: TowerWeights, settings: TowerSettings) -> dict[str, Any]:
    mlp_width, width = weights.blocks[0].up_weight.shape
    return {
        "layout": LoopSchedule(phases=((len(weights.blocks), 1),)),
        "width": width,
        "heads": settings.head_count,
        "mlp_width": mlp_width,
        "activation": settings.activation,
        "eps": settings.eps,
        "causal": settings.causal,
        "pooling": settings.pooling,
        "pool_heads": settings.pool_head_count,
        "pool_neurons": len(weights.pool.up[0]) if weights.pool else 0,
        "head_bias": weights.head_bias is not None,
        "head_tanh": settings.head_tanh,
    }


def _load_tower_weights(tower: Tower, weights: TowerWeights) -> None:
    for block, block_weights in zip(tower.stack.blocks, weights.blocks, strict=True):
        block.load_weights(block_weights)
    tower.norm.load_state_dict(vars(weights.norm))
    if tower.attention_pool and weights.pool:
        _load_pool_weights(tower.attention_pool, weights.pool)
    tower.head.copy_(torch.eye(len(tower.head)) if weights.head is None else weights.head)
    if tower.head_bias is not None and weights.head_bias is not None:
        tower.head_bias.copy_(weights.head_bias)
    tower.requires_grad_(False)


def _load_pool_weights(pool: AttentionPool, weights: AttentionPoolWeights) -> None:
    (keys, values), (_, value_bias) = (tensor.chunk(2) for tensor in weights.keys_and_values)
    query = weights.query.view(len(pool.queries), -1)
    # A softmax ignores the keys' bias, and its weights sum to one, so the values' bias moves to the output.
    pool.queries.copy_(torch.einsum("hd,hdw->hw", query, keys.unflatten(0, query.shape)) * query.shape[1] ** -0.5)
    pool.value_weight.copy_(values)
    pool.out_weight.copy_(weights.out[0])
    pool.out_bias.copy_(weights.out[1] + weights.out[0] @ value_bias)
    pool.norm.load_state_dict(vars(weights.norm))
    pool.up_weight.copy_(weights.up[0])
    pool.up_bias.copy_(weights.up[1])
    pool.down_weight.copy_(weights.down[0])
    pool.down_bias.copy_(weights.down[1])
