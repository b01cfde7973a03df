"""Image-text teachers, loaded by open_clip."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import open_clip
from open_clip.transform import PreprocessCfg, image_transform_v2, merge_preprocess_dict
from torch import Tensor, nn

from loopclip.bank.teachers.base import OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS_FILENAME, SkipWeightInitialization, Teacher
from loopclip.bank.teachers.custom_weights import load_custom_weights
from loopclip.bank.teachers.tokenizer import load_open_clip_tokenizer
from loopclip.models.config import PreprocessConfig
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError


def get_open_clip_config(name: str, tag: str | None) -> dict[str, Any]:
    """Return the model config of `name`, with the activation that the pretrained weights `tag` need."""
    config = open_clip.get_model_config(name)
    if "vision_cfg" not in config or "text_cfg" not in config:
        raise UserError(f"{name} lacks an image tower or a text tower. Choose a CLIP or SigLIP model.")
    # open_clip only warns when a tag's weights need QuickGELU and the architecture has none.
    if tag and open_clip.get_pretrained_cfg(name, tag).get("quick_gelu"):
        config["quick_gelu"] = True
    return config


class OpenClipTeacher(Teacher):
    """An open_clip model. `name` is an architecture, or starts with hf-hub: or local-dir:.

    `tag` selects an architecture's pretrained weights, and the checkpoint `weights` replaces them.
    """

    library = "open_clip"
    weights_filename = OPEN_CLIP_WEIGHTS_FILENAME

    def __init__(self, name: str, tag: str | None = None, weights: Path | None = None) -> None:
        # As in open_clip's trainer, a checkpoint uses the named architecture's activation, regardless of the tag.
        self.config = get_open_clip_config(name, None if weights else tag)
        directory = Path(name.removeprefix("local-dir:")) if name.startswith("local-dir:") else None
        text_config = dict(self.config["text_cfg"])
        if text_config.get("hf_model_name"):
            text_config["hf_model_pretrained"] = False
            if directory and (directory / "config.json").exists():
                text_config["hf_model_name"] = str(directory)  # else open_clip asks the Hub for it
        with SkipWeightInitialization():
            self.model = open_clip.create_model(
                name,
                None if weights else tag,
                load_weights=weights is None,
                require_pretrained=weights is None,
                force_quick_gelu=self.config.get("quick_gelu", False),
                force_preprocess_cfg=_infer_preprocess_config(name, tag) if weights and ":" not in name else None,
                text_cfg=text_config,
            )
        if weights:
            load_custom_weights(self.model, weights)
        self.image_tower = self.model.eval().requires_grad_(False).visual
        self.tokenizer = load_open_clip_tokenizer(name, text_config)

        self.preprocess_config = dict(self.model.visual.preprocess_cfg)
        self.transform = image_transform_v2(PreprocessCfg(**self.preprocess_config), is_train=False)
        size = self.preprocess_config["size"]
        sides = {size} if isinstance(size, int) else set(size)
        if len(sides) > 1:
            raise UserError(f"{name} takes images of {size}. Choose a teacher with a square input.")
        self.preprocess = PreprocessConfig(
            size=min(sides),
            resize=min(sides),
            resize_mode=self.preprocess_config["resize_mode"],
            interpolation="bilinear" if self.preprocess_config["interpolation"] == "bilinear" else "bicubic",
            mean=self.preprocess_config["mean"],
            std=self.preprocess_config["std"],
        )

    def encode_image(self, images: Tensor) -> Tensor:
        return self.model.encode_image(images)

    def encode_text(self, tokens: Tensor) -> Tensor:
        return self.model.encode_text(tokens)

    def get_text_module(self) -> nn.Module:
        if hasattr(self.model, "text"):
            return self.model.text
        config = self.config
        tower = open_clip.model._build_text_tower(
            config["embed_dim"], config["text_cfg"], config.get("quick_gelu", False)
        )
        tower.load_state_dict({name: self.model.state_dict()[name] for name in tower.state_dict()})
        return tower.eval()

    def get_trimmable_pad_id(self) -> int | None:
        """Return the padding ID of a transformers text tower, which masks padding unless it uses max pooling."""
        tower: Any = getattr(self.model, "text", None)
        masks_padding = (
            isinstance(tower, open_clip.hf_model.HFTextEncoder) and type(tower.pooler).__name__ != "MaxPooler"
        )
        return tower.pad_id if masks_padding else None

    def save_config(self, directory: Path) -> None:
        config = {"model_cfg": self.config, "preprocess_cfg": self.preprocess_config}
        (directory / OPEN_CLIP_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        if hasattr(self.tokenizer, "save_pretrained"):
            self.tokenizer.save_pretrained(directory)
        if self.config["text_cfg"].get("hf_model_name"):
            self.model.text.config.save_pretrained(directory)


def _infer_preprocess_config(architecture: str, tag: str | None) -> dict[str, Any]:
    """Return the preprocessing of `architecture`'s pretrained weights `tag`, or of all its tags if they agree.

    A checkpoint does not record it, and fine-tuning keeps that of the pretrained weights.
    """
    tags = [tag] if tag else open_clip.list_pretrained_tags_by_model(architecture)
    defaults = {key: value for key, value in asdict(PreprocessCfg()).items() if key != "size"}
    configs = [
        merge_preprocess_dict(defaults, open_clip.get_pretrained_cfg(architecture, pretrained_tag))
        for pretrained_tag in tags
    ] or [defaults]
    if any(config != configs[0] for config in configs):
        raise UserError(
            f"The published weights of {architecture} use different preprocessing. Name those that yours were "
            f"fine-tuned from, as --teacher {architecture}/TAG, with one of: {', '.join(tags)}."
        )
    log_info(f"Images are preprocessed with mean {configs[0]['mean']} and resize mode {configs[0]['resize_mode']}.")
    return configs[0]
