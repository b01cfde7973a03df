"""Convolution-like initialization of an image tower that inherits no weights (the recipe key `prime`)."""

import math

import torch
from torch import Tensor

from loopclip.distill.config.architecture import MAX_FREQUENCY_COUNT, NEIGHBOR_OFFSETS
from loopclip.models.towers import VisionTower, patchify
from loopclip.models.transformer import Block

STEM_IMAGE_COUNT = 256
MAX_STEM_PATCHES = 20_000
WHITENING_FLOOR = 0.01  # of the mean eigenvalue
POSITION_SCALE = 3.0
# Factors on the position and the content channels of queries and keys, and on the output projection.
POSITION_SCORE_SCALE = 0.65
CONTENT_SCORE_SCALE = 0.3
OUTPUT_SCALE = 2.0


@torch.no_grad()
def init_convolution_like(tower: VisionTower, images: Tensor) -> None:
    """Whiten the stem of `tower` on `images`, and make each attention head attend to one neighboring patch.

    The first channels of the residual stream are reserved for sinusoidal position embeddings.
    """
    assert tower.class_token is not None
    _whiten_stem(tower.kernel, images)
    side = math.isqrt(len(tower.positions) - 1)
    head_dim = tower.stack.block_config.head_dim
    frequency_count = min(MAX_FREQUENCY_COUNT, head_dim // 4, len(tower.class_token) // 8)
    # The longest period exceeds the grid, so that no two positions have the same embedding.
    frequencies = torch.linspace(1.6 * math.pi / side, 0.8 * math.pi, frequency_count)
    angles = _compute_angles(torch.cartesian_prod(torch.arange(side), torch.arange(side)), frequencies)
    position_channels = slice(4 * frequency_count)
    tower.kernel[position_channels] = 0
    tower.class_token[position_channels] = 0
    tower.positions[0, position_channels] = 0
    tower.positions[1:, position_channels] = POSITION_SCALE * torch.cat([angles.cos(), angles.sin()], 1)
    for block in tower.stack.blocks:
        _init_local_attention(block, head_dim, frequencies)


def _whiten_stem(kernel: Tensor, images: Tensor) -> None:
    """Whiten the input of `kernel` on `images`, so that edges and textures have the variance of the mean color."""
    patches = patchify(images, kernel.shape[-1]).flatten(0, 1)
    patches = patches[:: len(patches) // MAX_STEM_PATCHES + 1].cpu()
    eigenvalues, eigenvectors = torch.linalg.eigh(patches.T @ patches / len(patches))
    scales = (eigenvalues + WHITENING_FLOOR * eigenvalues.mean() + 1e-8).rsqrt()
    whitened = kernel.flatten(1).cpu() @ eigenvectors * scales @ eigenvectors.T
    kernel.copy_((whitened / (patches @ whitened.T).std().clamp(min=1e-3)).view_as(kernel))


def _compute_angles(coordinates: Tensor, frequencies: Tensor) -> Tensor:
    """Return the angles [N, 2 · len(frequencies)] of `coordinates` [N, 2], which are (row, column)."""
    return (coordinates[..., None] * frequencies).flatten(1)


def _init_local_attention(block: Block, head_dim: int, frequencies: Tensor) -> None:
    """Make each key of `block` a patch's position, and each query that position rotated by the head's offset."""
    query, key, value = block.qkv_weight.unflatten(0, (3, -1, head_dim))
    offsets = torch.tensor(NEIGHBOR_OFFSETS)[torch.arange(len(query)) % len(NEIGHBOR_OFFSETS)]
    angles = _compute_angles(offsets, frequencies)
    cos = angles.cos().diag_embed()
    sin = angles.sin().diag_embed()
    rotations = torch.cat([torch.cat([cos, -sin], 2), torch.cat([sin, cos], 2)], 1)
    position_channels = slice(4 * len(frequencies))
    scale = POSITION_SCORE_SCALE * (head_dim / (4 * MAX_FREQUENCY_COUNT)) ** 0.25  # scores are divided by √head_dim
    query.mul_(CONTENT_SCORE_SCALE)[:, position_channels, position_channels] = scale * rotations
    key.mul_(CONTENT_SCORE_SCALE)[:, position_channels, position_channels] = scale * torch.eye(rotations.shape[1])
    # No other matrix reads or writes the position channels, so that the block is translation-equivariant.
    value[..., position_channels] = 0
    block.up_weight[:, position_channels] = 0
    block.out_weight.mul_(OUTPUT_SCALE)[position_channels] = 0
    block.down_weight[position_channels] = 0
