"""A run's provenance: use without its bank, runs with --init, and the exclusion of training images from scores."""

import errno
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

import loopclip
from loopclip import UserError
from loopclip.distill.demo import save_scenes
from loopclip.distill.runs.loading import load_model
from loopclip.distill.train.trainer import Trainer
from loopclip.runtime.device import create_device_context

TEACHER_WEIGHTS_PATH = "teacher/open_clip_model.safetensors"


def compute_embeddings(run, **load_arguments):
    model, _, tokenizer = loopclip.load_student(run, **load_arguments)
    images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    return model.encode_image(images), model.encode_text(tokenizer(["a ring"]))


def count_teacher_copies(directory):
    return len({path.stat().st_ino for path in directory.rglob(Path(TEACHER_WEIGHTS_PATH).name)})


@pytest.fixture(scope="module")
def contaminated_data(bank, scenes, tmp_path_factory):
    """A data set whose test split is 30 new scenes and 20 enlarged JPEG copies of the bank's training images."""
    directory = tmp_path_factory.mktemp("data") / "contaminated"
    save_scenes(directory, "train", 0)
    save_scenes(directory, "other", 150)
    header, *new_lines = (directory / "other.csv").read_text().splitlines()
    training_keys = {row["key"] for row in loopclip.bank_sql("FROM samples WHERE split = 'train'", bank=bank)}
    training_records = [
        line.split(",", 1)
        for line in (scenes / "train.csv").read_text().splitlines()[1:]
        if any(key.endswith(line.split(",")[0]) for key in training_keys)
    ]
    duplicate_lines = []
    for index, (path, other_columns) in enumerate(training_records[:20]):
        enlarged = Image.open(scenes / path).resize((48, 48), Image.Resampling.BICUBIC)
        enlarged.save(directory / f"copy{index}.jpg", quality=95)
        duplicate_lines.append(f"copy{index}.jpg,{other_columns}")
    (directory / "other.csv").unlink()
    (directory / "train.csv").write_text("\n".join([header, *new_lines[30:]]))
    (directory / "test.csv").write_text("\n".join([header, *new_lines[:30], *duplicate_lines]))
    return directory


@pytest.mark.parametrize("text", ["frozen", "1b2i"])
def test_moved_run_loads_without_bank(train, bank_copy, tmp_path, text):
    run = train(bank=bank_copy, text=text)
    expected = compute_embeddings(run)
    shutil.rmtree(bank_copy)
    assert loopclip.distill(name=run.name, home=tmp_path).scores == run.scores
    moved_directory = Path(shutil.move(run.folder, tmp_path / "moved"))
    torch.testing.assert_close(compute_embeddings(moved_directory, home=tmp_path / "empty"), expected, rtol=0, atol=0)
    loaded = load_model(moved_directory, create_device_context(), None, tmp_path / "empty", load_frozen_text=False)
    assert (loaded.get_teacher_directory() / "open_clip_config.json").exists()
    assert loaded.get_source_names() == ["scenes/train.csv"]


def test_run_ignores_other_bank_of_same_name(train, bank_copy, build, make_teacher, tmp_path):
    run = train(bank=bank_copy, steps=0)
    expected = compute_embeddings(run)
    shutil.rmtree(bank_copy)
    other_bank = build(tmp_path, name="scenes", teacher=make_teacher(seed=1), limit=30)
    torch.testing.assert_close(compute_embeddings(run), expected, rtol=0, atol=0)
    assert (loopclip.export(run, out=tmp_path / "out") / "README.md").exists()
    with pytest.raises(UserError, match="--eval NAME=SRC"):
        loopclip.evaluate(run)
    with pytest.raises(UserError, match="another teacher's"):
        train(init=run, bank=other_bank)


