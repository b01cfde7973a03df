"""The converter for transformers' CLIP and SigLIP. SigLIP 2 at a fixed resolution uses SigLIP's class."""

from typing import Any

import torch.nn.functional as F

from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.weight_mapping import (
    AttentionPoolWeights,
    TextWeights,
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
    model_type = _get_model_type(teacher)
    if model_type not in ("clip", "clip_vision_model", "siglip", "siglip_vision_model"):
        return None
    vit = getattr(teacher.model, "vision_model", teacher.model)
    common_fields = _read_block_settings(vit) | {"eps": vit.post_layernorm.eps}
    if model_type.startswith("clip"):
        return TowerSettings(**common_fields, pooling="first")
    return TowerSettings(**common_fields, pooling="attention", pool_head_count=vit.head.attention.num_heads)


def read_text_settings(teacher: Teacher) -> TowerSettings | None:
    model_type = _get_model_type(teacher)
    if model_type not in ("clip", "siglip"):
        return None
    text_model = teacher.model.text_model
    return TowerSettings(
        **_read_block_settings(text_model),
        eps=text_model.final_layer_norm.eps,
        pooling="end" if model_type == "clip" else "last",
        causal=model_type == "clip",
    )


def map_image_weights(model: Any, preprocess: PreprocessConfig) -> VisionWeights:
    vit = getattr(model, "vision_model", model)
    stem = vit.embeddings
    positions = stem.position_embedding.weight
    return VisionWeights(
        patches=stem.patch_embedding,
        prefix=stem.class_embedding[None] if hasattr(stem, "class_embedding") else positions[:0],
        positions=positions,
        pre_norm=get_optional(vit, "pre_layrnorm"),  # transformers' spelling
        blocks=[_map_block_weights(layer) for layer in vit.encoder.layers],
        norm=vit.post_layernorm,
        pool=_map_pool_weights(vit.head) if hasattr(vit, "head") else None,
        head=get_optional(model, "visual_projection.weight.T"),
    )


def map_text_weights(model: Any) -> TextWeights:
    text_model = model.text_model
    head = get_optional(text_model, "head") or model.text_projection  # SigLIP's or CLIP's
    return TextWeights(
        words=text_model.embeddings.token_embedding.weight,
        positions=text_model.embeddings.position_embedding.weight,
        blocks=[_map_block_weights(layer) for layer in text_model.encoder.layers],
        norm=text_model.final_layer_norm,
        head=head.weight.T,
        head_bias=get_optional(head, "bias"),
    )


def _get_model_type(teacher: Teacher) -> str:
    return teacher.model.config.model_type if teacher.library == "hf" else ""


def _read_block_settings(tower: Any) -> dict[str, Any]:
    activation = identify_activation(tower.encoder.layers[0].mlp.activation_fn)
    return {"head_count": tower.config.num_attention_heads, "activation": activation}


def _map_block_weights(layer: Any) -> BlockWeights:
    return build_block_weights(
        norms=(layer.layer_norm1, layer.layer_norm2),
        qkv=concatenate_linear_layers(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
        out=concatenate_linear_layers(layer.self_attn.out_proj),
        up=concatenate_linear_layers(layer.mlp.fc1),
        down=concatenate_linear_layers(layer.mlp.fc2),
    )


def _map_pool_weights(pool: Any) -> AttentionPoolWeights:
    weight = pool.attention.in_proj_weight
    bias = pool.attention.in_proj_bias
    width = pool.probe.shape[-1]
    return AttentionPoolWeights(
        query=F.linear(pool.probe.flatten(), weight[:width], bias[:width]),
        keys_and_values=(weight[width:], bias[width:]),
        out=concatenate_linear_layers(pool.attention.out_proj),
        norm=pool.layernorm,
        up=concatenate_linear_layers(pool.mlp.fc1),
        down=concatenate_linear_layers(pool.mlp.fc2),
    )
