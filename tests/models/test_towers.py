"""Tower sizes against published counts, and the towers against a reference implementation."""

from pathlib import Path
from unittest import mock

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import loopclip
from loopclip.bank.teachers.base import run_and_count_gmacs
from loopclip.distill.config.architecture import DFN2B
from loopclip.distill.init.residual_stream import collect_hidden_states
from loopclip.distill.train import size
from loopclip.models.config import CLIP_PREPROCESS, LoopSchedule, TextConfig, VisionConfig
from loopclip.models.moments import iterate_layer_inputs
from loopclip.models.towers import IntermediateSpec, TextTower, VisionTower
from loopclip.runtime.compiler import has_compiler

WIDTH = 32
HEAD_COUNT = 4
EMBED_DIM = 12
BLOCK_FIELDS = {"width": WIDTH, "heads": HEAD_COUNT, "mlp_width": 48, "activation": "gelu", "eps": 1e-5}
# Each schedule's (block index, iteration index) for every layer, and the layers that a retrofit's adapter precedes.
SCHEDULES = {
    "2b1i": ([(0, 0), (1, 0)], ()),
    "2b2i": ([(0, 0), (1, 0), (0, 1), (1, 1)], ()),
    "1b1i+1b3i": ([(0, 0), (1, 0), (1, 1), (1, 2)], ()),
    "1+1b2i+1": ([(0, 0), (1, 0), (1, 1), (2, 0)], (1, 2)),
}
POOLINGS = {
    "first": {"prefix": 1},
    "mean": {"prefix": 3},
    "mean_then_norm": {"prefix": 1},
    "attention": {"prefix": 0, "pool_heads": 2, "pool_neurons": 20},
}


def get_tower_sizes(**settings):
    with mock.patch.object(size, "measure_latency_ms", return_value=None):  # timing a ViT-B takes seconds
        return {row["tower"]: row for row in loopclip.student_size(**settings)}


@pytest.mark.parametrize(
    ("student", "expected_millions"),
    [("12b1i", 86.19), ("6b2i", 43.65), ("4b3i", 29.48), ("3b4i", 22.40), ("2b6i", 15.31), ("1b12i", 8.22)],
)
def test_student_size_matches_recursive_clip_table(student, expected_millions):
    vision, text = get_tower_sizes(recipe="paper", student=student).values()
    assert vision["params"] / 1e6 == pytest.approx(expected_millions, abs=0.03)
    assert text["params"] / 1e6 == pytest.approx(63.43, abs=0.005)
    assert (vision["gmacs"], text["gmacs"]) == pytest.approx((17.57, 2.98), abs=0.01)


def test_student_size_matches_published_mini_and_text_counts():
    assert round(get_tower_sizes(recipe="mini")["vision"]["params"] / 1e6, 2) == 8.66
    assert get_tower_sizes(recipe="paper", text="3b4i")["text"]["params"] == 25_599_488 + 3 * 3_152_384


@pytest.mark.parametrize("speedup", [4, 16])
def test_speedup_uses_most_of_gmacs_budget(speedup):
    vision = get_tower_sizes(speedup=speedup)["vision"]
    assert 0.9 < speedup * vision["gmacs"] / vision["teacher_gmacs"] < 1.001


def test_dfn2b_constants_match_open_clip():
    with torch.device("meta"), torch.no_grad():
        model = open_clip.CLIP(**open_clip.get_model_config("ViT-B-16-quickgelu"))
        gmacs = run_and_count_gmacs(model.encode_image, torch.zeros(1, 3, 224, 224))[1]
    vision_params = sum(weight.numel() for weight in model.visual.parameters())
    assert vision_params == DFN2B.vision_params
    assert gmacs == pytest.approx(DFN2B.vision_gmacs, abs=1e-3)
    assert sum(weight.numel() for weight in model.parameters()) - vision_params - 1 == DFN2B.text_params


@pytest.mark.parametrize("text", ["", "3b", "0b4i", "b4i", "3b4i+", "300b1i"])
def test_loop_schedule_rejects_invalid_text(text):
    with pytest.raises(loopclip.UserError, match="NbMi"):
        LoopSchedule.parse(text)


def perturb_parameters(tower):
    """Add noise to every parameter, so that loop iterations differ and no gate is 1."""
    torch.manual_seed(0)
    for weight in tower.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return tower


def create_vision_tower(schedule, pooling, per_loop=True):
    config = VisionConfig(
        **BLOCK_FIELDS | POOLINGS[pooling],
        layout=LoopSchedule.parse(schedule),
        per_loop=per_loop,
        pooling=pooling,
        preprocess=CLIP_PREPROCESS.model_copy(update={"size": 32}),
        patch_size=8,
        pre_norm=pooling == "first",
    )
    return perturb_parameters(VisionTower(config, EMBED_DIM, torch.Generator().manual_seed(0)))


