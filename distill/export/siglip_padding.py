"""Padding an attention-pooled tower to its embedding width, for transformers' SigLIP, which has no projection head.

The residual stream keeps its own channels, centered, and the rest stay zero, so each norm is off by a known factor.
SigLIP's pooling cannot apply the head, because a norm lies on only one of its two paths. So an extra block does the
pooling: it adds the result to every token, scaled by `POOL_OUTPUT_SCALE` so that the tokens are negligible. SigLIP's
pooling then averages identical tokens, and its value matrix is the head. This preserves the embedding's direction,
but not its norm.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.distill.export.state_dict import convert_attention_pool_to_block, get_exported_mlp_width, unroll_blocks
from loopclip.models.config import VisionConfig
from loopclip.models.towers import VisionTower
from loopclip.models.transformer import BlockWeights

POOL_OUTPUT_SCALE = 1e8  # token values reach several thousand, and a norm must still square this in fp32
MEAN_CHANNEL_SCALE = 0.01  # of the pooled vector's mean, which norms would subtract: too small to affect their variance
EXTRA_CHANNEL_COUNT = 4  # that mean and a constant for the head's bias, each with its negative


class PaddedTower(NamedTuple):
    config: VisionConfig
    kernel: Tensor
    positions: Tensor
    blocks: list[BlockWeights]
    head: Tensor  # [D, D], applied to the last block's normalized tokens


def needs_padding(tower: VisionTower) -> bool:
    """Return whether `tower` has attention pooling and a head that is not the identity."""
    is_identity = torch.equal(tower.head, torch.eye(tower.head.shape[1])) and tower.head_bias is None
    return tower.attention_pool is not None and not is_identity


def find_padded_head_count(config: VisionConfig, embed_dim: int) -> int | None:
    """Return the fewest heads at width `embed_dim` that can hold every head of `config`, or None if no count can."""
    if embed_dim < config.width + EXTRA_CHANNEL_COUNT or config.pool_heads != config.heads:
        return None
    max_head_count = embed_dim // (config.width // config.heads)
    return next((count for count in range(config.heads, max_head_count + 1) if embed_dim % count == 0), None)


def pad_tower(tower: VisionTower, head_count: int) -> PaddedTower:
    """Pad `tower` to its embedding width, with `head_count` attention heads."""
    config = tower.config
    width, embed_dim = tower.head.shape
    sizes = {"width": embed_dim, "heads": head_count, "mlp_width": get_exported_mlp_width(config)}
    padded_config = config.model_copy(update=sizes | {"eps": config.eps * width / embed_dim})
    residual_projection = F.pad(torch.eye(width) - 1 / width, (0, embed_dim - width))  # [W, D]
    blocks = [_pad_block(block, config, padded_config, residual_projection) for block in unroll_blocks(tower)]

    signs = torch.tensor([1.0, -1.0])
    mean_channels = slice(width, width + 2)
    constant_channels = slice(width + 2, width + 4)
    pool_projection = residual_projection.clone()
    pool_projection[:, mean_channels] = signs * MEAN_CHANNEL_SCALE / width
    constant = torch.zeros(embed_dim)
    constant[constant_channels] = signs
    pool_block = convert_attention_pool_to_block(tower)
    pool_block = _pad_block(pool_block, config, padded_config, POOL_OUTPUT_SCALE * pool_projection)
    blocks.append(pool_block._replace(down_bias=pool_block.down_bias + POOL_OUTPUT_SCALE * constant))

    head = F.pad(tower.head, (0, 0, 0, embed_dim - width))
    head[mean_channels] = signs[:, None] * tower.head.sum(0) / (2 * MEAN_CHANNEL_SCALE)
    if tower.head_bias is not None:
        head[constant_channels] = signs[:, None] * tower.head_bias / 2
    kernel = torch.einsum("wcyx,wd->dcyx", tower.kernel, residual_projection)
    return PaddedTower(padded_config, kernel, tower.positions @ residual_projection, blocks, head)


def _pad_block(
    weights: BlockWeights, config: VisionConfig, padded_config: VisionConfig, residual_projection: Tensor
) -> BlockWeights:
    """Pad `weights` from `config` to `padded_config`. Its outputs are multiplied by `residual_projection` [W, D]."""
    channel_padding = padded_config.width - config.width
    mlp_padding = padded_config.mlp_width - len(weights.up_bias)
    head_dim = config.width // config.heads
    padded_head_dim = padded_config.width // padded_config.heads
    norm_scale = (config.width / padded_config.width) ** 0.5  # the zero channels lower a token's variance

    def pad_heads(matrix: Tensor) -> Tensor:
        """[W, N] -> [D, N], with each head's rows at the start of a wider head."""
        padding = (0, 0, 0, padded_head_dim - head_dim, 0, padded_config.heads - config.heads)
        return F.pad(matrix.unflatten(0, (config.heads, head_dim)), padding).flatten(0, 1)

    qkv_with_bias = torch.cat([F.pad(weights.qkv_weight, (0, channel_padding)), weights.qkv_bias[:, None]], 1)
    query, key, value = qkv_with_bias.chunk(3)
    qkv = torch.cat([pad_heads(query * (padded_head_dim / head_dim) ** 0.5), pad_heads(key), pad_heads(value)])
    return BlockWeights(
        attn_norm_weight=F.pad(weights.attn_norm_weight * norm_scale, (0, channel_padding)),
        attn_norm_bias=F.pad(weights.attn_norm_bias, (0, channel_padding)),
        mlp_norm_weight=F.pad(weights.mlp_norm_weight * norm_scale, (0, channel_padding)),
        mlp_norm_bias=F.pad(weights.mlp_norm_bias, (0, channel_padding)),
        qkv_weight=qkv[:, :-1],
        qkv_bias=qkv[:, -1],
        out_weight=pad_heads(weights.out_weight.T @ residual_projection).T,
        out_bias=weights.out_bias @ residual_projection,
        up_weight=F.pad(weights.up_weight, (0, channel_padding, 0, mlp_padding)),
        up_bias=F.pad(weights.up_bias, (0, mlp_padding)),
        down_weight=F.pad(residual_projection.T @ weights.down_weight, (0, mlp_padding)),
        down_bias=weights.down_bias @ residual_projection,
    )
