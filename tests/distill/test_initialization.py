"""Student initialization: copying, structured pruning, least-squares fits and convolution-like weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import loopclip
from loopclip.distill.config.architecture import DFN2B, NEIGHBOR_OFFSETS, build_student_config
from loopclip.distill.config.recipe import load_recipe
from loopclip.distill.init.convolutional import init_convolution_like
from loopclip.distill.init.initialize import resample_position_embeddings
from loopclip.distill.init.least_squares import fit_gates, fit_head, fit_ridge_gcv, select_units_greedily
from loopclip.distill.init.residual_stream import compute_pca_basis
from loopclip.distill.init.unit_selection import (
    RegressionProblem,
    UnitType,
    create_head_type,
    fit_iteration_gates,
    reduce_head_dim,
)
from loopclip.distill.student import Student
from loopclip.models.moments import iterate_layer_inputs
from loopclip.models.transformer import BlockConfig


def create_vision_tower(**settings):
    return Student(build_student_config(load_recipe("default", settings)[1], DFN2B, None), 0).visual


def test_student_with_teacher_architecture_equals_teacher(train):
    scores = train(student="4b1i", speedup=1, width=None, text="2b1i", steps=0, fit_head=False).scores[-1]
    assert scores["agree_cos"] > 0.99999
    assert scores["zero_shot"] == scores["teacher_zero_shot"]
    assert scores["t2i_r5"] == scores["teacher_t2i_r5"]


@pytest.mark.parametrize(
    "settings",
    [
        {"student": "4b1i", "width": 24},
        {"student": "2b1i", "width": 32},
        {"student": "1b2i+1b2i", "width": 24},
        {"student": "1+1b2i+1", "width": 32},
        {"student": "6b1i", "width": 48},
        {"student": "4b1i", "width": 32, "image_size": 16},
        {"student": "4b1i", "width": 32, "patch_size": 4, "image_size": 24},
    ],
    ids=str,
)
def test_initial_student_beats_constant_baseline(train, settings):
    scores = train(steps=0, fit_head=False, **settings).scores[-1]
    assert scores["agree_cos"] > scores["constant_agree_cos"]
    assert scores["centred_cos"] > 0.5


@pytest.mark.parametrize("grid_indices", [[1, 3, 5, 7], [0, 1, 6, 7]], ids=["nearest", "outer"])
def test_position_resampling_chooses_method_that_reproduces_embeddings(grid_indices):
    torch.manual_seed(0)
    large, small = (create_vision_tower(student="1b1i", width=16, patch_size=4, image_size=size) for size in (32, 16))
    token_indices = [0, *(1 + 8 * row + column for row in grid_indices for column in grid_indices)]
    small.load_state_dict(large.state_dict() | {"positions": large.positions[token_indices]})
    images = torch.randn(8, 3, 16, 16)
    resample_position_embeddings(large, images, F.normalize(small(images)[0]).detach())
    assert large.config == small.config
    assert torch.equal(large.positions, small.positions)


def test_pruned_text_tower_approximates_teacher(train, bank):
    model, _, tokenizer = loopclip.load_student(train(text="2b1i", text_width=12, steps=0))
    caption_indices = np.arange(60)
    actual = model.encode_text(tokenizer(bank.read_caption_texts(caption_indices)), normalize=True)
    expected = torch.from_numpy(bank.read_caption_features(caption_indices)).float()
    mean = expected.mean(0)
    assert F.cosine_similarity(actual - mean, expected - mean).mean() > 0.5


def test_initial_layer_projection_beats_mean_of_teacher_layers(train, bank, tmp_path):
    train(arm="am", student="4b1i", width=24, steps=1)
    (first_row,) = loopclip.ledger_sql("SELECT loss_am FROM ledger WHERE kind = 'train'", home=tmp_path)
    layers = bank.read_features("layers", np.arange(40)).astype(np.float32)
    assert first_row["loss_am"] < ((layers - layers.mean((0, 1, 2))) ** 2).mean() / 2


def test_pca_basis_spans_samples_and_has_zero_mean_projections():
    torch.manual_seed(0)
    samples = torch.randn(500, 7) @ torch.randn(7, 32)
    basis = compute_pca_basis([samples], 8)
    torch.testing.assert_close(samples @ basis @ basis.T, samples, atol=1e-3, rtol=0)
    assert (torch.randn(5, 32) @ basis).mean(1).abs().max() < 1e-5


@pytest.mark.parametrize("group_size", [1, 4])
def test_greedy_selection_recovers_used_channels(group_size):
    torch.manual_seed(0)
    hidden = torch.randn(4000, 32)
    expected_indices = [4, 5, 6, 7, 20, 21, 22, 23]
    true_weight = torch.randn(8, 6)
    targets = hidden[:, expected_indices] @ true_weight
    indices, weight = select_units_greedily(hidden, targets, torch.ones(4000), 8, group_size)
    assert sorted(indices.tolist()) == expected_indices
    # Ridge regression on independent channels shrinks each weight by 1 / (1 + 0.1).
    torch.testing.assert_close(weight.T[indices.argsort()], true_weight / 1.1, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("causal", [False, True])
def test_reduce_head_dim_is_lossless_for_low_rank_heads(causal):
    torch.manual_seed(0)
    config = BlockConfig(16, "gelu", 1e-5, causal)
    x = torch.randn(40, 9, 48)
    qkv = torch.randn(9, 16, 4) @ torch.randn(9, 4, 48) / 12  # three heads, each of rank 4
    input_weights = F.pad(qkv.view(3, 48, 48), (0, 1))
    reduced_weights = reduce_head_dim(x, torch.ones(40, 9), input_weights, torch.randn(48, 48), config, 4)
    full = create_head_type(config, torch.float32).compute_hidden(x, input_weights).flatten(0, 1)
    reduced_type = create_head_type(config._replace(head_dim=4), torch.float32)
    reduced = reduced_type.compute_hidden(x, reduced_weights).flatten(0, 1)
    assert reduced.shape[1] == 12
    torch.testing.assert_close(reduced @ torch.linalg.lstsq(reduced, full).solution, full, atol=0.01, rtol=0)


def test_reduce_head_dim_is_finite_for_zero_inputs():
    config = BlockConfig(16, "gelu", 1e-5, False)
    x = torch.zeros(2, 3, 32)
    reduced_weights = reduce_head_dim(x, torch.ones(2, 3), torch.zeros(2, 48, 33), torch.zeros(32, 32), config, 8)
    assert reduced_weights.isfinite().all()


def test_fit_ridge_gcv_recovers_linear_map_and_shrinks_noise():
    torch.manual_seed(0)
    features = torch.randn(200, 10).double()
    expected = torch.randn(10, 4).double()
    torch.testing.assert_close(fit_ridge_gcv(features, features @ expected), expected, atol=1e-3, rtol=0)
    noise = torch.randn(200, 40).double()
    assert fit_ridge_gcv(features, noise).norm() < 0.3 * torch.linalg.lstsq(features, noise).solution.norm()


def test_fit_head_recovers_target_head():
    torch.manual_seed(0)
    tower = create_vision_tower(inherit=False, student="1b1i", width=16, image_size=16, patch_size=8)
    images = torch.randn(200, 3, 16, 16)
    targets = F.normalize(tower.forward_features(images)[0] @ torch.randn_like(tower.head), dim=1).detach()
    fit_head(tower, images.split(50), targets.numpy())
    assert F.cosine_similarity(tower(images)[0], targets).mean() > 0.99


@pytest.mark.parametrize(("width", "side"), [(144, 8), (192, 14), (64, 5)])
def test_convolution_like_heads_attend_to_their_neighbors(width, side):
    torch.manual_seed(0)
    tower = create_vision_tower(inherit=False, width=width, image_size=4 * side, patch_size=4)
    images = torch.randn(64, 3, 4 * side, 4 * side)
    init_convolution_like(tower, images)
    normed = next(iterate_layer_inputs(tower, images)).qkv
    query, key, _ = F.linear(normed, tower.stack.blocks[0].qkv_weight)[:, 1:].chunk(3, -1)
    query, key = (part.unflatten(-1, (-1, tower.stack.block_config.head_dim)) for part in (query, key))
    attended_indices = torch.einsum("bhd,bthd->ht", query[:, 2 * side + 2], key).argmax(1).tolist()
    expected = [(2 + row, 2 + column) for row, column in NEIGHBOR_OFFSETS[: len(attended_indices)]]
    assert [divmod(index, side) for index in attended_indices] == expected


@pytest.mark.parametrize(("width", "heads", "side"), [(1, None, 1), (7, None, 2), (32, 16, 3), (640, None, 1)])
def test_convolution_like_init_is_finite_for_extreme_sizes(width, heads, side):
    tower = create_vision_tower(
        inherit=False, student="1b1i", width=width, heads=heads, image_size=4 * side, patch_size=4
    )
    images = torch.zeros(2, 3, 4 * side, 4 * side)
    init_convolution_like(tower, images)
    assert tower(images)[0].isfinite().all()


def test_fit_gates_recovers_true_gates():
    torch.manual_seed(0)
    hidden = torch.randn(4000, 8)
    output_weights = torch.randn(6, 8)
    true_gates = 3 * torch.randn(8)
    gates = fit_gates(hidden, output_weights, hidden * true_gates @ output_weights.T, torch.ones(4000), torch.ones(8))
    torch.testing.assert_close(gates, (true_gates + 0.1) / 1.1, atol=0.05, rtol=0.02)  # the ridge shrinks towards 1


def test_fit_iteration_gates_separates_iterations_that_use_different_units():
    torch.manual_seed(0)
    unit_type = UnitType(1, lambda normed, _: normed.clone())
    input_weights = torch.zeros(8, 1, 9)
    true_weight = torch.randn(6, 8)
    tokens = torch.randn(200, 20, 8)
    problems = [
        RegressionProblem(tokens, tokens * unit_mask @ true_weight.T, torch.ones(200, 20), [input_weights])
        for unit_mask in torch.eye(2).repeat_interleave(4, 1)
    ]
    # Without gates, true_weight / 2 is the best matrix for both iterations.
    gates, output_weights = fit_iteration_gates(unit_type, problems, input_weights, true_weight / 2)
    for problem, iteration_gates in zip(problems, gates, strict=True):
        error = tokens * iteration_gates @ output_weights.T - problem.residual_target
        assert error.norm() < 0.15 * problem.residual_target.norm()