def compute_reference_layers(tower, x, causal=False):
    """Return each layer's output for all tokens of `x`, computed with torch's own attention module."""
    execution_order, adapter_indices = SCHEDULES[str(tower.config.layout)]
    attn_mask = torch.nn.Transformer.generate_square_subsequent_mask(x.shape[1]) if causal else None
    outputs = []
    for layer_index, (block_index, iteration_index) in enumerate(execution_order):
        if layer_index in adapter_indices:
            x = F.linear(torch.cat([x, outputs[adapter_indices[0] - 1]], -1), tower.stack.adapter)
        block = tower.stack.blocks[block_index]
        parameter_index = iteration_index if tower.config.per_loop else 0
        norms = block.norms[parameter_index]
        biases = block.output_biases[parameter_index]
        gates = torch.ones(WIDTH + tower.config.mlp_width) if block.gates is None else block.gates[parameter_index]
        parameters = {
            "in_proj_weight": block.qkv_weight,
            "in_proj_bias": block.qkv_bias,
            "out_proj.weight": block.out_weight * gates[:WIDTH],
            "out_proj.bias": biases[0],
        }
        normed = F.layer_norm(x, (WIDTH,), norms[0], norms[1])
        module = torch.nn.MultiheadAttention(WIDTH, HEAD_COUNT, batch_first=True)
        x = x + torch.func.functional_call(module, parameters, (normed, normed, normed), {"attn_mask": attn_mask})[0]
        hidden = F.gelu(F.linear(F.layer_norm(x, (WIDTH,), norms[2], norms[3]), block.up_weight, block.up_bias))
        x = x + F.linear(hidden, block.down_weight * gates[WIDTH:], biases[1])
        outputs.append(x)
    return outputs


def compute_reference_vision(tower, images, keep_indices=slice(None)):
    """Return the embeddings of `images`, and each layer's output."""
    x = F.conv2d(images, tower.kernel, stride=8).flatten(2).mT
    if tower.num_prefix_tokens:
        x = torch.cat([tower.class_token.view(1, -1, WIDTH).expand(len(x), -1, -1), x], 1)
    outputs = compute_reference_layers(tower, tower.pre_norm(x + tower.positions)[:, keep_indices])
    patches = outputs[-1][:, tower.num_prefix_tokens :]
    pooling = tower.config.pooling
    if pooling == "attention":
        pooled = compute_reference_pool(tower.attention_pool, tower.norm(patches))
    elif pooling == "mean":
        pooled = tower.norm(patches).mean(1)
    else:
        pooled = tower.norm(outputs[-1][:, 0] if pooling == "first" else patches.mean(1))
    return pooled @ tower.head, outputs


def compute_reference_pool(pool, tokens):
    values = F.linear(tokens, pool.value_weight).unflatten(-1, (len(pool.queries), -1))
    attended = torch.einsum("bth,bthc->bhc", F.linear(tokens, pool.queries).softmax(1), values).flatten(1)
    x = F.linear(attended, pool.out_weight, pool.out_bias)
    return x + F.linear(F.gelu(F.linear(pool.norm(x), pool.up_weight, pool.up_bias)), pool.down_weight, pool.down_bias)


def assert_outputs_and_gradients_close(tower, actual, expected, tolerance):
    direction = torch.randn_like(expected)
    actual_tensors, expected_tensors = (
        [output, *torch.autograd.grad((output * direction).sum(), list(tower.parameters()))]
        for output in (actual, expected)
    )
    for actual_tensor, expected_tensor in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual_tensor - expected_tensor).norm() <= tolerance * expected_tensor.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_vision_tower_matches_reference(schedule, pooling, dtype, tolerance):
    tower = create_vision_tower(schedule, pooling).set_device_and_dtype(torch.device("cpu"), dtype)
    images = torch.randn(6, 3, 32, 32)
    assert_outputs_and_gradients_close(tower, tower(images)[0], compute_reference_vision(tower, images)[0], tolerance)


