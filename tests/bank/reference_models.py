"""Reference outputs from open_clip, timm and transformers, computed with none of loopclip's code."""

from typing import NamedTuple

import open_clip
import timm
import torch
import transformers
from torch import Tensor


class ReferenceOutputs(NamedTuple):
    pixels: Tensor  # [N, 3, S, S]
    images: Tensor  # [N, D]
    layers: list[Tensor]  # each block's tokens, the learned ones first
    texts: Tensor | None = None
    logits: Tensor | None = None  # [images, texts]


@torch.no_grad()
def run_open_clip(name, images, texts, tag=None, tokenizer=None):
    model, transform = open_clip.create_model_from_pretrained(name, tag)
    pixels = torch.stack([transform(image) for image in images])
    tokens = (tokenizer or open_clip.get_tokenizer(name))(texts)
    image_features, text_features, scale, *bias = model.eval()(pixels, tokens)
    intermediates = model.visual.forward_intermediates(pixels, output_fmt="NLC", output_extra_tokens=True)
    patches = intermediates["image_intermediates"]
    prefix_tokens = intermediates.get("image_intermediates_prefix", [None] * len(patches))
    logits = scale * image_features @ text_features.T + sum(bias)
    return ReferenceOutputs(
        pixels, image_features, _prepend_prefix_tokens(zip(patches, prefix_tokens, strict=True)), text_features, logits
    )


@torch.no_grad()
def run_timm(name, images):
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(image) for image in images])
    if not hasattr(model, "num_prefix_tokens"):
        return ReferenceOutputs(pixels, model.forward_head(model.forward_features(pixels), pre_logits=True), [])
    final_tokens, layers = model.forward_intermediates(pixels, output_fmt="NLC", return_prefix_tokens=True)
    return ReferenceOutputs(
        pixels,
        model.forward_head(final_tokens, pre_logits=True),
        _prepend_prefix_tokens(layers) if model.num_prefix_tokens else layers,
    )


@torch.no_grad()
def run_transformers(name, images, texts):
    model, loading_info = transformers.AutoModel.from_pretrained(name, dtype="float32", output_loading_info=True)
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")["pixel_values"]
    if not hasattr(model, "text_model"):
        output = model(pixels, output_hidden_states=True)
        # A classifier's checkpoint has no pooler, and the classifier reads CLS.
        pooled = output.last_hidden_state[:, 0] if loading_info["missing_keys"] else output.pooler_output.flatten(1)
        return ReferenceOutputs(pixels, pooled, [layer for layer in output.hidden_states[1:] if layer.ndim == 3])
    context_length = model.config.text_config.max_position_embeddings
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(texts, padding="max_length", max_length=context_length, truncation=True, return_tensors="pt")
    output = model(input_ids=tokens["input_ids"], pixel_values=pixels, output_hidden_states=True)
    layers = list(output.vision_model_output.hidden_states[1:])
    return ReferenceOutputs(pixels, output.image_embeds, layers, output.text_embeds, output.logits_per_image)


def _prepend_prefix_tokens(layers):
    return [
        patches if prefix_tokens is None else torch.cat([prefix_tokens, patches], 1)
        for patches, prefix_tokens in layers
    ]


def l2_normalize(rows):
    return torch.nn.functional.normalize(torch.as_tensor(rows).float(), dim=-1)


def compute_logits(teacher, images, texts):
    """Compute logits [images, texts] with the scale and bias in `teacher`, a TeacherInfo."""
    return teacher.logit_scale * l2_normalize(images) @ l2_normalize(texts).T + (teacher.logit_bias or 0)


def compute_min_cosine(actual, expected):
    return torch.cosine_similarity(torch.as_tensor(actual).float(), expected, dim=-1).min().item()


def stack_first_tokens(layers, patch_count):
    """Return [N, layers, W] as a bank stores it: CLS, or the mean patch for a tower with only `patch_count` tokens."""
    return torch.stack([layer[:, 0] if layer.shape[1] > patch_count else layer.mean(1) for layer in layers], 1)
