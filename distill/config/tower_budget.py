"""Resizing one tower to a budget of GMACs or parameters: its patch grid, width, MLP width and loop schedule."""

import math
from bisect import bisect_right
from functools import partial
from typing import TypeVar

from loopclip.distill.student import count_parameters
from loopclip.models.config import LoopSchedule, TextConfig, VisionConfig

TowerConfigT = TypeVar("TowerConfigT", VisionConfig, TextConfig)

# For a tower that inherits nothing: past this speedup, the image's side shrinks by SIDE_EXPONENT's power of the excess.
MAX_FULL_RESOLUTION_SPEEDUP = 4
SIDE_EXPONENT = 0.25
# An inherited tower keeps its width down to this fraction of the teacher's patches per side.
MIN_FULL_WIDTH_SIDE_FRACTION = 0.28
MIN_PATCHES_PER_SIDE = 4
MIN_NEURON_FRACTION = 0.9  # pruning the MLP this far costs less accuracy than a row and a column of patches
# An inherited text tower keeps its width down to this fraction of the teacher's layers, and this MLP ratio.
MIN_TEXT_DEPTH_FRACTION = 1 / 4
MIN_TEXT_MLP_RATIO = 3 / 4
HEAD_DIM_MULTIPLE = 8  # required by fused attention kernels
MIN_HEAD_DIM = 16
MLP_WIDTH_MULTIPLE = 16
MAX_REUSE = 4  # the most loop iterations per block that a parameter limit may force


def resize_patch_grid(config: VisionConfig, patches_per_side: int) -> VisionConfig:
    """Return `config` with an input image of `patches_per_side` × `patches_per_side` patches."""
    return config.with_image_size(patches_per_side * config.patch_size)


def scale_patches_per_side(config: VisionConfig, fraction: float) -> int:
    """Return `fraction` of `config`'s patches per side, without reducing them below MIN_PATCHES_PER_SIDE."""
    return max(round(fraction * config.patches_per_side), min(MIN_PATCHES_PER_SIDE, config.patches_per_side))


def choose_patches_per_side(teacher_patches_per_side: int, speedup: float) -> int:
    """Choose the patch grid at `speedup` for a tower that inherits nothing, and so loses no weights by being narrow."""
    return max(1, round(teacher_patches_per_side * min(1, MAX_FULL_RESOLUTION_SPEEDUP / speedup) ** SIDE_EXPONENT))


def reduce_tokens(config: VisionConfig, embed_dim: int, max_gmacs: float, may_prune: bool) -> VisionConfig | None:
    """Return `config` at full width on the largest image within `max_gmacs`, or None if that image is too small.

    With `may_prune`, an image that just exceeds the budget is kept, and some MLP neurons are pruned.
    """
    min_side = scale_patches_per_side(config, MIN_FULL_WIDTH_SIDE_FRACTION)
    min_mlp_width = math.ceil(MIN_NEURON_FRACTION * config.mlp_width) if may_prune else config.mlp_width
    for side in range(config.patches_per_side, min_side - 1, -1):
        resized = resize_patch_grid(config, side)
        for mlp_width in range(config.mlp_width, min_mlp_width - 1, -MLP_WIDTH_MULTIPLE):
            pruned = resized.model_copy(update={"mlp_width": mlp_width})
            if pruned.count_gmacs(embed_dim) <= max_gmacs:
                return pruned
    return None


def reduce_neurons_and_depth(config: TextConfig, embed_dim: int, max_gmacs: float) -> TextConfig:
    """Meet `max_gmacs` at full width and with no loop, by removing MLP neurons first and then layers.

    If that is not enough, return the smallest such tower, which the caller must narrow.
    """
    max_depth = config.layout.depth
    min_mlp_width = min(math.ceil(MIN_TEXT_MLP_RATIO * config.width), config.mlp_width)
    for depth in range(max_depth, math.ceil(MIN_TEXT_DEPTH_FRACTION * max_depth) - 1, -1):
        shortened = config.model_copy(update={"layout": build_loop_schedule(depth, reuse=1)})
        for mlp_width in range(config.mlp_width, min_mlp_width - 1, -MLP_WIDTH_MULTIPLE):
            reduced = resize_tower(shortened, config.width, config.heads, mlp_width)
            if reduced.count_gmacs(embed_dim) <= max_gmacs:
                return reduced
    return reduced