def test_iterations_share_all_parameters_without_per_loop():
    tower = create_vision_tower("2b2i", "first", per_loop=False)
    images = torch.randn(6, 3, 32, 32)
    assert tower.state_dict().keys() == create_vision_tower("2b1i", "first").state_dict().keys()
    assert_outputs_and_gradients_close(tower, tower(images)[0], compute_reference_vision(tower, images)[0], 1e-4)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_patch_dropout_computes_only_keep_indices(pooling):
    tower = create_vision_tower("2b2i", pooling)
    images = torch.randn(2, 3, 32, 32)
    keep_indices = torch.tensor([[0, 1, 2, 5, 9, 15], [0, 1, 2, 3, 8, 12]])
    expected = torch.cat([compute_reference_vision(tower, images[[index]], keep_indices[index])[0] for index in (0, 1)])
    assert_outputs_and_gradients_close(tower, tower(images, keep_indices=keep_indices)[0], expected, 1e-4)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_intermediates_match_reference(pooling):
    tower = create_vision_tower("2b2i", pooling)
    images = torch.randn(2, 3, 32, 32)
    embeddings, intermediates = tower(images, IntermediateSpec((1, 3), grid=2))
    expected_embeddings, outputs = compute_reference_vision(tower, images)
    torch.testing.assert_close(embeddings, expected_embeddings, atol=1e-4, rtol=0)
    for actual, tokens in zip(intermediates.unbind(1), (outputs[1], outputs[3]), strict=True):
        cells = F.avg_pool2d(tokens[:, -16:].mT.unflatten(-1, (4, 4)), 2).flatten(2).mT
        summary_token = tokens[:, 0] if tower.num_prefix_tokens else tokens.mean(1)
        torch.testing.assert_close(actual, torch.cat([summary_token[:, None], cells], 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_calibration_activations_match_reference(schedule):
    tower = create_vision_tower(schedule, "first")
    images = torch.randn(2, 3, 32, 32)
    outputs = compute_reference_vision(tower, images)[1]
    hidden_states = collect_hidden_states(tower, images)
    torch.testing.assert_close(hidden_states[2::2], outputs, atol=1e-4, rtol=0)
    layers = zip(iterate_layer_inputs(tower, images), tower.stack.get_layer_weights(), strict=True)
    for layer_index, (inputs, weights) in enumerate(layers):
        actual = hidden_states[2 * layer_index + 1] + F.linear(inputs.down, weights.down_weight, weights.down_bias)
        torch.testing.assert_close(actual, outputs[layer_index], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("fields", "pool_indices"),
    [
        ({}, [1, 4, 2]),
        ({"pad_ends": True}, [2, 1, 3]),
        ({"pad_ends": True, "inherited": False}, [2, 5, 3]),
        ({"causal": False, "pooling": "last"}, [7, 7, 7]),
    ],
)
def test_text_tower_matches_reference_on_trimmed_tokens(fields, pool_indices):
    schedule = LoopSchedule.parse("2b2i")
    config = TextConfig(**BLOCK_FIELDS | fields, layout=schedule, per_loop=True, vocabulary=9, tokens=8, pad_id=0)
    tower = perturb_parameters(TextTower(config, EMBED_DIM, torch.Generator().manual_seed(0)))
    tokens = torch.tensor([[3, 8, 0, 0, 0, 0, 0, 0], [1, 0, 2, 5, 8, 0, 0, 0], [4, 4, 8, 0, 0, 0, 0, 0]])
    last_output = compute_reference_layers(tower, tower.words[tokens] + tower.positions, config.causal)[-1]
    expected = tower.norm(last_output[range(3), pool_indices]) @ tower.head
    trimmed = tower.trim_tokens(tokens)
    assert trimmed.shape[1] == (5 + config.pad_ends if config.causal else 8)
    assert_outputs_and_gradients_close(tower, tower(trimmed)[0], expected, 1e-4)


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_count_gmacs_matches_flop_counter(schedule, pooling):
    tower = create_vision_tower(schedule, pooling)
    expected = run_and_count_gmacs(lambda images: tower(images)[0], torch.zeros(1, 3, 32, 32))[1]
    assert tower.config.count_gmacs(EMBED_DIM, all_tokens=False) == pytest.approx(expected)


@pytest.mark.parametrize("active_index", [2, 13, 23])
def test_pruning_uses_every_block_of_deeper_teacher(make_teacher, build, train, tmp_path, active_index):
    """Only one of the teacher's 24 blocks has a nonzero output, so an initialization that skips it cannot match."""
    teacher = make_teacher(vision_cfg={"image_size": 32, "patch_size": 8, "layers": 24, "width": 32, "head_width": 16})
    weights_path = Path(teacher.removeprefix("local-dir:"), "open_clip_model.safetensors")
    state = load_file(weights_path)
    for name, weight in state.items():
        if name.startswith("visual.") and ("out_proj" in name or "c_proj" in name):
            weight *= 4 if f"resblocks.{active_index}." in name else 0
    save_file(state, weights_path)
    bank = build(tmp_path, teacher=teacher, layers="none")
    run = train(bank=bank.root, student="12b1i", width=32, steps=0, fit_head=False)

    model, transform, _ = loopclip.load_student(run)
    rows = bank.get_split_rows("scenes-test")
    images = torch.stack([transform(bank.decode_image(data)) for data in bank.read_encoded_images(rows)])
    actual = model.encode_image(images, True).detach().numpy()
    expected = bank.read_features("pooled", rows).astype("f4")
    assert np.linalg.norm(actual - expected) < 0.3 * np.linalg.norm(expected - expected.mean(0))


@pytest.mark.skipif(not has_compiler("cpu"), reason="needs a C++ compiler")
def test_compiled_training_matches_eager(train, weights):
    settings = {"student": "1b2i", "width": 16, "inherit": False, "optimiser": "adamw", "lr": 1e-3, "eps": 1e-4}
    graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    eager, compiled = (weights(train(compile=compile, **settings)) for compile in (False, True))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graph_count
    torch.testing.assert_close(compiled, eager, atol=1e-4, rtol=0)
