"""The mixed-index gap, and the calibration that removes it."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import loopclip
from loopclip.distill.demo import save_scenes
from loopclip.distill.train import calibration
from loopclip.evals.mixed_index import compute_mixed_gaps
from loopclip.evals.neighbor_overlap import NeighborOverlap
from loopclip.models.config import TowerConfig
from loopclip.models.towers import AttentionPool


@pytest.mark.parametrize("seed", range(5))
def test_mixed_gap_equals_enumeration_of_all_assignments(seed):
    torch.manual_seed(seed)
    teacher = F.normalize(torch.randn(7, 4), dim=1)
    student = F.normalize(teacher + 0.5 * torch.randn(7, 4), dim=1)
    ids = torch.arange(7)
    outcomes = []
    for assignment in itertools.product([False, True], repeat=7):
        is_student = torch.tensor(assignment)
        similarities = student @ torch.where(is_student[:, None], student, teacher).T
        outcomes.append(is_student[similarities.fill_diagonal_(-2).argmax(1)].float())
    expected = torch.stack(outcomes).mean(0) - 0.5
    torch.testing.assert_close(compute_mixed_gaps(student, teacher, student, (ids, ids)), expected)
    assert not compute_mixed_gaps(student, teacher, teacher).any()


def draw_embeddings(count):
    """Return synthetic teacher, student and text embeddings. The student shrinks the low-variance directions."""
    deviations = torch.arange(1, 65) ** -0.5
    image_mean, text_mean = torch.eye(64)[-2:] * 2
    content = torch.randn(count, 64) * deviations
    regressed = content * torch.linspace(1, 0.4, 64) + 0.2 * torch.randn(count, 64) * deviations
    texts = content + torch.randn(count, 64) * deviations + text_mean
    embeddings = (content + image_mean, regressed + image_mean + 0.08 * text_mean, texts)
    return [F.normalize(tensor, dim=1) for tensor in embeddings]


def test_calibration_removes_both_gaps_on_other_images():
    torch.manual_seed(0)
    teacher, student, texts = draw_embeddings(600)
    ids = torch.arange(600)
    overlap = NeighborOverlap(teacher, teacher, (ids, ids))
    data = calibration.CalibrationData(teacher, ids, draw_embeddings(2000)[0], texts, overlap)
    matrix = calibration.fit_calibration(data, lambda matrix: student @ matrix)

    teacher, student, texts = draw_embeddings(600)
    calibrated = F.normalize(student @ matrix, dim=1)
    assert compute_mixed_gaps(student, teacher, student, (ids, ids)).mean() > 0.15
    assert compute_mixed_gaps(texts, teacher, student).mean() > 0.05
    assert abs(compute_mixed_gaps(calibrated, teacher, calibrated, (ids, ids)).mean()) < 0.05
    assert abs(compute_mixed_gaps(texts, teacher, calibrated).mean()) < 0.05


@torch.no_grad()
def test_folded_attention_pool_multiplies_its_output():
    torch.manual_seed(0)
    config = TowerConfig.model_construct(width=64, activation="gelu", eps=1e-6, pool_heads=2, pool_neurons=96)
    pool = AttentionPool(config, torch.Generator().manual_seed(0))
    for weight in pool.parameters():
        weight += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    centering = torch.eye(64) - 1 / 64
    matrix = 1.5 * torch.eye(64) + centering @ (0.05 * torch.randn(64, 64)) @ centering
    tokens = torch.randn(50, 5, 64)
    folded = calibration.fold_into_attention_pool(pool, matrix, pool.forward_attention(tokens))
    expected = pool(tokens) @ matrix
    assert (folded(tokens) - expected).norm() < 0.1 * (1.5 * pool(tokens) - expected).norm()


def test_run_saves_calibrated_weights_and_reports_gaps(build, train, tmp_path, monkeypatch):
    save_scenes(tmp_path / "data", "train", 300)
    bank = build(tmp_path, data=tmp_path / "data", views=1, layers="none")
    result = train(bank=bank.root, name="calibrated")
    (reloaded,) = loopclip.evaluate(result, home=tmp_path)
    monkeypatch.setattr(calibration, "MIN_CALIBRATION_IMAGES", 10**6)
    (uncalibrated,) = train(bank=bank.root, name="uncalibrated").scores
    (calibrated,) = result.scores
    gap_norms = [math.hypot(row["mixed_gap_image"], row["mixed_gap_text"]) for row in (calibrated, uncalibrated)]
    assert gap_norms[0] < gap_norms[1]
    assert calibrated["index_overlap"] >= uncalibrated["index_overlap"] - 0.011
    for column in ("mixed_gap_image", "mixed_gap_text", "se_mixed_gap_text", "agree_cos"):
        assert reloaded[column] == pytest.approx(calibrated[column], abs=1e-5)
