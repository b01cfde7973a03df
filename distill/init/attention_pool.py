"""Fitting a pruned student's final norm, attention pooling and head to its teacher's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopclip.distill.init.least_squares import compose_affine, compute_weighted_mean, fit_affine_map, fit_norm_affine
from loopclip.distill.init.residual_stream import compute_pca_basis, normalize_without_affine
from loopclip.distill.init.unit_selection import (
    RegressionProblem,
    UnitType,
    compute_value_directions,
    create_neuron_type,
    select_and_refit_units,
)
from loopclip.models.towers import AttentionPool, Tower

# One pooled vector per image is too little data for a fit, so each image is pooled over many subsets of its patches.
SUBSET_COUNT = 32
SUBSET_FRACTION = 0.25
FINAL_NORM_BIAS = 0.25  # gives a head with no bias a constant input


def fit_pooling(
    student: Tower, teacher: Tower, student_hidden: Tensor, teacher_hidden: Tensor, token_weights: Tensor
) -> None:
    """Fit the final norm, pooling and head of `student` to those of `teacher`.

    `student_hidden` [N, T, w] and `teacher_hidden` [N, T, W] are the last layers' outputs.
    """
    teacher_hidden = teacher.norm(teacher_hidden.float())
    if student.attention_pool and teacher.attention_pool:
        patch_slice = slice(student.num_prefix_tokens, None)
        normed = _fit_and_apply_norm(student.norm, student_hidden[:, patch_slice])
        to_teacher = _fit_attention_pool(student, teacher, normed, teacher_hidden[:, patch_slice])
    else:
        # A normalized token sums to zero, so this bias is its only component along the all-ones direction.
        student.norm.bias.fill_(FINAL_NORM_BIAS)
        normed = normalize_without_affine(student_hidden, student.config.eps)
        linear, bias = fit_affine_map(normed, teacher_hidden, token_weights).tensor_split([-1], 1)
        to_teacher = linear - linear.mean(1, keepdim=True) + bias / (FINAL_NORM_BIAS * normed.shape[-1])
    if student.head.shape[1] == teacher.head.shape[1]:
        student.head.copy_(to_teacher.T @ teacher.head)
        if student.head_bias is not None and teacher.head_bias is not None:
            student.head_bias.copy_(teacher.head_bias)


def _fit_and_apply_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    """Set the weight and bias of `norm` so that it standardizes `x`, and return `norm(x)`."""
    weight, bias = fit_norm_affine(normalize_without_affine(x, norm.eps), torch.ones_like(x[..., 0]))
    norm.load_state_dict({"weight": weight, "bias": bias})
    return norm(x)


def _fit_attention_pool(student: Tower, teacher: Tower, normed: Tensor, teacher_normed: Tensor) -> Tensor:
    """Fit the attention pool of `student` on both towers' normalized patches, and return its output's basis [W, w]."""
    pool = student.attention_pool
    source = teacher.attention_pool
    assert pool and source
    config = student.config
    image_count, patch_count, _ = teacher_normed.shape
    uniform = torch.rand(image_count, SUBSET_COUNT, patch_count, 1, generator=torch.Generator().manual_seed(0))
    attn_mask = torch.where(uniform < SUBSET_FRACTION, 0, -1e4).to(teacher_normed.device)

    def pool_subsets(tokens: Tensor, input_weights: Tensor) -> Tensor:
        """Return [N, subsets, channels]. `input_weights` [heads, 1 + head_dim, W] are a query, then the values."""
        attention = ((tokens @ input_weights[:, 0].T)[:, None] + attn_mask).softmax(2)
        values = F.linear(tokens, input_weights[:, 1:].flatten(0, 1)).unflatten(-1, (len(input_weights), -1))
        return torch.einsum("nsth,nthd->nshd", attention, values).flatten(2)

    source_head_count = len(source.queries)
    source_weights = torch.cat([source.queries[:, None], source.value_weight.unflatten(0, (source_head_count, -1))], 1)
    head_outputs = pool_subsets(teacher_normed, source_weights)
    attended = F.linear(head_outputs, source.out_weight, source.out_bias)
    target = source.add_mlp(attended)
    token_weights = torch.ones_like(attended[..., 0])
    basis = compute_pca_basis([attended, target], config.width)

    head_dim = config.width // config.pool_heads
    head_outputs = head_outputs.unflatten(-1, (source_head_count, -1))
    directions = compute_value_directions(head_outputs, token_weights, source.out_weight, head_dim)
    candidates = torch.cat([source_weights[:, :1], directions.mT @ source_weights[:, 1:]], 1)
    candidates = candidates @ fit_affine_map(normed, teacher_normed, torch.ones_like(teacher_normed[..., 0]))[:, :-1]
    problem = RegressionProblem(normed, attended @ basis, token_weights, [candidates])
    input_weights, out_weight = select_and_refit_units(UnitType(head_dim, pool_subsets), [problem], config.pool_heads)
    x = F.linear(pool_subsets(normed, input_weights), out_weight)
    pool.queries.copy_(input_weights[:, 0])
    pool.value_weight.copy_(input_weights[:, 1:].flatten(0, 1))
    pool.out_weight.copy_(out_weight)
    pool.out_bias.copy_(compute_weighted_mean(problem.residual_target - x, token_weights))
    _fit_pool_mlp(student, pool, source, x + pool.out_bias, attended, target @ basis)
    return basis


def _fit_pool_mlp(
    student: Tower, pool: AttentionPool, source: AttentionPool, x: Tensor, teacher_hidden: Tensor, target: Tensor
) -> None:
    """Fit the MLP of `pool` to map `x` to `target`, with neurons of `source`, whose input is `teacher_hidden`."""
    normed = _fit_and_apply_norm(pool.norm, x)
    token_weights = torch.ones_like(x[..., 0])
    affine_map = fit_affine_map(normed, source.norm(teacher_hidden), token_weights)
    candidates = compose_affine(source.up_weight, source.up_bias, affine_map)[:, None]
    unit_type = create_neuron_type(student.stack.block_config, torch.float32)
    problem = RegressionProblem(normed, target - x, token_weights, [candidates])
    input_weights, down_weight = select_and_refit_units(unit_type, [problem], student.config.pool_neurons)
    pool.up_weight.copy_(input_weights[:, 0, :-1])
    pool.up_bias.copy_(input_weights[:, 0, -1])
    pool.down_weight.copy_(down_weight)
    pool.down_bias.add_(compute_weighted_mean(target - pool.add_mlp(x), token_weights))
