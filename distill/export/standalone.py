"""Loads a loopclip safetensors export from its directory. It needs torch, safetensors and, for text, tokenizers<1.

from load import Student
student = Student()
student.embed_images(images)  # [B, 3, H, W] in [0, 1] -> L2-normalized embeddings
student.embed_texts(["a dog"])
"""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

CLIP_VOCABULARY_SIZE = 49408

Weights = dict[str, Tensor]
Shape = dict[str, Any]  # a tower's config, from "shape" in loopclip.json


class Student:
    """An image-text pair's logit is `logit_scale` times its cosine, plus `logit_bias` where that is not None.

    `folder` is the export's directory. `description` is the content of loopclip.json, which is read by default.
    """

    def __init__(
        self, folder: str | Path = Path(__file__).parent, device: str = "cpu", description: dict[str, Any] | None = None
    ) -> None:
        self.folder = Path(folder).resolve()
        self.device = device
        metadata = description or json.loads((self.folder / "loopclip.json").read_bytes())
        self.config = metadata["shape"]
        self.towers = metadata["towers"]
        self.logit_scale = metadata["logit_scale"]
        self.logit_bias = metadata["logit_bias"]

    @cached_property
    def vision(self) -> Weights:
        return self._load_weights("vision")

    @cached_property
    def text(self) -> Weights:
        return self._load_weights("text")

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self.folder / "tokenizer" / "tokenizer.json"))

    def embed_images(self, images: Tensor) -> Tensor:
        """Resize, crop and normalize `images` [B, 3, H, W] in [0, 1], and return their L2-normalized embeddings."""
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise ValueError(
                f"images is {images.dtype} of shape {list(images.shape)}. Give floats from 0 to 1, shaped [B, 3, H, W]."
            )
        images = images.to(self.device, torch.float32)
        return self.encode_image(_preprocess_images(images, **self.config["vision"]["preprocess"]))

    def embed_texts(self, texts: list[str]) -> Tensor:
        """Tokenize `texts`, and return their L2-normalized embeddings."""
        self._require_tower("text")
        encodings = self.tokenizer.encode_batch([texts] if isinstance(texts, str) else texts)
        return self.encode_text(torch.tensor([encoding.ids for encoding in encodings], device=self.device))

    @torch.no_grad()
    def encode_image(self, images: Tensor) -> Tensor:
        """Embed `images` that are already cropped and normalized."""
        config = self.config["vision"]
        weights = self.vision
        x = F.conv2d(images, weights["kernel"], stride=config["patch_size"]).flatten(2).mT
        if config["prefix"]:
            x = torch.cat([weights["class_token"].view(config["prefix"], -1).expand(len(x), -1, -1), x], 1)
        x = x + weights["positions"]
        if config["pre_norm"]:
            x = _apply_norm(x, weights, config, "pre_norm")
        return _forward_tower(x, weights, config)

    @torch.no_grad()
    def encode_text(self, tokens: Tensor) -> Tensor:
        """Embed `tokens` [B, T], padded to the full context length."""
        config = self.config["text"]
        weights = self.text
        if config is None:
            return F.normalize(self._open_clip_text_tower(tokens), dim=1)
        x = weights["words"][tokens] + weights["positions"]
        if config["pooling"] != "end":
            return _forward_tower(x, weights, config)
        last_indices = ((tokens != config["pad_id"]) * torch.arange(tokens.shape[1], device=self.device)).amax(1)
        end_indices = (last_indices + int(config["pad_ends"])).clamp(max=tokens.shape[1] - 1)
        if config["inherited"] or config["vocabulary"] == CLIP_VOCABULARY_SIZE:
            # That is the end token. A text can also contain it literally, and is pooled at the first one.
            end_indices = (tokens == tokens.gather(1, end_indices[:, None])).int().argmax(1)
        if config["causal"]:
            x = x[:, : int(end_indices.max()) + 1]
        return _forward_tower(x, weights, config, end_indices)

    @cached_property
    def _open_clip_text_tower(self) -> Any:
        """The teacher's frozen text tower, built by open_clip, for an architecture that this file lacks."""
        import open_clip

        directory = self.folder / "tokenizer"
        config = json.loads((directory / "open_clip_config.json").read_bytes())["model_cfg"]
        text_config = config["text_cfg"] | {"output_tokens": False}
        if text_config.get("hf_model_name"):
            text_config |= {"hf_model_name": str(directory), "hf_model_pretrained": False}
        unused_vision_config = {"layers": 1, "width": 64, "image_size": 16}
        quick_gelu = config.get("quick_gelu", False)
        tower = open_clip.CustomTextCLIP(config["embed_dim"], unused_vision_config, text_config, quick_gelu).text
        tower.load_state_dict(self.text)
        return tower.eval().to(self.device)

    def _require_tower(self, tower: str) -> None:
        if tower not in self.towers:
            raise ValueError(f"This export has no {tower} tower.")

    def _load_weights(self, tower: str) -> Weights:
        self._require_tower(tower)
        tensors = load_file(self.folder / f"{tower}.safetensors", self.device)
        weights = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
        return weights | _merge_deltas(weights)


def _merge_deltas(weights: Weights) -> Weights:
    """Add each loop iteration's deltas to its block's shared tensors, as stack.blocks.BLOCK.ITERATION.NAME."""
    merged = {}
    for name, delta in weights.items():
        block, separator, suffix = name.partition(".deltas.")
        iteration, _, tensor_name = suffix.partition(".")
        if separator and tensor_name.endswith("_bias"):
            merged[f"{block}.{iteration}.{tensor_name}"] = weights[f"{block}.{tensor_name}"] + delta
        elif separator and tensor_name.endswith(".left"):
            matrix_name = tensor_name.replace(".left", "_weight")
            right = weights[name.replace(".left", ".right")]
            merged[f"{block}.{iteration}.{matrix_name}"] = weights[f"{block}.{matrix_name}"] + delta @ right
    return merged


