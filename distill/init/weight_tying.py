"""Weight tying: turning consecutive layers into loop iterations of one block, each with low-rank deltas.

The deltas follow Relaxed Recursive Transformers (Bae et al., 2024), but their SVD is weighted by each layer's inputs.
"""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from loopclip.models.moments import compute_gram_matrix, iterate_layer_inputs
from loopclip.models.towers import Tower, VisionTower
from loopclip.models.transformer import MATRIX_NAMES, Block, BlockWeights

DAMPING = 0.01  # of the mean input variance, so that directions that the sample lacks still count
ALTERNATION_COUNT = 3


@torch.no_grad()
def tie_tower(student: Tower, source: Tower, inputs: Tensor) -> None:
    """Copy `source` into `student`, which differs only in its loops, and fit the looped blocks on `inputs`."""
    student.copy_outside_stack(source)
    layers = source.stack.get_layer_weights(torch.float32)
    block_indices = [block_index for block_index, _ in student.stack.schedule.get_execution_order()]
    is_looped = [bool(student.stack.blocks[block_index].deltas) for block_index in block_indices]
    needed_count = max((index + 1 for index, looped in enumerate(is_looped) if looped), default=0)
    moments = [
        [compute_gram_matrix(tokens) for tokens in layer] if looped else []
        for looped, layer in zip(is_looped, islice(iterate_layer_inputs(source, inputs), needed_count), strict=False)
    ]
    for block_index, block in enumerate(student.stack.blocks):
        layer_indices = [index for index in range(len(layers)) if block_indices[index] == block_index]
        block.load_weights(layers[layer_indices[0]])
        if block.deltas:
            _tie_block(block, [layers[index] for index in layer_indices], [moments[index] for index in layer_indices])


def _tie_block(block: Block, layers: Sequence[BlockWeights], moments: Sequence[Sequence[Tensor]]) -> None:
    """Fit the shared tensors and deltas of `block` to `layers`, whose input moments are `moments`."""
    for iteration_index, (layer, deltas) in enumerate(zip(layers, block.deltas, strict=True)):
        block.norms[iteration_index] = torch.stack(layer.norms)
        block.output_biases[iteration_index] = torch.stack([layer.out_bias, layer.down_bias])
        deltas.qkv_bias.copy_(layer.qkv_bias - block.qkv_bias)
        deltas.up_bias.copy_(layer.up_bias - block.up_bias)
    for name, matrix_moments in zip(MATRIX_NAMES, zip(*moments, strict=True), strict=True):
        matrices = [getattr(layer, f"{name}_weight") for layer in layers]
        shared, factors = fit_shared_matrix(matrices, matrix_moments, len(block.deltas[0].qkv.right))
        getattr(block, f"{name}_weight").copy_(shared)
        for deltas, (left, right) in zip(block.deltas, factors, strict=True):
            getattr(deltas, name).load_state_dict({"left": left, "right": right})


def fit_shared_matrix(
    matrices: Sequence[Tensor], moments: Sequence[Tensor], rank: int
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Fit `shared + left @ right` to each of `matrices` by alternating least squares.

    The error is that of each matrix's output, relative to its size, on inputs whose XᵀX is in `moments`.
    Returns `shared`, and a pair of factors of `rank` for each matrix.
    """
    metrics = [_normalize_moments(moment, matrix) for moment, matrix in zip(moments, matrices, strict=True)]
    total_factor = torch.linalg.cholesky(torch.stack(metrics).sum(0))
    targets = list(matrices)
    for _ in range(ALTERNATION_COUNT):
        weighted_sum = torch.stack([target @ metric for target, metric in zip(targets, metrics, strict=True)]).sum(0)
        shared = torch.cholesky_solve(weighted_sum.T, total_factor).T
        factors = [_truncate(matrix - shared, metric, rank) for matrix, metric in zip(matrices, metrics, strict=True)]
        targets = [matrix - left @ right for matrix, (left, right) in zip(matrices, factors, strict=True)]
    return shared, factors


def _normalize_moments(moments: Tensor, matrix: Tensor) -> Tensor:
    """Damp `moments`, and scale them so that the output of `matrix` has a power of 1."""
    identity = torch.eye(len(moments), device=moments.device)
    damped = moments / moments.diagonal().mean().clamp(min=1e-30) + DAMPING * identity
    return damped / (matrix @ damped * matrix).sum().clamp(min=1e-12)


def _truncate(residual: Tensor, metric: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the best factors of `rank` for `residual` under the input `metric`. The left one is orthonormal."""
    output_size, input_size = residual.shape
    # The left singular vectors of residual · metric^½, from whichever Gram matrix is smaller.
    if output_size <= input_size:
        left = torch.linalg.eigh(residual @ metric @ residual.T).eigenvectors[:, -rank:]
    else:
        weighted = residual @ torch.linalg.cholesky(metric)
        left = torch.linalg.qr(weighted @ torch.linalg.eigh(weighted.T @ weighted).eigenvectors[:, -rank:]).Q
    return left, left.T @ residual


def merge_deltas(tower: VisionTower) -> VisionTower:
    """Return `tower` with a separate block for each loop iteration if it has low-rank deltas, and else unchanged."""
    if not tower.config.delta_rank:
        return tower
    merged = VisionTower(tower.config.without_loops(), tower.head.shape[1], None)
    merged.copy_outside_stack(tower)
    for block, weights in zip(merged.stack.blocks, tower.stack.get_layer_weights(torch.float32), strict=True):
        block.load_weights(weights)
    return merged.set_device_and_dtype(tower.head.device, tower.stack.dtype)
