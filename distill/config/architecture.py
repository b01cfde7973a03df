"""The student's exact architecture, from a recipe and a teacher."""

import math
from collections.abc import Mapping
from typing import Any

from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.weight_mapping import get_padding_config
from loopclip.distill.config import tower_budget
from loopclip.distill.config.recipe import Recipe
from loopclip.distill.config.tower_budget import TowerConfigT
from loopclip.distill.student import StudentConfig, count_parameters, load_tokenizer, parse_tokenizer_kind
from loopclip.models.config import CLIP_PREPROCESS, LoopSchedule, TeacherInfo, TextConfig, TowerConfigs, VisionConfig
from loopclip.runtime.errors import UserError

# Values of --student and --text that are not loop schedules.
AUTO = "auto"
FROZEN = "frozen"
SAME = "same"
MINI = "mini"
MINI_SCHEDULE = "12b1i"
MINI_SIZES = {"width": 240, "patch_size": 16, "image_size": 160}

DEFAULT_HEAD_DIM = 64
DELTA_RANK_FRACTION = 1 / 4  # of the width
NARROW_SIDE_FRACTION = 0.5  # of the teacher's patches per side, for an inherited tower that is narrowed
MIN_UNLOOPED_WIDTH = 64  # --max-params narrows a tower to this width before it loops more blocks
# The convolution-like initialization assigns heads to these (row, column) patch offsets in turn.
NEIGHBOR_OFFSETS = ((0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (-1, -1), (1, -1), (-1, 1), (0, 0))
MAX_FREQUENCY_COUNT = 4  # of its position features, each of which takes 4 channels of a head

_CLIP_FIELDS: dict[str, Any] = {"layout": LoopSchedule.parse("12b1i"), "activation": "quick_gelu", "eps": 1e-5}
# CLIP's ViT-B/16. It is the base config of a tower that inherits nothing.
CLIP_VISION = VisionConfig(
    **_CLIP_FIELDS, width=768, heads=12, mlp_width=3072, preprocess=CLIP_PREPROCESS, patch_size=16, pre_norm=True
)
CLIP_TEXT = TextConfig(**_CLIP_FIELDS, width=512, heads=8, mlp_width=2048, vocabulary=49408, tokens=77, pad_id=0)
# The teacher that `size` compares with when there is no bank. A test checks it against open_clip's model.
DFN2B = TeacherInfo(
    name="dfn2b",
    library="open_clip",
    embed_dim=512,
    depth=12,
    width=768,
    patches_per_side=14,
    preprocess=CLIP_PREPROCESS,
    towers=TowerConfigs(vision=CLIP_VISION, text=CLIP_TEXT),
    vision_params=86_192_640,
    text_params=63_428_096,
    vision_gmacs=17.563,
    text_gmacs=2.980,
)


def build_student_config(recipe: Recipe, teacher: TeacherInfo, bank: Bank | None) -> StudentConfig:
    """Build the student config that `recipe` selects.

    `teacher` comes from `get_teacher_info`, so that it has its tower configs. `bank` supplies the teacher's tokenizer.
    """
    if recipe.student == MINI:
        unset_sizes = {key: value for key, value in MINI_SIZES.items() if not getattr(recipe, key)}
        recipe = recipe.with_values(student=MINI_SCHEDULE, **unset_sizes)
    embed_dim = recipe.embed_dim or teacher.embed_dim
    if recipe.student == FROZEN:
        vision = _get_frozen_vision_config(teacher, embed_dim)
        text = _build_text_config(recipe, teacher, bank, vision, embed_dim)
        return StudentConfig(embed_dim=embed_dim, vision=vision, text=text, frozen_vision=True)
    vision = _build_vision_config(recipe, teacher, embed_dim)
    if recipe.text != FROZEN:
        text = _build_text_config(recipe, teacher, bank, vision, embed_dim)
        return StudentConfig(embed_dim=embed_dim, vision=vision, text=text)
    if teacher.has_text and embed_dim != teacher.embed_dim:
        raise UserError(
            f"--embed-dim is {embed_dim}, but the teacher's text tower gives {teacher.embed_dim} dimensions. "
            "Train a text tower with --text auto, or leave out --embed-dim."
        )
    return StudentConfig(embed_dim=embed_dim, vision=vision, text=None)


def remove_teacher_signal(recipe: Recipe, loss_weights: Mapping[str, float], is_text_explicit: bool) -> Recipe:
    """Return `recipe` with no weights from the teacher if `loss_weights` is the CLIP loss alone.

    That loss is the baseline without distillation. `is_text_explicit` says whether the user passed --text.
    """
    if set(loss_weights) != {"clip"}:
        return recipe
    if recipe.text == FROZEN and is_text_explicit:
        raise UserError("--text frozen is the teacher's tower, and the clip arm uses no teacher. Use --text 12b1i.")
    return recipe.with_values(inherit=False, fit_head=False, text="12b1i" if recipe.text == FROZEN else recipe.text)


def mark_identity_head(config: VisionConfig, teacher_config: VisionConfig, embed_dim: int) -> VisionConfig:
    """Set `identity_head` if `config` is an exact copy of a `teacher_config` that has no projection, such as SigLIP's.

    Such a head is frozen, since the matrices that end the attention pooling can learn the same map.
    """
    copied_fields = {"width", "heads", "patch_size", "pool_neurons", "inherited"}
    is_copy = config.model_dump(include=copied_fields) == teacher_config.model_dump(include=copied_fields)
    schedule = config.without_loops().layout if config.delta_rank else config.layout
    has_no_projection = config.pooling == "attention" and config.width == embed_dim
    is_identity = is_copy and schedule == teacher_config.layout and has_no_projection
    return config.model_copy(update={"identity_head": is_identity})


def _get_frozen_vision_config(teacher: TeacherInfo, embed_dim: int) -> VisionConfig:
    if not teacher.has_text:
        raise UserError(f"--student frozen distils a text tower, and {teacher.name} has none. Use a CLIP's bank.")
    if embed_dim != teacher.embed_dim:
        raise UserError(
            f"--embed-dim is {embed_dim}, but the teacher's image tower gives {teacher.embed_dim} dimensions. "
            "Leave out --embed-dim."
        )
    if not (teacher.towers and teacher.towers.vision):
        raise UserError(
            f"--student frozen copies the teacher's image tower, and that of {teacher.name} has an unsupported "
            "architecture. Train both towers, with --student auto --text auto."
        )
    return teacher.towers.vision


def _build_vision_config(recipe: Recipe, teacher: TeacherInfo, embed_dim: int) -> VisionConfig:
    teacher_config = (teacher.towers or TowerConfigs()).vision
    speedup = None if recipe.width else recipe.speedup
    # An imported bank does not record its teacher's GMACs.
    max_gmacs = (teacher.vision_gmacs or DFN2B.vision_gmacs or 0) / speedup if speedup else math.inf

    config = _get_base_config(recipe, teacher, teacher_config, CLIP_VISION)
    config = _apply_input_size(config, recipe, teacher, speedup or 1)
    config = _apply_width(config, recipe.width or teacher.width or config.width, recipe.heads, teacher_config)
    if recipe.neurons:
        config = tower_budget.resize_tower(config, config.width, config.heads, recipe.neurons)
    config = _apply_loop_schedule(config, recipe.student, recipe.reuse)
    config = _add_deltas(config, recipe)
    if config.inherited and speedup and not recipe.image_size:
        config = _choose_image_size(config, recipe, embed_dim, max_gmacs)
    config = _fit_vision_to_budget(config, recipe, embed_dim, max_gmacs)
    if teacher_config and embed_dim == teacher.embed_dim:
        config = mark_identity_head(config, teacher_config, embed_dim)
    if recipe.prime and not config.inherited and not recipe.heads:
        target_head_count = min(len(NEIGHBOR_OFFSETS), config.width / (4 * MAX_FREQUENCY_COUNT))
        head_count = _find_nearest_head_count(target_head_count, config.width)
        config = config.model_copy(update={"heads": max(config.heads, head_count)})
    return config


def _apply_input_size(config: VisionConfig, recipe: Recipe, teacher: TeacherInfo, speedup: float) -> VisionConfig:
    """Set `config`'s patch size and image size. Only a tower that inherits nothing is reduced for `speedup` here."""
    if recipe.patch_size:
        patch_size = recipe.patch_size
    elif teacher.towers and teacher.towers.vision:
        patch_size = teacher.towers.vision.patch_size
    elif teacher.patches_per_side:
        patch_size = teacher.preprocess.size // teacher.patches_per_side
    else:
        patch_size = CLIP_VISION.patch_size
    if recipe.image_size and recipe.image_size % patch_size:
        raise UserError(
            f"--image-size {recipe.image_size} is not a multiple of the patch size {patch_size}. "
            "Change --image-size or --patch-size."
        )
    patches_per_side = teacher.preprocess.size // patch_size
    if not config.inherited:
        patches_per_side = tower_budget.choose_patches_per_side(patches_per_side, speedup)
    preprocess = teacher.preprocess.with_size(recipe.image_size or patch_size * max(patches_per_side, 1))
    return config.model_copy(update={"patch_size": patch_size, "preprocess": preprocess})


def _add_deltas(config: VisionConfig, recipe: Recipe) -> VisionConfig:
    """Set the rank of `config`'s per-iteration low-rank deltas.

    By default only an automatic schedule with one tied pair of layers gets them, since further loops are there to
    save parameters.
    """
    schedule = config.layout
    supports_deltas = config.inherited and config.per_loop and schedule.adapted is None and schedule.max_loop_count > 1
    if recipe.delta_rank and not supports_deltas:
        raise UserError(
            f"--delta-rank {recipe.delta_rank} needs an inherited image tower with a looped block, --per-loop and no "
            f"adapter, and this one is {schedule}. Leave it out."
        )
    is_default_loop = recipe.student == AUTO and len(schedule.iterations_per_block) == schedule.depth - 1
    rank = recipe.delta_rank
    if rank is None:
        rank = math.ceil(DELTA_RANK_FRACTION * config.width) if supports_deltas and is_default_loop else 0
    if rank and is_default_loop:
        schedule = tower_budget.build_first_block_loop_schedule(schedule.depth)
    return config.model_copy(update={"layout": schedule, "delta_rank": min(rank, config.width, config.mlp_width)})


def _choose_image_size(config: VisionConfig, recipe: Recipe, embed_dim: int, max_gmacs: float) -> VisionConfig:
    """Meet `max_gmacs` by removing tokens before weights. A tower that must be narrowed anyway keeps more tokens."""
    full_width = tower_budget.reduce_tokens(config, embed_dim, max_gmacs, may_prune=not recipe.neurons)
    if full_width and count_parameters(full_width, embed_dim) <= (recipe.max_params or math.inf):
        return full_width
    narrow_side = tower_budget.scale_patches_per_side(config, NARROW_SIDE_FRACTION)
    return tower_budget.resize_patch_grid(config, max(narrow_side, full_width.patches_per_side if full_width else 0))


def _fit_vision_to_budget(config: VisionConfig, recipe: Recipe, embed_dim: int, max_gmacs: float) -> VisionConfig:
    """Reduce `config` to `max_gmacs`, and then to `recipe.max_params`."""
    fitted: VisionConfig | None = config
    if config.count_gmacs(embed_dim) > max_gmacs:
        fitted = tower_budget.fit_to_budget(config, embed_dim, max_gmacs, math.inf, recipe.heads)
    if fitted and recipe.max_params and count_parameters(fitted, embed_dim) > recipe.max_params:
        fitted = _fit_to_max_params(fitted, recipe, embed_dim, max_gmacs, recipe.max_params)
    if fitted is None:
        limits = {"--speedup": recipe.speedup, "--max-params": recipe.max_params}
        flags = " ".join(f"{flag} {value:g}" for flag, value in limits.items() if value)
        raise UserError(
            f"No student of that architecture is so small ({flags}). Lower --speedup, raise --max-params, or leave "
            "out --width, --heads and --image-size."
        )
    return fitted


def _fit_to_max_params(
    config: VisionConfig, recipe: Recipe, embed_dim: int, max_gmacs: float, max_params: float
) -> VisionConfig | None:
    """Reduce `config` to `max_params`. Narrowing scores better than looping, down to MIN_UNLOOPED_WIDTH."""
    schedules = [config.layout]
    if recipe.student == AUTO and recipe.reuse > 1:
        schedules += tower_budget.list_more_looped_schedules(config.layout)
    fitted = None
    for schedule in schedules:
        has_deltas = schedule == config.layout or recipe.delta_rank
        looped = config.model_copy(update={"layout": schedule, "delta_rank": config.delta_rank if has_deltas else 0})
        if count_parameters(looped, embed_dim) <= max_params:
            return looped
        if not recipe.width:
            fitted = tower_budget.fit_to_budget(looped, embed_dim, max_gmacs, max_params, recipe.heads)
        if fitted and fitted.width >= MIN_UNLOOPED_WIDTH:
            break
    return fitted


def _build_text_config(
    recipe: Recipe, teacher: TeacherInfo, bank: Bank | None, vision: VisionConfig, embed_dim: int
) -> TextConfig:
    tokenizer_kind = parse_tokenizer_kind(recipe.tokenizer, teacher.has_text)
    teacher_config = (teacher.towers or TowerConfigs()).text
    inheritable_config = teacher_config if tokenizer_kind == "teacher" else None
    config = _get_base_config(recipe, teacher, inheritable_config, CLIP_TEXT)
    if not config.inherited:
        tokenizer = load_tokenizer(tokenizer_kind, bank, recipe.tokenizer.removeprefix("hf:"))
        try:
            tokenizer_fields = get_padding_config(tokenizer) | {"vocabulary": tokenizer.vocab_size}
        except ValueError as error:
            raise UserError(
                f"--tokenizer {recipe.tokenizer} cannot pad. Choose one that can, or --tokenizer clip."
            ) from error
        config = TextConfig.model_validate(dict(config) | tokenizer_fields | {"tokenizer": tokenizer_kind})
    config = _apply_loop_schedule(config, str(vision.layout) if recipe.text == SAME else recipe.text, recipe.reuse)
    max_width = (teacher_config or CLIP_TEXT).width
    width = max_width if recipe.text_speedup else recipe.text_width or min(max_width, vision.width)
    config = _apply_width(config, width, None, inheritable_config)
    if recipe.text_neurons:
        config = tower_budget.resize_tower(config, config.width, config.heads, recipe.text_neurons)
    if not recipe.text_speedup:
        return config
    max_gmacs = (teacher.text_gmacs or DFN2B.text_gmacs or 0) / recipe.text_speedup
    # Most of a text tower's parameters are its word embeddings, so the default single loop would save few.
    has_default_schedule = recipe.text == AUTO and round(config.layout.depth / recipe.reuse) == config.layout.depth
    # CLIP's causal tower loses less by having fewer layers, and SigLIP's bidirectional one by being narrower.
    if config.inherited and config.causal and has_default_schedule and not recipe.text_neurons:
        config = tower_budget.reduce_neurons_and_depth(config, embed_dim, max_gmacs)
        if config.count_gmacs(embed_dim) <= max_gmacs:
            return config
    fitted = tower_budget.fit_to_budget(config, embed_dim, max_gmacs, math.inf)
    if fitted is None:
        raise UserError(f"No text tower is so small (--text-speedup {recipe.text_speedup:g}). Lower --text-speedup.")
    return fitted


def _get_base_config(
    recipe: Recipe, teacher: TeacherInfo, teacher_config: TowerConfigT | None, clip_config: TowerConfigT
) -> TowerConfigT:
    """Return the config that is then resized: `teacher_config` if the student inherits, else `clip_config`."""
    if teacher_config and recipe.inherit:
        return teacher_config.model_copy(update={"per_loop": recipe.per_loop, "head_tanh": False})
    # open_clip takes QuickGELU for both towers or for neither, so an export needs the teacher's choice.
    towers = teacher.towers or TowerConfigs()
    has_quick_gelu = any(tower and tower.activation == "quick_gelu" for tower in (towers.vision, towers.text))
    activation = "quick_gelu" if has_quick_gelu else "gelu"
    return clip_config.model_copy(update={"per_loop": recipe.per_loop, "inherited": False, "activation": activation})


def _apply_loop_schedule(config: TowerConfigT, schedule_name: str, reuse: float) -> TowerConfigT:
    if schedule_name == AUTO:
        schedule = tower_budget.build_loop_schedule(config.layout.depth, reuse)
    else:
        schedule = LoopSchedule.parse(schedule_name)
    return config.model_copy(update={"layout": schedule})


def _apply_width(
    config: TowerConfigT, width: int, head_count: int | None, teacher_config: TowerConfigT | None
) -> TowerConfigT:
    """Resize `config` to `width` at the same MLP ratio. A `head_count` of None is derived."""
    if head_count and width % head_count:
        raise UserError(f"The width {width} does not divide into {head_count} heads. Change --width or --heads.")
    if teacher_config and teacher_config.width == width:
        head_count = head_count or teacher_config.heads
    if config.inherited:
        target_head_count = min(config.heads, width / tower_budget.MIN_HEAD_DIM)
    else:
        target_head_count = width / DEFAULT_HEAD_DIM
    head_count = head_count or _find_nearest_head_count(target_head_count, width)
    mlp_width = max(1, round(width * config.mlp_width / config.width))
    return tower_budget.resize_tower(config, width, head_count, mlp_width)


def _find_nearest_head_count(target_head_count: float, width: int) -> int:
    """Return the divisor of `width` that is nearest to `target_head_count`, and the larger one in a tie."""
    divisors = [divisor for divisor in range(width, 0, -1) if width % divisor == 0]
    return min(divisors, key=lambda divisor: abs(divisor - target_head_count))
