"""A run's closing advice: what would improve its student most, from its agreement on training and held-out data."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from loopclip.bank.store.manifest import HOLDOUT
from loopclip.bank.store.reader import BankTexts
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.student import Student
from loopclip.distill.train.evaluator import Evaluator
from loopclip.evals.embedder import Embedder
from loopclip.evals.metrics import MetricWithError, compute_cosine_agreement, estimate_mean, to_normalized_tensor
from loopclip.ledgers.schema import METRIC_PREFIXES, STANDARD_ERROR_PREFIX
from loopclip.runtime.console import format_cell
from loopclip.runtime.seeding import derive_seed, sample_rows
from loopclip.runtime.splits import TEXTS_SPLIT
from loopclip.runtime.sql import Row

ADVICE_IMAGE_COUNT = 64
ADVICE_TEXT_COUNT = 256
# An error is 1 - centred_cos. One data set's is clearly higher than another's if it exceeds it by both margins.
MIN_RELATIVE_GAP = 0.25
MIN_GAP_STANDARD_ERRORS = 2
MAX_ADVISED_VIEWS = 16  # with this many stored views, new images help more than further views
MIN_CONVERGED_STEPS = 500  # a shorter stage is undertrained, whatever its loss curve
MIN_LOSS_DECREASE = 0.15  # relative, from the third quarter of the last stage to the fourth, if it is still learning


def build_advice_columns(
    evaluator: Evaluator,
    student: Student,
    rotation: Tensor,
    training_data: np.ndarray | BankTexts,
    ledger_rows: Sequence[Row],
) -> Row:
    """Return the advice columns of the `end` row of `evaluator`'s run, or none if it has no held-out score.

    `training_data` is the run's bank rows, or its texts if the image tower is frozen. `ledger_rows` already has the
    final scores of `student`, which `rotation` aligns with the teacher.
    """
    run_config = evaluator.run_config
    embedder = evaluator.create_embedder(student)
    eval_scores = {}
    if isinstance(training_data, BankTexts):
        holdout_texts = _list_holdout_texts(evaluator)
        if len(holdout_texts) < 2:
            return {}
        train_score = _score_texts(embedder, training_data)
        holdout_score = _score_texts(embedder, holdout_texts)
    else:
        eval_scores = _read_final_scores(ledger_rows, run_config)
        if HOLDOUT not in eval_scores:
            return {}
        holdout_score = eval_scores.pop(HOLDOUT)
        train_score = _score_images(embedder, evaluator, training_data, rotation)
    stage_config = (run_config.list_image_stages() or [run_config])[-1]
    stage_steps = range(stage_config.first_step + 1, stage_config.first_step + stage_config.steps + 1)
    losses = [row["loss"] for row in ledger_rows if row["kind"] == "train" and row["step"] in stage_steps]
    advice = choose_advice(stage_config, evaluator.bank.revision.views, train_score, holdout_score, eval_scores, losses)
    return {"train_centred_cos": train_score.value, "holdout_centred_cos": holdout_score.value, "advice": advice}


def choose_advice(
    stage_config: RunConfig,
    view_count: int,
    train_score: MetricWithError,
    holdout_score: MetricWithError,
    eval_scores: dict[str, MetricWithError],
    losses: Sequence[float],
) -> str:
    """Say what would help most, from `centred_cos` on training data, on the hold-out and on each evaluation set.

    `view_count` is the bank's. `losses` is the loss curve of `stage_config`, the last stage of the run's first tower.
    """
    is_text_only = stage_config.shape.frozen_vision
    unit = "texts" if is_text_only else "images"
    scores = f"centred_cos is {train_score.value:.3f} on training {unit} and {holdout_score.value:.3f} on held-out ones"
    if _is_clearly_worse(holdout_score, train_score):
        sample_count = (stage_config.first_step + stage_config.steps) * stage_config.batch_size
        has_repeated_views = sample_count > stage_config.train_images * view_count
        if is_text_only:
            advice = f"More texts would help most (`bank add --texts`): {scores}, so the student overfits."
        elif has_repeated_views and view_count < MAX_ADVISED_VIEWS:
            command = f"bank add --views {min(4 * view_count, MAX_ADVISED_VIEWS)}"
            advice = f"More views would help most (`{command}`): {scores}, so the student overfits its stored views."
        else:
            advice = f"More images would help most (`bank add --data`): {scores}, so the student overfits."
    elif stage_config.steps < MIN_CONVERGED_STEPS or _is_loss_decreasing(losses):
        advice = f"More steps would help most (--steps or --init): {scores}, and training has not converged."
    else:
        flag = "--text-speedup" if is_text_only else "--speedup"
        advice = f"A larger student would help most (a lower {flag}): {scores}, and the loss has plateaued."
    worse_scores = {name: score for name, score in eval_scores.items() if _is_clearly_worse(score, holdout_score)}
    if worse_scores:
        name = min(worse_scores, key=lambda name: worse_scores[name].value or 0)
        advice += (
            f" On {format_cell(name)} it is {worse_scores[name].value:.3f}, so that set needs more images like it."
        )
    return advice


def _is_clearly_worse(score: MetricWithError, reference: MetricWithError) -> bool:
    assert score.value is not None and reference.value is not None
    noise_margin = MIN_GAP_STANDARD_ERRORS * math.hypot(score.error or 0, reference.error or 0)
    return reference.value - score.value > max(MIN_RELATIVE_GAP * (1 - score.value), noise_margin)


def _is_loss_decreasing(losses: Sequence[float]) -> bool:
    quarter = len(losses) // 4
    if not quarter:
        return False
    return fmean(losses[-quarter:]) < (1 - MIN_LOSS_DECREASE) * fmean(losses[-2 * quarter : -quarter])


def _read_final_scores(ledger_rows: Sequence[Row], run_config: RunConfig) -> dict[str, MetricWithError]:
    """Return the final `centred_cos` of the student as it is loaded, for each image set that has one."""
    column = METRIC_PREFIXES["rotated" if run_config.keeps_rotation else "student"] + "centred_cos"
    return {
        row["dataset"]: MetricWithError(row[column], row[STANDARD_ERROR_PREFIX + "centred_cos"])
        for row in ledger_rows
        if (row["kind"], row["step"]) == ("eval", run_config.steps)
        and row.get(column) is not None
        and row["query_source"] != TEXTS_SPLIT
    }


def _list_holdout_texts(evaluator: Evaluator) -> BankTexts:
    """Return the bank's held-out texts and the captions of its held-out images."""
    bank = evaluator.bank
    texts = BankTexts.from_text_files(bank, held_out=True)
    if HOLDOUT in bank.eval_splits:
        texts += BankTexts.from_captions(bank, bank.get_split_rows(HOLDOUT))
    return texts


def _score_texts(embedder: Embedder, texts: BankTexts) -> MetricWithError:
    sample = texts.sample(ADVICE_TEXT_COUNT, derive_seed(0, "advice"))
    targets = to_normalized_tensor(sample.read_features())
    return estimate_mean(
        compute_cosine_agreement(embedder.embed_texts(sample.read_strings()), targets, targets.mean(0))
    )


def _score_images(embedder: Embedder, evaluator: Evaluator, rows: np.ndarray, rotation: Tensor) -> MetricWithError:
    sampled_rows = sample_rows(rows, ADVICE_IMAGE_COUNT, derive_seed(0, "advice"))
    embeddings = embedder.embed_images(evaluator.bank, sampled_rows)
    if evaluator.run_config.keeps_rotation:
        embeddings = F.normalize(embeddings @ rotation, dim=1)
    targets = to_normalized_tensor(evaluator.bank.read_features("pooled", sampled_rows))
    return estimate_mean(compute_cosine_agreement(embeddings, targets, targets.mean(0)))
