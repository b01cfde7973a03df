"""Progressive compression: the larger students that a run trains before its own, and the steps of each."""

from operator import not_

from pydantic import Field

from loopclip.distill.config.architecture import mark_identity_head
from loopclip.distill.config.tower_budget import resize_patch_grid, resize_tower, scale_patches_per_side
from loopclip.distill.student import StudentConfig
from loopclip.models.config import TowerConfig, VisionConfig
from loopclip.runtime.config import FrozenConfig

FIRST_SIDE_FRACTION = 0.5  # of the teacher's patches per side. Exact copies still work well at that size
MIN_COST_RATIO = 1.5  # a stage must have this many times the GMACs of the next one
EARLIER_STEP_FRACTION = 0.4  # of a run's steps, divided evenly among its earlier stages


class Stage(FrozenConfig):
    """An image tower that is trained before a run's last stage, and initializes the next one."""

    vision: VisionConfig
    step_count: int
    optimiser: str | None = None  # in place of the run's
    relative_lr: float | None = Field(default=None, exclude_if=not_)  # likewise


def can_inherit_from(student: StudentConfig, source: StudentConfig, teacher_embed_dim: int) -> bool:
    """Return whether the towers that `student` trains can be pruned from those of `source`, of which it needs one."""
    tower_pairs: list[tuple[TowerConfig, TowerConfig]] = []
    if not student.frozen_vision:
        if student.vision.patch_size != source.vision.patch_size:
            return False
        tower_pairs.append((student.vision, source.vision))
    if student.text and source.text:
        tower_pairs.append((student.text, source.text))
    has_teacher_embed_dim = student.embed_dim == source.embed_dim == teacher_embed_dim
    return has_teacher_embed_dim and bool(tower_pairs) and all(_is_prunable(*pair) for pair in tower_pairs)


def _is_prunable(tower: TowerConfig, source: TowerConfig) -> bool:
    is_no_larger = tower.width <= source.width and tower.layout.depth <= source.layout.depth
    return tower.inherited and source.inherited and source.layout.adapted is None and is_no_larger


def plan_earlier_stages(target: VisionConfig, teacher: VisionConfig, embed_dim: int, step_count: int) -> list[Stage]:
    """Return the stages from `teacher` towards `target`: fewer tokens first, then half the width at a time.

    There are none if `step_count` leaves no step for each, or if the two differ in patch size.
    """
    if target.patch_size != teacher.patch_size:
        return []
    full_width = teacher.model_copy(update={"head_tanh": False})
    first_side = max(scale_patches_per_side(teacher, FIRST_SIDE_FRACTION), target.patches_per_side)
    narrowest = resize_patch_grid(full_width, target.patches_per_side)
    candidates = [resize_patch_grid(full_width, first_side), narrowest]
    while narrowest.width >= 4 * target.width and narrowest.width % (2 * narrowest.heads) == 0:
        narrowest = resize_tower(narrowest, narrowest.width // 2, narrowest.heads, narrowest.mlp_width // 2)
        candidates.append(narrowest)
    configs = [target]
    for config in reversed(candidates):
        is_teacher = config == full_width
        if not is_teacher and config.count_gmacs(embed_dim) >= MIN_COST_RATIO * configs[0].count_gmacs(embed_dim):
            configs.insert(0, config)
    earlier_configs = [mark_identity_head(config, teacher, embed_dim) for config in configs[:-1]]
    steps_per_stage = int(EARLIER_STEP_FRACTION * step_count / max(len(earlier_configs), 1))
    return [Stage(vision=config, step_count=steps_per_stage) for config in earlier_configs if steps_per_stage]
