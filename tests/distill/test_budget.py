"""The architecture that --speedup, --max-params and --reuse select."""

import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from loopclip.distill.config.architecture import CLIP_VISION, DFN2B, build_student_config
from loopclip.distill.config.recipe import load_recipe
from loopclip.distill.student import Student, count_parameters
from loopclip.models.config import LoopSchedule, TowerConfigs
from loopclip.runtime.errors import UserError


def build_config(recipe="default", **settings):
    return build_student_config(load_recipe(recipe, settings)[1], DFN2B, None)


def test_speedup_selects_largest_image_within_gmacs_limit():
    generator = random.Random(0)
    for speedup in (1.5, 2, 4, 8, 16, 64, *(2 ** generator.uniform(0.5, 8) for _ in range(30))):
        vision = build_config(speedup=speedup).vision
        gmacs_limit = DFN2B.vision_gmacs / speedup
        assert vision.count_gmacs(512) <= gmacs_limit
        if vision.width == 768:
            larger = vision.model_copy(update={"preprocess": vision.preprocess.with_size(vision.preprocess.size + 16)})
            assert larger.count_gmacs(512) > gmacs_limit
        else:
            assert speedup > 12
            assert vision.count_gmacs(512) > 0.85 * gmacs_limit


@pytest.mark.parametrize(("speedup", "image_size"), [(2, 160), (4, 112), (8, 80), (12, 64)])
def test_speedup_removes_tokens_before_weights(speedup, image_size):
    vision = build_config(speedup=speedup).vision
    assert (vision.preprocess.size, vision.width, vision.heads) == (image_size, 768, 12)
    assert vision.mlp_width > 0.95 * 3072


@pytest.mark.parametrize(("speedup", "schedule"), [(2, "12b1i"), (4, "6b1i"), (8, "3b1i")])
def test_text_speedup_removes_neurons_and_layers_before_width(speedup, schedule):
    text = build_config(text="auto", text_speedup=speedup).text
    assert (str(text.layout), text.width, text.heads, text.mlp_width) == (schedule, 512, 8, 464)


def test_text_speedup_narrows_bidirectional_tower():
    towers = DFN2B.towers.model_copy(update={"text": DFN2B.towers.text.model_copy(update={"causal": False})})
    recipe = load_recipe("default", {"text": "auto", "text_speedup": 4})[1]
    text = build_student_config(recipe, DFN2B.model_copy(update={"towers": towers}), None).text
    assert (text.layout.depth, text.width) == (12, 256)


def test_text_speedup_nearly_fills_gmacs_limit():
    generator = random.Random(0)
    for speedup in (2 ** generator.uniform(0, 6) for _ in range(30)):
        text = build_config(text="auto", text_speedup=speedup).text
        assert 0.85 < text.count_gmacs(512) * speedup / DFN2B.text_gmacs <= 1
        assert text.layout.depth >= 3
        assert text.width == 512 or text.layout.depth == 3


@pytest.mark.parametrize("settings", [{"text": "12b1i"}, {"text": "auto", "reuse": 2}])
def test_text_speedup_narrows_tower_with_requested_schedule(settings):
    text = build_config(text_speedup=4, **settings).text
    assert (text.layout.depth, text.width) == (12, 256)


def test_default_recipe_has_fewer_parameters_than_unshared_tower():
    default = build_config().vision
    unshared = build_config(reuse=1).vision
    assert default.layout.reuse > unshared.layout.reuse == 1
    assert count_parameters(default, 512) < count_parameters(unshared, 512)


def test_small_recipe_is_narrow_and_trains_no_text_tower():
    small = build_config("small")
    assert small.vision.width < 384
    assert small.text is None


@pytest.mark.parametrize(("max_params", "loops_more"), [(12e6, False), (1e6, False), (3.5e5, True), (1e5, True)])
def test_max_params_narrows_tower_before_looping_it(max_params, loops_more):
    vision = build_config(max_params=max_params).vision
    assert 0.85 * max_params < count_parameters(vision, 512) <= max_params
    assert vision.layout.depth == 12
    assert (vision.layout.reuse > build_config().vision.layout.reuse) == loops_more


def test_max_params_loops_tower_of_fixed_width():
    vision = build_config(max_params=8e6, width=384).vision
    assert (vision.width, vision.layout.reuse) == (384, 3)  # a block has 12 · 384² = 1.77M, and the rest 0.57M


def test_max_params_shares_no_block_with_reuse_1():
    vision = build_config(max_params=8e6, reuse=1).vision
    assert count_parameters(vision, 512) <= 8e6
    assert str(vision.layout) == "12b1i"


def test_max_params_rejects_infeasible_limit():
    with pytest.raises(UserError, match="so small"):
        build_config(max_params=100)


@pytest.mark.parametrize("student", ["4b1i", "2b3i", "1+1b2i+1"])
def test_count_gmacs_matches_torch_flop_counter(student):
    config = build_config(student=student, width=32, image_size=64)
    with FlopCounterMode(display=False) as counter:
        Student(config, 0).visual(torch.zeros(1, 3, 64, 64))
    assert counter.get_total_flops() / 2e9 == pytest.approx(config.vision.count_gmacs(512, all_tokens=False))


def build_vision_config(teacher_changes, **settings):
    """Return the student's image tower for a teacher that differs from ViT-B/16 by `teacher_changes`."""
    vision = CLIP_VISION.model_copy(update=teacher_changes)
    changes = {"towers": TowerConfigs(vision=vision), "embed_dim": 768, "vision_gmacs": vision.count_gmacs(768)}
    return build_student_config(load_recipe("default", settings)[1], DFN2B.model_copy(update=changes), None).vision


@pytest.mark.parametrize("depth", [3, 12, 24, 27, 48])
def test_default_ties_only_first_two_layers_at_any_depth(depth):
    vision = build_vision_config({"layout": LoopSchedule.parse(f"{depth}b1i")})
    assert (str(vision.layout), vision.delta_rank) == (f"1b2i+{depth - 2}b1i", 192)


@pytest.mark.parametrize("settings", [{"speedup": 2, "image_size": 160}, {"neurons": 2816}], ids=str)
def test_lightly_pruned_siglip_keeps_its_pooling(settings):
    siglip = {"pooling": "attention", "prefix": 0, "pool_heads": 12, "pool_neurons": 3072}
    vision = build_vision_config(siglip, **settings)
    assert vision.mlp_width < vision.pool_neurons == 3072
    assert vision.identity_head


@pytest.mark.parametrize(("speedup", "neuron_count"), [(4, 2048), (8, 3072)])
def test_requested_neuron_count_is_not_pruned(speedup, neuron_count):
    assert build_config(speedup=speedup, neurons=neuron_count).vision.mlp_width == neuron_count
