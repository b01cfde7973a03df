"""--format open_clip: a config and weights for open_clip's native towers, or for timm's ViT where they do not fit."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from loopclip.bank.teachers.base import OPEN_CLIP_CONFIG
from loopclip.bank.teachers.open_clip_teacher import OpenClipTeacher
from loopclip.distill.export.metadata import ExportMetadata, UnsupportedExportError
from loopclip.distill.export.state_dict import (
    StateDict,
    add_key_prefix,
    build_blocks_state_dict,
    convert_attention_pool_to_block,
    get_exported_mlp_width,
    require_standard_architecture,
    save_weights,
    unroll_blocks,
)
from loopclip.distill.export.tokenizer import UnsupportedTokenizerError, write_tokenizer
from loopclip.distill.runs.loading import LoadedModel
from loopclip.models.config import TextConfig, TowerConfig
from loopclip.models.towers import TextTower, VisionTower

ConfigDict = dict[str, Any]

NATIVE_LAYER_NAMES = ("ln_1.", "ln_2.", "attn.in_proj_", "attn.out_proj.", "mlp.c_fc.", "mlp.c_proj.")
TIMM_LAYER_NAMES = ("norm1.", "norm2.", "attn.qkv.", "attn.proj.", "mlp.fc1.", "mlp.fc2.")
TIMM_EPS = 1e-6  # a config can name timm's norm, but cannot pass it arguments
TIMM_POOL_TYPES = {"first": "token", "mean": "avg", "mean_then_norm": "avg", "attention": "map"}
TEXT_POOL_TYPES = {"end": "argmax", "last": "last", "first": "first", "mean": "avg"}


def write_open_clip(loaded: LoadedModel, metadata: ExportMetadata, directory: Path) -> None:
    """Write `loaded` into `directory`, or raise `UnsupportedExportError` if open_clip cannot represent it."""
    require_standard_architecture(metadata)
    student = loaded.embedder.model
    config = metadata.shape.vision
    if config.preprocess.resize != config.preprocess.size:
        cause = (
            f"its teacher resizes to {config.preprocess.resize} pixels and crops {config.preprocess.size}, "
            "and open_clip's transform has one size for both"
        )
        raise UnsupportedExportError(metadata, cause)
    model_config = _write_text_files(loaded, metadata, directory)
    # One flag selects QuickGELU for both of open_clip's native towers.
    has_same_gelu = model_config.setdefault("quick_gelu", _is_quick_gelu(config)) == _is_quick_gelu(config)
    if config.prefix == 1 and config.pooling != "attention" and not config.head_bias and has_same_gelu:
        model_config["vision_cfg"], state_dict = _convert_to_native_vit(student.visual)
    elif config.eps != TIMM_EPS:
        cause = f"its image tower needs timm's ViT, whose norms there have eps {TIMM_EPS}, not {config.eps}"
        raise UnsupportedExportError(metadata, cause)
    elif config.pooling == "attention" and (
        config.pool_heads != config.heads or config.pool_neurons < config.mlp_width
    ):
        raise UnsupportedExportError(metadata, "its attention pooling differs from its blocks in heads or MLP width")
    else:
        model_config["vision_cfg"], state_dict = _convert_to_timm_vit(student.visual)
    if student.text:
        state_dict |= _build_text_state_dict(student.text)
    else:
        state_dict |= student.frozen_text.tower.state_dict(prefix="text.")
    state_dict["logit_scale"] = student.logit_scale
    if metadata.logit_bias is not None:
        model_config["init_logit_bias"] = metadata.logit_bias
        state_dict["logit_bias"] = torch.tensor(metadata.logit_bias)
    _write_config(model_config, metadata, directory)
    save_weights(state_dict, directory / OpenClipTeacher.weights_filename, metadata.precision)


def write_tokenizer_directory(loaded: LoadedModel, metadata: ExportMetadata, directory: Path) -> None:
    """Write tokenizer.json into `directory`, and a text-only config from which open_clip builds the same tokenizer."""
    model_config = _write_text_files(loaded, metadata, directory)
    _write_config(model_config | {"vision_cfg": {}}, metadata, directory)


def _write_config(model_config: ConfigDict, metadata: ExportMetadata, directory: Path) -> None:
    preprocess_config = metadata.shape.vision.preprocess.model_dump(exclude={"resize", "rounds_down"})
    config = {"model_cfg": model_config, "preprocess_cfg": preprocess_config}
    (directory / OPEN_CLIP_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _write_text_files(loaded: LoadedModel, metadata: ExportMetadata, directory: Path) -> ConfigDict:
    """Write the tokenizer and any Hugging Face text config. Return open_clip's `model_cfg` without `vision_cfg`."""
    config = metadata.shape.text
    tokenizer: Any = loaded.embedder.tokenizer
    try:
        write_tokenizer(tokenizer, directory)
    except UnsupportedTokenizerError:
        if metadata.format != "open_clip" or not hasattr(tokenizer, "save_pretrained"):
            raise
        tokenizer.save_pretrained(directory)
    teacher_config: ConfigDict = {"text_cfg": {}}
    if config is None or config.tokenizer == "teacher":
        teacher_config = json.loads((loaded.get_teacher_directory() / OPEN_CLIP_CONFIG).read_bytes())["model_cfg"]
    model_config = {"embed_dim": metadata.shape.embed_dim, "custom_text": True}
    if config:
        text_config = _build_text_config(config, tokenizer, teacher_config["text_cfg"])
        return model_config | {"quick_gelu": _is_quick_gelu(config), "text_cfg": text_config}
    text_config = teacher_config["text_cfg"] | {"output_tokens": False}  # CoCa's tower also feeds a decoder
    if text_config.get("hf_model_name"):
        shutil.copyfile(loaded.get_teacher_directory() / "config.json", directory / "config.json")
        return model_config | {"text_cfg": text_config | {"hf_model_pretrained": False}}
    return model_config | {"quick_gelu": teacher_config.get("quick_gelu", False), "text_cfg": text_config}


