"""Everything that release 0.2.0 stored opens and scores the same. write.py made the workspace, with that release."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from PIL import Image

import loopclip
from loopclip.distill.runs import saved_run

DEVICE_OPTIONS = {"device": "cpu", "precision": "fp32"}
RUNS = ["folded", "retrofit", "primed", "both-towers", "paper", "borrowed-text", "image-only"]
ADAPTATIONS = ["fewshot", "fewshot-borrowed", "fewshot-teacher", "unlearn"]
TEXTS = ["a red ring", "a large green cross on white"]
IMAGE_PATH = "scenes/test/00000.png"
METRICS = ["agree_cos", "eff_rank", "zero_shot", "i2t_r1", "t2i_r5", "knn", "teacher_zero_shot", "rotated_agree_cos"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("workspace.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory / "workspace"


@pytest.fixture
def workspace_copy(workspace, tmp_path):
    """A copy without the provenance directories that earlier tests added by loading runs."""
    return shutil.copytree(workspace, tmp_path / "copy", ignore=shutil.ignore_patterns("origin"))


@pytest.fixture(scope="module")
def expected_outputs(workspace):
    return json.loads((workspace / "expected.json").read_text())


def select_scores(rows):
    return [{name: row[name] for name in METRICS} for row in sorted(rows, key=lambda row: row["dataset"])]


def read_recorded_scores(workspace, run):
    rows = loopclip.ledger_sql(f"SELECT * FROM ledger WHERE run = '{run}' AND kind = 'eval'", home=workspace)
    assert rows
    return select_scores(rows)


def assert_scores_match(rows, expected):
    assert select_scores(rows) == [pytest.approx(scores, abs=1e-3) for scores in expected]


def assert_model_matches(workspace, name, expected_outputs):
    model, transform, tokenizer = loopclip.load_student(name, home=workspace)
    expected = expected_outputs["embeddings"][name]
    image_embeddings = model.encode_image(transform(Image.open(workspace / IMAGE_PATH))[None], True)
    torch.testing.assert_close(image_embeddings, torch.tensor(expected["image"]), atol=1e-4, rtol=0)
    if expected["texts"]:
        text_embeddings = model.encode_text(tokenizer(TEXTS), True)
        torch.testing.assert_close(text_embeddings, torch.tensor(expected["texts"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["plain", "unusual", "backbone"])
def test_bank_is_complete(workspace, name):
    loopclip.verify_bank(bank=name, home=workspace)
    assert loopclip.bank_sql("SELECT count(*) AS n FROM samples", bank=name, home=workspace) == [{"n": 140}]


@pytest.mark.parametrize("name", RUNS + ADAPTATIONS)
def test_model_gives_recorded_embeddings(workspace, expected_outputs, name):
    assert_model_matches(workspace, name, expected_outputs)


@pytest.mark.parametrize("name", RUNS)
def test_run_gives_recorded_scores(workspace, name):
    expected = read_recorded_scores(workspace, name)
    assert_scores_match(loopclip.evaluate(name, home=workspace, **DEVICE_OPTIONS), expected)


def test_grounding_gives_recorded_box(workspace, expected_outputs):
    box = loopclip.locate("boxes", workspace / IMAGE_PATH, "a ring", home=workspace, **DEVICE_OPTIONS)
    assert box == pytest.approx(expected_outputs["box"], abs=1e-2)


def test_interrupted_run_resumes_to_scores_of_uninterrupted_run(workspace):
    expected = read_recorded_scores(workspace, "paper")
    assert_scores_match(loopclip.distill(name="stopped-paper", home=workspace, device="cpu").scores, expected)


def test_interrupted_folded_run_resumes(workspace):
    actual = loopclip.distill(name="stopped-folded", home=workspace, device="cpu").scores[0]
    assert actual["step"] == 6
    assert actual["agree_cos"] == pytest.approx(read_recorded_scores(workspace, "folded")[0]["agree_cos"], abs=0.02)


def test_repeated_distill_finds_existing_run(workspace):
    existing_directories = set((workspace / "runs").iterdir())
    settings = {"student": "1b2i", "recipe": "paper", "text": "frozen", "arm": "mse", "steps": 6, "batch_size": 8}
    assert loopclip.distill(bank="plain", home=workspace, **settings, **DEVICE_OPTIONS).folder in existing_directories


def test_training_on_old_bank_improves_new_student(workspace):
    def train_and_score(step_count):
        run = loopclip.distill(bank="unusual", steps=step_count, batch_size=32, home=workspace, **DEVICE_OPTIONS)
        return run.scores[0]

    initial = train_and_score(0)
    trained = train_and_score(20)
    assert trained["agree_cos"] > trained["floor_agree_cos"]
    assert 1 - trained["centred_cos"] < 0.9 * (1 - initial["centred_cos"])


def test_runs_load_after_removal_of_their_bank(workspace_copy, expected_outputs):
    scored_names = {row["name"] for row in loopclip.list_workspace(home=workspace_copy) if row["score"] is not None}
    assert {*RUNS, *ADAPTATIONS} < scored_names
    loopclip.remove("plain", force=True, home=workspace_copy)
    for name in ("both-towers", "fewshot"):
        assert_model_matches(workspace_copy, name, expected_outputs)
    assert loopclip.score("folded", workspace_copy / "scenes/train.csv", home=workspace_copy)["images"] < 10


def test_run_loads_from_read_only_workspace(workspace_copy, expected_outputs, monkeypatch, contents):
    monkeypatch.setattr(saved_run, "is_writable", lambda directory: False)
    expected_files = contents(workspace_copy / "runs/folded")
    assert_model_matches(workspace_copy, "folded", expected_outputs)
    assert contents(workspace_copy / "runs/folded") == expected_files


def test_repeated_adaptation_is_refused_and_leaves_result_unchanged(workspace):
    paths = [workspace / "ledgers/fewshot.jsonl", *workspace.glob("runs/fewshot/*.safetensors")]
    expected_contents = [path.read_bytes() for path in paths]
    with pytest.raises(loopclip.UserError, match="Use another --name"):
        loopclip.adapt_fewshot("folded", shots=1, steps=3, lr=0.03, name="fewshot", home=workspace, **DEVICE_OPTIONS)
    assert [path.read_bytes() for path in paths] == expected_contents


def test_removal_of_corrupt_bank_names_run_that_would_lose_its_teacher(workspace_copy):
    next((workspace_copy / "banks/backbone/teacher").glob("*.safetensors")).unlink()
    with pytest.raises(loopclip.UserError, match="remove image-only first"):
        loopclip.remove("backbone", force=True, home=workspace_copy)
    (workspace_copy / "runs/folded/config.json").write_text("{")  # an unreadable run must not block the removal
    for name in ("image-only", "backbone"):
        loopclip.remove(name, force=True, home=workspace_copy)
