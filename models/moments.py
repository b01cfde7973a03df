"""Second moments of the inputs of a tower's linear layers, for weight tying, preconditioning and quantization."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from loopclip.models.towers import Tower, VisionTower, patchify


class LayerInputs(NamedTuple):
    """The input [B, T, input size] of each matrix of one layer, in the order of `MATRIX_NAMES`."""

    qkv: Tensor
    out: Tensor
    up: Tensor
    down: Tensor


def iterate_layer_inputs(tower: Tower, inputs: Tensor) -> Iterator[LayerInputs]:
    """Run `tower` on `inputs` lazily, so that a caller that needs only the first layers computes only those."""
    for attention, mlp in tower.stack.iterate_layer_activations(tower.embed_tokens(inputs)):
        yield LayerInputs(attention.normed, attention.hidden, mlp.normed, mlp.hidden)


def compute_gram_matrix(tokens: Tensor) -> Tensor:
    """Return XᵀX [W, W] of `tokens` [..., W], in float32."""
    rows = tokens.flatten(0, -2).float()
    return rows.T @ rows


def compute_input_moments(tower: Tower, inputs: Tensor) -> dict[Tensor, Tensor]:
    """Run `tower` on `inputs`, and map the stem's and each block's matrices to XᵀX of their inputs.

    The moments of a shared matrix are summed over its loop iterations.
    """
    moments: dict[Tensor, Tensor] = {}
    if isinstance(tower, VisionTower):
        moments[tower.kernel] = compute_gram_matrix(patchify(inputs, tower.config.patch_size))
    execution_order = tower.stack.schedule.get_execution_order()
    for (block_index, _), layer_inputs in zip(execution_order, iterate_layer_inputs(tower, inputs), strict=True):
        for name, tokens in layer_inputs._asdict().items():
            matrix = getattr(tower.stack.blocks[block_index], f"{name}_weight")
            moments[matrix] = moments.get(matrix, 0) + compute_gram_matrix(tokens)
    return moments
