"""The HiVG model and its loss.

HiVG adds cross-modal bridges to a CLIP's vision tower, and a fusion transformer that outputs a box. Box coordinates are
fractions of the padded square.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU
from pydantic import Field
from torch import Tensor, nn
from torchvision.ops import box_convert, generalized_box_iou_loss, sigmoid_focal_loss

from loopclip.evals.metrics import compute_contrastive_loss
from loopclip.models.towers import find_last_token_index
from loopclip.runtime.config import FrozenConfig

BRIDGED_LAYERS = (1, 4, 8, 12)  # of a 12-layer tower, counted from 1; scaled for other depths
HEAD_DIM = 64
DROPOUT = 0.1
UPSAMPLING_STEP_COUNT = 3


class TokenTower(Protocol):
    """The methods that grounding needs from a tower, beyond open_clip's interface."""

    def forward_intermediates(
        self, inputs: Tensor, bridges: Mapping[int, Callable[[Tensor], Tensor]] | None = None
    ) -> list[Tensor]:
        """Return the hidden states after each unrolled layer. `bridges[i]` runs between layer i's attention and MLP."""

    def project_tokens(self, tokens: Tensor) -> Tensor:
        """Project `tokens` into the shared embedding space."""

    def pool_and_project(self, tokens: Tensor, inputs: Tensor) -> Tensor:
        """Return the embedding of `inputs` from the last layer's `tokens`."""


class Backbone(NamedTuple):
    """The CLIP that a `Grounder` extends. As a tuple, it stays out of the grounder's state dict."""

    vision: TokenTower
    text: TokenTower
    num_prefix_tokens: int  # image tokens before the patches: none, CLS, or CLS and registers
    pad_id: int
    trim_tokens: Callable[[Tensor], Tensor]  # removes only the padding that the text tower never reads
    logit_scale: float


class GrounderConfig(FrozenConfig):
    width: int = Field(512, ge=HEAD_DIM, le=4096, multiple_of=HEAD_DIM)
    layers: int = Field(6, ge=1, le=48)
    text_layers: Literal["last", "two", "all"] = "last"  # the text layers that the bridges read


class GrounderOutput(NamedTuple):
    boxes: Tensor  # [B, 4]: center and size
    contrastive_logits: Tensor  # [B, B]: pooled images against phrases
    region_logits: Tensor  # [B, G, G]
    mask_logits: Tensor  # [B, 8G, 8G]


def _build_mlp(*sizes: int, activation: type[nn.Module] = nn.ReLU, dropout: float = 0) -> nn.Sequential:
    layers = nn.Sequential()
    for in_features, out_features in pairwise(sizes):
        layers.extend([nn.Linear(in_features, out_features), activation(), nn.Dropout(dropout)])
    return layers[:-2]


