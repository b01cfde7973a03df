"""Which modules a command imports, observed in a child process."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import open_clip
import torch

from loopclip.bank.teachers.tokenizer import load_clip_tokenizer
from loopclip.runtime.workspace import Workspace

ROOT = Path(__file__).parents[1]
SLOW_MODULES = {"open_clip", "timm", "transformers", "torchvision", "torch._dynamo", "sympy", "matplotlib"}
TOKENIZER_MODULE = "loopclip.bank.teachers.open_clip_tokenizers"
PROGRAM = """
import json, sys
from loopclip.cli import app

modules = []
for arguments in json.loads(sys.argv[1]):
    app(arguments, standalone_mode=False)
    modules.append(list(sys.modules))
print(json.dumps(modules))
"""


def list_modules_after_commands(home, *commands):
    """Run `commands` in turn in one new process, and return the set of imported modules after each."""
    arguments = [[*map(str, command), "--home", str(home)] for command in commands]
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, json.dumps(arguments)], cwd=ROOT, text=True)
    return [set(modules) for modules in json.loads(output.splitlines()[-1])]


def test_runs_import_no_model_library(bank, tmp_path):
    texts_path = tmp_path / "texts.txt"
    texts_path.write_text("a red ring\na blue cross\n")
    distill = ("distill", "--bank", bank.root, "--steps", 1)
    distill_modules, *_, all_modules = list_modules_after_commands(
        tmp_path,
        (*distill, "--name", "images"),
        ("eval", "images", "--bank", bank.root),
        ("embed", "images", "--texts", texts_path, "--out", tmp_path / "texts.parquet"),
        (*distill, "--name", "texts", "--text", "1b2i", "--queries", texts_path),
    )
    assert "torch" in distill_modules
    assert TOKENIZER_MODULE in all_modules
    assert not all_modules & SLOW_MODULES


def test_remove_imports_no_torch(train, bank_copy, tmp_path):
    first_run = train(bank=bank_copy, steps=1, name="first")
    train(bank=bank_copy, steps=1, name="second")
    Workspace(tmp_path).teachers_directory.mkdir()  # so that each removal reads the other runs' provenance
    modules = list_modules_after_commands(tmp_path, ("remove", "first"), ("remove", bank_copy, "--force"))[-1]
    assert not first_run.folder.exists() and not bank_copy.exists()
    assert "torch" not in modules


def test_clip_tokenizer_matches_open_clip_after_pickling():
    texts = ["", "Two RED rings!", "caf\u00c3\u00a9 &amp; <end_of_text> 42", "many words " * 40]
    tokenizer = pickle.loads(pickle.dumps(load_clip_tokenizer({"context_length": 16})))
    assert torch.equal(tokenizer(texts), open_clip.SimpleTokenizer(context_length=16)(texts))
