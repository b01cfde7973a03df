"""Recipe keys, resolved settings, and the names that a run stores."""

import tarfile
from pathlib import Path
from types import NoneType
from typing import get_args

import pytest

import loopclip
from loopclip.distill.config.recipe import Recipe, ResolvedRecipe
from loopclip.distill.runs.checkpoint import load_run_config, load_tensors
from tests.distill.test_resume import interrupt_at_step

# Release 0.3.0 gives this name, config hash and these checkpoint keys to the run of `paper_run_directory`.
RELEASED_RUN_NAME = "clip-1b2i-rclip-s0-c149a9"
RELEASED_CONFIG_HASH = "66e18d3e"
BLOCK_KEYS = ("norms", "qkv_weight", "qkv_bias", "out_weight", "up_weight", "up_bias", "down_weight", "output_biases")
TOWER_KEYS = ("positions", "norm.weight", "norm.bias", "head", *(f"stack.blocks.0.{key}" for key in BLOCK_KEYS))
VISION_KEYS = ("kernel", "class_token", "pre_norm.weight", "pre_norm.bias", *TOWER_KEYS)
ADAMW_PARAMETER_INDICES = (*range(16), *range(19, 33))  # the three unused loss parameters have no state
RELEASED_CHECKPOINT_KEYS = {
    "student.logit_scale",
    *(f"student.visual.{key}" for key in VISION_KEYS),
    *(f"student.text.{key}" for key in ("words", *TOWER_KEYS)),
    *(f"objective.{key}" for key in ("icl_scale", "siglip_bias", "siglip_scale")),
    *(f"optimiser/0/{index}/{key}" for index in ADAMW_PARAMETER_INDICES for key in ("exp_avg", "exp_avg_sq", "step")),
    "rates/0",
    "term_sums",
}


@pytest.fixture(scope="module")
def paper_run_directory(tmp_path_factory):
    """An interrupted run of the paper's recipe, on a released bank, whose content hash is the same on any machine."""
    directory = tmp_path_factory.mktemp("released-bank")
    with tarfile.open(Path(__file__).parents[1] / "released/workspace_format_2.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith("workspace/banks/clip/")]
        archive.extractall(directory, members, filter="data")
    home = directory / "workspace"
    settings = {"recipe": "paper", "student": "1b2i", "text": "1b2i", "width": 16, "steps": 2, "batch_size": 8}
    with interrupt_at_step(1):
        loopclip.distill(bank="clip", device="cpu", precision="fp32", home=home, **settings)
    (config_path,) = home.glob("runs/*/config.json")
    return config_path.parent


def test_run_name_and_config_hash_match_release(paper_run_directory):
    assert paper_run_directory.name == RELEASED_RUN_NAME
    assert load_run_config(paper_run_directory).setup == RELEASED_CONFIG_HASH


def test_checkpoint_keys_match_release(paper_run_directory):
    tensors, _ = load_tensors(paper_run_directory / "checkpoint.safetensors")
    assert tensors.keys() == RELEASED_CHECKPOINT_KEYS


def test_resolved_recipe_keeps_key_order_and_requires_derived_values():
    fields = ResolvedRecipe.model_fields
    assert list(fields) == list(Recipe.model_fields)  # the order in config.json
    for key in ("steps", "batch_size", "micro_batch", "lr", "compile"):
        assert fields[key].is_required()
        assert NoneType not in get_args(fields[key].annotation)


def test_recipe_key_help_states_default():
    for key, field in Recipe.model_fields.items():
        assert ". Default: " in field.description, key
        assert field.description.endswith("."), key
