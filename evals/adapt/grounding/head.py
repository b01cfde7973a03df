"""A dense grounding head and its loss: for each phrase, every patch predicts a box and a score, and the best wins.

Shapes: B is the number of phrases, G the patches on a side, P = G² and W the head's width. Boxes are corners, in
fractions of the padded square.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopclip.evals.adapt.grounding.features import FeatureBatch
from loopclip.evals.adapt.grounding.metrics import compute_paired_iou

CHANNEL_DROPOUT = 0.2
SIMILARITY_SCALE = 20  # gives the cosines between patches and a text a deviation near 1


class HeadOutput(NamedTuple):
    logits: Tensor  # [B, P]
    corners: Tensor  # [B, P, 4]

    def select_best_corners(self) -> Tensor:
        """Return the box [B, 4] of each phrase's highest logit."""
        return self.corners.take_along_dim(self.logits.argmax(1)[:, None, None], 1)[:, 0].clamp(0, 1)


def get_patch_centers(grid_size: int, device: torch.device) -> Tensor:
    """Return x and y [P, 2] of the center of each patch, in row-major order."""
    steps = (torch.arange(grid_size, device=device) + 0.5) / grid_size
    return torch.cartesian_prod(steps, steps).flip(1)


class ContextBlock(nn.Module):
    """A residual MLP on a depthwise convolution of the patches, plus the mean of each patch's row and column."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.convolution = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.row = nn.Linear(width, width)
        self.column = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        """Transform `x` [B, G, G, W]."""
        normed = self.norm(x)
        local = self.convolution(normed.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        context = self.row(normed.mean(2, keepdim=True)) + self.column(normed.mean(1, keepdim=True))
        return x + self.mlp(normed + local + context)


class GroundingHead(nn.Module):
    """Reads patch features of `channel_count`, whose last `embed_dim` channels are in the text's embedding space."""

    def __init__(self, grid_size: int, channel_count: int, embed_dim: int, width: int, layer_count: int) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.image_input = nn.Linear(channel_count, width)
        self.position_input = nn.Linear(2, width)
        self.similarity_input = nn.Linear(1, width, bias=False)
        self.text_input = nn.Sequential(nn.Linear(embed_dim, 4 * width), nn.ReLU(), nn.Linear(4 * width, 2 * width))
        self.blocks = nn.Sequential(*(ContextBlock(width) for _ in range(layer_count)))
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 5))

    def forward(self, batch: FeatureBatch) -> HeadOutput:
        patches, image_indices, texts = batch
        embed_dim = texts.shape[1]
        centers = get_patch_centers(self.grid_size, patches.device)
        patch_embeddings = patches[..., -embed_dim:].index_select(0, image_indices)
        cosines = torch.einsum("bpd,bd->bp", patch_embeddings, texts) * embed_dim**-0.5
        similarities = SIMILARITY_SCALE * (cosines - cosines.mean(1, keepdim=True))

        # The projection, which is the largest matrix, runs once for each image and not for each phrase.
        channel_mask = F.dropout(torch.ones_like(patches[:, :1]), CHANNEL_DROPOUT, self.training)
        x = self.image_input(patches * channel_mask) + self.position_input(4 * centers - 2)
        scales, shifts = self.text_input(texts * embed_dim**0.5)[:, None].chunk(2, -1)
        x = x.index_select(0, image_indices) * (1 + scales) + shifts + self.similarity_input(similarities[..., None])
        outputs = self.output(self.blocks(x.unflatten(1, (self.grid_size, -1)))).flatten(1, 2)

        box_centers = (centers.logit() + outputs[..., 1:3]).sigmoid()
        half_sizes = outputs[..., 3:].sigmoid() / 2
        return HeadOutput(outputs[..., 0], torch.cat([box_centers - half_sizes, box_centers + half_sizes], -1))


def compute_head_loss(output: HeadOutput, true_corners: Tensor) -> Tensor:
    """Return the loss against `true_corners` [B, 4].

    Patches regress the box in proportion to their overlap with it. The logits learn that overlap, weighted by each
    patch's IoU, so that the highest one marks an accurate box on the right object.
    """
    grid_size = round(output.logits.shape[1] ** 0.5)
    centers = get_patch_centers(grid_size, true_corners.device)
    patch_corners = torch.cat([centers - 0.5 / grid_size, centers + 0.5 / grid_size], 1)
    targets = true_corners[:, None]
    weights = F.normalize(compute_paired_iou(patch_corners, targets), p=1, dim=1)
    ious = compute_paired_iou(output.corners, targets)
    box_loss = (weights * ((output.corners - targets).abs().sum(-1) + 1 - ious)).sum(1).mean()
    score_loss = F.cross_entropy(output.logits, F.normalize(weights * ious.detach(), p=1, dim=1))
    return 2 * box_loss + score_loss
