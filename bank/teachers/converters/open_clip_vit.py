"""The converter for open_clip's own ViT and text transformer. SigLIP in open_clip uses the same text transformer."""

from typing import Any

from torch import Tensor

from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.weight_mapping import (
    TextWeights,
    TowerSettings,
    VisionWeights,
    build_block_weights,
    concatenate_linear_layers,
    get_optional,
    identify_activation,
)
from loopclip.models.config import Pooling, PreprocessConfig
from loopclip.models.transformer import BlockWeights

TEXT_POOLING: dict[str, Pooling] = {"argmax": "end", "eos": "end", "last": "last", "first": "first"}


def read_image_settings(teacher: Teacher) -> TowerSettings | None:
    if teacher.library != "open_clip":
        return None
    from open_clip.transformer import VisionTransformer

    vit: Any = teacher.image_tower
    if not isinstance(vit, VisionTransformer):
        return None
    pooling: Pooling = "first" if vit.pool_type == "tok" else "mean_then_norm" if vit.final_ln_after_pool else "mean"
    return TowerSettings(**_read_block_settings(vit.transformer), eps=vit.ln_post.eps, pooling=pooling)


def read_text_settings(teacher: Teacher) -> TowerSettings | None:
    if teacher.library != "open_clip":
        return None
    from open_clip.transformer import Transformer

    text_model = getattr(teacher.model, "text", teacher.model)  # the class CLIP holds the text tower's modules itself
    if not isinstance(getattr(text_model, "transformer", None), Transformer):
        return None
    pool_type = text_model.text_pool_type if text_model is teacher.model else text_model.pool_type
    return TowerSettings(
        **_read_block_settings(text_model.transformer),
        eps=text_model.ln_final.eps,
        pooling=TEXT_POOLING.get(pool_type, "mean"),
        causal=text_model.attn_mask is not None,
    )


def map_image_weights(model: Any, preprocess: PreprocessConfig) -> VisionWeights:
    vit = model.visual
    return VisionWeights(
        patches=vit.conv1,
        prefix=vit.class_embedding[None],
        positions=vit.positional_embedding,
        pre_norm=get_optional(vit, "ln_pre"),
        blocks=[_map_block_weights(layer) for layer in vit.transformer.resblocks],
        norm=vit.ln_post,
        head=get_optional(vit, "proj"),
    )


def map_text_weights(model: Any) -> TextWeights:
    text_model = getattr(model, "text", model)
    projection = get_optional(text_model, "text_projection")
    return TextWeights(
        words=text_model.token_embedding.weight,
        positions=text_model.positional_embedding,
        blocks=[_map_block_weights(layer) for layer in text_model.transformer.resblocks],
        norm=text_model.ln_final,
        head=projection if isinstance(projection, Tensor | None) else projection.weight.T,
        head_bias=get_optional(projection, "bias"),
    )


def _read_block_settings(transformer: Any) -> dict[str, Any]:
    first_layer = transformer.resblocks[0]
    return {"head_count": first_layer.attn.num_heads, "activation": identify_activation(first_layer.mlp.gelu)}


def _map_block_weights(layer: Any) -> BlockWeights:
    return build_block_weights(
        norms=(layer.ln_1, layer.ln_2),
        qkv=(layer.attn.in_proj_weight, layer.attn.in_proj_bias),
        out=concatenate_linear_layers(layer.attn.out_proj, scale=get_optional(layer, "ls_1.gamma")),
        up=concatenate_linear_layers(layer.mlp.c_fc),
        down=concatenate_linear_layers(layer.mlp.c_proj, scale=get_optional(layer, "ls_2.gamma")),
    )
