"""Custom loss terms: training, hashing, resuming, and use by processes that have not registered them."""

import pickle
import threading

import pytest
import torch

import loopclip
from loopclip import UserError, loss_term
from loopclip.distill.losses.terms import CUSTOM_LOSS_TERMS, resolve_loss_weights
from loopclip.distill.train.trainer import Trainer
from loopclip.runtime.distributed import STATE_EXPORTERS

POWER = 2


@pytest.fixture(autouse=True)
def clear_custom_terms():
    yield
    CUSTOM_LOSS_TERMS.clear()


def compute_distance(batch):
    return (batch.student - batch.teacher).abs().pow(POWER).mean()


def test_custom_mse_trains_like_built_in_and_loads_unregistered(train, weights, tmp_path):
    loss_term("mine")(compute_distance)
    custom_run = train(loss={"mine": 1000})
    built_in_run = train(loss={"mse": 1000})
    custom_head = weights(custom_run)["visual.head"]
    torch.testing.assert_close(custom_head, weights(built_in_run)["visual.head"], atol=1e-5, rtol=0)
    query = "SELECT arm, max(loss_mine) AS mine, max(loss_mse) AS mse FROM ledger GROUP BY arm ORDER BY arm"
    custom_row, built_in_row = loopclip.ledger_sql(query, home=tmp_path)
    assert custom_row["arm"] == "mine=1000"
    assert custom_row["mine"] == pytest.approx(built_in_row["mse"], rel=1e-4)
    CUSTOM_LOSS_TERMS.clear()
    model = loopclip.load_student(custom_run, bank=custom_run.bank)[0]
    assert torch.equal(model.visual.head, custom_head)
    assert loopclip.evaluate(custom_run, bank=custom_run.bank)[0]["agree_cos"] == custom_run.scores[0]["agree_cos"]


def test_resume_requires_unchanged_custom_term(train, bank, weights, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    loss_term("mine")(compute_distance)
    expected = weights(train(loss="mine=1", name="uninterrupted"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_step", raise_interrupt)
        train(loss="mine=1", name="interrupted")
    resume_options = {"name": "interrupted", "bank": bank.root, "home": tmp_path}
    CUSTOM_LOSS_TERMS.clear()
    with pytest.raises(UserError, match="not registered"):
        loopclip.distill(**resume_options)
    loss_term("mine")(lambda batch: 2 * compute_distance(batch))
    with pytest.raises(UserError, match="has changed"):
        loopclip.distill(**resume_options)
    loss_term("mine")(compute_distance)
    torch.testing.assert_close(weights(loopclip.distill(**resume_options)), expected, atol=0, rtol=0)


def test_versioned_name_depends_on_closure_and_globals(monkeypatch):
    def get_versioned_name():
        return next(iter(resolve_loss_weights("", "mine=1")[1]))

    def register_scaled_term(factor):
        loss_term("mine")(lambda batch: factor * compute_distance(batch))
        return get_versioned_name()

    factors = (1, 2, [2], [3], torch.ones(2), torch.zeros(2))
    assert len({register_scaled_term(factor) for factor in factors}) == len(factors)
    original_name = register_scaled_term(2)
    assert register_scaled_term(2) == original_name
    monkeypatch.setitem(compute_distance.__globals__, "POWER", 3)
    assert get_versioned_name() != original_name

    history = []
    loss_term("mine")(lambda batch: history.append(1))
    original_name = get_versioned_name()
    history.append(1)
    assert get_versioned_name() == original_name


def test_loss_term_honors_captions_and_anchors(train):
    @loss_term("texts", captions=True)
    def compute_text_distance(batch):
        return (batch.captions.student_texts - batch.captions.teacher_texts).square().mean()

    @loss_term("gram", anchors=False)
    def compute_gram_distance(batch):
        return (batch.student @ batch.student.T - batch.teacher @ batch.teacher.T).square().mean()

    initial, trained = (train(loss="mse=1,texts=1", text="1b2i", steps=steps, lr=0.01) for steps in (0, 8))
    assert trained.scores[-1]["index_text_overlap"] != initial.scores[-1]["index_text_overlap"]
    assert trained.scores[0]["keeps_rotation"] is False
    assert train(loss="gram=1").scores[0]["keeps_rotation"] is True


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda batch: batch.student.sum(1), "one number"),
        (lambda batch: batch.student.detach().sum(), "no gradient"),
        (lambda batch: batch.captions.student_texts.sum(), "captions=True"),
    ],
)
def test_invalid_term_raises_user_error(train, formula, message):
    loss_term("invalid")(formula)
    with pytest.raises(UserError, match=message):
        train(loss="invalid=1,mse=1")


@pytest.mark.parametrize("name", ["mse", "L 1", compute_distance])
def test_loss_term_rejects_built_in_or_malformed_name(name):
    with pytest.raises(UserError, match=r"Name a loss term|is built in"):
        loss_term(name)


def test_custom_terms_train_on_two_processes_as_on_one(train, weights, monkeypatch):
    """The workers must get the current POWER, and must not need the term that cannot be pickled."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setitem(compute_distance.__globals__, "POWER", 1)
    lock = threading.Lock()
    loss_term("mine")(compute_distance)
    loss_term("gram")(lambda batch: (batch.student @ batch.student.T).square().mean())
    loss_term("locked")(lambda batch: compute_distance(batch) * lock.locked())
    # With a large epsilon, Adam's update is proportional to the gradient.
    settings = {"loss": "mine=10,gram=1", "optimiser": "adamw", "eps": 10.0, "lr": 0.3, "weight_decay": 0, "width": 16}
    initial = weights(train(**settings, steps=0))
    expected = weights(train(**settings, name="one"))
    run = train(**settings, devices=2)
    torch.testing.assert_close(weights(run), expected, atol=2e-5, rtol=1e-4)
    assert (expected["visual.kernel"] - initial["visual.kernel"]).abs().max() > 1e-3
    assert train(**settings).name == run.name


def test_unpicklable_term_raises_user_error_when_used():
    lock = threading.Lock()
    loss_term("locked")(lambda batch: compute_distance(batch) * lock.locked())
    for export_state in STATE_EXPORTERS:
        pickle.loads(pickle.dumps(export_state()))()
    with pytest.raises(UserError, match=r"'locked' cannot be sent.*_thread\.lock.*devices=1"):
        resolve_loss_weights("", "locked=1")
