"""Learning rates and their schedule, preconditioning, patch dropout, and that training improves a student."""

import numpy as np
import pytest
import torch

import loopclip
from loopclip.bank.store.reader import BankTexts
from loopclip.distill.config.recipe import Recipe
from loopclip.distill.losses.presets import LOSS_PRESETS
from loopclip.distill.runs.checkpoint import load_run_config
from loopclip.distill.train.data import BatchDataset
from loopclip.distill.train.muon import compute_preconditioners
from loopclip.distill.train.optimizers import ADAMW_LR_FRACTION, compute_lr_factor
from loopclip.distill.train.planner import RunConfigResolver
from loopclip.distill.train.request import DistillRequest, ResolvedRequest
from loopclip.distill.train.trainer import Trainer
from loopclip.models.towers import NO_INTERMEDIATES, VisionTower
from loopclip.runtime.device import DeviceContext


def resolve_run_config(bank, device, image_count, settings):
    request = ResolvedRequest.from_options(DistillRequest(**settings))
    texts = BankTexts.from_text_files(bank, held_out=False)
    device_context = DeviceContext(torch.device(device), "fp32")
    return RunConfigResolver(request, bank, np.arange(image_count), texts, device_context).resolve_config()


@pytest.mark.parametrize(
    ("schedule", "expected_after_warmup"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.85355, 0.5, 0.14645]), ("constant", [1, 1, 1, 1])],
)
def test_lr_schedule_matches_hand_computed_values(schedule, expected_after_warmup):
    settings = Recipe(steps=6, warmup_steps=2, schedule=schedule)
    factors = [compute_lr_factor(step, settings) for step in range(6)]
    assert factors == pytest.approx([0.5, 1, *expected_after_warmup], abs=1e-5)


def test_relative_lr_scales_update_by_tensor_rms(train, weights):
    settings = {"relative_lr": 0.01 / ADAMW_LR_FRACTION, "weight_decay": 0, "warmup_steps": 0, "optimiser": "adamw"}
    initial, trained = (weights(train(steps=steps, **settings)) for steps in (0, 1))
    for name in ("visual.kernel", "visual.head", "visual.stack.blocks.0.up_weight"):
        # Adam's first update equals the learning rate in every coordinate that has a gradient.
        max_update = (trained[name] - initial[name]).abs().max().item()
        assert max_update == pytest.approx(0.01 * initial[name].square().mean().sqrt().item(), rel=0.01)


def test_preconditioner_whitens_matrix_inputs(train):
    tower = loopclip.load_student(train(steps=0, patch_size=4, image_size=32))[0].visual
    torch.manual_seed(0)
    images = 0.3 * torch.randn(64, 3, 32, 32) + torch.randn(64, 1, 1, 1)  # brightness has most of the variance
    preconditioners = compute_preconditioners(tower, images)
    patches = torch.nn.functional.unfold(images, 4, stride=4).mT.flatten(0, 1)
    assert torch.linalg.cond(patches) > 20
    assert torch.linalg.cond(patches @ preconditioners[tower.kernel]) < 2
    assert len(preconditioners) == 1 + 4 * len(tower.stack.blocks)


def test_varied_teacher_embeddings_differ_between_inputs(varied_bank):
    image_embeddings = varied_bank.read_features("pooled", varied_bank.get_split_rows("scenes-test"))
    for embeddings in (image_embeddings, varied_bank.read_caption_features(np.arange(120))):
        assert np.linalg.norm(embeddings.astype("f4").mean(0)) < 0.4  # it is 1 for constant embeddings


@pytest.mark.parametrize("arm", sorted(set(LOSS_PRESETS) - {"consensus"}))
def test_every_loss_preset_lowers_loss_on_fixed_batch(train, varied_bank, tmp_path, monkeypatch, arm):
    train_step = Trainer.train_step
    step_inputs = []

    def record_step(trainer, batch):
        step_inputs.append((trainer, batch))
        train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", record_step)
    text = "frozen" if arm in ("affinity", "infonce-geo") else "1b2i"
    train(bank=varied_bank, arm=arm, recipe="paper", text=text, steps=14, lr=3e-3)
    (first_row,) = loopclip.ledger_sql("FROM ledger WHERE kind = 'train' AND step = 1", home=tmp_path)
    term_weights = LOSS_PRESETS[arm]
    initial_loss = sum(weight * first_row[f"loss_{term}"] for term, weight in term_weights.items())
    assert first_row["loss"] == pytest.approx(initial_loss)

    trainer, first_batch = step_inputs[0]
    final_terms = dict(zip(trainer.run_config.loss, trainer.compute_gradients(first_batch).tolist(), strict=True))
    final_loss = sum(weight * final_terms[term] for term, weight in term_weights.items())
    assert final_loss < 0.9 * initial_loss


