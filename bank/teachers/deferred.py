"""A teacher whose native towers come straight from its weights file, so that its library is often never imported."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.converters import Modality, restore_tower
from loopclip.models.config import TeacherInfo, TextConfig, VisionConfig
from loopclip.models.towers import TextTower
from loopclip.runtime.errors import UserError


class DeferredTeacher(Teacher):
    """The teacher `info`, whose weights are at `weights_path`. `info` must have its tower configs.

    `load_tokenizer` and `load_library_teacher` are called on first use. Converting a tower needs neither.
    """

    def __init__(
        self,
        info: TeacherInfo,
        weights_path: Path,
        load_tokenizer: Callable[[], Any],
        load_library_teacher: Callable[[], Teacher],
    ) -> None:
        self.info = info
        self.library = info.library
        self.preprocess = info.preprocess
        self.weights_path = weights_path
        self.weights_filename = weights_path.name
        self._load_tokenizer = load_tokenizer
        self._load_library_teacher = load_library_teacher
        self._library_teacher: Teacher | None = None
        self._device = torch.device("cpu")

    @property
    def library_teacher(self) -> Teacher:
        """The library's teacher. Loading it verifies the tower configs of `info` against its model."""
        if self._library_teacher is None:
            teacher = self._load_library_teacher()
            self._require_same_towers(teacher)
            teacher.move_to_device(self._device)
            self._library_teacher = teacher
        return self._library_teacher

    def _require_same_towers(self, teacher: Teacher) -> None:
        for modality in get_args(Modality):
            config = self._get_tower_config(modality)
            if config is None:
                continue
            tower = teacher.convert_tower(modality)
            if tower is None or tower.config != config:
                raise UserError(
                    f"The {modality} tower that the bank records for {self.info.name} does not compute what "
                    f"the installed model library does. Install the release that built the bank, or build a new one."
                )

    def _get_tower_config(self, modality: Modality) -> VisionConfig | TextConfig | None:
        assert self.info.towers is not None
        return self.info.towers.vision if modality == "image" else self.info.towers.text

    @cached_property
    def tokenizer(self) -> Any:
        return self._load_tokenizer() if self.info.has_text else None

    @cached_property
    def model(self) -> Any:
        return self.library_teacher.model

    @cached_property
    def image_tower(self) -> nn.Module:  # type: ignore[override]
        return self.library_teacher.image_tower

    @cached_property
    def transform(self) -> Callable[[Image.Image], Tensor]:  # type: ignore[override]
        return self.library_teacher.transform

    def convert_tower(self, modality: Modality) -> Any:
        config = self._get_tower_config(modality)
        if config is None:
            return None
        tower = restore_tower(load_file(self.weights_path), config)
        if isinstance(tower, TextTower):
            tower.words.data = tower.words.clone()  # a view would keep the whole file mapped
        return tower or self.library_teacher.convert_tower(modality)

    def move_to_device(self, device: torch.device) -> None:
        self._device = device
        if self._library_teacher:
            self._library_teacher.move_to_device(device)

    def encode_image(self, images: Tensor) -> Tensor:
        return self.library_teacher.encode_image(images)

    def encode_text(self, tokens: Tensor) -> Tensor:
        return self.library_teacher.encode_text(tokens)

    def encode_reference_texts(self, texts: Sequence[str], device: torch.device) -> Tensor:
        return self.library_teacher.encode_reference_texts(texts, device)

    def get_text_module(self) -> nn.Module:
        return self.library_teacher.get_text_module()

    def get_trimmable_pad_id(self) -> int | None:
        return self.library_teacher.get_trimmable_pad_id()

    def save_config(self, directory: Path) -> None:
        self.library_teacher.save_config(directory)
