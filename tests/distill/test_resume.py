"""Resuming an interrupted run, and loading its checkpoint."""

import shutil
from contextlib import contextmanager

import pytest
import torch

import loopclip
from loopclip import UserError
from loopclip.distill.config.recipe import Recipe
from loopclip.distill.runs.saved_run import SavedRun
from loopclip.distill.train import recorder
from loopclip.distill.train.request import ResolvedRequest
from loopclip.distill.train.trainer import Trainer
from loopclip.runtime.workspace import acquire_write_lock


@contextmanager
def interrupt_at_step(step):
    """Make the run inside this context write a checkpoint at every step, and stop once `step` steps are done."""
    train_step = Trainer.train_step

    def train_or_interrupt(trainer, batch):
        if trainer.step == step:
            raise InterruptedError
        train_step(trainer, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(recorder, "CHECKPOINT_SECONDS", 0)
        patch.setattr(Trainer, "train_step", train_or_interrupt)
        yield


@pytest.fixture
def interrupt(train):
    """Like `train`, but the run stops after two steps."""

    def train_and_interrupt(**changes):
        with interrupt_at_step(2):
            train(**changes)

    return train_and_interrupt


def test_resume_keeps_bank_after_newer_one_is_built(interrupt, train, bank_copy, build, tmp_path):
    interrupt(bank=None)
    newer_bank = build(tmp_path, limit=40)
    assert train(bank=None).bank == bank_copy
    assert train(bank=None).bank == newer_bank.root  # the run has finished, so the newest bank is selected


def test_resume_by_name_uses_stored_settings(interrupt, train, weights, bank_copy, tmp_path):
    settings = {"bank": bank_copy, "arm": "mse", "seed": 3, "lr": 0.01}
    interrupt(name="stopped", **settings)
    resumed = loopclip.distill(name="stopped", device="cpu", home=tmp_path)
    torch.testing.assert_close(weights(resumed), weights(train(name="uninterrupted", **settings)), rtol=0, atol=0)


def test_run_stopped_before_first_checkpoint_gives_identical_weights(train, weights, tmp_path):
    with interrupt_at_step(2), pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "CHECKPOINT_SECONDS", 3600)
        train(name="stopped")
    assert not (tmp_path / "runs/stopped/checkpoint.safetensors").exists()
    torch.testing.assert_close(weights(train(name="stopped")), weights(train(name="uninterrupted")), rtol=0, atol=0)


def test_distill_rejects_name_of_run_on_another_bank(train, build, tmp_path):
    train(name="a")
    with pytest.raises(UserError, match="another bank"):
        train(name="a", bank=build(tmp_path, limit=40))


def test_resume_keeps_rows_selected_by_random_predicate(interrupt, train, scenes, tmp_path):
    interrupt(name="half", where="random() < 0.5")
    run = train(name="half", where="random() < 0.5")
    (start_row,) = loopclip.ledger_sql("SELECT train_images FROM ledger WHERE kind = 'start'", home=tmp_path)
    shutil.copytree(scenes, tmp_path / "again")
    for _ in range(2):
        scores = loopclip.score(run, tmp_path / "again/train.csv", bank=run.bank)
        assert 0 < scores["images"] <= 120 - start_row["train_images"]
        assert scores["images"] == loopclip.score(run, scenes / "train.csv", bank=run.bank)["images"]


def test_request_hash_ignores_new_key_at_its_default():
    class ExtendedRecipe(Recipe):
        new_key: int = 0

    def hash_request(recipe):
        return ResolvedRequest("default", recipe, "mse", {"mse": 1.0}, 0).compute_request_hash("bank")

    assert hash_request(ExtendedRecipe(steps=5)) == hash_request(Recipe(steps=5))
    assert hash_request(ExtendedRecipe(steps=5)) != hash_request(ExtendedRecipe(steps=5, new_key=1))


@pytest.mark.parametrize("arm", ["mse", "affinity"])  # the second needs a rotation, which no checkpoint holds
def test_checkpoint_matches_finished_run_of_same_length(interrupt, train, bank_copy, capsys, arm):
    settings = {"bank": bank_copy, "arm": arm, "schedule": "constant", "warmup_steps": 0}
    interrupt(name="long", **settings)
    short_run = train(steps=2, **settings)
    home = bank_copy.parents[1]
    scores = loopclip.evaluate("long", home=home)[-1]
    assert "has stopped. This is its checkpoint at step 2 of 4" in capsys.readouterr().err
    assert scores["step"] == SavedRun.find("long", None, home).step
    assert scores["agree_cos"] == short_run.scores[-1]["agree_cos"]
    images = torch.randn(2, 3, 32, 32)
    actual = loopclip.load_student("long", home=home)[0].encode_image(images)
    expected = loopclip.load_student(short_run, home=home)[0].encode_image(images)
    torch.testing.assert_close(actual, expected)
    with pytest.raises(UserError, match="has not finished"):
        loopclip.adapt_fewshot("long", shots=1, steps=1, home=home)
    with pytest.raises(UserError, match="final weights"):
        train(init="long")
    assert train(name="long", **settings).scores[-1]["step"] == 4


def test_evaluate_leaves_ledger_of_running_run_unchanged(interrupt, bank_copy, tmp_path, capsys):
    interrupt(name="a", bank=bank_copy)
    ledger_bytes = (tmp_path / "ledgers/a.jsonl").read_bytes()
    with acquire_write_lock(tmp_path / "runs/a"):
        assert loopclip.evaluate("a", home=tmp_path)[0]["step"] == 2
        assert [(row["status"], row["step"]) for row in loopclip.list_workspace(home=tmp_path)][1] == ("running", 2)
        with pytest.raises(UserError, match="is using scenes now"):
            loopclip.remove("scenes", force=True, home=tmp_path)
    assert "still training" in capsys.readouterr().err
    assert (tmp_path / "ledgers/a.jsonl").read_bytes() == ledger_bytes


def test_load_student_reports_why_run_has_no_weights(interrupt, train, tmp_path):
    interrupt(name="early")
    (tmp_path / "runs/early/checkpoint.safetensors").unlink()
    with pytest.raises(UserError, match="stopped, and has no checkpoint yet"):
        loopclip.load_student("early", home=tmp_path)
    with pytest.raises(UserError):
        train(name="wild", lr=1e30)
    with pytest.raises(UserError, match="wild diverged"):
        loopclip.load_student("wild", home=tmp_path)


@pytest.mark.parametrize("settings", [{"precision": "fp16"}, {"text": "1b2i"}, {"init": "parent"}], ids=str)
def test_resume_with_whitened_muon_gives_identical_weights(interrupt, train, weights, settings):
    if "init" in settings:
        train(name="parent")
    interrupt(name="stopped", **settings)
    actual = weights(train(name="stopped", **settings))
    expected = weights(train(name="uninterrupted", **settings))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_init_rejects_text_recipe_for_image_run(train, bank, tmp_path):
    train(name="images", steps=0)
    with pytest.raises(UserError, match="would continue an image tower"):
        loopclip.distill(bank=bank.root, init="images", recipe="text", steps=1, home=tmp_path)


def test_resumed_run_and_its_child_use_stored_queries(interrupt, train, tmp_path):
    (tmp_path / "queries.txt").write_text("a red ring\na blue cross\nsomething green\n")
    interrupt(name="parent", queries=tmp_path / "queries.txt")
    for run in (train(name="parent"), train(init="parent", steps=1)):
        assert {(row["query_source"], row["text_queries"]) for row in run.scores} == {("queries", 3)}
