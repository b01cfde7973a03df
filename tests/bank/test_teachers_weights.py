"""Custom weights: a trainer's checkpoint that is given with --weights or is in a model's directory."""

import json
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from loopclip import UserError
from loopclip.bank.store.reader import open_bank
from loopclip.bank.teachers.loading import load_bank_teacher, load_teacher
from loopclip.cli import app

ARCHITECTURE = "Tiny-quickgelu"
WEIGHTS_FILENAME = "open_clip_model.safetensors"


def get_model_directory(teacher):
    return Path(teacher.removeprefix("local-dir:"))


@pytest.fixture
def architecture(teacher, monkeypatch):
    """Register the tiny teacher's config as a built-in open_clip architecture."""
    config = json.loads((get_model_directory(teacher) / "open_clip_config.json").read_text())["model_cfg"]
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, ARCHITECTURE, config)
    return ARCHITECTURE


@pytest.fixture(scope="module")
def finetuned_weights(make_teacher):
    return load_file(get_model_directory(make_teacher(seed=1)) / WEIGHTS_FILENAME)


def save_checkpoint(path, state, rename=lambda name: name):
    """Save `state` as open_clip's trainer does, whose scheduler leaves NumPy scalars in the optimizer's state."""
    optimizer = {"state": {}, "param_groups": [{"lr": np.float64(1e-5), "eps": np.float32(1e-6)}]}
    state = {rename(name): tensor for name, tensor in state.items()}
    torch.save({"epoch": 10, "name": "run", "state_dict": state, "optimizer": optimizer}, path)
    return path


def assert_weights_equal(teacher, state):
    torch.testing.assert_close(dict(teacher.model.state_dict()), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name,
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.{name}",
        lambda name: f"_orig_mod.module.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("resblocks.0.", "resblocks.0._orig_mod."),
    ],
)
def test_load_teacher_strips_wrapper_prefixes(architecture, finetuned_weights, tmp_path, rename):
    assert_weights_equal(
        load_teacher(architecture, save_checkpoint(tmp_path / "epoch_10.pt", finetuned_weights, rename)),
        finetuned_weights,
    )


def test_bank_uses_and_copies_checkpoint_weights(
    architecture, finetuned_weights, make_teacher, build, scenes, tmp_path
):
    path = save_checkpoint(tmp_path / "epoch_10.pt", finetuned_weights, "module.{}".format)
    command = ["bank", "build", "--teacher", architecture, "--weights", path, "--data", scenes / "test.csv"]
    result = CliRunner().invoke(app, [*map(str, command), "--precision", "fp32", "--home", str(tmp_path)])
    assert result.exit_code == 0, result.output
    path.unlink()
    bank = open_bank(None, tmp_path)
    rows = np.arange(40)
    assert bank.teacher.name == f"{architecture}+epoch_10"
    assert_weights_equal(load_bank_teacher(bank), finetuned_weights)
    reference_bank = build(tmp_path, teacher=make_teacher(seed=1), data=scenes / "test.csv")
    np.testing.assert_allclose(
        bank.read_features("pooled", rows), reference_bank.read_features("pooled", rows), atol=1e-3
    )


def test_changed_weights_at_same_path_build_new_bank(teacher, finetuned_weights, build, tmp_path):
    path = save_checkpoint(tmp_path / "epoch_latest.pt", finetuned_weights)
    first_bank = build(tmp_path, weights=path, limit=8)
    save_checkpoint(path, load_file(get_model_directory(teacher) / WEIGHTS_FILENAME))
    assert build(tmp_path, weights=path, limit=8).teacher.weights_sha256 != first_bank.teacher.weights_sha256


class CreatesFileWhenUnpickled:
    """A pickle payload whose execution is visible as the file `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["epoch_10.pt", "open_clip_pytorch_model.bin"])
def test_load_teacher_runs_no_pickled_code(teacher, finetuned_weights, tmp_path, name):
    model_directory = tmp_path / "model"
    shutil.copytree(get_model_directory(teacher), model_directory, ignore=shutil.ignore_patterns(WEIGHTS_FILENAME))
    torch.save(
        {"state_dict": finetuned_weights, "extra": CreatesFileWhenUnpickled(tmp_path / "ran")}, model_directory / name
    )
    with pytest.raises(UserError, match="runs no code"):
        load_teacher(teacher, model_directory / name)
    with pytest.raises(UserError):
        load_teacher(str(model_directory))
    assert not (tmp_path / "ran").exists()


def test_load_teacher_rejects_ambiguous_weights_files(teacher, finetuned_weights, tmp_path):
    model_directory = shutil.copytree(get_model_directory(teacher), tmp_path / "model")
    for name in ("epoch_1.pt", "epoch_10.pt"):
        save_checkpoint(model_directory / name, finetuned_weights)
    with pytest.raises(UserError, match=rf"epoch_1\.pt, epoch_10\.pt, {WEIGHTS_FILENAME}\. Say which with --weights"):
        load_teacher(f"local-dir:{model_directory}")
    assert_weights_equal(
        load_teacher(f"local-dir:{model_directory}", model_directory / "epoch_10.pt"), finetuned_weights
    )

    for name in ("epoch_1.pt", WEIGHTS_FILENAME):
        (model_directory / name).unlink()
    torch.save({}, model_directory / "optimizer.pt")
    assert_weights_equal(load_teacher(f"local-dir:{model_directory}"), finetuned_weights)


def test_load_teacher_accepts_one_model_in_two_standard_formats(teacher, tmp_path):
    model_directory = shutil.copytree(get_model_directory(teacher), tmp_path / "model")
    state = load_file(model_directory / WEIGHTS_FILENAME)
    torch.save(state, model_directory / "open_clip_pytorch_model.bin")
    assert_weights_equal(load_teacher(str(model_directory)), state)


@pytest.mark.parametrize("name", ["epoch_10.pt", "tuned.safetensors"])
@pytest.mark.parametrize("size_fraction", [0, 0.5])
def test_load_teacher_names_truncated_weights_file(architecture, finetuned_weights, tmp_path, name, size_fraction):
    path = tmp_path / name
    (torch.save if path.suffix == ".pt" else save_file)(finetuned_weights, path)
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=f"{name} cannot be read as weights"):
        load_teacher(architecture, path)


def test_load_teacher_errors_give_cause_and_fix(architecture, finetuned_weights, tmp_path):
    incomplete_weights = {name: tensor for name, tensor in finetuned_weights.items() if name != "visual.proj"}
    path = save_checkpoint(tmp_path / "epoch_10.pt", incomplete_weights)
    torch.save([finetuned_weights["visual.proj"]], tmp_path / "list.pt")
    for teacher, weights, message in [
        (architecture, path, r"not of this architecture.* visual\.proj"),
        (architecture, tmp_path / "list.pt", "holds no named tensors"),
        (architecture, tmp_path, "is not a file"),
        (architecture, None, "names no weights. Add --weights FILE"),
        ("ViT-L-14", path, "use different preprocessing"),
        ("timm:resnet18", path, "takes open_clip's checkpoints"),
    ]:
        with pytest.raises(UserError, match=message):
            load_teacher(teacher, weights)
