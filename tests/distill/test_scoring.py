"""A run's scores against NumPy on its own embeddings, and the summaries of those scores."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import loopclip
from loopclip.distill.runs.saved_run import SavedRun
from loopclip.distill.train import evaluator
from loopclip.distill.train.evaluator import Evaluator, compute_normalized_score
from loopclip.evals.harness import EvalSet
from loopclip.ledgers.schema import COLUMNS
from loopclip.ledgers.summary import build_score_table, format_progress_line, format_score_summary
from loopclip.runtime.device import create_device_context

TEST_SPLIT = "scenes-test"


def l2_normalize(rows):
    rows = np.asarray(rows, np.float64)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def compute_top_k_overlap(actual_scores, expected_scores, k):
    """Return, for each query, the fraction of its top `k` results that the two score matrices share."""
    actual_top = np.argsort(-actual_scores, axis=1)[:, :k]
    expected_top = np.argsort(-expected_scores, axis=1)[:, :k]
    return np.array(
        [np.isin(actual, expected).mean() for actual, expected in zip(actual_top, expected_top, strict=True)]
    )


def evaluate_on_set(saved_run, student, bank, eval_set, queries=()):
    (row,), _ = Evaluator(
        run_config=saved_run.run_config,
        bank=bank,
        rows=bank.get_split_rows("train"),
        eval_sets=[eval_set],
        tokenizer=None,
        device_context=create_device_context("cpu", "fp32"),
        queries=queries,
    ).evaluate_student(student)
    return row


def embed_test_split(run, bank, texts):
    model, transform, tokenizer = loopclip.load_student(run.folder, bank=bank.root)
    images = torch.stack(
        [transform(bank.decode_image(data)) for data in bank.read_encoded_images(bank.get_split_rows(TEST_SPLIT))]
    )
    with torch.no_grad():
        return l2_normalize(model.encode_image(images)), l2_normalize(model.encode_text(tokenizer(texts)))


def test_label_free_metrics_match_numpy(train, bank):
    run = train(text="1b2i")
    row = run.scores[-1]
    eval_set = EvalSet(bank, TEST_SPLIT)
    student, texts = embed_test_split(run, bank, eval_set.texts)
    teacher = l2_normalize(eval_set.teacher.images)
    teacher_texts = l2_normalize(eval_set.teacher.captions)
    gallery = np.concatenate([teacher, l2_normalize(bank.read_features("pooled", bank.get_split_rows("train")))])
    self_match_penalty = 9 * np.eye(len(teacher), len(gallery))
    overlaps = compute_top_k_overlap(
        student @ gallery.T - self_match_penalty, teacher @ gallery.T - self_match_penalty, 10
    )
    assert row["index_overlap"] == pytest.approx(overlaps.mean(), abs=0.006)
    assert row["se_index_overlap"] == pytest.approx(overlaps.std(ddof=1) / len(overlaps) ** 0.5, abs=0.002)

    distinct_indices = np.unique(eval_set.texts, return_index=True)[1]
    teacher_scores = teacher_texts[distinct_indices] @ teacher.T
    assert row["text_overlap"] == pytest.approx(
        compute_top_k_overlap(texts[distinct_indices] @ student.T, teacher_scores, 4).mean(), abs=0.01
    )
    assert row["index_text_overlap"] == pytest.approx(
        compute_top_k_overlap(texts[distinct_indices] @ teacher.T, teacher_scores, 4).mean(), abs=0.01
    )
    hits = np.array(eval_set.texts)[(texts @ teacher.T).argmax(1)] == eval_set.texts
    assert row["index_t2i_r1"] == pytest.approx(hits.mean())

    mean = teacher.mean(0)
    centered_cosines = (l2_normalize(student - mean) * l2_normalize(teacher - mean)).sum(1)
    assert row["centred_cos"] == pytest.approx(centered_cosines.mean(), abs=1e-3)
    assert row["worst_cos"] == pytest.approx(np.sort(centered_cosines)[:8], abs=1e-3)
    assert row["worst_keys"][0].endswith(f"{centered_cosines.argmin():05}.png")
    assert row["constant_agree_cos"] == pytest.approx(np.linalg.norm(mean), abs=1e-5)
    assert (row["constant_text_overlap"], row["teacher_text_overlap"]) == pytest.approx((0.1, 1))


def test_constant_student_misses_acceptance_threshold(train, bank):
    run = SavedRun.find(train(bar="0.05@1", steps=0).folder, bank.root, None)
    eval_set = EvalSet(bank, TEST_SPLIT)
    student = run.load_student(create_device_context("cpu", "fp32"))
    student.encode_image = lambda images: eval_set.teacher.images.mean(0).expand(len(images), -1)
    row = evaluate_on_set(run, student, bank, eval_set)
    assert row["agree_cos"] > 0.7
    assert (row["kept"], row["bar"]) == (0, "missed")
    assert row["index_t2i_r1"] is None  # the text tower is the teacher's, so this would not measure the student


@pytest.mark.parametrize(("params_fraction", "expected"), [(0.1005, "met"), (0.106, "missed")])
def test_acceptance_threshold_compares_size_to_two_significant_digits(params_fraction, expected):
    fake_evaluator = SimpleNamespace(
        run_config=SimpleNamespace(vision_params=round(86e6 * params_fraction), acceptance_threshold=(0.4, 0.1)),
        bank=SimpleNamespace(teacher=SimpleNamespace(vision_params=86_000_000)),
        frozen_vision=False,
    )
    assert Evaluator._check_threshold(fake_evaluator, {"headline": "zero_shot", "images": 100, "kept": 0.5}) == expected


def test_holdout_of_one_image_has_no_rates(build, train, scenes, tmp_path):
    (row,) = train(bank=build(tmp_path, data=scenes / "train.csv", limit=18).root, steps=0).scores
    assert row["images"] == 1
    assert row["agree_cos"] is not None
    assert {row[name] for name in ("zero_shot", "index_overlap", "constant_index_overlap", "kept")} == {None}
    assert format_progress_line(row).endswith("too few to score")


def test_evaluator_embeds_queries_with_teacher(train, bank):
    result = train()
    texts = ["a red ring", "something green", "white", "a red ring"]
    run = SavedRun.find(result.folder, bank.root, None)
    eval_set = EvalSet(bank, TEST_SPLIT)
    row = evaluate_on_set(run, run.load_student(create_device_context("cpu", "fp32")), bank, eval_set, queries=texts)
    student, queries = embed_test_split(result, bank, texts[:3])
    assert (row["query_source"], row["text_queries"]) == ("queries", 3)
    assert row["text_overlap"] == pytest.approx(
        compute_top_k_overlap(queries @ student.T, queries @ l2_normalize(eval_set.teacher.images).T, 4).mean()
    )


def test_teacher_copy_has_full_normalized_score_without_labels(build, train, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "MIN_DIAGNOSTIC_IMAGES", 16)
    unlabeled_bank = build(tmp_path, data=scenes / "train", evals={"new": scenes / "test"}, options=None)
    holdout_row, eval_row = train(
        bank=unlabeled_bank.root, student="4b1i", speedup=1, steps=0, fit_head=False, bar="0.9@2"
    ).scores
    assert (eval_row["headline"], eval_row["bar"], eval_row["floor_images"]) == ("index_overlap", "met", 16)
    assert eval_row["kept"] > 0.97
    assert eval_row["floor_index_overlap"] < 0.3
    assert "of the teacher's search results" in format_score_summary(eval_row)
    assert "kept" in format_progress_line(eval_row)
    assert "too few images" in format_score_summary(holdout_row)
    assert holdout_row["bar"] is None
    table = build_score_table([eval_row], detailed=False)
    assert [row["score"] for row in table] == ["index_overlap", "centred_cos", "mixed_gap_image", "bar"]


@pytest.mark.parametrize(
    ("teacher_score", "expected_metric", "expected_score"), [(0.52, "index_overlap", 0.4), (0.9, "zero_shot", 0.125)]
)
def test_normalized_score_skips_metric_within_noise_margin(teacher_score, expected_metric, expected_score):
    row = dict.fromkeys(COLUMNS) | {"images": 500, "teacher_zero_shot": teacher_score, "constant_zero_shot": 0.5}
    row |= {"zero_shot": 0.55, "index_overlap": 0.4, "teacher_index_overlap": 1, "constant_index_overlap": 0}
    expected = {"headline": expected_metric, "kept": pytest.approx(expected_score), "se_kept": None}
    assert compute_normalized_score(row, "") == expected
