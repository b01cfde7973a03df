"""Writes workspace.tar.xz, the files of a release that every later one must open. All data is synthetic.

It is run by that release, commit 053c2ba: PYTHONPATH=ITS_CHECKOUT python tests/released/write.py
"""

import json
import shutil
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import open_clip
import torch
import transformers
from distill.scenes import save_crowded_scenes, save_scenes
from distill.trainer import Trainer
from PIL import Image

import loopclip
from distill import run as running
from distill.demo import save_open_clip

VISION = {"image_size": 32, "patch_size": 8, "layers": 4, "width": 32, "head_width": 16}
TEXT = {"context_length": 16, "layers": 2, "width": 16, "heads": 2}
CONFIGS = {
    "plain": {"embed_dim": 24, "quick_gelu": True, "vision_cfg": VISION, "text_cfg": TEXT},
    "unusual": {
        "embed_dim": 24,
        "vision_cfg": VISION | {"pool_type": "avg"},
        "text_cfg": TEXT | {"no_causal_mask": True, "pool_type": "last"},
    },
}
RUNS = {
    "folded": {"bank": "plain", "student": "2b2i"},
    "retrofit": {"bank": "plain", "student": "1+1b2i+1"},
    "primed": {"bank": "plain", "student": "1b3i", "width": 16, "arm": "affinity"},
    "both-towers": {"bank": "plain", "student": "2b2i", "text": "1b2i"},
    "paper": {"bank": "plain", "student": "1b2i", "recipe": "paper", "text": "frozen", "arm": "mse"},
    "borrowed-text": {"bank": "unusual", "student": "1b2i"},
    "image-only": {"bank": "backbone", "student": "1b2i"},
}
EXACT = {"device": "cpu", "precision": "fp32"}
BUDGET = {"steps": 6, "batch_size": 8}
TEXTS = ["a red ring", "a large green cross on white"]


def teachers(folder):
    for name, config in CONFIGS.items():
        model = open_clip.CLIP(**config)
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
        words = model.token_embedding.weight.data
        words[:] = words[torch.arange(len(words)) % 97]  # so that the archive is small
        yield name, f"local-dir:{save_open_clip(folder / name, model, config)}"
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **shape)).save_pretrained(folder / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder / "vit")
    yield "backbone", f"hf:{folder / 'vit'}"


def interrupted(**settings):
    step = Trainer.train_step

    def only_three(trainer, batch):
        if trainer.step == 3:
            raise InterruptedError
        step(trainer, batch)

    with patch.object(running, "CHECKPOINT_SECONDS", 0), patch.object(Trainer, "train_step", only_three):  # noqa: SIM117
        with suppress(InterruptedError):
            loopclip.distill(**settings)


@torch.no_grad()
def embeddings(name, home):
    model, transform, tokenizer = loopclip.load_student(name, home=home)
    image = model.encode_image(transform(Image.open(home / "scenes/test/00000.png"))[None], True)
    return {"image": image.tolist(), "texts": tokenizer and model.encode_text(tokenizer(TEXTS), True).tolist()}


def write(home, scratch):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    shared = EXACT | {"home": home}
    save_scenes(home / "scenes", "train", 120)
    save_scenes(home / "scenes", "test", 20)
    (home / "prompts.txt").write_text("a {c}\n")
    options = loopclip.SourceOptions(prompts=home / "prompts.txt")
    for name, teacher in teachers(scratch):
        loopclip.build_bank(teacher=teacher, data=home / "scenes", name=name, options=options, **shared)
    shutil.copytree(scratch / "plain", home / "plain")
    loopclip.add_to_bank(bank="plain", views=2, **shared)
    for name, settings in RUNS.items():
        loopclip.distill(name=name, **settings, **BUDGET, **shared)
    interrupted(name="stopped-paper", **RUNS["paper"], **BUDGET, **shared)
    interrupted(name="stopped-folded", **RUNS["folded"], **BUDGET, **shared)
    loopclip.distill(**RUNS["paper"], **BUDGET, **shared)  # named by its settings
    loopclip.adapt_fewshot("folded", shots=1, steps=3, lr=0.03, name="fewshot", **shared)
    loopclip.adapt_fewshot("borrowed-text", shots=1, steps=3, lr=0.03, name="fewshot-borrowed", **shared)
    loopclip.adapt_fewshot("teacher", bank="unusual", shots=1, steps=3, lr=0.03, name="fewshot-teacher", **shared)
    loopclip.adapt_unlearn("teacher", bank="plain", seeds=[0], shots=1, steps=2, lr=0.03, name="unlearn", **shared)
    boxes = save_crowded_scenes(scratch / "crowded", 40)
    loopclip.adapt_ground("folded", data=boxes, epochs=1, batch_size=16, width=64, layers=1, name="boxes", **shared)
    loopclip.export("folded", out=home / "exported", home=home)
    next((home / "exported/tokenizer").glob("*.gz")).unlink()  # large, and open_clip reads its own copy
    adaptations = ["fewshot", "fewshot-borrowed", "fewshot-teacher", "unlearn"]
    found = {name: embeddings(name, home) for name in [*RUNS, *adaptations]}
    box = loopclip.locate("boxes", home / "scenes/test/00000.png", "a ring", **shared)
    (home / "expected.json").write_text(json.dumps({"embeddings": found, "box": box}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch, "workspace")
        write(home, Path(scratch))
        with tarfile.open(Path(__file__).with_name("workspace.tar.xz"), "w:xz", preset=9) as archive:
            archive.add(home, "workspace")
