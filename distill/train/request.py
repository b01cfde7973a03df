"""A training request: the keywords of `distill`, merged with their recipe and with the run that --init names."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field, field_validator

from loopclip.bank.store.reader import Bank
from loopclip.distill.config.architecture import AUTO, FROZEN, MINI, SAME, remove_teacher_signal
from loopclip.distill.config.recipe import Recipe, StudentKeys, load_recipe
from loopclip.distill.config.run_config import DROPPED_KEYS, FORMAT_1_KEYS
from loopclip.distill.losses.terms import LOSS_TERMS, get_loss_terms, resolve_loss_weights
from loopclip.distill.runs.saved_run import SavedRun
from loopclip.distill.student import TOKENIZER_DIRECTORY
from loopclip.ledgers.schema import LOSS_VERSION_SEPARATOR
from loopclip.models.config import LoopSchedule
from loopclip.runtime.config import FrozenConfig, NameOrPath
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import hash_json, validate_seed
from loopclip.runtime.workspace import slugify

ARCHITECTURE_KEYS = StudentKeys.model_fields.keys() - {"init", "inherit_from"}
VISION_FLAGS = {"speedup", "max_params", "width", "heads", "neurons", "patch_size", "image_size"}


class TrainOptions(Recipe):
    """The keywords that all training functions share."""

    recipe: NameOrPath = "default"
    device: str = "auto"
    devices: int | None = None
    workers: int | None = Field(default=None, ge=0, le=1024)
    tensorboard: bool = False
    queries: NameOrPath | None = None
    home: NameOrPath | None = None
    init: NameOrPath | None = None  # type: ignore[assignment]
    inherit_from: NameOrPath | None = None  # type: ignore[assignment]

    @field_validator("init", "inherit_from")
    @classmethod
    def _convert_path_to_string(cls, run: Any) -> str | None:
        return None if run is None else os.fspath(run)


class TargetOptions(FrozenConfig):
    """The keywords that choose the student's size by what it achieves."""

    min_retention: float | None = Field(default=None, gt=0, le=1)
    max_latency_ms: float | None = Field(default=None, gt=0, le=1e6)

    @property
    def has_target(self) -> bool:
        return bool(self.min_retention or self.max_latency_ms)


class DistillRequest(TargetOptions, TrainOptions):
    """The keywords of `distill`."""

    bank: NameOrPath | None = None
    seed: int = 0
    name: str | None = None

    @property
    def has_only_run_name(self) -> bool:
        """Whether `name` is set, and no keyword that would change a run's result."""
        result_keys = {"recipe", "seed", *Recipe.model_fields, *TargetOptions.model_fields} - {"micro_batch"}
        return self.name is not None and not self.model_fields_set & result_keys


@dataclass(frozen=True)
class ResolvedRequest:
    """A request merged with its recipe and validated, as far as that is possible without a bank."""

    recipe_name: str
    recipe: Recipe
    arm: str
    loss_weights: dict[str, float]
    seed: int
    parent: SavedRun | None = None  # the run that --init or --inherit-from names

    @classmethod
    def from_options(cls, options: TrainOptions, seed: int = 0) -> "ResolvedRequest":
        """Load the recipe of `options` and apply their flags. Raises UserError for flags that conflict."""
        flags = options.get_explicit_values()
        recipe_name, recipe = load_recipe(options.recipe, flags)
        arm, loss_weights = resolve_loss_weights(recipe.arm, recipe.loss)
        if recipe.init is not None:
            parent = SavedRun.find(recipe.init, None, options.home, require_finished=True)
            if set(loss_weights) == {"clip"} and not parent.run_config.shape.text:
                raise UserError(
                    f"The clip arm trains a text tower, and --init {parent.run_directory.name} has none. Change --arm."
                )
            recipe = _apply_parent_architecture(parent, recipe, flags)
            _check_frozen_student(recipe, loss_weights, {})
            return cls(recipe_name, recipe, arm, loss_weights, validate_seed(seed), parent)
        for schedule_name in {recipe.student, recipe.text} - {MINI, AUTO, FROZEN, SAME}:
            LoopSchedule.parse(schedule_name)
        if recipe.text_speedup and recipe.text == FROZEN:
            if "text" in flags:
                raise UserError(
                    f"--text frozen is the teacher's tower, so --text-speedup {recipe.text_speedup:g} cannot apply. "
                    "Leave out --text or --text-speedup."
                )
            recipe = recipe.with_values(text=AUTO)
        _check_frozen_student(recipe, loss_weights, flags)
        if "reuse" in flags and recipe.student not in (AUTO, FROZEN):
            raise UserError(f"--student {recipe.student} fixes the reuse. Use --student auto, or leave out --reuse.")
        recipe = remove_teacher_signal(recipe, loss_weights, is_text_explicit="text" in flags)
        if recipe.inherit_from is None:
            return cls(recipe_name, recipe, arm, loss_weights, validate_seed(seed))
        parent = SavedRun.find(recipe.inherit_from, None, options.home, require_finished=True)
        recipe = recipe.with_values(inherit_from=parent.run_directory.name)
        return cls(recipe_name, recipe, arm, loss_weights, validate_seed(seed), parent)

    @property
    def has_separate_towers(self) -> bool:
        """Whether the run trains both towers, one after the other. No loss term may then need both."""
        trains_both = FROZEN not in (self.recipe.student, self.recipe.text)
        is_separable = all(term.matches_teacher_embeddings for term in get_loss_terms(self.loss_weights))
        return self.recipe.separate_towers and trains_both and is_separable

    def compute_request_hash(self, bank_hash: str) -> str:
        """Hash this request on the bank revision with the content hash `bank_hash`.

        A key added since format 1 counts only if it differs from its default, so adding a key renames no run.
        """
        format_1_values = self.recipe.model_dump(include=set(FORMAT_1_KEYS))
        values = DROPPED_KEYS | format_1_values | self.recipe.model_dump(exclude_defaults=True)
        # `micro_batch` changes only rounding, and a run that ran out of memory resumes with a smaller one.
        values = {key: value for key, value in values.items() if key not in ("loss", "micro_batch")}
        if self.parent and self.recipe.inherit_from:  # hash its weights, not its name or path
            values["inherit_from"] = self.parent.content_hash
        elif self.parent:
            values = {key: value for key, value in values.items() if key not in ARCHITECTURE_KEYS}
            values["init"] = self.parent.content_hash
        return hash_json(bank_hash, self.recipe_name, values, self.loss_weights, self.seed)

    def get_run_name(self, bank_name: str, bank_hash: str) -> str:
        """Return the default run name on the bank `bank_name`, whose revision has the content hash `bank_hash`."""
        request_hash = self.compute_request_hash(bank_hash)[:6]
        return f"{bank_name[:60]}-{slugify(self.recipe.student)}-{slugify(self.arm)}-s{self.seed}-{request_hash}"


