"""--format transformers: a standard CLIPModel or SiglipModel, with its processor and sentence-transformers' config."""

from pathlib import Path
from typing import Any

import torch
import transformers

from loopclip.bank.teachers.library_logging import silence_model_libraries
from loopclip.bank.transforms import RESAMPLING_FILTERS
from loopclip.distill.export.metadata import ExportMetadata, UnsupportedExportError
from loopclip.distill.export.siglip_padding import find_padded_head_count, needs_padding, pad_tower
from loopclip.distill.export.state_dict import (
    StateDict,
    add_key_prefix,
    build_blocks_state_dict,
    convert_attention_pool_to_block,
    get_exported_mlp_width,
    require_standard_architecture,
    save_weights,
    unroll_blocks,
    write_json_files,
)
from loopclip.distill.export.tokenizer import write_tokenizer
from loopclip.distill.runs.loading import LoadedModel
from loopclip.distill.student import Student
from loopclip.models.config import PreprocessConfig, TowerConfig, VisionConfig
from loopclip.models.towers import TextTower, VisionTower
from loopclip.models.transformer import BlockWeights

ConfigDict = dict[str, Any]

LAYER_NAMES = ("layer_norm1.", "layer_norm2.", "self_attn.qkv_proj.", "self_attn.out_proj.", "mlp.fc1.", "mlp.fc2.")
ACTIVATION_NAMES = {"gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh", "quick_gelu": "quick_gelu"}
# By architecture: the config values that its model class fixes, in the image tower and in the text tower.
REQUIRED_CONFIG_VALUES = {
    "CLIP": (
        {"pooling": "first", "prefix": 1, "pre_norm": True, "head_bias": False},
        {"pooling": "end", "causal": True, "head_bias": False},
    ),
    "Siglip": ({"pooling": "attention", "prefix": 0, "pre_norm": False}, {"pooling": "last", "causal": False}),
}


def write_transformers(loaded: LoadedModel, metadata: ExportMetadata, directory: Path) -> None:
    """Write `loaded` into `directory`, or raise `UnsupportedExportError` if neither model class can represent it."""
    require_standard_architecture(metadata)
    architecture = _select_architecture(metadata)
    student = loaded.embedder.model
    tokenizer: Any = loaded.embedder.tokenizer
    text_config = _build_tower_config(student.text.config, student.text.config.layout.depth) | {
        "vocab_size": len(student.text.words),
        "max_position_embeddings": len(student.text.positions),
        "bos_token_id": tokenizer.sot_token_id,
        "eos_token_id": tokenizer.eot_token_id,
        "pad_token_id": student.text.pad_id,
    }
    convert_student = _convert_to_clip if architecture == "CLIP" else _convert_to_siglip
    # transformers also builds a default SiglipConfig, and warns that its token ids exceed its vocabulary.
    with silence_model_libraries():
        model_config, state_dict = convert_student(student, metadata, text_config)
        model_config.architectures = [f"{architecture}Model"]
        model_config.dtype = "float32"
        model_config.save_pretrained(directory)
    state_dict |= _build_text_state_dict(student.text)
    save_weights(state_dict, directory / "model.safetensors", metadata.precision)
    write_tokenizer(tokenizer, directory, attends_to_padding=architecture == "Siglip")
    json_files = {"preprocessor_config.json": build_processor_config(metadata.shape.vision.preprocess, architecture)}
    json_files |= _build_sentence_transformers_files(tokenizer.context_length)
    write_json_files(json_files, directory)


def _select_architecture(metadata: ExportMetadata) -> str:
    """Return the key of `REQUIRED_CONFIG_VALUES` that both towers match."""
    config = metadata.shape
    if config.vision.preprocess.resize_mode == "longest":
        raise UnsupportedExportError(metadata, "its teacher pads images, which CLIP's and SigLIP's processors do not")
    for architecture, required_values in REQUIRED_CONFIG_VALUES.items():
        pairs = zip((config.vision, config.text), required_values, strict=True)
        if all(tower_config and values.items() <= dict(tower_config).items() for tower_config, values in pairs):
            return architecture
    raise UnsupportedExportError(metadata, "its two towers match neither CLIP's architecture nor SigLIP's")