class Bridge(nn.Module):
    """Cross-attention from image tokens to the phrase. It is initialized to the identity, to preserve the tower."""

    def __init__(self, width: int, text_layer_count: int, context_length: int, text_width: int) -> None:
        super().__init__()
        self.emphasis = nn.Parameter(torch.zeros(context_length, text_layer_count * text_width))  # a per-token gain
        self.text = nn.Linear(text_layer_count * text_width, width)
        self.norm = nn.LayerNorm(width)
        head_count = next(count for count in range(max(width // HEAD_DIM, 1), 0, -1) if width % count == 0)
        self.attention = nn.MultiheadAttention(width, head_count, batch_first=True)
        self.mlp = _build_mlp(width, 4 * width, width, activation=QuickGELU)
        for parameter in self.mlp[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, text_features: Tensor, text_padding_mask: Tensor, x: Tensor) -> Tensor:
        keys = self.text(text_features * (1 + self.emphasis[: text_features.shape[1]]))
        return x + self.mlp(self.attention(self.norm(x), keys, keys, text_padding_mask, need_weights=False)[0])


class FusionLayer(nn.Module):
    """A pre-norm transformer layer that adds position embeddings to its queries and keys only."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, width // HEAD_DIM, DROPOUT, batch_first=True)
        self.mlp = _build_mlp(width, 4 * width, width, dropout=DROPOUT)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x: Tensor, positions: Tensor, padding_mask: Tensor) -> Tensor:
        values = self.attention_norm(x)
        keys = values + positions
        x = x + self.dropout(self.attention(keys, keys, values, padding_mask, need_weights=False)[0])
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Grounder(nn.Module):
    """The modules that HiVG adds to `backbone`. Their sizes are read from `example_image` and `example_tokens`."""

    def __init__(
        self, backbone: Backbone, config: GrounderConfig, example_image: Tensor, example_tokens: Tensor
    ) -> None:
        super().__init__()
        self.backbone = backbone
        with torch.no_grad():
            image_states = backbone.vision.forward_intermediates(example_image)
            text_states = backbone.text.forward_intermediates(example_tokens)
            embed_dim = backbone.vision.project_tokens(image_states[-1]).shape[-1]
        _, image_token_count, image_width = image_states[0].shape
        context_length = example_tokens.shape[1]
        width = config.width
        self.grid_size = round((image_token_count - backbone.num_prefix_tokens) ** 0.5)
        self.bridged_layer_indices = _select_bridged_layers(len(image_states))
        self.text_layer_indices = _select_text_layers(len(text_states), config.text_layers)
        bridge_count = len(self.bridged_layer_indices)

        self.bridges = nn.ModuleList(
            Bridge(image_width, len(self.text_layer_indices), context_length, text_states[0].shape[-1])
            for _ in range(bridge_count)
        )
        # Combines the bridged layers after the tower's own projection. It is initialized to their mean.
        self.mix = nn.Linear(bridge_count * embed_dim, embed_dim)
        self.mix.weight.data = torch.eye(embed_dim).repeat(1, bridge_count) / bridge_count
        self.image_input = nn.Linear(embed_dim, width)
        self.text_input = nn.Linear(embed_dim, width)
        self.box_token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1 + image_token_count + context_length, width))
        self.layers = nn.ModuleList(FusionLayer(width) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width)
        self.box = _build_mlp(width, width, width, 4)
        self.region = nn.Sequential(nn.LayerNorm(width), _build_mlp(width, 6 * width, width, activation=QuickGELU))
        # The kernels of 2×2 transposed convolutions: [step, in, out, 2, 2].
        self.upsampling = nn.Parameter(torch.randn(UPSAMPLING_STEP_COUNT, width, width, 2, 2) * width**-0.5)

    def forward(self, images: Tensor, patch_padding_mask: Tensor, tokens: Tensor) -> GrounderOutput:
        """Locate the phrases `tokens` in `images`. `patch_padding_mask` [B, G, G] is true for padding patches."""
        vision, text, num_prefix_tokens, pad_id, _, logit_scale = self.backbone
        end_indices = find_last_token_index(tokens, pad_id)
        text_padding_mask = torch.arange(tokens.shape[1], device=tokens.device) > end_indices[:, None]
        text_states = text.forward_intermediates(tokens)
        text_features = torch.cat([text_states[index] for index in self.text_layer_indices], -1)
        bridges = {
            index: partial(bridge, text_features, text_padding_mask)
            for index, bridge in zip(self.bridged_layer_indices, self.bridges, strict=True)
        }
        image_states = vision.forward_intermediates(images, bridges)

        # The fusion transformer reads the box token, then the image tokens, then the text tokens.
        projected_layers = [vision.project_tokens(image_states[index]) for index in self.bridged_layer_indices]
        image_tokens = self.image_input(self.mix(torch.cat(projected_layers, -1)))
        box_tokens = self.box_token.expand(len(images), -1, -1)
        text_tokens = self.text_input(text.project_tokens(text_states[-1]))
        x = torch.cat([box_tokens, image_tokens, text_tokens], 1)
        leading_padding_mask = F.pad(patch_padding_mask.flatten(1), (1 + num_prefix_tokens, 0))
        padding_mask = torch.cat([leading_padding_mask, text_padding_mask], 1)
        for layer in self.layers:
            x = layer(x, self.positions[: x.shape[1]], padding_mask)
        x = self.norm(x)

        text_start = 1 + image_tokens.shape[1]
        patches = x[:, 1 + num_prefix_tokens : text_start].unflatten(1, patch_padding_mask.shape[1:])
        phrases = F.normalize((x[:, text_start:] * F.one_hot(end_indices, tokens.shape[1])[..., None]).sum(1), dim=1)
        image_embeddings = F.normalize(vision.pool_and_project(image_states[-1], images), dim=1)
        text_embeddings = F.normalize(text.pool_and_project(text_states[-1], tokens), dim=1)
        cosines = image_embeddings @ text_embeddings.T
        region_logits = torch.einsum("byxw,bw->byx", self.region(patches), phrases)
        return GrounderOutput(
            boxes=self.box(x[:, 0]).float().sigmoid(),
            contrastive_logits=(logit_scale * cosines).float(),
            region_logits=region_logits.float(),
            mask_logits=self.compute_mask_logits(patches, phrases).float(),
        )

    def compute_mask_logits(self, patches: Tensor, phrases: Tensor) -> Tensor:
        """Return the dot product [B, 8G, 8G] of upsampled `patches` [B, G, G, W] with `phrases` [B, W].

        Upsampling is linear, so its transpose is applied to `phrases`, and no large feature map is materialized.
        """
        filters = phrases[:, :, None, None]
        for kernel in self.upsampling.flip(0):
            filters = torch.einsum("iopq,boyx->bipyqx", kernel, filters).flatten(4, 5).flatten(2, 3)
        return torch.einsum("bghw,bwyx->bgyhx", patches, filters).flatten(3, 4).flatten(1, 2)


def _select_bridged_layers(depth: int) -> list[int]:
    return sorted({math.ceil(layer * depth / BRIDGED_LAYERS[-1]) - 1 for layer in BRIDGED_LAYERS})


def _select_text_layers(depth: int, text_layers: str) -> list[int]:
    last_index = depth - 1
    return {"last": [last_index], "two": sorted({last_index // 2, last_index}), "all": list(range(depth))}[text_layers]


def compute_hivg_loss(output: GrounderOutput, corners: Tensor, matches: Tensor, image_size: int) -> Tensor:
    """Return HiVG's loss against the true `corners`. `matches[i, j]` is true if examples i and j share a phrase."""
    l1_loss = (output.boxes - box_convert(corners, "xyxy", "cxcywh")).abs().sum(1).mean()
    giou_loss = generalized_box_iou_loss(box_convert(output.boxes, "cxcywh", "xyxy"), corners, "mean")
    mask_logits = F.interpolate(output.mask_logits[:, None], image_size, mode="bilinear")[:, 0]
    return (
        2 * l1_loss
        + 2 * giou_loss
        + compute_contrastive_loss(output.contrastive_logits, matches)
        + compute_mask_loss(output.region_logits, corners)
        + compute_mask_loss(mask_logits, corners)
    )


def compute_mask_loss(logits: Tensor, corners: Tensor) -> Tensor:
    """Return the focal and Dice losses of `logits` [B, G, G] against the cells whose centers lie within `corners`."""
    centers = (torch.arange(logits.shape[-1], device=logits.device) + 0.5) / logits.shape[-1]
    x0, y0, x1, y1 = corners.split(1, dim=1)
    is_box_column = (x0 <= centers) & (centers <= x1)
    is_box_row = (y0 <= centers) & (centers <= y1)
    target = (is_box_row[:, :, None] & is_box_column[:, None]).float()
    probabilities = logits.sigmoid()
    intersection = (probabilities * target).sum((1, 2))
    dice_loss = 1 - (2 * intersection + 1) / (probabilities.sum((1, 2)) + target.sum((1, 2)) + 1)
    return 20 * sigmoid_focal_loss(logits, target, alpha=0.25, gamma=2, reduction="mean") + 2 * dice_loss.mean()


def to_corners(boxes: Tensor) -> Tensor:
    """Convert `boxes` from center and size to corners, clipped to the square."""
    return box_convert(boxes, "cxcywh", "xyxy").clamp(0, 1)
