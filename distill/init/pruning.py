"""Inheriting a teacher's weights: an exact copy where the architectures agree, and structured pruning elsewhere.

W is the teacher's width and w the student's. `token_weights` [N, T] scale each token's error.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopclip.distill.init.attention_pool import fit_pooling
from loopclip.distill.init.least_squares import (
    center_values,
    compose_affine,
    compute_weighted_mean,
    fit_affine_map,
    fit_gates,
    fit_norm_affine,
    fit_output_weights,
    select_units_greedily,
)
from loopclip.distill.init.residual_stream import collect_hidden_states, compute_pca_basis, normalize_without_affine
from loopclip.distill.init.unit_selection import (
    RegressionProblem,
    create_head_type,
    create_neuron_type,
    fit_iteration_gates,
    reduce_head_dim,
    select_and_refit_units,
    split_input_weights,
)
from loopclip.distill.init.weight_tying import merge_deltas, tie_tower
from loopclip.models.towers import TextTower, Tower, VisionTower, get_text_lengths, patchify
from loopclip.models.transformer import Block, compute_attention_output, compute_mlp_hidden

POOLED_TOKEN_WEIGHT = 3.0
# The sublayers of a layer, as indices.
ATTENTION = 0
MLP = 1


def copy_tower(student: Tower, teacher: Tower) -> bool:
    """Copy `teacher` into `student` if their architectures agree, and return whether they do."""
    is_same = _has_same_sizes(student, teacher)
    if is_same:
        student.load_state_dict(teacher.state_dict())
    return is_same


def _has_same_sizes(student: Tower, source: Tower, *ignored_fields: str) -> bool:
    """Return whether the two configs agree, apart from `ignored_fields` and the fields that change no tensor."""
    excluded = {"per_loop", "head_tanh", "identity_head", *ignored_fields}
    is_same_config = student.config.model_dump(exclude=excluded) == source.config.model_dump(exclude=excluded)
    return is_same_config and student.head.shape == source.head.shape


def _has_only_fewer_neurons(student: Tower, source: Tower) -> bool:
    return student.config.mlp_width < source.config.mlp_width and _has_same_sizes(student, source, "mlp_width")


def _has_same_layers(student: Tower, source: Tower) -> bool:
    """Return whether `source` is `student` without its loops."""
    is_unrolled = source.config.layout == student.config.without_loops().layout
    return is_unrolled and _has_same_sizes(student, source, "layout", "delta_rank")


@torch.no_grad()
def inherit_vision_tower(student: VisionTower, source: VisionTower, images: Tensor, source_images: Tensor) -> None:
    """Initialize `student` from `source`, which has the same patch grid, copying every weight that can be copied.

    `images` and `source_images` are one calibration sample, preprocessed for each tower.
    """
    if copy_tower(student, source):
        return
    if source.config.delta_rank:
        inherit_vision_tower(student, merge_deltas(source), images, source_images)
    elif student.config.delta_rank and _has_same_layers(student, source):
        tie_tower(student, source, images)
    elif student.config.delta_rank:
        generator = torch.Generator().manual_seed(0)  # for a head that `source` cannot supply
        unshared = VisionTower(student.config.without_loops(), student.head.shape[1], generator)
        unshared.set_device_and_dtype(images.device, student.stack.dtype)
        inherit_vision_tower(unshared, source, images, source_images)
        tie_tower(student, unshared, images)
    elif _has_only_fewer_neurons(student, source):
        token_weights = torch.ones(len(images), student.config.tokens, device=images.device)
        token_weights[:, : student.num_prefix_tokens] = POOLED_TOKEN_WEIGHT
        prune_neurons(student, source, images, token_weights)
    else:
        prune_vision_tower(student, source, images, source_images)


@torch.no_grad()
def prune_neurons(student: Tower, source: Tower, inputs: Tensor, token_weights: Tensor) -> None:
    """Copy `source` into `student`, which differs only in its MLP width, keeping the neurons that `inputs` need.

    The residual stream's basis and the attention weights stay exact copies.
    """
    student.copy_outside_stack(source)
    activations = source.stack.iterate_layer_activations(source.embed_tokens(inputs))
    layers = zip(activations, source.stack.get_layer_weights(torch.float32), student.stack.blocks, strict=True)
    for (_, mlp), weights, block in layers:
        error_weights = _scale_by_token_norm(token_weights, mlp.output)
        hidden = mlp.hidden.float()
        mean = compute_weighted_mean(hidden, error_weights)
        hidden = hidden - mean
        output = F.linear(hidden, weights.down_weight)
        indices = select_units_greedily(hidden, output, error_weights, student.config.mlp_width)[0].sort().values
        # Only the removed neurons' contribution is regressed, so the ridge shrinks towards the source's weights.
        down_weight = weights.down_weight[:, indices]
        hidden = hidden[..., indices]
        down_weight = down_weight + fit_output_weights(hidden, output - F.linear(hidden, down_weight), error_weights)
        down_bias = weights.down_bias + weights.down_weight @ mean - down_weight @ mean[indices]
        block.load_weights(
            weights._replace(
                up_weight=weights.up_weight[indices],
                up_bias=weights.up_bias[indices],
                down_weight=down_weight,
                down_bias=down_bias,
            )
        )


@torch.no_grad()
def prune_vision_tower(student: VisionTower, teacher: VisionTower, images: Tensor, teacher_images: Tensor) -> None:
    """Fit all of `student` to `teacher`, which has the same patch grid.

    `images` and `teacher_images` are one calibration sample, preprocessed for each tower.
    """
    hidden_states = collect_hidden_states(teacher, teacher_images)
    normed_states = (normalize_without_affine(state, teacher.config.eps) for state in hidden_states)
    basis = compute_pca_basis(normed_states, student.config.width)
    _fit_stem(student, teacher, basis, images, teacher_images)
    if isinstance(student.pre_norm, nn.LayerNorm) and isinstance(teacher.pre_norm, nn.LayerNorm):
        bias = teacher.pre_norm.bias @ basis
        tokens = student.embed_tokens(images)
        target = hidden_states[0].float() @ basis - bias
        student.pre_norm.weight.fill_((tokens * target).sum() / tokens.square().sum().clamp(min=1e-12))
        student.pre_norm.bias.copy_(bias)
    token_weights = torch.ones_like(hidden_states[0][..., 0], dtype=torch.float32)
    LayerwisePruner(student, teacher, hidden_states, basis, token_weights).fit_tower(images)


@torch.no_grad()
def prune_text_tower(student: TextTower, teacher: TextTower, tokens: Tensor) -> None:
    """Fit `student` to `teacher` on the calibration texts `tokens` [N, T], or prune only neurons if that suffices."""
    token_mask = torch.arange(tokens.shape[1], device=tokens.device) < get_text_lengths(tokens, student.config)[:, None]
    if student.config.layout.reuse == 1 and _has_only_fewer_neurons(student, teacher):
        prune_neurons(student, teacher, tokens, _weight_pooled_token(token_mask.float(), student, tokens))
        return
    hidden_states = collect_hidden_states(teacher, tokens)
    normed_states = (normalize_without_affine(state[token_mask], teacher.config.eps) for state in hidden_states)
    basis = compute_pca_basis(normed_states, student.config.width)
    student.words.copy_(teacher.words @ basis)
    student.positions.copy_(teacher.positions @ basis)
    LayerwisePruner(student, teacher, hidden_states, basis, token_mask.float()).fit_tower(tokens)


def _fit_stem(
    student: VisionTower, teacher: VisionTower, basis: Tensor, images: Tensor, teacher_images: Tensor
) -> None:
    """Project the stem of `teacher` on `basis`. For another patch size, regress it on the pixels of `images`."""
    prefix_count = student.num_prefix_tokens
    residual_projection = basis
    if isinstance(teacher.pre_norm, nn.LayerNorm):  # fold the norm's centering and weight into the stem
        residual_projection = teacher.pre_norm.weight[:, None] * basis
        residual_projection = residual_projection - residual_projection.mean(0)
    student.positions.copy_(teacher.positions @ residual_projection)
    if student.class_token is not None and teacher.class_token is not None:
        student.class_token.copy_((teacher.class_token.view(prefix_count, -1) @ residual_projection).flatten())
    kernel = residual_projection.T @ teacher.kernel.flatten(1)
    if student.config.patch_size != teacher.config.patch_size:
        patches = patchify(images, student.config.patch_size)
        target = patchify(teacher_images, teacher.config.patch_size) @ kernel.T
        kernel, bias = fit_affine_map(patches, target, torch.ones_like(patches[..., 0])).tensor_split([-1], 1)
        student.positions[prefix_count:] += bias.T
    student.kernel.copy_(kernel.reshape_as(student.kernel))


@dataclass
class LayerwisePruner:
    """Fits a narrower and possibly looped stack to a teacher's residual stream in closed form, sublayer by sublayer.

    Each sublayer takes the teacher's heads or neurons that best reduce the error of the student's residual stream,
    so it also corrects the sublayers before it.
    """

    student: Tower
    teacher: Tower
    hidden_states: Sequence[Tensor]  # the teacher's, from `collect_hidden_states`
    basis: Tensor  # [W, w]
    token_weights: Tensor  # [N, T]

    def __post_init__(self) -> None:
        stack = self.student.stack
        self.teacher_layers = self.teacher.stack.get_layer_weights()
        self.execution_order = stack.schedule.get_execution_order()
        self.block_config = stack.block_config

    def fit_tower(self, inputs: Tensor) -> None:
        """Set the student's blocks, pooling and head from the calibration `inputs`. Its stem must be set already."""
        self.token_weights = _weight_pooled_token(self.token_weights, self.student, inputs)
        x = self.student.embed_tokens(inputs)
        for layer_index, (block_index, iteration_index) in enumerate(self.execution_order):
            for sublayer in (ATTENTION, MLP):
                if iteration_index == 0:
                    self._fit_shared_weights(block_index, sublayer, x)
                x = self._fit_iteration(layer_index, sublayer, x)
        fit_pooling(self.student, self.teacher, x, self.hidden_states[-1], self.token_weights)

    def _get_teacher_indices(self, layer_index: int) -> range:
        """Return the teacher layers that the student's `layer_index` replaces. In a deeper student it may be none."""
        teacher_depth = len(self.teacher_layers)
        student_depth = len(self.execution_order)
        return range(teacher_depth * layer_index // student_depth, teacher_depth * (layer_index + 1) // student_depth)

    def _compute_target(self, layer_index: int, sublayer: int) -> Tensor:
        """Return the teacher's residual stream [N, T, W] that corresponds to `sublayer` of `layer_index`.

        One student attention replaces the sum of the attention branches of all its teacher layers.
        """
        states = self.hidden_states
        teacher_indices = self._get_teacher_indices(layer_index)
        if sublayer == MLP:
            return states[2 * teacher_indices.stop].float()
        branches = (states[2 * index + 1].float() - states[2 * index] for index in teacher_indices)
        return sum(branches, states[2 * teacher_indices.start].float())

    def _fit_shared_weights(self, block_index: int, sublayer: int, x: Tensor) -> None:
        """Set the norms, matrices and initial gates of `sublayer`, given the first iteration's input `x`."""
        stack = self.student.stack
        block: Block = stack.blocks[block_index]
        problems = []
        for layer_index, (layer_block_index, iteration_index) in enumerate(self.execution_order):
            if layer_block_index != block_index:
                continue
            if iteration_index > 0:  # the true input depends on the weights being fitted, so use the teacher's
                previous = (layer_index, ATTENTION) if sublayer == MLP else (layer_index - 1, MLP)
                x = self._compute_target(*previous) @ self.basis
            if iteration_index < len(block.norms):
                norm_affine = fit_norm_affine(normalize_without_affine(x, self.block_config.eps), self.token_weights)
                block.norms[iteration_index, 2 * sublayer : 2 * sublayer + 2] = norm_affine
            normed = self._apply_norm(block, iteration_index, sublayer, x)
            target = self._compute_target(layer_index, sublayer)
            error_weights = _scale_by_token_norm(self.token_weights, target)
            teacher_indices = self._get_teacher_indices(layer_index)
            candidate_weights = [
                self._compute_candidate_weights(index, sublayer, normed, error_weights)
                for index in teacher_indices or [teacher_indices.start]
            ]
            problems.append(RegressionProblem(normed, target @ self.basis - x, error_weights, candidate_weights))

        if sublayer == MLP:
            unit_type = create_neuron_type(self.block_config, stack.dtype)
            unit_count = self.student.config.mlp_width
        else:
            unit_type = create_head_type(self.block_config, stack.dtype)
            unit_count = self.student.config.heads
        input_weights, output_weights = select_and_refit_units(unit_type, problems, unit_count)
        gates = _get_gates(block, sublayer)
        if gates is not None:
            fitted_gates, output_weights = fit_iteration_gates(unit_type, problems, input_weights, output_weights)
            gates.copy_(fitted_gates)
        fitted = (*split_input_weights(input_weights, 1 if sublayer == MLP else 3), output_weights)
        for parameter, values in zip(_get_linear_parameters(block, sublayer), fitted, strict=True):
            parameter.copy_(values)

    def _compute_candidate_weights(
        self, teacher_index: int, sublayer: int, normed: Tensor, error_weights: Tensor
    ) -> Tensor:
        """Return the input weights of the units of the layer `teacher_index`, refitted to the student's `normed`."""
        source = self.teacher_layers[teacher_index]
        config = self.teacher.stack.block_config
        norm_weight, norm_bias = source.norms[2 * sublayer : 2 * sublayer + 2]
        teacher_hidden = normalize_without_affine(self.hidden_states[2 * teacher_index + sublayer], config.eps)
        affine_map = fit_affine_map(normed, teacher_hidden * norm_weight + norm_bias, self.token_weights)
        if sublayer == MLP:
            return compose_affine(source.up_weight, source.up_bias, affine_map)[:, None]
        input_weights = compose_affine(source.qkv_weight, source.qkv_bias, affine_map)
        input_weights = input_weights.unflatten(0, (3, -1, config.head_dim)).transpose(0, 1).flatten(1, 2)
        out_weight = self.basis.T @ source.out_weight.float()
        return reduce_head_dim(normed, error_weights, input_weights, out_weight, config, self.block_config.head_dim)

    def _apply_norm(self, block: Block, iteration_index: int, sublayer: int, x: Tensor) -> Tensor:
        weight, bias = block.norms[min(iteration_index, len(block.norms) - 1), 2 * sublayer : 2 * sublayer + 2]
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.block_config.eps)

    def _fit_iteration(self, layer_index: int, sublayer: int, x: Tensor) -> Tensor:
        """Fit the gates and output bias of `sublayer` of `layer_index` to its true input `x`, and return its output."""
        block_index, iteration_index = self.execution_order[layer_index]
        block: Block = self.student.stack.blocks[block_index]
        dtype = self.student.stack.dtype
        input_weight, input_bias, output_weight = _get_linear_parameters(block, sublayer)
        compute_hidden = compute_mlp_hidden if sublayer == MLP else compute_attention_output
        normed = self._apply_norm(block, iteration_index, sublayer, x)
        hidden = compute_hidden(normed.to(dtype), input_weight.to(dtype), input_bias.to(dtype), self.block_config)
        target = self._compute_target(layer_index, sublayer)
        error_weights = _scale_by_token_norm(self.token_weights, target)
        target = target @ self.basis
        gates = _get_gates(block, sublayer)
        if gates is not None:
            centered_hidden = center_values(hidden.float(), error_weights)
            residual_target = center_values(target - x, error_weights)
            gates[iteration_index] = fit_gates(
                centered_hidden, output_weight, residual_target, error_weights, gates[iteration_index]
            )
            hidden = hidden * gates[iteration_index].to(dtype)
        x = x + F.linear(hidden, output_weight.to(dtype))
        if iteration_index < len(block.output_biases):
            block.output_biases[iteration_index, sublayer] = compute_weighted_mean(target - x, error_weights)
        return x + block.output_biases[min(iteration_index, len(block.output_biases) - 1), sublayer]


def _weight_pooled_token(token_weights: Tensor, tower: Tower, inputs: Tensor) -> Tensor:
    """Raise in place the `token_weights` of the token of each of `inputs` that `tower` pools, and return them."""
    pool_index = tower.get_pool_index(inputs)
    if pool_index is not None:
        token_weights[torch.arange(len(inputs), device=inputs.device), pool_index] *= POOLED_TOKEN_WEIGHT
    return token_weights


def _scale_by_token_norm(token_weights: Tensor, hidden_state: Tensor) -> Tensor:
    """Make `token_weights` relative to each token's norm in `hidden_state`, since later layers normalize it."""
    return token_weights / hidden_state.norm(dim=-1).clamp(min=1e-6)


def _get_gates(block: Block, sublayer: int) -> Tensor | None:
    """Return a view [iterations, channels] of the gates of `sublayer`."""
    return None if block.gates is None else block.gates.tensor_split([len(block.out_weight)], 1)[sublayer]


def _get_linear_parameters(block: Block, sublayer: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input weight, input bias and output weight of `sublayer`."""
    if sublayer == MLP:
        return block.up_weight, block.up_bias, block.down_weight
    return block.qkv_weight, block.qkv_bias, block.out_weight