def _convert_to_clip(student: Student, metadata: ExportMetadata, text_config: ConfigDict) -> tuple[Any, StateDict]:
    """Return the CLIPConfig, and all weights but the text encoder's."""
    tower = student.visual
    assert student.text is not None and tower.class_token is not None
    if metadata.logit_bias is not None:
        raise UnsupportedExportError(metadata, "its towers have CLIP's architecture, and CLIPModel has no logit bias")
    state_dict = _build_encoder_state_dict(unroll_blocks(tower), "vision_model") | {
        "vision_model.embeddings.class_embedding": tower.class_token,
        "vision_model.embeddings.patch_embedding.weight": tower.kernel,
        "vision_model.embeddings.position_embedding.weight": tower.positions,
        "visual_projection.weight": tower.head.T,
        "text_projection.weight": student.text.head.T,
        "logit_scale": student.logit_scale,
    }
    state_dict |= tower.pre_norm.state_dict(prefix="vision_model.pre_layrnorm.")  # transformers' spelling
    state_dict |= tower.norm.state_dict(prefix="vision_model.post_layernorm.")
    projection = {"projection_dim": metadata.shape.embed_dim}
    vision_config = _build_vision_config(tower.config, tower.config.layout.depth) | projection
    config = transformers.CLIPConfig(text_config=text_config | projection, vision_config=vision_config, **projection)
    return config, state_dict


def _convert_to_siglip(student: Student, metadata: ExportMetadata, text_config: ConfigDict) -> tuple[Any, StateDict]:
    """Return the SiglipConfig, and all weights but the text encoder's."""
    assert student.text is not None
    embed_dim = metadata.shape.embed_dim
    if needs_padding(student.visual):
        vision_config, state_dict = _convert_padded_siglip_vision(student.visual, metadata)
    else:
        vision_config, state_dict = _convert_native_siglip_vision(student.visual)
    text_bias = student.text.head_bias
    state_dict |= {
        "vision_model.embeddings.patch_embedding.bias": torch.zeros(embed_dim),
        "text_model.head.weight": student.text.head.T,
        "text_model.head.bias": torch.zeros(embed_dim) if text_bias is None else text_bias,
        "logit_scale": student.logit_scale[None],
        "logit_bias": torch.tensor([metadata.logit_bias or 0.0]),
    }
    text_config = text_config | {"projection_size": embed_dim}
    return transformers.SiglipConfig(text_config=text_config, vision_config=vision_config), state_dict


def _convert_native_siglip_vision(tower: VisionTower) -> tuple[ConfigDict, StateDict]:
    """Convert a `tower` with an identity head, which SiglipModel represents directly."""
    pool = convert_attention_pool_to_block(tower)
    pool_state_dict = {
        "probe": torch.zeros(1, 1, tower.config.width),
        "attention.in_proj_weight": pool.qkv_weight,
        "attention.in_proj_bias": pool.qkv_bias,
        "attention.out_proj.weight": pool.out_weight,
        "attention.out_proj.bias": pool.out_bias,
        "layernorm.weight": pool.mlp_norm_weight,
        "layernorm.bias": pool.mlp_norm_bias,
        "mlp.fc1.weight": pool.up_weight,
        "mlp.fc1.bias": pool.up_bias,
        "mlp.fc2.weight": pool.down_weight,
        "mlp.fc2.bias": pool.down_bias,
    }
    state_dict = _build_encoder_state_dict(unroll_blocks(tower), "vision_model")
    state_dict |= tower.norm.state_dict(prefix="vision_model.post_layernorm.")
    state_dict |= add_key_prefix("vision_model.head.", pool_state_dict)
    state_dict["vision_model.embeddings.patch_embedding.weight"] = tower.kernel
    state_dict["vision_model.embeddings.position_embedding.weight"] = tower.positions
    return _build_vision_config(tower.config, tower.config.layout.depth), state_dict


