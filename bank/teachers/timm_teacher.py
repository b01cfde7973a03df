"""Image-only teachers, loaded by timm."""

import json
from pathlib import Path

import timm
from safetensors.torch import load_file
from torch import Tensor

from loopclip.bank.teachers.base import Teacher
from loopclip.models.config import PreprocessConfig
from loopclip.runtime.errors import UserError


class TimmTeacher(Teacher):
    """A timm model whose embedding is its classifier's input. `name` is a model name, or the Path of a saved copy."""

    library = "timm"

    def __init__(self, name: str | Path) -> None:
        if isinstance(name, Path):
            self.config = json.loads((name / "config.json").read_bytes())
            self.model = timm.create_model(
                self.config["architecture"],
                pretrained_cfg_overlay={"input_size": self.config["data"]["input_size"]},
                **self.config.get("model_args", {}) | {"num_classes": 0},
            )
            self.model.load_state_dict(load_file(name / self.weights_filename))
        else:
            short_name = name.removeprefix("timm/")
            is_repository = "/" in short_name
            self.model = timm.create_model(
                f"hf-hub:{name}" if is_repository else short_name, pretrained=True, num_classes=0
            )
            pretrained_config = self.model.pretrained_cfg
            self.config = {
                "architecture": ".".join(
                    filter(None, (pretrained_config["architecture"], pretrained_config.get("tag")))
                ),
                # A repository may change its architecture's sizes or pooling.
                "model_args": timm.models.load_model_config_from_hf(name)[2] if is_repository else {},
                "data": timm.data.resolve_model_data_config(self.model),
            }
        self.image_tower = self.model.eval().requires_grad_(False)
        data_config = self.config["data"]
        _, size, other_side = data_config["input_size"]
        if size != other_side or data_config["crop_mode"] not in ("center", "squash"):
            raise UserError(f"{name} does not take a square, central crop. Choose a teacher that does.")
        self.transform = timm.data.create_transform(**data_config)
        self.preprocess = PreprocessConfig(
            size=size,
            resize=int(size / data_config["crop_pct"]),
            resize_mode="squash" if data_config["crop_mode"] == "squash" else "shortest",
            interpolation=data_config["interpolation"],
            mean=data_config["mean"],
            std=data_config["std"],
        )

    def encode_image(self, images: Tensor) -> Tensor:
        return self.model(images)

    def save_config(self, directory: Path) -> None:
        (directory / "config.json").write_text(json.dumps(self.config, indent=2), encoding="utf-8")
