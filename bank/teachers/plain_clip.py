"""Copying one of open_clip's plain CLIP models into a bank without importing open_clip, which takes seconds.

A config with only the keys below determines both native towers. The copy and its TeacherInfo are those that
`OpenClipTeacher.save` gives. open_clip loads the copy before the bank is committed, and must agree with both.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from loopclip.bank.teachers.base import (
    OPEN_CLIP_CONFIG,
    OPEN_CLIP_WEIGHTS_FILENAME,
    require_distinct_texts,
    save_weights,
)
from loopclip.bank.teachers.converters.open_clip_vit import map_image_weights, map_text_weights
from loopclip.bank.teachers.tokenizer import import_tokenizers, load_clip_tokenizer
from loopclip.bank.teachers.weight_mapping import (
    TowerSettings,
    build_text_config,
    build_text_tower,
    build_vision_config,
    nest_state_dict,
)
from loopclip.models.config import CLIP_PREPROCESS, MAX_DEPTH, Activation, PreprocessConfig, TeacherInfo, TowerConfigs
from loopclip.runtime.errors import wrap_write_errors

# The keys that a plain config may have, with open_clip's defaults.
MODEL_KEYS = {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg"}
VISION_DEFAULTS = {"image_size": 224, "patch_size": 16, "layers": 12, "width": 768, "head_width": 64}
TEXT_DEFAULTS = {"context_length": 77, "vocab_size": 49408, "layers": 12, "width": 512, "heads": 8}
PREPROCESS_DEFAULTS: dict[str, Any] = {
    "size": None,  # replaced by the model's image size
    "mode": "RGB",
    "mean": CLIP_PREPROCESS.mean,
    "std": CLIP_PREPROCESS.std,
    "interpolation": "bicubic",
    "resize_mode": "shortest",
    "fill_color": 0,
}
LAYER_NORM_EPS = 1e-5
MLP_RATIO = 4
# The architecture and the Hub repository of each --teacher alias that is plain.
PUBLISHED_MODELS = {
    "dfn2b": ("ViT-B-16-quickgelu", "apple/DFN2B-CLIP-ViT-B-16"),
    "laion2b": ("ViT-B-16", "laion/CLIP-ViT-B-16-laion2B-s34B-b88K"),
    "openai": ("ViT-B-16-quickgelu", "timm/vit_base_patch16_clip_224.openai"),
}


class PlainClip(NamedTuple):
    config: dict[str, Any]  # the contents of the bank's open_clip_config.json
    state_dict: dict[str, Tensor]
    info: TeacherInfo  # without `weights_sha256`

    def save(self, directory: Path) -> TeacherInfo:
        """Write the config and the weights to `directory`, and return the complete TeacherInfo."""
        directory.mkdir(parents=True, exist_ok=True)
        with wrap_write_errors(directory):
            (directory / OPEN_CLIP_CONFIG).write_text(json.dumps(self.config, indent=2), encoding="utf-8")
            weights_sha256 = save_weights(self.state_dict, directory / OPEN_CLIP_WEIGHTS_FILENAME)
        return self.info.model_copy(update={"weights_sha256": weights_sha256})


def read_plain_clip(spec: str, directory: Path | None, name: str) -> PlainClip | None:
    """Read the teacher in `directory`, or else the alias `spec` from the Hugging Face cache, under `name`.

    Returns None for anything but a complete plain CLIP. Its library then loads it, or reports what is wrong.
    """
    try:
        config, weights_path = _locate_local_model(directory) if directory else _locate_published_model(spec)
        config = _complete_config(config)
        state_dict = {key: tensor.float() for key, tensor in load_file(weights_path).items()}
        if {key: tuple(tensor.shape) for key, tensor in state_dict.items()} != _get_shapes(config["model_cfg"]):
            return None
        return PlainClip(config, state_dict, _build_info(config, state_dict, name))
    except (AttributeError, LookupError, OSError, SafetensorError, TypeError, ValueError, ZeroDivisionError):
        return None


def _locate_local_model(directory: Path) -> tuple[dict[str, Any], Path]:
    return json.loads((directory / OPEN_CLIP_CONFIG).read_bytes()), directory / OPEN_CLIP_WEIGHTS_FILENAME


def _locate_published_model(alias: str) -> tuple[dict[str, Any], Path]:
    architecture, repository = PUBLISHED_MODELS[alias]
    from huggingface_hub import hf_hub_download

    open_clip_directory = Path(import_tokenizers().__file__).parent
    model_config = json.loads((open_clip_directory / "model_configs" / f"{architecture}.json").read_bytes())
    weights_path = hf_hub_download(repository, OPEN_CLIP_WEIGHTS_FILENAME, local_files_only=True)
    return {"model_cfg": model_config}, Path(weights_path)


def _complete_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with all of its preprocessing keys. Raises ValueError unless it is plain."""
    model_config = config["model_cfg"]
    preprocess_config = PREPROCESS_DEFAULTS | config.get("preprocess_cfg", {})
    size = (VISION_DEFAULTS | model_config["vision_cfg"])["image_size"]
    is_plain = (
        model_config.keys() <= MODEL_KEYS
        and model_config["vision_cfg"].keys() <= VISION_DEFAULTS.keys()
        and model_config["text_cfg"].keys() <= TEXT_DEFAULTS.keys()
        and max(model_config[tower].get("layers", 0) for tower in ("vision_cfg", "text_cfg")) <= MAX_DEPTH
        and preprocess_config.keys() == PREPROCESS_DEFAULTS.keys()
        and (preprocess_config["mode"], preprocess_config["fill_color"]) == ("RGB", 0)
    )
    if not is_plain:
        raise ValueError("the config has other keys or values than a plain CLIP")
    return {"model_cfg": model_config, "preprocess_cfg": preprocess_config | {"size": [size, size]}}


