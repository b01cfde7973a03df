"""Recipes: TOML files that set everything about a run. Flags override them.

Each key is declared once, here. Its flag, its `--help` line and its keyword in the Python API derive from that.
`Recipe` holds requested settings, and `ResolvedRecipe` holds those of a run.
"""

import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError

from loopclip.distill.losses.presets import LOSS_PRESETS
from loopclip.runtime.config import FrozenConfig, format_validation_error
from loopclip.runtime.errors import UserError
from loopclip.runtime.workspace import PathLike

BUILT_IN_RECIPES = resources.files("loopclip.distill.config") / "recipes"
MAX_RECIPE_BYTES = 2**16
MAX_STEPS = 10**9
# A layer that sets one key of a group unsets the group's other keys in the layers below it.
MUTUALLY_EXCLUSIVE_KEYS = (
    {"steps", "epochs", "minutes"},
    {"arm", "loss"},
    {"speedup", "width"},
    {"text_speedup", "text_width"},
    {"lr", "relative_lr"},
    {"init", "inherit_from"},
)

Dimension = Annotated[int, Field(ge=1, le=8192)]
StepCount = Annotated[int, Field(ge=0, le=MAX_STEPS)]
BatchSize = Annotated[int, Field(ge=2, le=65536)]
MicroBatchSize = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
PositiveNumber = Annotated[float, Field(gt=0, le=1e6)]
LearningRate = Annotated[float, Field(gt=0, le=1e30)]
EvalSubset = Literal["all", "selection", "report"]


def _read_built_in_recipe(name: str) -> dict[str, Any]:
    return tomllib.loads((BUILT_IN_RECIPES / f"{name}.toml").read_text(encoding="utf-8"))


_DEFAULT_RECIPE = _read_built_in_recipe("default")


def _format_help(text: str, key: str) -> str:
    """Return the help `text`, followed by the value that the default recipe's file gives `key`."""
    value = _DEFAULT_RECIPE[key]
    if isinstance(value, bool):
        value = "on" if value else "off"
    elif isinstance(value, list):
        value = " ".join(map(str, value))
    return f"{text} Default: {value}."


class StudentKeys(FrozenConfig):
    """The recipe keys that select the student's architecture and initialization."""

    speedup: float | None = Field(
        default=None,
        ge=1,
        le=1e4,
        description=_format_help("Limit the image tower to 1/N of the teacher's GMACs.", "speedup"),
    )
    max_params: float | None = Field(
        default=None, ge=1, description="Limit the image tower's parameter count, as in 5e6. Default: no limit."
    )
    reuse: float = Field(
        default=1,
        ge=1,
        le=256,
        description=_format_help("Run each block this many times on average; 1 shares no weights.", "reuse"),
    )
    student: str = Field(
        default="",
        description=_format_help(
            "Set the image tower's loop schedule: auto, N blocks looped M times as in 3b4i, the same with a "
            "prelude and a coda as in 2+2b4i+2, mini, or frozen (the teacher's tower).",
            "student",
        ),
    )
    width: Dimension | None = Field(
        default=None,
        description="Set the image tower's width, in place of --speedup. Default: the width that --speedup allows.",
    )
    heads: Dimension | None = Field(
        default=None,
        description="Set the number of attention heads in each image block. Default: derived from the width.",
    )
    neurons: int | None = Field(
        default=None,
        ge=1,
        le=65536,
        description="Set the MLP width of each image block. Default: derived from the width.",
    )
    patch_size: Dimension | None = Field(
        default=None, description="Set the side of a patch, in pixels. Default: the teacher's."
    )
    image_size: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="Set the side of the input image in pixels, a multiple of the patch size. Default: derived "
        "from --speedup.",
    )
    embed_dim: Dimension | None = Field(
        default=None, description="Set the number of dimensions of an embedding. Default: the teacher's."
    )
    text: str = Field(
        default="frozen",
        description=_format_help(
            "Choose the text tower: frozen (the teacher's), auto, a loop schedule such as 12b1i, or same (the "
            "image tower's schedule).",
            "text",
        ),
    )
    text_speedup: float | None = Field(
        default=None,
        ge=1,
        le=1e4,
        description="Train a text tower with at most 1/N of the teacher's text GMACs. Default: no limit.",
    )
    text_width: Dimension | None = Field(
        default=None,
        description="Set the text tower's width, in place of --text-speedup. Default: the teacher's, and at most "
        "the image tower's.",
    )
    text_neurons: int | None = Field(
        default=None,
        ge=1,
        le=65536,
        description="Set the MLP width of each text block. Default: derived from the width.",
    )
    tokenizer: str = Field(
        default="teacher",
        description="Choose a trained text tower's tokenizer: teacher, clip or hf:NAME. Default: teacher.",
    )
    init: str | None = Field(
        default=None, description="Initialize from this finished run, and take its architecture. Default: none."
    )
    inherit_from: str | None = Field(
        default=None,
        description="Inherit from this finished run's towers in place of the teacher's, for a smaller student. "
        "Default: none.",
    )
    inherit: bool = Field(
        default=False,
        description=_format_help("Initialize from the teacher's weights, pruned to the student's size.", "inherit"),
    )
    per_loop: bool = Field(
        default=False, description=_format_help("Give each loop iteration its own norms, biases and gates.", "per_loop")
    )
    delta_rank: int | None = Field(
        default=None,
        ge=0,
        le=8192,
        description="Set the rank of each loop iteration's low-rank weight deltas, at the teacher's width. "
        "Default: derived from the width for the default loop, and 0 for any other.",
    )
    prime: bool = Field(
        default=False,
        description=_format_help(
            "Initialize an image tower that inherits no weights like a convolutional network.", "prime"
        ),
    )
    fit_head: bool = Field(
        default=False,
        description=_format_help("Fit the projection head by ridge regression before the first step.", "fit_head"),
    )