def test_training_reduces_error_of_pruned_student(train, varied_bank):
    initial_error, trained_error = (
        1 - train(bank=varied_bank, steps=steps).scores[-1]["centred_cos"] for steps in (0, 60)
    )
    assert trained_error < 0.9 * initial_error


def test_patch_dropout_steps_drop_tokens_and_improve_inherited_student(train, monkeypatch):
    forward = VisionTower.forward
    token_counts = []

    def record_token_count(tower, images, intermediate_spec=NO_INTERMEDIATES, keep_indices=None):
        if torch.is_grad_enabled():
            token_counts.append(None if keep_indices is None else keep_indices.shape[1])
        return forward(tower, images, intermediate_spec, keep_indices)

    settings = {"patch_size": 2, "width": 16, "fit_head": False}
    initial = train(steps=0, **settings)
    monkeypatch.setattr(VisionTower, "forward", record_token_count)
    trained = train(steps=20, light_steps=100, light_share=0.75, light_patches=0.25, **settings)
    assert load_run_config(trained.folder).shape.vision.inherited
    assert token_counts == [1 + 64] * 15 + [None] * 5
    assert trained.scores[-1]["agree_cos"] > initial.scores[-1]["agree_cos"]


def test_ledger_and_student_size_report_reuse_megabytes_and_latency(train, bank, tmp_path):
    run = train(student="1b3i+1b1i")
    (row,) = loopclip.ledger_sql("FROM final WHERE dataset = 'holdout'", home=tmp_path)
    vision, text = loopclip.student_size(bank=bank, student="1b3i+1b1i")
    byte_count = sum(weight.nbytes for weight in loopclip.load_student(run)[0].visual.parameters())
    assert row["reuse"] == vision["reuse"] == 2
    assert vision["mb"] == pytest.approx(byte_count / 1e6)
    assert min(row["vision_ms"], row["teacher_vision_ms"], vision["ms"], vision["teacher_ms"]) > 0
    assert min(row["text_ms"], row["teacher_text_ms"], text["ms"], text["teacher_ms"]) > 0


def test_unused_text_lr_is_rejected(train):
    with pytest.raises(loopclip.UserError, match="--relative-lr"):
        train(text="1b2i", text_lr=1e-5)
    assert load_run_config(train(text="1b2i", text_lr=1e-5, lr=1e-4, steps=0).folder).settings.text_lr == 1e-5


@pytest.mark.parametrize("key", ["lr", "relative_lr"])
def test_divergence_error_names_learning_rate_option(train, key):
    with pytest.raises(loopclip.UserError, match=f"--{key.replace('_', '-')} below 1e.30"):
        train(**{key: 1e30})


def test_fp16_step_updates_weights_when_one_optimizer_has_no_gradient(train, weights, monkeypatch):
    """Muon has only the text tower's blocks, and a batch from a mixed bank may hold no caption."""
    monkeypatch.setattr(BatchDataset, "_get_caption_batch", lambda *_: None)
    settings = {"text": "1b2i", "tokenizer": "clip", "optimiser": "muon", "precision": "fp16"}
    # The first steps may be skipped while the loss scale falls.
    initial, trained = (weights(train(steps=steps, **settings)) for steps in (0, 10))
    assert not torch.equal(trained["visual.kernel"], initial["visual.kernel"])
    assert torch.equal(trained["text.stack.blocks.0.up_weight"], initial["text.stack.blocks.0.up_weight"])


@pytest.mark.parametrize(
    ("device", "image_count", "settings", "expected"),
    [
        ("mps", 2_285, {"epochs": 10}, (710, 32)),
        ("mps", 10_000, {"epochs": 10}, (1_560, 64)),
        ("mps", 25_600, {"epochs": 10}, (2_000, 128)),
        ("mps", 1_000_000, {"epochs": 10}, (39_060, 256)),
        ("mps", 2_285, {"steps": 300}, (300, 128)),
        ("mps", 2_285, {"epochs": 10, "batch_size": 256}, (80, 256)),
        ("cpu", 25_600, {"epochs": 10}, (8_000, 32)),
        ("cpu", 3_200, {"speedup": 2}, (300, 32)),  # three epochs, since the bank has only two views
    ],
)
def test_default_batch_size_leaves_enough_steps(bank, device, image_count, settings, expected):
    run_config = resolve_run_config(bank, device, image_count, settings)
    assert (run_config.steps, run_config.batch_size) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"steps": 500}, 0.02), ({"steps": 2000}, 0.01), ({"steps": 2000, "relative_lr": 0.03}, 0.03)],
)
def test_default_relative_lr_is_lower_for_long_runs(bank, settings, expected):
    assert resolve_run_config(bank, "cpu", 100, settings).settings.relative_lr == expected
