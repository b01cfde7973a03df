"""Each loss term against its formula in NumPy, and against open_clip's implementation where there is one."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from open_clip.loss import ClipLoss, DistillClipLoss, SigLipLoss

from loopclip import UserError
from loopclip.distill.config.architecture import DFN2B, build_student_config
from loopclip.distill.config.recipe import load_recipe
from loopclip.distill.losses.terms import LOSS_TERMS, resolve_loss_weights
from loopclip.distill.student import Student, load_student_tokenizer
from loopclip.distill.train import data
from loopclip.distill.train.batches import Batch, CaptionBatch
from loopclip.distill.train.data import BatchDataset
from loopclip.distill.train.job import prepare_job
from loopclip.distill.train.objective import DistillationLoss, StudentOutputs
from loopclip.distill.train.request import DistillRequest
from loopclip.distill.train.trainer import Trainer
from loopclip.runtime.seeding import permute_indices

BATCH_SIZE = 12
STUDENT_SCALE = 9.0
TEACHER_SCALE = 40.0


def compute_log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def compute_cross_entropy(logits):
    return -np.diag(compute_log_softmax(logits)).mean()


def compute_kl(teacher_logits, student_logits):
    teacher_log_probs = compute_log_softmax(teacher_logits)
    return (np.exp(teacher_log_probs) * (teacher_log_probs - compute_log_softmax(student_logits))).sum(1).mean()


def compute_affinity_logits(embeddings):
    logits = embeddings @ embeddings.T / 0.07
    return logits[~np.eye(BATCH_SIZE, dtype=bool)].reshape(BATCH_SIZE, -1)


def compute_cayley_menger_volume(points):
    bordered = np.ones((6, 6)) - np.eye(6)
    bordered[1:, 1:] = ((points[:, None] - points) ** 2).sum(-1)
    return math.sqrt(-np.linalg.det(bordered) / 9216)


@pytest.fixture(scope="module", params=[0, 1])
def evaluated_batch(request):
    """A random batch, and the value of every built-in term on it."""
    torch.manual_seed(request.param)
    embeddings = F.normalize(torch.randn(5, BATCH_SIZE, 512) + torch.randn(BATCH_SIZE, 512), dim=-1)
    images, texts, teacher_images, teacher_texts, consensus = embeddings
    layers, teacher_layers = torch.randn(2, BATCH_SIZE, 3, 2, 768)
    identity = torch.eye(BATCH_SIZE, dtype=torch.bool)
    teacher = DFN2B.model_copy(update={"logit_scale": TEACHER_SCALE})
    config = build_student_config(load_recipe("paper", {})[1], teacher, None)
    objective = DistillationLoss(dict.fromkeys(LOSS_TERMS, 1), config, teacher, BATCH_SIZE, 0)
    captions = CaptionBatch(torch.arange(BATCH_SIZE), identity, identity, teacher_texts, None)
    batch = Batch(None, None, teacher_images, identity, teacher_layers, consensus, captions)
    outputs = StudentOutputs(3 * images, objective.compute_layer_errors(layers, batch), texts / 2)
    terms = objective(outputs, batch, torch.tensor(STUDENT_SCALE).log())
    return SimpleNamespace(
        terms={name: value.item() for name, value in terms.items()},
        embeddings=embeddings,
        layer_differences=(layers - teacher_layers).numpy(),
        vertex_indices=objective.corners.numpy(),
    )


def test_terms_match_numpy_formulas(evaluated_batch):
    images, texts, teacher_images, teacher_texts, consensus = evaluated_batch.embeddings.double().numpy()
    student_logits = STUDENT_SCALE * images @ texts.T
    teacher_logits = TEACHER_SCALE * teacher_images @ teacher_texts.T
    cosines = [images @ teacher_images.T, texts @ teacher_texts.T]
    cross_modal_cosines = [images @ teacher_texts.T, texts @ teacher_images.T]
    signs = 2 * np.eye(BATCH_SIZE) - 1
    volumes = np.array([compute_cayley_menger_volume(images[indices]) for indices in evaluated_batch.vertex_indices])
    feature_distance = ((images - teacher_images) ** 2).mean() + ((texts - teacher_texts) ** 2).mean()
    expected = {
        "mse": feature_distance,
        "fd": feature_distance,
        "infonce": sum(compute_cross_entropy(x / 0.07) + compute_cross_entropy(x.T / 0.07) for x in cosines) / 2,
        "siglip": sum(np.log1p(np.exp(-signs * (10 * x - 10))).sum() for x in cosines) / BATCH_SIZE,
        "affinity": compute_kl(compute_affinity_logits(teacher_images), compute_affinity_logits(images)),
        "geo": (volumes.std(ddof=1) / volumes.mean() - 0.22) ** 2,
        "consensus": ((images - consensus) ** 2).mean(),
        "clip": (compute_cross_entropy(student_logits) + compute_cross_entropy(student_logits.T)) / 2,
        "crd": (compute_kl(teacher_logits, student_logits) + compute_kl(teacher_logits.T, student_logits.T)) / 2,
        "icl": sum(compute_cross_entropy(x / 0.07) for x in cross_modal_cosines) / 2,
        "am": np.mean([(evaluated_batch.layer_differences[:, index] ** 2).mean() for index in range(3)]),
    }
    assert evaluated_batch.terms == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_terms_match_open_clip(evaluated_batch):
    terms = evaluated_batch.terms
    images, texts, teacher_images, teacher_texts, _ = evaluated_batch.embeddings
    student = (images, texts, STUDENT_SCALE)
    teacher = (teacher_images, teacher_texts, TEACHER_SCALE)
    assert terms["clip"] == pytest.approx(ClipLoss()(*student).item(), rel=1e-4)
    siglip = SigLipLoss()(images, teacher_images, 10.0, -10.0) + SigLipLoss()(texts, teacher_texts, 10.0, -10.0)
    assert terms["siglip"] == pytest.approx(siglip.item(), rel=1e-4)
    # open_clip's soft cross-entropy is the KL divergence plus the teacher's entropy.
    soft_cross_entropy = DistillClipLoss()(*student, *teacher)[1]
    entropy = DistillClipLoss()(*teacher, *teacher)[1]
    assert terms["crd"] == pytest.approx((soft_cross_entropy - entropy).item(), rel=1e-3)


@pytest.mark.parametrize("loss", ["mse", "mse=x", "nope=1", "mse=-1", "mse=0", "mse=1,MSE=2", "mse=nan"])
def test_resolve_loss_weights_rejects_invalid_text(loss):
    with pytest.raises(UserError):
        resolve_loss_weights("", loss)


@pytest.mark.parametrize("size", [1, 2, 3, 17, 256, 1000])
def test_permute_indices_is_a_permutation(size):
    assert sorted(permute_indices(np.arange(size), size, size)) == list(range(size))


def test_batches_sample_every_caption_and_match_identical_ones(build, scenes, tmp_path):
    lines = [
        f"{scenes}/train/{index:05}.png,{text}"
        for index in range(8)
        for text in (f"{index}", f"{index} b", "Same  one")[: 1 + index % 3]
    ]
    (tmp_path / "captions.csv").write_text("\n".join(["image,caption", *lines]))
    bank = build(tmp_path, data=tmp_path / "captions.csv")
    sampled_texts = []

    def record_texts(texts):
        sampled_texts.append(texts)
        return torch.ones(len(texts), 2, dtype=torch.long)

    job = prepare_job(DistillRequest(bank=bank, text="1b1i", home=tmp_path))
    run_config = job.run_config.with_settings(batch_size=8)
    dataset = BatchDataset(run_config, bank, np.arange(8), record_texts, job.device_context)
    for step in range(60):
        match_mask = dataset.get_batch(step).captions.match_mask
        assert match_mask.sum(0).tolist() == [2 if text == "Same  one" else 1 for text in sampled_texts[-1]]
    assert {text for texts in sampled_texts for text in texts} == {line.partition(",")[2] for line in lines}


@pytest.mark.parametrize("batch_size", [2, 12])  # some batches of 2 have no caption
def test_padded_captions_give_same_terms_and_gradients(partly_captioned_bank, tmp_path, monkeypatch, batch_size):
    loss = "mse=1,infonce=1,siglip=1,clip=1,crd=1,icl=1"
    settings = {"text": "1b2i", "loss": loss, "batch_size": batch_size, "device": "cpu", "precision": "fp32"}
    job = prepare_job(DistillRequest(bank=partly_captioned_bank, home=tmp_path, **settings))
    tokenizer = load_student_tokenizer(job.run_config.shape, job.bank, "")
    trainer = Trainer(job.run_config, job.bank, job.device_context)
    trainer.student.load_state_dict(Student(job.run_config.shape, 0).state_dict())
    arguments = (job.run_config, job.bank, job.rows, tokenizer, job.device_context)
    compact_dataset = BatchDataset(*arguments)
    monkeypatch.setattr(data, "has_static_batches", lambda *_: True)
    padded_dataset = BatchDataset(*arguments)

    def compute_terms_and_gradients(batch):
        trainer.zero_grad()
        terms = trainer.compute_gradients(batch)
        return terms, [0 * weight if weight.grad is None else weight.grad for weight in trainer.parameters()]

    steps = sorted(range(40), key=lambda step: -padded_dataset.get_batch(step).captions.is_padding.sum())[:5]
    assert (compact_dataset.get_batch(steps[0]).captions is None) == (batch_size == 2)
    for step in steps:
        padded_batch = padded_dataset.get_batch(step)
        assert padded_batch.captions.is_padding.any()
        expected = compute_terms_and_gradients(compact_dataset.get_batch(step))
        torch.testing.assert_close(compute_terms_and_gradients(padded_batch), expected, atol=1e-3, rtol=1e-3)