class TrainingKeys(FrozenConfig):
    """The recipe keys that select the loss, the training budget and the data."""

    arm: str = Field(default="", description=_format_help(f"Choose a loss preset: {', '.join(LOSS_PRESETS)}.", "arm"))
    loss: str | dict[str, float] | None = Field(
        default=None,
        description="Weight the loss terms as TERM=WEIGHT,… in place of --arm. Default: the weights of --arm.",
    )
    steps: StepCount | None = Field(
        default=None,
        description="Train for this many optimizer steps, in place of --epochs or --minutes. Default: derived "
        "from --epochs.",
    )
    epochs: PositiveNumber | None = Field(
        default=None,
        description="Train for this many epochs, in place of --steps or --minutes. Default: derived from the "
        "bank's views and the student's size.",
    )
    minutes: PositiveNumber | None = Field(
        default=None,
        description="Train for as many steps as fit in this time, in place of --steps or --epochs. Default: no "
        "time limit.",
    )
    stages: bool = Field(
        default=False,
        description=_format_help("Reach a small student through larger ones, which share its budget.", "stages"),
    )
    separate_towers: bool = Field(
        default=False,
        description="Train the image tower and then the text tower, each as it would train alone, unless a loss term "
        "pairs them. Default: off.",
    )
    batch_size: BatchSize | None = Field(
        default=None,
        description="Set the number of samples in each step, over all devices. Default: derived from the device "
        "and the budget.",
    )
    micro_batch: MicroBatchSize | None = Field(
        default=None,
        description="Set the number of samples whose activations a device holds at once. Default: as many as fit.",
    )
    lr: LearningRate | None = Field(
        default=None,
        description="Set the peak learning rate of all weights, in place of --relative-lr. Default: derived from "
        "the width and the batch size, for weights that are not inherited.",
    )
    where: str | None = Field(
        default=None,
        description="Train only on the samples for which this SQL condition is true. Default: all training samples.",
    )
    eval_every: int | None = Field(
        default=None,
        ge=1,
        description="Evaluate every N steps, as well as at the end. Default: derived from the run's length.",
    )
    eval_subset: EvalSubset = Field(
        default="all",
        description="Score on all of each evaluation set, or on one of its two halves: selection or report. "
        "Default: all.",
    )
    bar: str | None = Field(
        default=None,
        pattern=r"^\d*\.?\d+@\d*\.?\d+$",
        description="Report whether the student meets an acceptance threshold: 0.4@0.1 is 40% of the teacher's "
        "score with at most 10% of its parameters. Default: none.",
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        default="auto", description="Choose the precision of matrix products: auto, bf16, fp16 or fp32. Default: auto."
    )
    compile: bool | None = Field(
        default=None,
        description="Compile the image tower's blocks with torch.compile. Default: on if the run is long enough "
        "to repay it.",
    )
    deterministic: bool = Field(
        default=True, description="Use deterministic CUDA kernels, so that a run repeats exactly. Default: on."
    )


