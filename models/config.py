"""Architecture configs of teacher and student towers, their multiply-add counts, and a teacher's metadata."""

import re
from operator import not_
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from loopclip.runtime.config import FrozenConfig
from loopclip.runtime.errors import UserError

MAX_DEPTH = 256
CLIP_VOCABULARY_SIZE = 49408

Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]
# One token (the first, a text's end token or the last position), the mean of the patches, or attention pooling.
Pooling = Literal["first", "end", "last", "mean", "mean_then_norm", "attention"]


class PreprocessConfig(FrozenConfig):
    """A model's evaluation transform: resize to `resize` pixels, center-crop to `size`, and normalize."""

    size: int
    resize: int
    resize_mode: Literal["shortest", "squash", "longest"]
    interpolation: Literal["bicubic", "bilinear"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    # For an odd margin, transformers rounds the crop offset down, and torchvision rounds it to even.
    rounds_down: bool = Field(default=False, exclude_if=not_)

    def with_size(self, size: int) -> "PreprocessConfig":
        """Return the config with the same crop fraction for an input of `size` pixels."""
        return self.model_copy(update={"size": size, "resize": round(self.resize * size / self.size)})


CLIP_PREPROCESS = PreprocessConfig(
    size=224,
    resize=224,
    resize_mode="shortest",
    interpolation="bicubic",
    mean=(0.48145466, 0.4578275, 0.40821073),
    std=(0.26862954, 0.26130258, 0.27577711),
)


class LoopSchedule(FrozenConfig):
    """Which block runs at each layer: consecutive phases, each of some distinct blocks that are looped together."""

    phases: tuple[tuple[int, int], ...]  # (block count, loop count)
    # The index of a retrofit's core phase, where an adapter merges the core's input into every loop iteration.
    adapted: int | None = None

    @classmethod
    def parse(cls, text: str) -> "LoopSchedule":
        """Parse `text` such as 3b4i, 8b1i+1b4i or 2+2b4i+2."""
        lowercase = text.lower()
        core_match = re.fullmatch(r"(?:(\d{1,4})\+)?(\d{1,4})b(\d{1,4})i(?:\+(\d{1,4}))?", lowercase)
        schedule = None
        if core_match:
            schedule = cls.from_prelude_core_coda(*(int(count or 0) for count in core_match.groups()))
        elif re.fullmatch(r"\d{1,4}b\d{1,4}i(\+\d{1,4}b\d{1,4}i)+", lowercase):
            phases = re.findall(r"(\d+)b(\d+)i", lowercase)
            schedule = cls(phases=tuple((int(block_count), int(loop_count)) for block_count, loop_count in phases))
        if not schedule or any(0 in phase for phase in schedule.phases) or schedule.depth > MAX_DEPTH:
            raise UserError(
                f"{text!r} is not a tower. Write NbMi for N blocks looped M times, as in 3b4i; several of those in "
                f"turn, as in 8b1i+1b4i; or P+NbMi+C for a retrofit, as in 2+2b4i+2. The depth may be 1 to {MAX_DEPTH}."
            )
        return schedule

    @classmethod
    def from_prelude_core_coda(cls, prelude: int, block_count: int, loop_count: int, coda: int) -> "LoopSchedule":
        """Create a core of `block_count` blocks looped `loop_count` times.

        `prelude` and `coda` count the unshared blocks before and after it. With any, the schedule is a retrofit.
        """
        before = [(prelude, 1)] if prelude else []
        after = [(coda, 1)] if coda else []
        core_index = len(before) if before or after else None
        return cls(phases=(*before, (block_count, loop_count), *after), adapted=core_index)

    def __str__(self) -> str:
        return "+".join(
            f"{block_count}b{loop_count}i" if self.adapted in (None, phase_index) else str(block_count)
            for phase_index, (block_count, loop_count) in enumerate(self.phases)
        )

    @property
    def depth(self) -> int:
        """The number of layers, with loops unrolled."""
        return sum(block_count * loop_count for block_count, loop_count in self.phases)

    @property
    def max_loop_count(self) -> int:
        return max(loop_count for _, loop_count in self.phases)

    @property
    def reuse(self) -> float:
        """The mean number of loop iterations per block."""
        return self.depth / len(self.iterations_per_block)

    @property
    def iterations_per_block(self) -> list[int]:
        return [loop_count for block_count, loop_count in self.phases for _ in range(block_count)]

    def get_execution_order(self) -> list[tuple[int, int]]:
        """Return (block index, iteration index) for each layer."""
        order = []
        first_block_index = 0
        for block_count, loop_count in self.phases:
            for iteration_index in range(loop_count):
                order += [(first_block_index + offset, iteration_index) for offset in range(block_count)]
            first_block_index += block_count
        return order

    def get_adapter_layer_indices(self) -> range:
        """Return the first layer index of each loop iteration of a retrofit's core. Empty for other schedules."""
        if self.adapted is None:
            return range(0)
        start = LoopSchedule(phases=self.phases[: self.adapted]).depth
        block_count, loop_count = self.phases[self.adapted]
        return range(start, start + block_count * loop_count, block_count)

    def with_loop_count(self, loop_count: int) -> "LoopSchedule":
        """Return a schedule with `loop_count` iterations of every looped phase.

        If no phase is looped, this applies to the retrofit's core, or else to the first phase.
        """
        looped_indices = [index for index, (_, count) in enumerate(self.phases) if count > 1] or [self.adapted or 0]
        phases = tuple(
            (block_count, loop_count if index in looped_indices else old_loop_count)
            for index, (block_count, old_loop_count) in enumerate(self.phases)
        )
        return LoopSchedule(phases=phases, adapted=self.adapted)


class TowerConfig(FrozenConfig):
    """The architecture of a tower: a stem, pre-norm blocks, a final norm, pooling and a linear head."""

    layout: LoopSchedule
    width: int
    heads: int
    mlp_width: int
    activation: Activation
    eps: float
    per_loop: bool = False  # each loop iteration has its own norms, output biases and gates
    # If over 0, each loop iteration has low-rank deltas on the shared matrices in place of gates.
    delta_rank: int = Field(default=0, exclude_if=not_)
    inherited: bool = True  # the weights are the teacher's, or are initialized from them
    causal: bool = False
    pooling: Pooling = "first"
    pool_heads: int = 0  # the head count of attention pooling
    pool_neurons: int = 0  # the width of the MLP that follows attention pooling
    head_bias: bool = False
    head_tanh: bool = False
    # The teacher has no projection, and the student's head stays the identity, as transformers' SigLIP requires.
    identity_head: bool = Field(default=False, exclude_if=not_)

    @property
    def pools_one_token(self) -> bool:
        return self.pooling in ("first", "end", "last")

    def without_loops(self) -> Self:
        """Return a config of the same sizes and depth, with a distinct block for each layer."""
        schedule = LoopSchedule(phases=((self.layout.depth, 1),))
        return self.model_copy(update={"layout": schedule, "per_loop": False, "delta_rank": 0})

    def count_macs(self, token_count: int, embed_dim: int, all_tokens: bool) -> int:
        """Count the multiply-adds of all matmuls after the stem, for one input of `token_count` tokens.

        With `all_tokens`, the last block computes every token, as in papers and other libraries.
        loopclip computes only the pooled token there.
        """
        width = self.width
        key_value_macs = 2 * width**2  # per token
        other_macs = 2 * width * (width + self.mlp_width + token_count)
        adapter_macs = len(self.layout.get_adapter_layer_indices()) * 2 * width**2
        total = token_count * (self.layout.depth * (key_value_macs + other_macs) + adapter_macs)
        if self.pools_one_token and not all_tokens:
            total -= (token_count - 1) * other_macs
        if self.pooling == "attention":
            total += 2 * width * (token_count * self.pool_heads + width + self.pool_neurons)
        return total + width * embed_dim


class VisionConfig(TowerConfig):
    preprocess: PreprocessConfig
    patch_size: int
    pre_norm: bool
    prefix: int = 1  # the number of learned tokens before the patches: CLS, then any registers

    def with_image_size(self, size: int) -> "VisionConfig":
        """Return this config with an input image of `size` × `size` pixels."""
        return self.model_copy(update={"preprocess": self.preprocess.with_size(size)})

    @property
    def patches_per_side(self) -> int:
        return self.preprocess.size // self.patch_size

    @property
    def tokens(self) -> int:
        """The sequence length, named as the stored field of `TextConfig` is."""
        return self.prefix + self.patches_per_side**2

    def count_gmacs(self, embed_dim: int, all_tokens: bool = True) -> float:
        """Count the GMACs of one image. `all_tokens` is as in `count_macs`."""
        stem_macs = 3 * (self.patches_per_side * self.patch_size) ** 2 * self.width
        return (stem_macs + self.count_macs(self.tokens, embed_dim, all_tokens)) / 1e9


class TextConfig(TowerConfig):
    causal: bool = True
    pooling: Pooling = "end"
    tokenizer: Literal["teacher", "clip", "hf"] = "teacher"
    vocabulary: int
    tokens: int  # the context length
    pad_id: int
    pad_ends: bool = False  # the end token is also the padding token, so a text ends at its first padding

    @property
    def has_end_token(self) -> bool:
        """Whether "end" pooling can rely on an end token. A custom tokenizer may end a text with its last word."""
        return self.inherited or self.vocabulary == CLIP_VOCABULARY_SIZE

    def count_gmacs(self, embed_dim: int, all_tokens: bool = True) -> float:
        """Count the GMACs of one text that fills the context. `all_tokens` is as in `count_macs`."""
        return self.count_macs(self.tokens, embed_dim, all_tokens) / 1e9


class TowerConfigs(FrozenConfig):
    """A teacher's converted towers. One that no converter supports is None, and students cannot inherit from it."""

    vision: VisionConfig | None = None
    text: TextConfig | None = None


class TeacherInfo(FrozenConfig):
    """A teacher's library-independent metadata, as stored in a bank."""

    name: str
    library: Literal["open_clip", "timm", "hf", "none"]
    weights_sha256: str | None = None
    embed_dim: int
    preprocess: PreprocessConfig
    depth: int = 0  # the number of image blocks whose tokens can be stored; 0 for a convolutional network
    width: int = 0
    patches_per_side: int = 0
    towers: TowerConfigs | None = None  # None in a bank of format 1, for which `get_teacher_info` computes it
    logit_scale: float | None = None  # the multiplier, not its logarithm
    logit_bias: float | None = None
    vision_params: int | None = None
    text_params: int | None = None
    vision_gmacs: float | None = None
    text_gmacs: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_format_1_towers(cls, fields: Any) -> Any:
        """Drop the `vision` and `text` fields of format 1, which describe only open_clip's own ViT."""
        return {key: value for key, value in fields.items() if key not in ("vision", "text")}

    @property
    def has_text(self) -> bool:
        return self.text_params is not None


def match_layer_indices(teacher_layer_indices: tuple[int, ...], teacher_depth: int, student_depth: int) -> list[int]:
    """Return the student's layer index at the same relative depth as each of `teacher_layer_indices`, all from 0."""
    return [-(-(index + 1) * student_depth // teacher_depth) - 1 for index in teacher_layer_indices]