def _build_text_config(config: TextConfig, tokenizer: Any, teacher_text_config: ConfigDict) -> ConfigDict:
    text_config = _build_transformer_config(config) | {
        "heads": config.heads,
        "context_length": config.tokens,
        "vocab_size": config.vocabulary,
        "pool_type": TEXT_POOL_TYPES[config.pooling],
        "no_causal_mask": not config.causal,
        "proj_bias": config.head_bias,
    }
    text_config |= {key: value for key, value in teacher_text_config.items() if "tokenizer" in key}
    if hasattr(tokenizer, "save_pretrained"):
        text_config.setdefault("hf_tokenizer_name", "tokenizer")
        if config.pooling == "end":  # "argmax" assumes that the end token has the highest id, as only CLIP's does
            text_config |= {"pool_type": "eos", "eos_id": tokenizer.eot_token_id, "pad_id": config.pad_id}
    return text_config


def _build_text_state_dict(tower: TextTower) -> StateDict:
    state_dict = build_blocks_state_dict(unroll_blocks(tower), "transformer.resblocks.", NATIVE_LAYER_NAMES)
    state_dict |= {"token_embedding.weight": tower.words, "positional_embedding": tower.positions}
    state_dict |= tower.norm.state_dict(prefix="ln_final.")
    if tower.head_bias is None:
        state_dict["text_projection"] = tower.head
    else:
        state_dict |= {"text_projection.weight": tower.head.T, "text_projection.bias": tower.head_bias}
    return add_key_prefix("text.", state_dict)


def _convert_to_native_vit(tower: VisionTower) -> tuple[ConfigDict, StateDict]:
    """Return the `vision_cfg` and weights of `tower` as open_clip's VisionTransformer."""
    config = tower.config
    assert tower.class_token is not None
    vision_config = _build_transformer_config(config) | {
        "image_size": config.preprocess.size,
        "patch_size": config.patch_size,
        "head_width": config.width // config.heads,
        "no_ln_pre": not config.pre_norm,
        "pool_type": "tok" if config.pooling == "first" else "avg",
        "final_ln_after_pool": config.pooling == "mean_then_norm",
    }
    state_dict = build_blocks_state_dict(unroll_blocks(tower), "transformer.resblocks.", NATIVE_LAYER_NAMES)
    state_dict |= tower.pre_norm.state_dict(prefix="ln_pre.") | tower.norm.state_dict(prefix="ln_post.")
    state_dict |= {"conv1.weight": tower.kernel, "class_embedding": tower.class_token}
    state_dict |= {"positional_embedding": tower.positions, "proj": tower.head}
    return vision_config, add_key_prefix("visual.", state_dict)


