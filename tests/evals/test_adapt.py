"""LoRA, few-shot adaptation and unlearning."""

import math

import open_clip
import pytest
import torch

import loopclip
from loopclip import UserError
from loopclip.distill.demo import PROMPTS, save_scenes, train_teacher
from loopclip.evals.adapt import diet, fewshot, unlearn
from loopclip.evals.adapt.lora import attach_adapters, merge_adapters


def test_fewshot_adapters_have_published_parameter_count():
    with torch.device("meta"):
        model = open_clip.CLIP(**open_clip.get_model_config("ViT-B-16"))
        with attach_adapters(model, fewshot.LORA_CONFIG) as adapters:
            assert sum(parameter.numel() for parameter in adapters.parameters()) == 184_320


def test_adapters_detach_on_exit_and_merge_to_same_output(teacher):
    model = open_clip.create_model_from_pretrained(teacher)[0].eval()
    images = torch.randn(2, 3, 32, 32)
    original_output = model.encode_image(images)
    with attach_adapters(model, fewshot.LORA_CONFIG) as adapters:
        torch.testing.assert_close(model.encode_image(images), original_output)
        for adapter in adapters.values():
            adapter.up.data.normal_()
        adapted_output = model.encode_image(images)
    torch.testing.assert_close(model.encode_image(images), original_output)
    merge_adapters(model, adapters.get_tensors())
    torch.testing.assert_close(model.encode_image(images), adapted_output)
    assert not torch.allclose(original_output, adapted_output, atol=0.01)


def test_adapt_fewshot_improves_accuracy_reproducibly_and_loads(train, scenes, tmp_path):
    run = train(width=32)
    options = {"shots": 1, "steps": 40, "lr": 0.03, "precision": "fp32", "bank": run.bank, "home": tmp_path}
    (row,) = loopclip.adapt_fewshot(run.name, name="a", **options)
    (repeated_row,) = loopclip.adapt_fewshot(run.name, name="b", **options)
    assert row["score_after"] == repeated_row["score_after"] > row["score_before"]
    assert row["trainable_params"] == 12 * (32 * 2 + 16 * 2)  # two distinct blocks in each tower

    labels = [line.split(",")[1] for line in (scenes / "test.csv").read_text().splitlines()[1:]]
    predictions = loopclip.classify("a", scenes, bank=run.bank, precision="fp32", home=tmp_path)[-40:]
    correct_count = sum(prediction["class"] == label for prediction, label in zip(predictions, labels, strict=True))
    assert correct_count / 40 == row["score_after"]
    card_path = loopclip.export("a", out=tmp_path / "out", bank=run.bank, home=tmp_path) / "README.md"
    assert f"{row['score_after']:.4f}" in card_path.read_text()
    assert "fewshot" in loopclip.write_report(home=tmp_path).read_text()
    with pytest.raises(UserError, match="other settings"):
        loopclip.adapt_fewshot(run.name, name="a", **options | {"steps": 1})


def test_adapt_unlearn_forgets_one_class_and_retains_others(tmp_path):
    teacher = f"local-dir:{train_teacher(tmp_path / 'teacher', 250, 1500)}"
    save_scenes(tmp_path / "scenes", "train", 600)
    save_scenes(tmp_path / "scenes", "test", 300)
    (tmp_path / "prompt.txt").write_text(PROMPTS[0])
    options = {"options": loopclip.SourceOptions(prompts=tmp_path / "prompt.txt"), "home": tmp_path}
    settings = {"data": tmp_path / "scenes", "forget": "Red_Ring"}
    result = loopclip.adapt_unlearn(teacher, **settings, **options)
    forgotten, retained = result
    assert forgotten["forgotten"] == "red ring"
    assert forgotten["score_before"] > 0.7
    assert forgotten["score_after"] < 0.1
    assert retained["score_before"] > 0.5
    assert retained["score_after"] > retained["score_before"] - 0.05
    predictions = loopclip.classify(result, tmp_path / "scenes/test.csv", precision="fp32", **options)
    assert sum(row["class"] == "red ring" for row in predictions) < 0.5 * forgotten["images"]

    forgotten, retained = loopclip.adapt_unlearn(teacher, method="diet", steps=45, lr=3e-3, **settings, **options)
    assert forgotten["score_after"] < 0.5 * forgotten["score_before"]
    assert retained["score_after"] > retained["score_before"] - 0.15


def test_unlearning_adapts_only_last_vision_block():
    with torch.device("meta"):
        model = open_clip.CLIP(**open_clip.get_model_config("ViT-B-16"))
        with attach_adapters(model, unlearn.LORA_CONFIG) as adapters:
            assert list(adapters) == ["visual.transformer.resblocks.11.attn.in_proj_weight"]


def test_margin_loss_matches_closed_form():
    cosines = torch.tensor([[0.3, 0.2, 0.1, 0.9], [0.9, 0.2, 0.1, 0.05]])
    loss = unlearn.compute_margin_loss(cosines, torch.tensor([0, 3]), torch.tensor([False, True, True, False]))
    assert loss.item() == pytest.approx((0.3 - 0.15 + 0.05) / 2)  # the second image is already past the margin


def test_diet_loss_matches_closed_form():
    # Each of two images lies exactly in the direction of one of two orthogonal classes.
    images = torch.tensor([[5.0, 0], [0, 2]])
    classes = torch.tensor([[3.0, 0], [0, 7]])
    radius = math.tanh(1)
    aligned_cost = 2.0
    orthogonal_cost = math.log((1 + radius**2) / (1 - radius**2))
    repulsion = max(0, 1 - abs(math.log(2 * radius**2 / (1 - radius**2))))
    aligned_fraction = 1 / (1 + math.exp((aligned_cost - orthogonal_cost) / 0.5))  # of each image's mass
    transport_loss = aligned_fraction * aligned_cost + (1 - aligned_fraction) * orthogonal_cost
    # The cost is |b|, so the plan prefers the orthogonal prototype. The aligned one does not repel: b(z, z) << -1.
    assert aligned_fraction < 0.5
    assert repulsion == 0
    expected = 30 * orthogonal_cost + transport_loss
    assert diet.compute_diet_loss(images, classes).item() == pytest.approx(expected, abs=1e-3)


def test_transport_plan_has_uniform_marginals():
    plan = diet.compute_transport_plan(torch.rand(5, 3, generator=torch.Generator().manual_seed(0)) * 3)
    torch.testing.assert_close(plan.sum(1), torch.full((5,), 1 / 5))
    torch.testing.assert_close(plan.sum(0), torch.full((3,), 1 / 3))
