"""Writes workspace_format_2.tar.xz, the files of release 0.3.0 that every later one must open. All data is synthetic.

That release, commit baab773, runs it: PYTHONPATH=ITS_CHECKOUT python tests/released/write_format_2.py
"""

import json
import shutil
import tarfile
import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path
from unittest.mock import patch

import open_clip
import torch
from PIL import Image

import loopclip
from loopclip.distill.demo.scenes import save_scenes
from loopclip.distill.demo.steps import save_open_clip
from loopclip.distill.train import record
from loopclip.distill.train.trainer import Trainer
from tests.distill.test_export_families import from_transformers, siglip

CLIP_CONFIG = {
    "embed_dim": 24,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "layers": 12, "width": 32, "head_width": 8},
    "text_cfg": {"context_length": 16, "layers": 2, "width": 16, "heads": 2},
}
RUNS = {
    "default": {"bank": "clip"},
    "both-towers": {"bank": "siglip", "speedup": 2, "text": "auto", "text_speedup": 2},
    "transformers": {"bank": "transformers", "speedup": 2},
    "text": {"bank": "transformers", "recipe": "text", "text_speedup": 2},
}
EXPORTS = {
    "safetensors": ("default", {"towers": "vision"}),
    "open_clip": ("both-towers", {}),
    "transformers": ("transformers", {}),
    "onnx": ("text", {}),
}
COMPUTE = {"device": "cpu", "precision": "fp32"}
BUDGET = {"steps": 6, "batch_size": 8}
# The second text has other tokens under each text cleaning.
TEXTS = ["a red ring", "A large GREEN cross &amp; a ring."]
QUERY_WORDS = (
    ("one", "two", "old", "new", "wet"),
    ("cat", "dog", "car", "boat", "tree", "house"),
    ("at night", "in snow", "on sand", "by a lake", "indoors"),
)


def save_clip_teacher(directory):
    model = open_clip.CLIP(**CLIP_CONFIG)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    embeddings = model.token_embedding.weight.data
    embeddings[:] = embeddings[torch.arange(len(embeddings)) % 97]  # repeated rows compress well
    return f"local-dir:{save_open_clip(directory, model, CLIP_CONFIG)}"


def write_banks(home, teacher_directory):
    save_scenes(home / "scenes", "train", 120)
    save_scenes(home / "scenes", "test", 20)
    (home / "prompts.txt").write_text("a {c}\n")
    (home / "queries.txt").write_text("\n".join(map(" ".join, product(*QUERY_WORDS))))
    options = loopclip.SourceOptions(prompts=home / "prompts.txt")
    teachers = {
        "clip": save_clip_teacher(teacher_directory / "clip"),
        "siglip": siglip(teacher_directory / "siglip"),
        "transformers": from_transformers(teacher_directory / "transformers", "Siglip"),
    }
    for name, teacher in teachers.items():
        loopclip.build_bank(teacher=teacher, data=home / "scenes", name=name, options=options, home=home, **COMPUTE)
    loopclip.add_to_bank(bank="clip", views=2, home=home, **COMPUTE)
    loopclip.add_to_bank(bank="transformers", texts=home / "queries.txt", home=home, **COMPUTE)
    shutil.copytree(teacher_directory / "siglip", home / "siglip-teacher")


def write_interrupted_run(**settings):
    train_step = Trainer.train_step

    def interrupt_at_step_3(trainer, batch):
        if trainer.step == 3:
            raise InterruptedError
        train_step(trainer, batch)

    with (
        patch.object(record, "CHECKPOINT_SECONDS", 0),
        patch.object(Trainer, "train_step", interrupt_at_step_3),
        suppress(InterruptedError),
    ):
        loopclip.distill(**settings)


@torch.no_grad()
def compute_embeddings(name, home):
    model, transform, tokenizer = loopclip.load_student(name, home=home)
    image = model.encode_image(transform(Image.open(home / "scenes/test/00000.png"))[None], True)
    return {"image": image.tolist(), "texts": model.encode_text(tokenizer(TEXTS), True).tolist()}


def write_workspace(home, teacher_directory):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    common = COMPUTE | {"home": home}
    write_banks(home, teacher_directory)
    for name, settings in RUNS.items():
        loopclip.distill(name=name, **settings, **BUDGET, **common)
    for name in ("default", "text"):
        write_interrupted_run(name=f"interrupted-{name}", **RUNS[name], **BUDGET, **common)
    loopclip.adapt_fewshot("default", shots=1, steps=3, lr=0.03, name="fewshot", **common)
    for export_format, (name, settings) in EXPORTS.items():
        loopclip.export(name, out=home / "exports" / export_format, format=export_format, home=home, **settings)
    embeddings = {name: compute_embeddings(name, home) for name in [*RUNS, "fewshot"]}
    (home / "expected.json").write_text(json.dumps(embeddings))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Path(temporary_directory, "workspace")
        write_workspace(workspace, Path(temporary_directory))
        with tarfile.open(Path(__file__).with_name("workspace_format_2.tar.xz"), "w:xz", preset=9) as archive:
            archive.add(workspace, "workspace")
