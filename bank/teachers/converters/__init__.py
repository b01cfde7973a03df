"""Converters from a library's transformers to native towers, one module for each model family.

For an image tower, a converter defines two functions, and for a text tower the same with `text` in their names:
`read_image_settings(teacher)` reads the library's modules, and returns None for a teacher of another family.
`map_image_weights(model, preprocess)` reads only a nested state dict, and so needs no library.
A converter need not detect variants: a tower is used only if its output matches the teacher's.
"""

import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from loopclip.bank.teachers.weight_mapping import (
    build_text_config,
    build_text_tower,
    build_vision_config,
    build_vision_tower,
    nest_state_dict,
)
from loopclip.models.config import TextConfig, TowerConfigs, VisionConfig
from loopclip.models.towers import TextTower, VisionTower

if TYPE_CHECKING:
    from loopclip.bank.teachers.base import Teacher

MAX_RELATIVE_ERROR = 1e-3  # as a fraction of the embedding's L2 norm
MAX_MESSAGE_LENGTH = 300  # characters of an exception's message
PROBE_TEXTS = ["a dog", "Two people walk past a red brick church, in the rain!"]

Modality = Literal["image", "text"]


class ConvertedTowers(NamedTuple):
    """A teacher's native towers. A tower is None if the teacher lacks it or it cannot be converted."""

    vision: VisionTower | None
    text: TextTower | None

    @property
    def configs(self) -> TowerConfigs:
        return TowerConfigs(
            vision=self.vision.config if self.vision else None, text=self.text.config if self.text else None
        )


class ConversionResult(NamedTuple):
    tower: Any  # a VisionTower or a TextTower; None if the conversion failed
    failure_reason: str | None = None


@torch.no_grad()
def convert_tower(teacher: "Teacher", modality: Modality) -> ConversionResult:
    """Try each converter on the `modality` tower of `teacher`, and accept the first that reproduces its output.

    `teacher` must be on the CPU, and the tower is in fp32.
    """
    if modality == "image":
        size = teacher.preprocess.size
        probe = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    else:
        probe = teacher.tokenizer(PROBE_TEXTS)
    failure_reason = "no converter supports its architecture"
    for name, converter in _iterate_converters(modality):
        try:
            tower = _apply_converter(converter, teacher, modality)
            if tower is None:
                continue
            expected = teacher.encode_image(probe) if modality == "image" else teacher.encode_text(probe)
            error_norm = (tower(probe)[0] - expected).norm()
        except (AttributeError, RuntimeError, ValueError) as error:  # a variant that lacks a module or has other shapes
            message = " ".join(str(error).split())[:MAX_MESSAGE_LENGTH].rstrip(".")
            failure_reason = f"the converter {name} raised {type(error).__name__}: {message}"
            continue
        if error_norm <= MAX_RELATIVE_ERROR * expected.norm():
            return ConversionResult(tower)
        failure_reason = f"the converter {name} has a relative error of {error_norm / expected.norm():.1%}"
    return ConversionResult(None, failure_reason)


def restore_tower(state_dict: Mapping[str, Tensor], config: VisionConfig | TextConfig) -> Any:
    """Build the tower that `convert_tower` gave for a model with `state_dict`, from its recorded `config`.

    Returns None if no converter knows the keys, which a library may rename between its versions.
    """
    model = nest_state_dict(state_dict)
    for _, converter in _iterate_converters("image" if isinstance(config, VisionConfig) else "text"):
        with suppress(AttributeError):  # the keys are those of another family
            if isinstance(config, VisionConfig):
                return build_vision_tower(converter.map_image_weights(model, config.preprocess), config)
            return build_text_tower(converter.map_text_weights(model), config)
    return None


def _iterate_converters(modality: Modality) -> Iterator[tuple[str, Any]]:
    """Yield the name and module of each converter that has a `modality` tower."""
    for module in pkgutil.iter_modules(__path__):
        converter = import_module(f"{__name__}.{module.name}")
        if hasattr(converter, f"read_{modality}_settings"):
            yield module.name, converter


def _apply_converter(converter: Any, teacher: "Teacher", modality: Modality) -> VisionTower | TextTower | None:
    settings = getattr(converter, f"read_{modality}_settings")(teacher)
    if settings is None:
        return None
    model = nest_state_dict(teacher.model.state_dict())
    if modality == "image":
        weights = converter.map_image_weights(model, teacher.preprocess)
        return build_vision_tower(weights, build_vision_config(weights, settings, teacher.preprocess))
    weights = converter.map_text_weights(model)
    return build_text_tower(weights, build_text_config(weights, settings, teacher.tokenizer))
