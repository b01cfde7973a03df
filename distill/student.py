"""The student model with open_clip's interface, its frozen text tower, and its tokenizer."""

import math
from operator import not_
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.loading import TEACHER_DIRECTORY, load_teacher_tokenizer
from loopclip.bank.teachers.tokenizer import import_tokenizers, load_clip_tokenizer
from loopclip.models.config import TeacherInfo, TextConfig, VisionConfig
from loopclip.models.towers import TextTower, Tower, VisionTower, trim_padding
from loopclip.runtime.config import FrozenConfig
from loopclip.runtime.errors import UserError

TOKENIZER_DIRECTORY = "tokenizer"  # inside a run directory


class StudentConfig(FrozenConfig):
    embed_dim: int
    vision: VisionConfig
    text: TextConfig | None  # None: the teacher's text tower, frozen
    frozen_vision: bool = Field(default=False, exclude_if=not_)  # the image tower is a copy of the teacher's

    @property
    def trained_towers(self) -> list[VisionConfig | TextConfig]:
        """The configs of the towers that train. The batch size and an epoch refer to the first."""
        return [tower for tower in (None if self.frozen_vision else self.vision, self.text) if tower]


class Student(nn.Module):
    """An image tower and an optional text tower. If `seed` is None, the weights are uninitialized."""

    def __init__(self, config: StudentConfig, seed: int | None) -> None:
        super().__init__()
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.visual = VisionTower(config.vision, config.embed_dim, generator)
        self.text = TextTower(config.text, config.embed_dim, generator) if config.text else None
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.logit_bias: Tensor | None
        self.register_buffer("logit_bias", None, persistent=False)
        self.frozen_text: Any = None  # a `FrozenTextTower`, if the teacher's text tower cannot be converted

    @property
    def towers(self) -> list[Tower]:
        return [self.visual] if self.text is None else [self.visual, self.text]

    def copy_logit_scale_and_bias(self, teacher: TeacherInfo) -> None:
        """Copy the logit scale and bias of `teacher`, which convert cosines in its embedding space to logits."""
        if teacher.logit_scale:
            self.logit_scale.data.fill_(math.log(teacher.logit_scale))
        if teacher.logit_bias is not None:
            self.logit_bias = torch.tensor(teacher.logit_bias, device=self.logit_scale.device)

    def set_device_and_dtype(self, device: torch.device, dtype: torch.dtype) -> "Student":
        """Move the student to `device`, and run its towers' matmuls in `dtype`."""
        for tower in self.towers:
            tower.set_device_and_dtype(device, dtype)
        return self.to(device)

    def forward(self, images: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        """Return the normalized embeddings of `images` and `tokens`, the logit scale, and any logit bias."""
        outputs = (self.encode_image(images, True), self.encode_text(tokens, True), self.logit_scale.exp())
        return outputs if self.logit_bias is None else (*outputs, self.logit_bias)

    def encode_image(self, images: Tensor, normalize: bool = False) -> Tensor:
        features = self.visual(images)[0]
        return F.normalize(features, dim=-1) if normalize else features

    def encode_text(self, tokens: Tensor, normalize: bool = False) -> Tensor:
        tower = self.text or self.frozen_text
        if tower is None:
            raise RuntimeError("This student has no text tower, because its teacher has none.")
        features = tower(tower.trim_tokens(tokens))[0]
        return F.normalize(features, dim=-1) if normalize else features


class FrozenTextTower(nn.Module):
    """Gives the `TextTower` interface to a teacher's text tower that has no converter, such as BERT or CoCa's."""

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self.tower: Any = teacher.get_text_module()
        self.pad_id = teacher.get_trimmable_pad_id()

    def trim_tokens(self, tokens: Tensor) -> Tensor:
        return tokens if self.pad_id is None else trim_padding(tokens, self.pad_id)

    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        output = self.tower(inputs)
        return output[0] if isinstance(output, tuple) else output, None  # CoCa's tower also returns its tokens

    def forward_intermediates(self, inputs: Tensor, hooks: object = None) -> list[Tensor]:
        """Return the tokens of `inputs` after each layer. `hooks` is ignored."""
        mask = self._get_attention_mask(inputs)
        return list(self.tower.transformer(inputs, attention_mask=mask, output_hidden_states=True).hidden_states[1:])

    def project_tokens(self, tokens: Tensor) -> Tensor:
        return self.tower.proj(tokens)

    def pool_and_project(self, tokens: Tensor, inputs: Tensor) -> Tensor:
        output = SimpleNamespace(last_hidden_state=tokens, pooler_output=None)
        return self.project_tokens(self.tower.pooler(output, self._get_attention_mask(inputs)))

    def _get_attention_mask(self, inputs: Tensor) -> Tensor:
        if self.pad_id is None:
            raise UserError("Grounding cannot read this text tower's layers. Use a student with --text 3b4i.")
        return (inputs != self.pad_id).long()


def count_parameters(config: VisionConfig | TextConfig, embed_dim: int) -> int:
    """Count the parameters of a tower with `config` and `embed_dim`, without allocating them."""
    tower_class: Any = VisionTower if isinstance(config, VisionConfig) else TextTower
    with torch.device("meta"):
        return sum(weight.numel() for weight in tower_class(config, embed_dim, None).parameters())


def parse_tokenizer_kind(name: str, teacher_has_text: bool) -> str:
    """Return "teacher", "clip" or "hf" for the --tokenizer value `name`."""
    if name == "teacher" and not teacher_has_text:
        return "clip"
    if name not in ("teacher", "clip") and not name.startswith("hf:"):
        raise UserError(f"Unknown tokenizer {name!r}. Set --tokenizer to teacher, clip or hf:NAME.")
    return name.partition(":")[0]


def load_tokenizer(kind: str, bank: Bank | None, hf_source: str | Path) -> Any:
    """Load CLIP's tokenizer, the one of `bank`'s teacher, or the one at `hf_source`, according to `kind`.

    If `bank` is None, "teacher" means CLIP's.
    """
    if kind == "clip" or (kind == "teacher" and bank is None):
        return load_clip_tokenizer({})
    if kind == "teacher" and bank is not None:
        bank.require_valid_files(f"{TEACHER_DIRECTORY}/")
        return load_teacher_tokenizer(bank.root, bank.teacher)
    try:
        return import_tokenizers().HFTokenizer(str(hf_source), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"The tokenizer {hf_source} did not load: {error}") from error


def load_student_tokenizer(config: StudentConfig, bank: Bank, hf_source: str | Path) -> Any:
    """Load the tokenizer that `config` names, or return None if the student uses the teacher's text tower."""
    return load_tokenizer(config.text.tokenizer, bank, hf_source) if config.text else None