class OptimizerKeys(FrozenConfig):
    """The recipe keys that select the optimizer and its schedule."""

    optimiser: Literal["auto", "whitened", "muon", "adamw"] = Field(
        default="adamw",
        description=_format_help(
            "Choose the optimizer of weight matrices: whitened (Muon, with whitened inputs for inherited "
            "matrices), muon (Muon for new block matrices only), adamw, or auto (adamw for a full-width tower on a "
            "CPU, else whitened if a tower inherits, else muon).",
            "optimiser",
        ),
    )
    relative_lr: LearningRate | None = Field(
        default=None,
        description="Set an inherited matrix's peak learning rate as a fraction of its RMS, in place of --lr. "
        "Default: derived from the step count.",
    )
    text_lr: LearningRate | None = Field(
        default=None, description="Set the text tower's peak learning rate. Default: as for --lr."
    )
    weight_decay: float = Field(
        default=0.0,
        ge=0,
        le=1e6,
        description=_format_help("Set the weight decay of matrices that are not whitened.", "weight_decay"),
    )
    betas: tuple[Fraction, Fraction] = Field(
        default=(0.9, 0.999), description=_format_help("Set AdamW's two moment decay rates.", "betas")
    )
    eps: PositiveNumber = Field(default=1e-8, description=_format_help("Set AdamW's epsilon.", "eps"))
    schedule: Literal["cosine", "linear", "constant"] = Field(
        default="constant",
        description=_format_help(
            "Choose the learning rate's decay after the warm-up: cosine, linear or constant.", "schedule"
        ),
    )
    warmup_steps: StepCount = Field(
        default=0, description=_format_help("Limit the warm-up to this many steps.", "warmup_steps")
    )
    warmup_share: Fraction = Field(
        default=0.0, description=_format_help("Limit the warm-up to this fraction of the steps.", "warmup_share")
    )
    light_steps: StepCount = Field(
        default=0, description="Use patch dropout for at most this many steps at the start. Default: 0."
    )
    light_share: float = Field(
        default=1, ge=0, le=1, description="Limit patch dropout to this fraction of the steps. Default: 1."
    )
    light_patches: float = Field(
        default=1, gt=0, le=1, description="Keep this fraction of the patches in a patch dropout step. Default: 1."
    )


class Recipe(OptimizerKeys, TrainingKeys, StudentKeys):
    """Requested settings. None means that the value is derived.

    A new key's default must select the behavior from before the key existed, since stored runs do not have it.
    """

    @property
    def parent_name(self) -> str | None:
        """The run that supplies the initial weights."""
        return self.init or self.inherit_from

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the recipe keys that were passed to this object, with their values."""
        return {key: getattr(self, key) for key in Recipe.model_fields if key in self.model_fields_set}

    def with_values(self, **changes: Any) -> Self:
        """Return a copy with `changes`, which are not validated."""
        return self.model_copy(update=changes)


class ResolvedRecipe(Recipe):
    """A run's settings, as config.json stores them: the budget, batch sizes, optimizer and precision are all decided.

    Architecture keys stay as requested, because `RunConfig.shape` has their result. `text_lr` is None if no text tower
    is trained, and `relative_lr` is None if `lr` was requested.
    """

    steps: StepCount
    epochs: None = None
    minutes: None = None
    batch_size: BatchSize
    micro_batch: MicroBatchSize
    lr: LearningRate
    precision: Literal["bf16", "fp16", "fp32"]
    compile: bool
    optimiser: Literal["whitened", "muon", "adamw"] = "adamw"  # the default is omitted from the config hash


def list_built_in_recipes() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in BUILT_IN_RECIPES.iterdir())


def load_recipe(recipe: PathLike, flags: Mapping[str, Any]) -> tuple[str, Recipe]:
    """Return the name and settings of `recipe`, a built-in name or a TOML file, overridden by the non-None `flags`."""
    explicit_flags = {key: value for key, value in flags.items() if value is not None}
    merged: dict[str, Any] = {}
    for source, layer in [*_read_recipe_layers(recipe), ("the flags", explicit_flags)]:
        for exclusive_keys in MUTUALLY_EXCLUSIVE_KEYS:
            present_keys = sorted(exclusive_keys & layer.keys())
            if len(present_keys) > 1:
                raise UserError(f"Both {present_keys[0]} and {present_keys[1]} are set in {source}. Keep one.")
            if present_keys:
                merged = {key: value for key, value in merged.items() if key not in exclusive_keys}
        merged |= layer
        try:
            settings = Recipe.model_validate(merged)
        except ValidationError as error:
            raise UserError(f"In {source}, {format_validation_error(error)}.") from error
    return Path(recipe).name, settings


def _read_recipe_layers(recipe: PathLike) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and keys of each recipe that `recipe` extends, base first, and then its own."""
    built_in_names = list_built_in_recipes()
    layers = []
    base_name: Any = str(recipe)
    if base_name not in built_in_names:
        layer = _read_recipe_file(Path(recipe))
        if not layer:
            raise UserError(f"The recipe {recipe} sets nothing. docs/recipes.md lists the keys.")
        base_name = layer.pop("extends", "default")
        if base_name not in built_in_names:
            raise UserError(f"The recipe {recipe} extends {base_name!r}. Use one of {', '.join(built_in_names)}.")
        layers.append((str(recipe), layer))
    while base_name:
        layer = _read_built_in_recipe(base_name)
        layers.insert(0, (base_name, layer))
        base_name = layer.pop("extends", None)
    return layers


def _read_recipe_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(
            f"There is no recipe {str(path)!r}. Give a TOML file or one of {', '.join(list_built_in_recipes())}."
        )
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is over {MAX_RECIPE_BYTES // 1024} KiB, the limit for a recipe. Check --recipe.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not TOML in UTF-8: {error}") from error
