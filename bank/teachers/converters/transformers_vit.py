"""The converter for transformers' ViT, and for DINOv2 with or without registers."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.weight_mapping import (
    TowerSettings,
    VisionWeights,
    build_block_weights,
    concatenate_linear_layers,
    get_optional,
    identify_activation,
)
from loopclip.models.config import PreprocessConfig
from loopclip.models.transformer import BlockWeights


def read_image_settings(teacher: Teacher) -> TowerSettings | None:
    vit = teacher.model
    if teacher.library != "hf" or vit.config.model_type not in ("vit", "dinov2", "dinov2_with_registers"):
        return None
    layers: Any = teacher.get_vision_blocks()
    return TowerSettings(
        head_count=vit.config.num_attention_heads,
        activation=identify_activation(layers[0].mlp.activation_fn),
        eps=vit.layernorm.eps,
        pooling="first",
        head_tanh=get_optional(vit, "pooler") is not None,
    )


def map_image_weights(model: Any, preprocess: PreprocessConfig) -> VisionWeights:
    stem = model.embeddings
    patches = stem.patch_embeddings.projection
    class_position, patch_positions = stem.position_embeddings[0].tensor_split([1])
    registers = [stem.register_tokens[0]] if hasattr(stem, "register_tokens") else []
    # DINOv2 resamples its position embeddings to the input's grid. Only the variant with registers antialiases.
    grid = patch_positions.T.unflatten(1, (math.isqrt(len(patch_positions)), -1))
    side = preprocess.size // patches.weight.shape[-1]
    if side != grid.shape[1]:
        grid = F.interpolate(grid[None], side, mode="bicubic", antialias=bool(registers))[0]
    layers = get_optional(model, "encoder.layer") or model.layers
    return VisionWeights(
        patches=patches,
        prefix=torch.cat([stem.cls_token[0] + class_position, *registers]),
        positions=grid.flatten(1).T,
        blocks=[_map_block_weights(layer) for layer in layers],
        norm=model.layernorm,
        head=get_optional(model, "pooler.dense.weight.T"),
        head_bias=get_optional(model, "pooler.dense.bias"),
    )


def _map_block_weights(layer: Any) -> BlockWeights:
    is_dino = hasattr(layer, "layer_scale1")
    attention = layer.attention
    return build_block_weights(
        norms=(layer.norm1, layer.norm2) if is_dino else (layer.layernorm_before, layer.layernorm_after),
        qkv=concatenate_linear_layers(attention.q_proj, attention.k_proj, attention.v_proj),
        out=concatenate_linear_layers(attention.o_proj, scale=get_optional(layer, "layer_scale1.lambda1")),
        up=concatenate_linear_layers(layer.mlp.fc1),
        down=concatenate_linear_layers(layer.mlp.fc2, scale=get_optional(layer, "layer_scale2.lambda1")),
    )
