"""The run config, which is stored as config.json, and the migration of format 1's."""

import math
from operator import not_
from typing import Any

from pydantic import Field

from loopclip.distill.config.architecture import SAME
from loopclip.distill.config.recipe import Recipe, ResolvedRecipe
from loopclip.distill.config.stages import Stage
from loopclip.distill.losses.terms import RequiredInput, get_required_inputs
from loopclip.distill.student import StudentConfig
from loopclip.models.config import LoopSchedule
from loopclip.runtime.config import FrozenConfig
from loopclip.runtime.seeding import hash_json

FORMAT_VERSION = 3
MIN_KEEP_PATCHES = 32
MIN_INHERITED_KEEP_PATCHES = 49
# A request's hash always includes these recipe keys, and any other only if it differs from its default.
FORMAT_1_KEYS = """
    arm student width heads patch_size image_size embed_dim text text_width tokenizer inherit per_loop prime
    fit_head optimiser lr text_lr weight_decay betas eps schedule warmup_steps warmup_share batch_size steps epochs
    minutes light_steps light_share light_patches where eval_every bar precision compile deterministic
""".split()  # noqa: SIM905
DROPPED_KEYS = {"fold": 1}  # no longer recipe keys, but still part of a request's hash


class RunConfig(FrozenConfig):
    """Everything that determines a run's result. The field names are stored."""

    format_version: int = FORMAT_VERSION
    request: str  # hash of the request, which a repeated command must match
    setup: str = ""  # config hash: of all but the seed, so runs that may be averaged share it
    seed: int
    bank: str
    bank_revision: int
    bank_identity: str  # content hash of that revision
    parent_identity: str | None = None  # content hash of the run that --init named
    teacher: str
    recipe: str
    arm: str  # the loss preset
    loss: dict[str, float]  # each term's weight
    shape: StudentConfig
    settings: ResolvedRecipe
    keeps_rotation: bool  # no term ties the student's embedding basis to the teacher's, so loading aligns it
    train_images: int
    train_texts: int = Field(default=0, exclude_if=not_)  # unpaired texts, without the captions of `train_images`
    vision_params: int
    text_params: int | None
    earlier_stages: tuple[Stage, ...] = Field(default=(), exclude_if=not_)  # their steps are part of `steps`
    first_step: int = Field(default=0, exclude=True)  # over 0 only in the results of `split_stages`

    @property
    def steps(self) -> int:
        return self.settings.steps

    @property
    def batch_size(self) -> int:
        return self.settings.batch_size

    @property
    def sample_count(self) -> int:
        return self.steps * self.batch_size

    @property
    def keep_patch_count(self) -> int:
        """The number of an image's patches that a patch dropout step computes."""
        patch_count = self.shape.vision.patches_per_side**2
        min_patch_count = MIN_INHERITED_KEEP_PATCHES if self.shape.vision.inherited else MIN_KEEP_PATCHES
        return min(patch_count, max(min_patch_count, round(patch_count * self.settings.light_patches)))

    @property
    def acceptance_threshold(self) -> tuple[float, float] | None:
        """--bar as fractions of the teacher's: the minimum score and the maximum parameter count."""
        score_fraction, _, params_fraction = (self.settings.bar or "").partition("@")
        return (float(score_fraction), float(params_fraction)) if score_fraction else None

    @property
    def required_inputs(self) -> set[RequiredInput]:
        """The optional inputs that each batch must have."""
        return get_required_inputs(self.loss) | ({"captions"} if self.shape.text else set())

    def with_settings(self, **changes: Any) -> "RunConfig":
        """Return a copy with `changes` applied to its `settings`."""
        return self.model_copy(update={"settings": self.settings.with_values(**changes)})

    def split_stages(self) -> list["RunConfig"]:
        """Return a config for each stage, with that stage's student, step count and warm-up.

        With `separate_towers`, the earlier stages have no text tower, and the last one freezes the image tower.
        """
        if not self.earlier_stages:
            return [self]
        last_step_count = self.steps - sum(stage.step_count for stage in self.earlier_stages)
        stage_configs: list[RunConfig] = []
        first_step = 0
        for stage in (*self.earlier_stages, Stage(vision=self.shape.vision, step_count=last_step_count)):
            student_config = self.shape.model_copy(update={"vision": stage.vision})
            if self.settings.separate_towers:
                is_last_stage = len(stage_configs) == len(self.earlier_stages)
                changes: dict[str, Any] = {"frozen_vision": True} if is_last_stage else {"text": None}
                student_config = student_config.model_copy(update=changes)
            config = self.model_copy(update={"shape": student_config, "earlier_stages": (), "first_step": first_step})
            warmup_steps = count_warmup_steps(self.settings, stage.step_count)
            config = config.with_settings(**stage.model_dump(include={"optimiser", "relative_lr"}, exclude_none=True))
            stage_configs.append(config.with_settings(steps=stage.step_count, warmup_steps=warmup_steps))
            first_step += stage.step_count
        return stage_configs

    def list_image_stages(self) -> list["RunConfig"]:
        """Return those results of `split_stages` that train an image tower."""
        return [config for config in self.split_stages() if not config.shape.frozen_vision]

    def with_config_hash(self) -> "RunConfig":
        """Return a copy with `setup` set. Defaults are omitted, so a new key does not separate a run from its seeds."""
        excluded: Any = {"seed": True, "request": True, "setup": True, "settings": {"micro_batch"}}
        config_hash = hash_json(self.model_dump(exclude=excluded, exclude_defaults=True))[:8]
        return self.model_copy(update={"setup": config_hash})

    def get_ledger_identity(self, run_name: str) -> dict[str, Any]:
        """Return the columns that every ledger row of the run `run_name` has."""
        text = self.settings.text if self.shape.text or self.text_params else "none"
        return {
            "run": run_name,
            "bank": self.bank,
            "teacher": self.teacher,
            "recipe": self.recipe,
            "arm": self.arm,
            "student": self.settings.student,
            "text": self.settings.student if text == SAME else text,
            "seed": self.seed,
            "setup": self.setup,
            "vision_params": self.vision_params,
            "text_params": self.text_params,
            "width": self.shape.vision.width,
            "image_size": self.shape.vision.preprocess.size,
        }


def count_warmup_steps(recipe: Recipe, step_count: int) -> int:
    """Return the length of the warm-up for `step_count` steps: the shorter of `recipe`'s two limits."""
    return min(recipe.warmup_steps, math.ceil(recipe.warmup_share * step_count))


def migrate_run_config(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the `fields` of a config.json of format 1 to the current format. The file is never rewritten."""
    if fields["format_version"] > 1:
        return fields
    # The run's ledger has this hash of the whole file as its `setup`.
    hashed_fields = _drop_keys(fields, "seed", "request") | {"settings": _drop_keys(fields["settings"], "micro_batch")}
    towers = {name: _migrate_tower_config(fields["shape"][name]) for name in ("vision", "text")}
    return fields | {
        "setup": hash_json(hashed_fields)[:8],
        "shape": fields["shape"] | towers,
        "settings": _drop_keys(fields["settings"], "fold"),
    }


def _migrate_tower_config(fields: dict[str, Any] | None) -> dict[str, Any] | None:
    if not fields:
        return fields
    # `slices` only selected the gates' initial values, and the weights hold the gates themselves.
    return _drop_keys(fields, "slices", "taper") | {"layout": LoopSchedule.from_prelude_core_coda(*fields["layout"])}


def _drop_keys(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
