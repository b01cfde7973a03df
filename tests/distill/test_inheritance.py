"""Exact copies on fewer tokens, weight tying with low-rank deltas, and neuron pruning."""

import pytest
import torch
import torch.nn.functional as F

import loopclip
from loopclip.bank.teachers.loading import load_bank_teacher
from loopclip.distill.config.architecture import CLIP_VISION
from loopclip.distill.init.pruning import inherit_vision_tower
from loopclip.distill.init.weight_tying import fit_shared_matrix
from loopclip.models.config import LoopSchedule
from loopclip.models.towers import VisionTower

SMALL_CONFIG = CLIP_VISION.model_copy(
    update={
        "layout": LoopSchedule.parse("3b1i"),
        "width": 16,
        "heads": 2,
        "mlp_width": 48,
        "patch_size": 4,
        "preprocess": CLIP_VISION.preprocess.with_size(16),
    }
)


def create_tower(seed=0, **overrides):
    tower = VisionTower(SMALL_CONFIG.model_copy(update=overrides), 8, torch.Generator().manual_seed(seed))
    for weight in tower.parameters():
        weight.data += 0.05 * torch.randn_like(weight)  # so that ignoring a bias or norm changes the output
    return tower.requires_grad_(False)


def create_looped_tower(rank, seed=1):
    return create_tower(seed, layout=LoopSchedule.parse("1b2i+1b1i"), per_loop=True, delta_rank=rank)


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(64, 3, 16, 16)


def test_unlooped_blocks_of_the_default_student_equal_the_teachers(train, fine_grid_bank):
    student = loopclip.load_student(train(bank=fine_grid_bank, student="auto", speedup=3, steps=0))[0].visual
    teacher = load_bank_teacher(fine_grid_bank).convert_towers()[0]
    assert (str(student.config.layout), student.config.preprocess.size) == ("1b2i+2b1i", 16)
    assert torch.equal(student.kernel, teacher.kernel)
    for copy, source in zip(student.stack.blocks[1:], teacher.stack.blocks[2:], strict=True):
        torch.testing.assert_close(copy.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_tying_error_falls_with_rank_and_vanishes_at_full_rank(images):
    source = create_tower()
    errors = []
    for rank in (1, 4, 10, 16):
        student = create_looped_tower(rank)
        inherit_vision_tower(student, source, images, images)
        errors.append(((student(images)[0] - source(images)[0]).norm() / source(images)[0].norm()).item())
    assert errors == sorted(errors, reverse=True)
    assert errors[0] > 0.01
    assert errors[-1] < 1e-4


@pytest.mark.parametrize("size", [(40, 12), (12, 40)], ids=["tall", "wide"])
def test_matrices_that_read_disjoint_inputs_share_one_matrix(size):
    """Their unweighted mean would lose half of each."""
    torch.manual_seed(0)
    matrices = [torch.randn(size), torch.randn(size)]
    is_even = torch.arange(size[1]) % 2 == 0
    inputs = [torch.randn(500, size[1]) * is_even, torch.randn(500, size[1]) * ~is_even]
    shared, factors = fit_shared_matrix(matrices, [rows.T @ rows for rows in inputs], rank=1)
    for matrix, rows, (left, right) in zip(matrices, inputs, factors, strict=True):
        expected = rows @ matrix.T
        assert (rows @ (shared + left @ right).T - expected).norm() < 0.02 * expected.norm()


def test_deltas_count_as_parameters():
    def count_parameters(tower):
        return sum(weight.numel() for weight in tower.parameters())

    factor_sizes = (48 + 16) + (16 + 16) + (48 + 16) + (16 + 48)  # of qkv, out, up and down
    assert count_parameters(create_looped_tower(5)) - count_parameters(create_looped_tower(4)) == 2 * factor_sizes


def test_inference_reuses_merged_deltas_until_a_weight_changes(images):
    tower = create_looped_tower(2).eval()
    with torch.no_grad():
        assert tower.stack.get_layer_weights()[1].up_weight is tower.stack.get_layer_weights()[1].up_weight
        before = tower(images)[0]
        tower.stack.blocks[0].deltas[1].up.left.add_(1)
        after = tower(images)[0]
    assert not torch.allclose(before, after, atol=1e-3)
    torch.testing.assert_close(after, tower.train()(images)[0])


def test_training_updates_every_delta(train, weights):
    initial, trained = (weights(train(student="auto", steps=steps)) for steps in (0, 2))
    names = [name for name in initial if ".deltas." in name]
    assert len(names) == 2 * 10
    assert not [name for name in names if torch.equal(initial[name], trained[name])]


def test_neuron_pruning_removes_unused_neurons_and_copies_the_rest(images):
    source = create_tower()
    for block in source.stack.blocks:
        block.up_weight[::3] = 0  # these neurons are constant, so a bias can replace them
    student = create_tower(seed=1, mlp_width=32)
    inherit_vision_tower(student, source, images, images)
    assert F.cosine_similarity(student(images)[0], source(images)[0]).min() > 0.9999
    assert torch.equal(student.stack.blocks[1].qkv_weight, source.stack.blocks[1].qkv_weight)
    assert torch.equal(student.stack.blocks[1].up_bias, source.stack.blocks[1].up_bias[torch.arange(48) % 3 > 0])


def test_delta_rank_is_rejected_without_loop(train):
    with pytest.raises(loopclip.UserError, match="--delta-rank 4 needs"):
        train(student="4b1i", delta_rank=4)


def test_student_with_deltas_loads_in_inference_mode_and_size_counts_them(train, bank, tmp_path):
    run = train(student="auto", steps=0)
    images = torch.randn(2, 3, 32, 32)
    model = loopclip.load_student(run)[0]
    with torch.inference_mode():
        actual = loopclip.load_student(run)[0].encode_image(images)
    torch.testing.assert_close(actual, model.encode_image(images).detach())
    vision_row, _ = loopclip.student_size(init=run.name, bank=bank, home=tmp_path)
    assert vision_row["params"] == sum(weight.numel() for weight in model.visual.parameters())