def _preprocess_images(
    images: Tensor,
    size: int,
    resize: int,
    resize_mode: str,
    interpolation: str,
    mean: list[float],
    std: list[float],
    rounds_down: bool = False,
) -> Tensor:
    """Resize `images` to `resize` pixels, center-crop or pad them to `size`, and normalize them."""
    sides = images.shape[-2:]
    height, width = {
        "squash": [resize, resize],
        "shortest": [int(resize * side / min(sides)) for side in sides],
        "longest": [max(1, round(resize * side / max(sides))) for side in sides],
    }[resize_mode]
    images = F.interpolate(images, [height, width], mode=interpolation, antialias=True).clamp(0, 1)
    to_integer = int if rounds_down else round
    top, left = (to_integer((side - size) / 2) if side >= size else -((size - side) // 2) for side in (height, width))
    images = F.pad(images, (-left, size + left - width, -top, size + top - height))  # negative padding crops
    return (images - images.new_tensor(mean)[:, None, None]) / images.new_tensor(std)[:, None, None]


def _forward_tower(x: Tensor, weights: Weights, config: Shape, end_indices: Tensor | None = None) -> Tensor:
    """Map tokens `x` [B, T, W] to L2-normalized embeddings. `end_indices` [B] is needed for "end" pooling."""
    first_block = 0
    for phase_index, (block_count, loop_count) in enumerate(config["layout"]["phases"]):
        phase_input = x
        for iteration in range(loop_count):
            if phase_index == config["layout"]["adapted"]:
                x = F.linear(torch.cat([x, phase_input], -1), weights["stack.adapter"])
            for block_index in range(first_block, first_block + block_count):
                x = _forward_block(x, weights, config, block_index, iteration if config["per_loop"] else 0)
        first_block += block_count
    output = _pool_tokens(x, weights, config, end_indices) @ weights["head"] + weights.get("head_bias", 0)
    return F.normalize(output.tanh() if config["head_tanh"] else output, dim=1)


def _forward_block(x: Tensor, tower_weights: Weights, config: Shape, block_index: int, iteration: int) -> Tensor:
    block_name = f"stack.blocks.{block_index}"
    # The iteration's tensors, which have its deltas merged in, replace the shared ones.
    weights = _select_weights(tower_weights, block_name) | _select_weights(tower_weights, f"{block_name}.{iteration}")
    width = config["width"]
    norms = weights["norms"][iteration]
    out_bias, down_bias = weights["output_biases"][iteration]
    gates = weights["gates"][iteration] if "gates" in weights else x.new_ones(width + config["mlp_width"])

    normed = F.layer_norm(x, (width,), norms[0], norms[1], config["eps"])
    qkv = F.linear(normed, weights["qkv_weight"], weights["qkv_bias"])
    query, key, value = qkv.unflatten(-1, (3, config["heads"], -1)).permute(2, 0, 3, 1, 4)
    attention_output = F.scaled_dot_product_attention(query, key, value, is_causal=config["causal"])
    x = x + F.linear(attention_output.transpose(1, 2).flatten(2) * gates[:width], weights["out_weight"], out_bias)

    normed = F.layer_norm(x, (width,), norms[2], norms[3], config["eps"])
    hidden = _apply_activation(F.linear(normed, weights["up_weight"], weights["up_bias"]), config)
    return x + F.linear(hidden * gates[width:], weights["down_weight"], down_bias)


def _pool_tokens(x: Tensor, weights: Weights, config: Shape, end_indices: Tensor | None) -> Tensor:
    """Apply the final norm and the pooling: [B, T, W] -> [B, W]."""
    pooling = config["pooling"]
    patches = x[:, config.get("prefix", 0) :]
    if pooling == "attention":
        pool_weights = _select_weights(weights, "attention_pool")
        return _forward_attention_pool(_apply_norm(patches, weights, config), pool_weights, config)
    if pooling == "mean":
        return _apply_norm(patches, weights, config).mean(1)
    if pooling == "mean_then_norm":
        return _apply_norm(patches.mean(1), weights, config)
    pool_index = {"first": 0, "last": -1, "end": end_indices}[pooling]
    return _apply_norm(x[torch.arange(len(x)), pool_index], weights, config)


def _forward_attention_pool(tokens: Tensor, weights: Weights, config: Shape) -> Tensor:
    means = (tokens @ weights["queries"].T).softmax(1).mT @ tokens  # [B, heads, W]
    values = torch.einsum("bhw,hdw->bhd", means, weights["value_weight"].unflatten(0, (config["pool_heads"], -1)))
    x = F.linear(values.flatten(1), weights["out_weight"], weights["out_bias"])
    hidden = F.linear(_apply_norm(x, weights, config), weights["up_weight"], weights["up_bias"])
    return x + F.linear(_apply_activation(hidden, config), weights["down_weight"], weights["down_bias"])


def _select_weights(weights: Weights, module_name: str) -> Weights:
    """Return the `weights` of `module_name`, without that prefix."""
    prefix = f"{module_name}."
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def _apply_norm(x: Tensor, weights: Weights, config: Shape, name: str = "norm") -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], config["eps"])


def _apply_activation(x: Tensor, config: Shape) -> Tensor:
    if config["activation"] == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate="tanh" if config["activation"] == "gelu_tanh" else "none")