def resize_tower(config: TowerConfigT, width: int, head_count: int, mlp_width: int) -> TowerConfigT:
    """Return `config` with this `width`, `head_count` and `mlp_width`. Its delta rank scales with the width."""
    delta_rank = min(math.ceil(config.delta_rank * width / config.width), width, mlp_width)
    changes = {"width": width, "heads": head_count, "mlp_width": mlp_width, "delta_rank": delta_rank}
    # Other libraries give attention pooling the blocks' sizes. After light pruning it stays an exact copy instead.
    is_lightly_pruned = MIN_NEURON_FRACTION * config.pool_neurons <= mlp_width <= config.pool_neurons
    keeps_pool = is_lightly_pruned and (width, head_count) == (config.width, config.heads)
    if config.pooling == "attention" and not keeps_pool:
        changes |= {"pool_heads": head_count, "pool_neurons": mlp_width}
    return config.model_copy(update=changes)


def fit_to_budget(
    config: TowerConfigT, embed_dim: int, max_gmacs: float, max_params: float, fixed_head_count: int | None = None
) -> TowerConfigT | None:
    """Narrow `config` to `max_gmacs` and `max_params`, or return None if no width fits.

    Each candidate width gets the widest MLP that fits. The result is the one whose MLP ratio is nearest to `config`'s.
    """

    def compute_budget_fraction(width: int, head_count: int, mlp_width: int) -> float:
        resized = resize_tower(config, width, head_count, mlp_width)
        params_fraction = count_parameters(resized, embed_dim) / max_params if max_params < math.inf else 0
        return max(resized.count_gmacs(embed_dim) / max_gmacs, params_fraction)

    candidates = []
    for width, head_count in _list_width_candidates(config, fixed_head_count):
        if compute_budget_fraction(width, head_count, 1) > 1:
            continue
        mlp_widths = range(1, config.mlp_width + 1)
        max_mlp_width = bisect_right(mlp_widths, 1.0, key=partial(compute_budget_fraction, width, head_count))
        rounded_mlp_width = max_mlp_width - max_mlp_width % MLP_WIDTH_MULTIPLE
        candidates.append(resize_tower(config, width, head_count, rounded_mlp_width or max_mlp_width))
    return min(candidates, key=lambda candidate: _measure_mlp_ratio_error(candidate, config), default=None)


def _list_width_candidates(config: TowerConfigT, fixed_head_count: int | None) -> list[tuple[int, int]]:
    """List (width, head count) pairs, widest first.

    Heads are narrowed to MIN_HEAD_DIM before any is removed. With a `fixed_head_count`, they are only narrowed.
    """
    head_count: int = fixed_head_count or config.heads
    max_head_dim = config.width // head_count
    min_head_dim = 1 if fixed_head_count else min(MIN_HEAD_DIM, max_head_dim)
    candidates: list[tuple[int, int]] = [
        (head_dim * head_count, head_count)
        for head_dim in range(max_head_dim, min_head_dim - 1, -1)
        if head_dim % HEAD_DIM_MULTIPLE == 0 or head_dim == max_head_dim or head_dim < HEAD_DIM_MULTIPLE
    ]
    if not fixed_head_count:
        candidates += [(min_head_dim * fewer_heads, fewer_heads) for fewer_heads in range(head_count - 1, 0, -1)]
        candidates += [(8, 1), (4, 1), (2, 1)]
    return candidates


def _measure_mlp_ratio_error(candidate: TowerConfigT, reference: TowerConfigT) -> float:
    return abs(math.log(candidate.mlp_width / candidate.width * reference.width / reference.mlp_width))


def build_loop_schedule(depth: int, reuse: float) -> LoopSchedule:
    """Build a schedule of `depth` layers in which adjacent layers share a block, `reuse` times on average.

    At least one block loops if `reuse` is over 1.
    """
    block_count = depth if reuse == 1 else max(1, min(depth - 1, round(depth / reuse)))
    iterations_per_block = [depth // block_count] * block_count
    for offset in range(depth % block_count):  # the remainder goes to the second to last block, then backwards
        iterations_per_block[(block_count - 2 - offset) % block_count] += 1
    phases: list[tuple[int, int]] = []  # (block count, iteration count)
    for iteration_count in iterations_per_block:
        if iteration_count == 1 and phases and phases[-1][1] == 1:
            phases[-1] = (phases[-1][0] + 1, 1)
        else:
            phases.append((1, iteration_count))
    return LoopSchedule(phases=tuple(phases))


def build_first_block_loop_schedule(depth: int) -> LoopSchedule:
    """Build a schedule of `depth` layers that ties only the first two, where tying changes the output least."""
    return LoopSchedule(phases=((1, 2), (depth - 2, 1)) if depth > 2 else ((1, 2),))


def list_more_looped_schedules(schedule: LoopSchedule) -> list[LoopSchedule]:
    """List schedules of `schedule`'s depth with one block fewer at a time, up to MAX_REUSE."""
    min_block_count = math.ceil(schedule.depth / MAX_REUSE)
    block_counts = range(len(schedule.iterations_per_block) - 1, min_block_count - 1, -1)
    return [build_loop_schedule(schedule.depth, schedule.depth / block_count) for block_count in block_counts]
