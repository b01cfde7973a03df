"""A run's closing advice."""

import pytest

import loopclip
from loopclip.distill.train.advice import choose_advice
from loopclip.distill.train.job import prepare_job
from loopclip.distill.train.request import DistillRequest
from loopclip.evals.metrics import MetricWithError

FLAT_LOSSES = [1.0] * 8
FALLING_LOSSES = [0.8**index for index in range(8)]


@pytest.mark.parametrize(
    ("steps", "view_count", "train_score", "error", "losses", "expected"),
    [
        (1000, 1, 0.95, 0.005, FLAT_LOSSES, "More views"),
        (1000, 32, 0.95, 0.005, FLAT_LOSSES, "More images"),
        (1000, 1, 0.81, 0.005, FALLING_LOSSES, "More steps"),
        (100, 1, 0.81, 0.005, FLAT_LOSSES, "More steps"),
        (1000, 1, 0.81, 0.005, FLAT_LOSSES, "A larger student"),
        (1000, 1, 0.95, 0.1, FLAT_LOSSES, "A larger student"),  # the gap is within the noise
    ],
)
def test_choose_advice(bank, tmp_path, steps, view_count, train_score, error, losses, expected):
    request = DistillRequest(bank=bank, steps=steps, stages=False, device="cpu", home=tmp_path)
    eval_scores = {"similar": MetricWithError(0.79, error), "unlike": MetricWithError(0.3, error)}
    scores = (MetricWithError(train_score, error), MetricWithError(0.8, error), eval_scores)
    advice = choose_advice(prepare_job(request).run_config, view_count, *scores, losses)
    assert advice.startswith(expected)
    assert "unlike" in advice and "similar" not in advice


def test_run_that_memorizes_few_images_is_told_to_add_data(train, varied_bank, tmp_path):
    run = train(bank=varied_bank, where="row < 12", steps=60, batch_size=8)
    (row,) = loopclip.ledger_sql("FROM ledger WHERE kind = 'end'", home=tmp_path)
    holdout_row = next(row for row in run.scores if row["dataset"] == "holdout")
    assert row["holdout_centred_cos"] == holdout_row["centred_cos"] < row["train_centred_cos"]
    assert run.advice.startswith("More views")
