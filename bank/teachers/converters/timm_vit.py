"""The converter for timm's ViT, alone or inside open_clip: SigLIP, SigLIP 2, DINOv2 and plain ViTs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.weight_mapping import (
    AttentionPoolWeights,
    TowerSettings,
    VisionWeights,
    build_block_weights,
    concatenate_linear_layers,
    get_optional,
    identify_activation,
)
from loopclip.models.config import Pooling, PreprocessConfig
from loopclip.models.transformer import BlockWeights


def read_image_settings(teacher: Teacher) -> TowerSettings | None:
    if teacher.library not in ("timm", "open_clip"):
        return None
    from timm.models import VisionTransformer

    vit: Any = getattr(teacher.image_tower, "trunk", teacher.image_tower)
    if not isinstance(vit, VisionTransformer):
        return None
    has_norm_after_pooling = isinstance(vit.fc_norm, nn.LayerNorm)
    poolings: dict[str, Pooling] = {"map": "attention", "avg": "mean_then_norm" if has_norm_after_pooling else "mean"}
    return TowerSettings(
        head_count=vit.blocks[0].attn.num_heads,
        activation=identify_activation(vit.blocks[0].mlp.act),
        eps=(vit.fc_norm if has_norm_after_pooling else vit.norm).eps,
        pooling=poolings.get(vit.global_pool, "first"),
        pool_head_count=vit.attn_pool.num_heads if vit.attn_pool else 0,
    )


def map_image_weights(model: Any, preprocess: PreprocessConfig) -> VisionWeights:
    vit = get_optional(model, "visual.trunk") or model
    head = get_optional(model, "visual.head.proj") or get_optional(vit, "head")  # open_clip adds the first
    positions = vit.pos_embed[0]
    prefix_tokens = [getattr(vit, name)[0] for name in ("cls_token", "reg_token") if hasattr(vit, name)]
    return VisionWeights(
        patches=vit.patch_embed.proj,
        prefix=torch.cat([positions[:0], *prefix_tokens]),
        positions=positions,
        pre_norm=get_optional(vit, "norm_pre"),
        blocks=[_map_block_weights(block) for block in vit.blocks],
        norm=get_optional(vit, "fc_norm") or vit.norm,
        pool=_map_pool_weights(vit.attn_pool) if hasattr(vit, "attn_pool") else None,
        head=head and head.weight.T,
        head_bias=get_optional(head, "bias"),
    )


def _map_block_weights(block: Any) -> BlockWeights:
    return build_block_weights(
        norms=(block.norm1, block.norm2),
        qkv=concatenate_linear_layers(block.attn.qkv),
        out=concatenate_linear_layers(block.attn.proj, scale=get_optional(block, "ls1.gamma")),
        up=concatenate_linear_layers(block.mlp.fc1),
        down=concatenate_linear_layers(block.mlp.fc2, scale=get_optional(block, "ls2.gamma")),
    )


def _map_pool_weights(pool: Any) -> AttentionPoolWeights:
    return AttentionPoolWeights(
        query=F.linear(pool.latent, *concatenate_linear_layers(pool.q)).flatten(),
        keys_and_values=concatenate_linear_layers(pool.kv),
        out=concatenate_linear_layers(pool.proj),
        norm=pool.norm,
        up=concatenate_linear_layers(pool.mlp.fc1),
        down=concatenate_linear_layers(pool.mlp.fc2),
    )