def _convert_padded_siglip_vision(tower: VisionTower, metadata: ExportMetadata) -> tuple[ConfigDict, StateDict]:
    """Convert a `tower` with a projection head, by the construction in siglip_padding.py."""
    embed_dim = metadata.shape.embed_dim
    if metadata.precision == "fp16":
        raise UnsupportedExportError(metadata, "the block that replaces its head has weights that overflow fp16")
    head_count = find_padded_head_count(tower.config, embed_dim)
    if head_count is None:
        cause = f"SiglipModel has no image projection, and the tower is too wide to pad one into {embed_dim} channels"
        raise UnsupportedExportError(metadata, cause)
    padded = pad_tower(tower, head_count)
    vision_config = _build_vision_config(padded.config, len(padded.blocks))
    with torch.device("meta"):
        model = transformers.SiglipModel(transformers.SiglipConfig(vision_config=vision_config))
    pool_state_dict = model.vision_model.head.state_dict(prefix="vision_model.head.")
    state_dict = {name: torch.zeros(tensor.shape) for name, tensor in pool_state_dict.items()}
    state_dict["vision_model.head.attention.in_proj_weight"][2 * embed_dim :] = padded.head.T
    state_dict |= _build_encoder_state_dict(padded.blocks, "vision_model") | {
        "vision_model.embeddings.patch_embedding.weight": padded.kernel,
        "vision_model.embeddings.position_embedding.weight": padded.positions,
        "vision_model.post_layernorm.weight": torch.ones(embed_dim),
        "vision_model.post_layernorm.bias": torch.zeros(embed_dim),
        "vision_model.head.attention.out_proj.weight": torch.eye(embed_dim),
    }
    return vision_config, state_dict


def _build_text_state_dict(tower: TextTower) -> StateDict:
    state_dict = _build_encoder_state_dict(unroll_blocks(tower), "text_model")
    state_dict |= tower.norm.state_dict(prefix="text_model.final_layer_norm.")
    state_dict["text_model.embeddings.token_embedding.weight"] = tower.words
    state_dict["text_model.embeddings.position_embedding.weight"] = tower.positions
    return state_dict


def _build_encoder_state_dict(blocks: list[BlockWeights], module_name: str) -> StateDict:
    """Name `blocks` as the encoder of `module_name`, with each fused qkv tensor split in three."""
    state_dict = build_blocks_state_dict(blocks, f"{module_name}.encoder.layers.", LAYER_NAMES)
    for fused_name in [name for name in state_dict if "qkv_proj" in name]:
        for letter, tensor in zip("qkv", state_dict.pop(fused_name).chunk(3), strict=True):
            state_dict[fused_name.replace("qkv", letter)] = tensor
    return state_dict


def _build_tower_config(config: TowerConfig, depth: int) -> ConfigDict:
    return {
        "hidden_size": config.width,
        "intermediate_size": get_exported_mlp_width(config),
        "num_hidden_layers": depth,
        "num_attention_heads": config.heads,
        "hidden_act": ACTIVATION_NAMES[config.activation],
        "layer_norm_eps": config.eps,
    }


def _build_vision_config(config: VisionConfig, depth: int) -> ConfigDict:
    return _build_tower_config(config, depth) | {"image_size": config.preprocess.size, "patch_size": config.patch_size}


def build_processor_config(preprocess: PreprocessConfig, architecture: str) -> ConfigDict:
    square_size = {"height": preprocess.resize, "width": preprocess.resize}
    return {
        "processor_class": f"{architecture}Processor",
        "image_processor_type": f"{architecture}ImageProcessor",
        "size": square_size if preprocess.resize_mode == "squash" else {"shortest_edge": preprocess.resize},
        "resample": int(RESAMPLING_FILTERS[preprocess.interpolation]),
        "do_center_crop": True,
        "crop_size": {"height": preprocess.size, "width": preprocess.size},
        "do_convert_rgb": True,
        "do_normalize": True,
        "image_mean": preprocess.mean,
        "image_std": preprocess.std,
    }


def _build_sentence_transformers_files(context_length: int) -> dict[str, Any]:
    """Return sentence-transformers' JSON files by name, set to pad every text to `context_length`.

    By default it pads only to the longest text of a batch, which changes SigLIP's text embeddings.
    """
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    config = {
        "modality_config": {
            modality: {"method": f"get_{modality}_features", "method_output_name": "pooler_output"}
            for modality in ("text", "image")
        },
        "module_output_name": "sentence_embedding",
        "processing_kwargs": {"text": {"padding": "max_length", "max_length": context_length}},
    }
    return {"modules.json": [module], "sentence_bert_config.json": config}
