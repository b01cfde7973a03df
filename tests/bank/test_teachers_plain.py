"""Copying a plain CLIP into a bank without open_clip, against the copy that open_clip gives."""

import json
import random

import huggingface_hub
import open_clip
import pytest
import torch
from safetensors.torch import load_file, save_file

from loopclip import UserError
from loopclip.bank.teachers import plain_clip
from loopclip.bank.teachers.deferred import DeferredTeacher
from loopclip.bank.teachers.loading import TEACHER_ALIASES, copy_teacher, load_teacher
from loopclip.bank.teachers.open_clip_teacher import _infer_preprocess_config, get_open_clip_config

WEIGHTS_FILENAME = "open_clip_model.safetensors"


def save_random_clip(directory, seed, **vision_changes):
    """Save an untrained CLIP whose sizes, activation, preprocessing and dtype depend on `seed`."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    vision = {"image_size": rng.choice([16, 20]), "patch_size": 8, "layers": rng.randint(1, 3), "width": 16}
    model_config = {
        "embed_dim": rng.choice([8, 12]),
        "quick_gelu": seed % 2 == 1,
        "vision_cfg": vision | {"head_width": rng.choice([4, 8])} | vision_changes,
        "text_cfg": {"context_length": rng.randint(8, 20), "layers": 2, "width": 8, "heads": rng.choice([1, 2])},
    }
    preprocess_config = [{}, {"resize_mode": "squash", "mean": [0.5] * 3}, {"interpolation": "bilinear", "size": 7}]
    config = {"model_cfg": model_config, "preprocess_cfg": preprocess_config[seed % 3]}
    directory.mkdir()
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    model = open_clip.CLIP(**model_config).to(torch.float16 if seed == 2 else torch.float32)
    save_file(model.state_dict(), directory / WEIGHTS_FILENAME)
    return str(directory)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("seed", range(4))
def test_plain_copy_equals_library_copy(seed, tmp_path):
    spec = save_random_clip(tmp_path / "model", seed)
    teacher, info = copy_teacher(spec, None, tmp_path / "actual", "name")
    assert isinstance(teacher, DeferredTeacher)
    assert info == load_teacher(spec).save(tmp_path / "expected", "name")
    assert read_files(tmp_path / "actual/teacher") == read_files(tmp_path / "expected")


def test_other_config_keys_are_left_to_library(tmp_path):
    spec = save_random_clip(tmp_path / "model", 0, pool_type="avg")  # its tensors are those of a plain CLIP
    _, info = copy_teacher(spec, None, tmp_path / "bank", "name")
    assert info.towers.vision.pooling == "mean"


def test_incomplete_weights_are_refused(tmp_path):
    spec = save_random_clip(tmp_path / "model", 0)
    state_dict = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model" / WEIGHTS_FILENAME).items()}
    del state_dict["visual.proj"]
    save_file(state_dict, tmp_path / "model" / WEIGHTS_FILENAME)
    with pytest.raises(UserError, match=r"did not load.*visual\.proj"):
        copy_teacher(spec, None, tmp_path / "bank", "name")


def test_build_is_not_committed_if_library_disagrees(build, tmp_path, monkeypatch):
    monkeypatch.setattr(plain_clip, "LAYER_NORM_EPS", 1.1e-5)  # too close for the cosine check to notice
    with pytest.raises(UserError, match="does not compute what the installed model library does"):
        build(home=tmp_path, name="new", limit=4, evals={})
    assert not json.loads((tmp_path / "banks/new/manifest.json").read_bytes())["revisions"]
    assert list((tmp_path / "banks/new/unfinished").glob("*/*.json"))  # the extraction preceded the library


@pytest.mark.parametrize("alias", plain_clip.PUBLISHED_MODELS)
def test_published_models_match_open_clip_registry(alias, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, filename, **_: repository)
    architecture, tag = TEACHER_ALIASES[alias].split("/")
    config, repository = plain_clip._locate_published_model(alias)
    assert f"{repository}/" == open_clip.get_pretrained_cfg(architecture, tag)["hf_hub"]
    assert plain_clip._complete_config(config) == {
        "model_cfg": get_open_clip_config(architecture, tag),
        "preprocess_cfg": _infer_preprocess_config(architecture, tag) | {"size": [224, 224]},
    }