def _convert_to_timm_vit(tower: VisionTower) -> tuple[ConfigDict, StateDict]:
    """Return the `vision_cfg` and weights of `tower` as timm's VisionTransformer inside open_clip."""
    config = tower.config
    has_fc_norm = config.pooling == "mean_then_norm"
    vision_config = {
        "image_size": config.preprocess.size,
        "timm_model_name": "vit_base_patch16_224",  # any model of this class would do, since every size is overridden
        "timm_model_pretrained": False,
        "timm_pool": TIMM_POOL_TYPES[config.pooling],
        "timm_proj": "linear",
        "timm_proj_bias": config.head_bias,
        "timm_model_kwargs": {
            "img_size": config.preprocess.size,
            "patch_size": config.patch_size,
            "embed_dim": config.width,
            "depth": config.layout.depth,
            "num_heads": config.heads,
            "mlp_ratio": _compute_mlp_ratio(config),
            "act_layer": config.activation,
            "class_token": config.prefix > 0,
            "reg_tokens": max(config.prefix - 1, 0),
            "pre_norm": config.pre_norm,
            "global_pool": TIMM_POOL_TYPES[config.pooling],
            "fc_norm": has_fc_norm,
        },
    }
    trunk = build_blocks_state_dict(unroll_blocks(tower), "blocks.", TIMM_LAYER_NAMES)
    trunk |= {"patch_embed.proj.weight": tower.kernel, "pos_embed": tower.positions[None]}
    trunk |= tower.norm.state_dict(prefix="fc_norm." if has_fc_norm else "norm.")
    if config.pre_norm:
        trunk |= tower.pre_norm.state_dict(prefix="norm_pre.")
    else:
        trunk["patch_embed.proj.bias"] = torch.zeros(config.width)
    if tower.class_token is not None:
        prefix_tokens = tower.class_token.view(1, config.prefix, -1)
        trunk["cls_token"] = prefix_tokens[:, :1]
        if config.prefix > 1:
            trunk["reg_token"] = prefix_tokens[:, 1:]
    if tower.attention_pool:
        trunk |= add_key_prefix("attn_pool.", _build_timm_pool_state_dict(tower))
    state_dict = add_key_prefix("visual.trunk.", trunk) | {"visual.head.proj.weight": tower.head.T}
    if tower.head_bias is not None:
        state_dict["visual.head.proj.bias"] = tower.head_bias
    return vision_config, state_dict


def _build_timm_pool_state_dict(tower: VisionTower) -> StateDict:
    pool = convert_attention_pool_to_block(tower)
    width = tower.config.width
    layers = {
        "q": (pool.qkv_weight[:width], pool.qkv_bias[:width]),
        "kv": (pool.qkv_weight[width:], pool.qkv_bias[width:]),
        "proj": (pool.out_weight, pool.out_bias),
        "norm": (pool.mlp_norm_weight, pool.mlp_norm_bias),
        "mlp.fc1": (pool.up_weight, pool.up_bias),
        "mlp.fc2": (pool.down_weight, pool.down_bias),
    }
    state_dict = {"latent": torch.zeros(1, 1, width)}
    for name, (weight, bias) in layers.items():
        state_dict |= {f"{name}.weight": weight, f"{name}.bias": bias}
    return state_dict


def _build_transformer_config(config: TowerConfig) -> ConfigDict:
    """Return the keys that open_clip's native image and text configs have in common."""
    transformer_config: ConfigDict = {
        "layers": config.layout.depth,
        "width": config.width,
        "mlp_ratio": _compute_mlp_ratio(config),
        "norm_kwargs": {"eps": config.eps},
    }
    if config.activation == "gelu_tanh":
        transformer_config["act_kwargs"] = {"approximate": "tanh"}
    return transformer_config


def _compute_mlp_ratio(config: TowerConfig) -> float:
    """Return a ratio that gives the exported MLP width in open_clip and timm, which round width × ratio down."""
    mlp_width = get_exported_mlp_width(config)
    ratio = mlp_width / config.width
    return ratio if int(config.width * ratio) == mlp_width else (mlp_width + 0.5) / config.width


def _is_quick_gelu(config: TowerConfig) -> bool:
    return config.activation == "quick_gelu"