@pytest.mark.parametrize(("hard_links", "expected_copy_count"), [("all", 1), ("not to the bank", 2), ("none", 2)])
def test_runs_share_teacher_files_on_any_file_system(
    train, bank_copy, tmp_path, monkeypatch, hard_links, expected_copy_count
):
    def create_link(path, target):
        if hard_links == "none" or (hard_links == "not to the bank" and target.is_relative_to(bank_copy)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        os.link(target, path)

    monkeypatch.setattr(Path, "hardlink_to", create_link)
    *earlier_runs, last_run = (train(bank=bank_copy, steps=0, seed=seed) for seed in range(3))
    assert count_teacher_copies(tmp_path) == expected_copy_count
    expected = compute_embeddings(last_run)
    for entry in (bank_copy, *earlier_runs):
        loopclip.remove(entry, force=True)
    torch.testing.assert_close(compute_embeddings(last_run), expected)
    loopclip.remove(last_run)
    assert count_teacher_copies(tmp_path) == 0


def test_corrupt_teacher_is_rejected_and_repaired_from_bank(train, bank, bank_copy):
    run = train(bank=bank_copy, steps=0)
    expected = compute_embeddings(run)
    with (bank_copy / TEACHER_WEIGHTS_PATH).open("r+b") as file:  # the run's file is a hard link to this one
        file.seek(-4, os.SEEK_END)
        file.write(b"junk")
    shutil.rmtree(bank_copy)
    with pytest.raises(UserError, match="corrupt"):
        compute_embeddings(run)
    compute_embeddings(run, bank=bank)
    torch.testing.assert_close(compute_embeddings(run), expected)


def test_evaluation_excludes_near_duplicates_without_bank(train, bank_copy, contaminated_data, tmp_path):
    run = train(bank=bank_copy)
    test_table = contaminated_data / "test.csv"
    (with_bank,) = loopclip.evaluate(run, evals={"new": test_table})
    shutil.rmtree(bank_copy)
    (tmp_path / "queries.txt").write_text("a red ring")
    (without_bank,) = loopclip.evaluate(run, evals={"new": test_table}, queries=tmp_path / "queries.txt")
    assert without_bank["zero_shot"] == with_bank["zero_shot"]
    assert without_bank["rotated_zero_shot"] is None
    score_row = loopclip.score(run, test_table)
    (adaptation_row,) = loopclip.adapt_fewshot(run, data=contaminated_data, shots=1, steps=1, home=tmp_path)
    assert 27 <= adaptation_row["images"] <= with_bank["images"] == without_bank["images"] == score_row["images"] <= 30
    with pytest.raises(UserError, match="adapt on with --data"):
        loopclip.adapt_fewshot(run, home=tmp_path)


def test_export_measures_quantization_only_on_images_unseen_by_parent(train, build, scenes, tmp_path):
    parent = train(steps=0, where="row % 2 = 0")
    lines = (scenes / "train.csv").read_text().splitlines()[1:]
    table_path = tmp_path / "regrouped.csv"
    table_path.write_text(
        "image,item\n" + "".join(f"{scenes / line.split(',')[0]},{index}\n" for index, line in enumerate(lines))
    )
    bank = build(tmp_path, data=table_path, group_by="item")
    child = train(bank=bank.root, init=parent.name, steps=0)
    (row,) = child.scores
    assert row["images"] < len(bank.get_split_rows("holdout"))
    card = loopclip.export(child, out=tmp_path / "out", fp16=True, towers="vision") / "README.md"
    assert f"Measured at export, on {row['images']} hold-out images." in card.read_text()


def test_adaptation_rejects_base_with_other_weights(train, bank_copy, tmp_path):
    run = train(bank=bank_copy, name="base")
    adaptation = loopclip.adapt_fewshot(run, shots=1, steps=1, home=tmp_path)
    compute_embeddings(adaptation)
    # As when a command is repeated on another machine: the run config is the same, and the weights are not.
    shutil.copy(train(bank=bank_copy, seed=1).folder / "student.safetensors", run.folder)
    with pytest.raises(UserError, match="other weights"):
        compute_embeddings(adaptation)
    assert loopclip.adapt_fewshot(run, shots=1, steps=1, home=tmp_path).folders != adaptation.folders


@pytest.mark.parametrize("settings", [{"text": "1b2i"}, {"arm": "affinity", "recipe": "mini"}])
def test_child_run_is_initialized_from_parent(train, tmp_path, settings):
    parent = train(name="parent", **settings)
    child = train(init=parent, student=None, steps=0)
    torch.testing.assert_close(compute_embeddings(child), compute_embeddings(parent))
    assert train(init="parent", student=None, steps=0).name == child.name
    assert [row["images"] for row in child.scores] == [row["images"] for row in parent.scores]
    query = "SELECT run, parent FROM ledger WHERE parent IS NOT NULL"
    assert loopclip.ledger_sql(query, home=tmp_path) == [{"run": child.name, "parent": "parent"}]
    with pytest.raises(UserError, match="Leave out --width"):
        train(init=parent, width=8)


def test_scores_exclude_training_images_of_every_ancestor(
    train, build, bank_copy, contaminated_data, tmp_path, monkeypatch
):
    grandparent = train(bank=bank_copy, steps=0)
    other_bank = build(tmp_path, data=contaminated_data)
    parent = train(init=grandparent, bank=other_bank, steps=0)
    for entry in (grandparent, bank_copy):
        loopclip.remove(entry)

    # A fake clock on which a step takes one second, so that --minutes is independent of the machine's speed.
    elapsed_seconds = [0.0]
    train_step = Trainer.train_step

    def run_timed_step(trainer, batch):
        elapsed_seconds[0] += 1
        train_step(trainer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: elapsed_seconds[0])
        patch.setattr(Trainer, "train_step", run_timed_step)
        child = train(init=parent, bank=other_bank, steps=None, minutes=0.2)
    assert train(bank=other_bank, steps=0).scores[-1]["images"] == 50
    score_row = loopclip.score(child, contaminated_data / "test.csv")
    for row in (parent.scores[-1], child.scores[-1], loopclip.evaluate(child)[-1], score_row):
        assert 27 <= row["images"] <= 30