def check_parent_teacher(parent: SavedRun, bank: Bank, flag: str) -> None:
    """Raise UserError unless `bank` has `parent`'s teacher, to which its head, preprocessing and text tower belong.

    `flag` is the option that names `parent`.
    """
    parent_teacher = parent.provenance.record.teacher
    compared_fields = ("weights_sha256", "embed_dim", "preprocess")
    if any(getattr(parent_teacher, field) != getattr(bank.teacher, field) for field in compared_fields):
        raise UserError(
            f"{flag} {parent.run_directory.name} learned the embedding space of {parent_teacher.name}, and the bank "
            f"{bank.name} holds another teacher's ({bank.teacher.name}). Give --bank one that was built with the same "
            f"teacher, or leave out {flag}."
        )
    if parent_teacher.weights_sha256 is None and bank.name != parent.run_config.bank:
        raise UserError(
            f"The banks {parent.run_config.bank} and {bank.name} were imported with no teacher, so their embeddings "
            f"may not share a space. Import both with --teacher, or leave out {flag}."
        )


def _apply_parent_architecture(parent: SavedRun, recipe: Recipe, flags: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with `parent`'s architecture keys. Raises UserError if one of `flags` disagrees with them."""
    parent_name = parent.run_directory.name
    parent_config = parent.run_config.shape
    if recipe.student == FROZEN and not parent_config.frozen_vision:
        raise UserError(
            f"--recipe text and --student frozen train only a text tower, and --init {parent_name} would "
            "continue an image tower. Leave out --init, or name a text run."
        )
    parent_values = parent.run_config.settings.model_dump(include=set(ARCHITECTURE_KEYS))
    for key in sorted(ARCHITECTURE_KEYS & flags.keys()):
        if flags[key] not in (parent_values[key], AUTO):
            raise UserError(
                f"--init {parent_name} fixes the student's architecture, so {key} cannot be {flags[key]}. "
                f"Leave out {format_flag(key)}."
            )
    if parent_config.text and parent_config.text.tokenizer == "hf":
        parent_values["tokenizer"] = f"hf:{(parent.run_directory / TOKENIZER_DIRECTORY).resolve()}"
    return recipe.with_values(**parent_values | {"init": parent_name, "prime": False, "fit_head": False})


def _check_frozen_student(recipe: Recipe, loss_weights: dict[str, float], flags: dict[str, Any]) -> None:
    """Raise UserError if `recipe` freezes the image tower, and `loss_weights` or `flags` need a trained one."""
    if recipe.student != FROZEN:
        return
    if recipe.text == FROZEN:
        raise UserError("With --student frozen and --text frozen, nothing would train. Use --recipe text.")
    vision_keys = VISION_FLAGS & flags.keys()
    if vision_keys:
        raise UserError(
            f"{format_flag(min(vision_keys))} sizes an image tower, and --student frozen keeps the teacher's. "
            "Size the text tower with --text-speedup or --text-width."
        )
    text_terms = [name for name, term in LOSS_TERMS.items() if term.matches_teacher_embeddings]
    image_terms = loss_weights.keys() - text_terms
    if image_terms:
        term_name = min(image_terms).partition(LOSS_VERSION_SEPARATOR)[0]
        raise UserError(
            f"The term {term_name} needs images, and with --student frozen a batch has only texts. "
            f"Use --arm blend, or a --loss of {', '.join(text_terms)}."
        )


def format_flag(key: str) -> str:
    return "--" + key.replace("_", "-")
