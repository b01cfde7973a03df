"""DIET: unlearning a class by moving its images to other classes' prototypes on the boundary of the Poincaré ball."""

import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.evals.adapt.lora import Adapters, LoraConfig
from loopclip.evals.adapt.unlearn import UnlearningConfig, UnlearningInputs
from loopclip.evals.embedder import Embedder
from loopclip.runtime.console import Progress

LORA_CONFIG = LoraConfig(rank=4, scale=4**-0.5, dropout=0.1, adapt_text_tower=False)
DEFAULT_LR = 9e-4
HYPERBOLIC_WEIGHT = 30
REPULSION_WEIGHT = 20
SINKHORN_REGULARIZATION = 0.5
MAX_SINKHORN_ITERATIONS = 1000
FINAL_LR = 2e-5
LR_DIVISOR = 10  # divides the learning rate at each step where no shot is classified correctly
EPSILON = 1e-6


def map_to_poincare_ball(vectors: Tensor) -> Tensor:
    """Apply the exponential map at the origin, with curvature -1, to `vectors`."""
    return F.normalize(vectors, dim=1) * vectors.norm(dim=1, keepdim=True).tanh()


def compute_busemann(points: Tensor, prototypes: Tensor) -> Tensor:
    """Return the Busemann function [B, K] of `points` [B, D] with respect to `prototypes` [K, D]."""
    squared_distances = (points[:, None] - prototypes).square().sum(-1)
    return (squared_distances + EPSILON).log() - (1 - points.square().sum(1, keepdim=True) + EPSILON).log()


def compute_transport_plan(cost: Tensor) -> Tensor:
    """Return Sinkhorn's optimal transport plan between uniform marginals for the matrix `cost`."""
    kernel = (-cost.double() / SINKHORN_REGULARIZATION).exp()
    column_scales = torch.ones_like(kernel[0])
    for _ in range(MAX_SINKHORN_ITERATIONS):
        previous_scales = column_scales
        row_scales = 1 / (len(kernel) * kernel @ column_scales)
        column_scales = 1 / (len(column_scales) * row_scales @ kernel)
        if torch.allclose(column_scales, previous_scales, rtol=1e-9, atol=0):
            break
    return (row_scales[:, None] * kernel * column_scales).float()


def compute_diet_loss(images: Tensor, retained_classes: Tensor) -> Tensor:
    """Return DIET's loss for unnormalized embeddings of the `images` to forget and of the `retained_classes`."""
    class_points = map_to_poincare_ball(retained_classes / retained_classes.norm(dim=1, keepdim=True).clamp(min=1))
    image_points = map_to_poincare_ball(F.normalize(images, dim=1))
    boundary_distances = compute_busemann(image_points, (1 - EPSILON) * F.normalize(class_points, dim=1))
    plan = compute_transport_plan(boundary_distances.abs().detach().cpu()).to(images.device)
    is_assigned = F.one_hot(plan.argmax(1), len(class_points)).bool()
    repulsions = F.relu(1 - compute_busemann(image_points, class_points).abs())[~is_assigned]
    hyperbolic_loss = boundary_distances[is_assigned].mean()
    transport_loss = (plan * boundary_distances.abs()).sum()
    weighted_repulsion_loss = REPULSION_WEIGHT * repulsions.sum() / max(len(repulsions), 1)
    return HYPERBOLIC_WEIGHT * hyperbolic_loss + transport_loss + weighted_repulsion_loss


def train_adapters(embedder: Embedder, adapters: Adapters, inputs: UnlearningInputs, config: UnlearningConfig) -> None:
    """Train the `adapters` of `embedder` to forget the classes of `inputs`. Every step uses all its images."""
    assert config.lr is not None
    images, labels, classes, is_retained = inputs
    optimizer = torch.optim.AdamW(adapters.parameters(), config.lr, weight_decay=1e-5)
    # This scheduler updates the current learning rate recursively, so a division by LR_DIVISOR persists.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.steps, FINAL_LR)
    with Progress("unlearning", config.steps, "steps") as progress:
        for step in progress.track(range(config.steps)):
            with embedder.device_context.autocast():
                embeddings = embedder.model.encode_image(images).float()
            compute_diet_loss(embeddings, classes[is_retained]).backward()
            predicted_labels = (embeddings @ F.normalize(classes, dim=1).T).argmax(1)
            if step and not (predicted_labels == labels).any():
                optimizer.param_groups[0]["lr"] /= LR_DIVISOR
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