def _get_shapes(model_config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor of open_clip's class CLIP with `model_config`."""
    vision = VISION_DEFAULTS | model_config["vision_cfg"]
    text = TEXT_DEFAULTS | model_config["text_cfg"]
    patch_count = (vision["image_size"] // vision["patch_size"]) ** 2
    shapes: dict[str, tuple[int, ...]] = {
        "logit_scale": (),
        "visual.conv1.weight": (vision["width"], 3, vision["patch_size"], vision["patch_size"]),
        "visual.class_embedding": (vision["width"],),
        "visual.positional_embedding": (1 + patch_count, vision["width"]),
        "visual.proj": (vision["width"], model_config["embed_dim"]),
        "token_embedding.weight": (text["vocab_size"], text["width"]),
        "positional_embedding": (text["context_length"], text["width"]),
        "text_projection": (text["width"], model_config["embed_dim"]),
    }
    # Each of these has a weight, and a bias of the weight's length.
    weight_shapes: dict[str, tuple[int, ...]] = {
        "visual.ln_pre.": (vision["width"],),
        "visual.ln_post.": (vision["width"],),
        "ln_final.": (text["width"],),
    }
    for tower_prefix, tower in (("visual.", vision), ("", text)):
        width = tower["width"]
        for layer_index in range(tower["layers"]):
            block_prefix = f"{tower_prefix}transformer.resblocks.{layer_index}"
            weight_shapes |= {
                f"{block_prefix}.ln_1.": (width,),
                f"{block_prefix}.ln_2.": (width,),
                f"{block_prefix}.attn.in_proj_": (3 * width, width),
                f"{block_prefix}.attn.out_proj.": (width, width),
                f"{block_prefix}.mlp.c_fc.": (MLP_RATIO * width, width),
                f"{block_prefix}.mlp.c_proj.": (width, MLP_RATIO * width),
            }
    for prefix, shape in weight_shapes.items():
        shapes |= {f"{prefix}weight": shape, f"{prefix}bias": shape[:1]}
    return shapes


@torch.no_grad()
def _build_info(config: dict[str, Any], state_dict: dict[str, Tensor], name: str) -> TeacherInfo:
    """Describe the model with `config` and `state_dict`, after checking that it tells texts apart."""
    model_config = config["model_cfg"]
    embed_dim = model_config["embed_dim"]
    vision = VISION_DEFAULTS | model_config["vision_cfg"]
    text = TEXT_DEFAULTS | model_config["text_cfg"]
    preprocess = PreprocessConfig(
        size=vision["image_size"],
        resize=vision["image_size"],
        **{key: config["preprocess_cfg"][key] for key in ("resize_mode", "interpolation", "mean", "std")},
    )
    activation: Activation = "quick_gelu" if model_config.get("quick_gelu") else "gelu"
    vision_settings = TowerSettings(
        head_count=vision["width"] // vision["head_width"], activation=activation, eps=LAYER_NORM_EPS, pooling="first"
    )
    text_settings = TowerSettings(
        head_count=text["heads"], activation=activation, eps=LAYER_NORM_EPS, pooling="end", causal=True
    )
    if vision["width"] % vision_settings.head_count or text["width"] % text_settings.head_count:
        raise ValueError("a width is not a multiple of its head count")
    model = nest_state_dict(state_dict)
    tokenizer = load_clip_tokenizer(text)
    text_weights = map_text_weights(model)
    vision_config = build_vision_config(map_image_weights(model, preprocess), vision_settings, preprocess)
    text_config = build_text_config(text_weights, text_settings, tokenizer)
    text_tower = build_text_tower(text_weights, text_config)
    require_distinct_texts(tokenizer, lambda tokens: text_tower(text_tower.trim_tokens(tokens))[0], name)
    vision_params = sum(tensor.numel() for key, tensor in state_dict.items() if key.startswith("visual."))
    return TeacherInfo(
        name=name,
        library="open_clip",
        embed_dim=embed_dim,
        preprocess=preprocess,
        depth=vision["layers"],
        width=vision["width"],
        patches_per_side=vision_config.patches_per_side,
        towers=TowerConfigs(vision=vision_config, text=text_config),
        logit_scale=model.logit_scale.exp().item(),
        vision_params=vision_params,
        text_params=sum(map(Tensor.numel, state_dict.values())) - vision_params - model.logit_scale.numel(),
        vision_gmacs=vision_config.count_gmacs(embed_dim),
        text_gmacs=text_config.count_gmacs(embed_dim),
    )
