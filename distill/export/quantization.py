"""GPTQ (Frantar et al., 2023) for int8 exports: each weight's error is compensated by the weights not yet quantized.

The result is in fp32, on the grid of onnxruntime's quantizer, which then converts it without further error.
"""

import copy

import torch
from torch import Tensor

from loopclip.models.moments import compute_input_moments
from loopclip.models.towers import VisionTower

LEVELS_PER_SIGN = 64  # onnxruntime's 7-bit range, scaled to each row's largest weight
DAMPING = 0.01  # added to the Hessian's diagonal, as a fraction of its mean
COLUMN_CHUNK_SIZE = 128


@torch.no_grad()
def quantize_tower_gptq(tower: VisionTower, calibration_images: Tensor) -> VisionTower:
    """Return a copy of `tower` whose blocks' matrices are quantized for inputs like `calibration_images`."""
    tower = copy.deepcopy(tower)
    for matrix, moments in compute_input_moments(tower, calibration_images).items():
        if matrix is not tower.kernel:
            matrix.copy_(quantize_gptq(matrix, moments))
    return tower


def quantize_gptq(matrix: Tensor, moments: Tensor) -> Tensor:
    """Quantize `matrix` [outputs, inputs], given `moments`, the XᵀX of its inputs."""
    hessian = moments.double() / moments.diagonal().mean().clamp(min=1e-30) + DAMPING * torch.eye(len(moments))
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    propagation = (factor / factor.diagonal()[:, None]).float()  # row i: the later inputs' fractions of input i's error

    target = matrix.T.contiguous().clone()
    quantized = target.clone()
    max_magnitudes, max_indices = target.abs().max(0)
    scale = max_magnitudes.clamp(min=1e-30) / LEVELS_PER_SIGN
    for start in range(0, len(target), COLUMN_CHUNK_SIZE):
        end = min(start + COLUMN_CHUNK_SIZE, len(target))
        for column in range(start, end):
            nearest = (target[column] / scale).round().clamp(-LEVELS_PER_SIGN, LEVELS_PER_SIGN) * scale
            # A row's largest weight is left unchanged, because it determines the scale.
            quantized[column] = torch.where(max_indices == column, quantized[column], nearest)
            error = target[column] - quantized[column]
            target[column + 1 : end] -= propagation[column, column + 1 : end, None] * error
        target[end:] -= propagation[start:end, end:].T @ (target[start:end] - quantized[start:end])
    return quantized.T
