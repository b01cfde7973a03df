"""`demo`: both stages on synthetic scenes of colored shapes, with a tiny open_clip teacher trained locally.

The tests and benchmarks use the same scenes.
"""

import csv
import json
import math
import random
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import open_clip
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file

from loopclip.bank.sources import SourceOptions
from loopclip.bank.store.reader import format_class_prompts
from loopclip.bank.teachers.base import OPEN_CLIP_CONFIG
from loopclip.bank.teachers.open_clip_teacher import OpenClipTeacher
from loopclip.bank.transforms import preprocess_crops
from loopclip.bank.write.build import build_bank
from loopclip.distill.pipeline.commands import distill
from loopclip.evals.metrics import compute_contrastive_loss
from loopclip.ledgers.query import ledger_sql
from loopclip.models.config import CLIP_PREPROCESS
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.device import create_device_context
from loopclip.runtime.seeding import derive_seed
from loopclip.runtime.sql import Row, quote_literal
from loopclip.runtime.workspace import PathLike, Workspace, acquire_write_lock

IMAGE_SIZE = 32
SUPERSAMPLING = 3
COLORS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (50, 90, 230),
    "yellow": (230, 210, 40),
    "purple": (160, 60, 200),
}
BACKGROUNDS = {"black": (20, 20, 20), "grey": (120, 120, 120), "white": (235, 235, 235)}
RADIUS_RANGES = {"small": (7, 9), "large": (12, 14)}
SHAPES = ("ring", "square", "triangle", "cross")
PROMPTS = ("a {c}", "a drawing of a {c}")

TEACHER_CONFIG: dict[str, Any] = {
    "embed_dim": 64,
    "vision_cfg": {"image_size": IMAGE_SIZE, "patch_size": 8, "layers": 4, "width": 64, "head_width": 32},
    "text_cfg": {"context_length": 10, "layers": 1, "width": 64, "heads": 2},
}
TEACHER_SCENE_COUNT = 6000
TEACHER_STEPS = 600
TEACHER_WARMUP_STEPS = 30
TEACHER_BATCH_SIZE = 64
TEACHER_LR = 2e-3
TRAIN_SCENE_COUNT = 2000
TEST_SCENE_COUNT = 500
STUDENT_STEPS = 300
SCORES_QUERY = """\
SELECT arm, student, vision_params, zero_shot, teacher_zero_shot, constant_zero_shot, i2t_r1, index_overlap
FROM final WHERE bank = {bank} AND dataset = 'scenes-test' ORDER BY arm"""
CLOSING_MESSAGE = """
These scenes are synthetic, so the scores show that loopclip works and say nothing about photographs.
For your own images, in a directory or a caption table:

    loopclip bank build --teacher siglip --data PHOTOS
    loopclip distill
    loopclip ledger sql "SELECT arm, seed, dataset, kept, index_overlap, zero_shot FROM final\""""


def demo(*, device: str = "auto", precision: str = "auto", home: PathLike | None = None) -> list[Row]:
    """Draw scenes, train a teacher, build a bank and distill two students in the workspace `home`.

    The students differ in their loss preset. Returns their scores on the test scenes.
    """
    create_device_context(device, precision)  # validates both before any slow step
    demo_directory = Workspace(home).directory / "demo"
    scenes_directory = demo_directory / "scenes"
    teacher_directory = demo_directory / "synthetic-teacher"
    prompts_path = demo_directory / "prompts.txt"
    with acquire_write_lock(demo_directory):
        log_info("1. Drawing synthetic scenes and training a tiny open_clip teacher on others like them.")
        if not teacher_directory.exists():
            save_scenes(scenes_directory, "train", TRAIN_SCENE_COUNT)
            save_scenes(scenes_directory, "test", TEST_SCENE_COUNT)
            prompts_path.write_text("\n".join(PROMPTS), encoding="utf-8")
            temporary_directory = train_teacher(demo_directory / "draft", TEACHER_STEPS, TEACHER_SCENE_COUNT)
            shutil.move(temporary_directory, teacher_directory)
    shared_options: dict[str, Any] = {"device": device, "devices": 1, "precision": precision, "home": home}
    log_info("\n2. Building a bank of its features.")
    bank = build_bank(
        teacher=f"local-dir:{teacher_directory}",
        data=scenes_directory,
        options=SourceOptions(prompts=prompts_path),
        **shared_options,
    )
    assert bank is not None
    for stage_number, loss_preset in enumerate(("infonce", "mse"), 3):
        log_info(f"\n{stage_number}. Distilling one block, looped four times, with the {loss_preset} arm.")
        distill(bank=bank.root, student="1b4i", arm=loss_preset, steps=STUDENT_STEPS, **shared_options)
    query = SCORES_QUERY.format(bank=quote_literal(bank.name))
    log_info(f'\n5. Scores on held-out scenes:\n\nloopclip ledger sql "{query}"\n')
    return ledger_sql(query, home=home)


def train_teacher(output_directory: Path, step_count: int, scene_count: int) -> Path:
    """Train open_clip's CLIP on `scene_count` scenes, on the CPU, and save it in `output_directory`."""
    scenes = draw_scenes(scene_count, "teacher")
    pixels = torch.from_numpy(np.stack([np.asarray(scene.image) for scene in scenes]))
    images = preprocess_crops(pixels, None, CLIP_PREPROCESS)
    # Each scene has its full caption, and the class prompts that zero-shot classification will use.
    texts = [[scene.caption, *format_class_prompts(scene.label, PROMPTS)] for scene in scenes]
    unique_texts, inverse_indices = np.unique(texts, return_inverse=True)
    tokens = open_clip.tokenize(unique_texts.tolist(), TEACHER_CONFIG["text_cfg"]["context_length"])
    scene_text_ids = torch.from_numpy(inverse_indices.reshape(scene_count, -1))

    def get_lr_factor(step: int) -> float:
        return min((step + 1) / TEACHER_WARMUP_STEPS, 1) * (1 - step / step_count)

    with torch.random.fork_rng(devices=[]), Progress("teacher", step_count, "steps") as progress:
        torch.default_generator.manual_seed(derive_seed(0, "demo teacher"))
        model = open_clip.CLIP(**TEACHER_CONFIG)
        optimizer = torch.optim.AdamW(model.parameters(), TEACHER_LR, betas=(0.9, 0.98), weight_decay=0, fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, get_lr_factor)
        for step in range(step_count):
            scene_indices = torch.randint(scene_count, (TEACHER_BATCH_SIZE,))
            text_column = 0 if step % 2 else 1 + step // 2 % len(PROMPTS)  # captions alternate with prompts
            text_ids = scene_text_ids[scene_indices, text_column]
            image_features, text_features, logit_scale = model(images[scene_indices], tokens[text_ids])
            logits = logit_scale * image_features @ text_features.T
            compute_contrastive_loss(logits, text_ids[:, None] == text_ids).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            progress.advance()
    return save_open_clip(output_directory, model, TEACHER_CONFIG)


def save_open_clip(output_directory: Path, model: torch.nn.Module, config: dict[str, Any], **preprocess: Any) -> Path:
    """Save `model` with its `config` and `preprocess` settings as an open_clip `local-dir:`, and return that path."""
    output_directory.mkdir(parents=True, exist_ok=True)
    config_json = json.dumps({"model_cfg": config, "preprocess_cfg": preprocess})
    (output_directory / OPEN_CLIP_CONFIG).write_text(config_json, encoding="utf-8")
    state_dict = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(state_dict, output_directory / OpenClipTeacher.weights_filename)
    return output_directory


class Scene(NamedTuple):
    image: Image.Image
    label: str
    caption: str


def draw_scenes(scene_count: int, purpose: str) -> list[Scene]:
    """Draw `scene_count` scenes of one shape each. The seed is derived from `purpose`."""
    rng = random.Random(derive_seed(0, "scenes", purpose))
    return [_draw_scene(rng) for _ in range(scene_count)]


def save_scenes(output_directory: Path, split: str, scene_count: int) -> Path:
    """Write `scene_count` images and the table `split`.csv to `output_directory`. Returns the table's path."""
    (output_directory / split).mkdir(parents=True, exist_ok=True)
    table_path = output_directory / f"{split}.csv"
    with table_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(("image", "label", "caption"))
        for index, scene in enumerate(draw_scenes(scene_count, split)):
            relative_path = f"{split}/{index:05}.png"
            scene.image.save(output_directory / relative_path)
            writer.writerow((relative_path, scene.label, scene.caption))
    return table_path


def save_crowded_scenes(output_directory: Path, scene_count: int) -> Path:
    """Write grounding data to `output_directory`: `scene_count` images of three shapes in different colors.

    Returns the path of boxes.csv, which has a phrase and a box for each shape.
    """
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    table_path = output_directory / "boxes.csv"
    rng = random.Random(derive_seed(0, "crowded scenes"))
    with table_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(("image", "phrase", "x0", "y0", "x1", "y1"))
        for index in range(scene_count):
            relative_path = f"images/{index:05}.png"
            image = Image.new("RGB", (2 * IMAGE_SIZE * SUPERSAMPLING,) * 2, rng.choice(list(BACKGROUNDS.values())))
            for color, quadrant in zip(rng.sample(list(COLORS), 3), rng.sample(range(4), 3), strict=True):
                shape = rng.choice(SHAPES)
                radius = rng.uniform(RADIUS_RANGES["small"][0], RADIUS_RANGES["large"][1])
                x, y = (IMAGE_SIZE * half + rng.uniform(radius, IMAGE_SIZE - radius) for half in divmod(quadrant, 2))
                _draw_shape(image, shape, COLORS[color], x, y, radius, rng)
                box = [round(edge, 1) for edge in (x - radius, y - radius, x + radius, y + radius)]
                writer.writerow((relative_path, f"the {color} {shape}", *box))
            image.reduce(SUPERSAMPLING).save(output_directory / relative_path)
    return table_path


def _draw_scene(rng: random.Random) -> Scene:
    color = rng.choice(list(COLORS))
    background = rng.choice(list(BACKGROUNDS))
    size = rng.choice(list(RADIUS_RANGES))
    shape = rng.choice(SHAPES)
    shape_rgb = _jitter_color(COLORS[color], rng)
    background_rgb = _jitter_color(BACKGROUNDS[background], rng)
    radius = rng.uniform(*RADIUS_RANGES[size])
    x = IMAGE_SIZE / 2 + rng.uniform(-3, 3)
    y = IMAGE_SIZE / 2 + rng.uniform(-3, 3)
    image = Image.new("RGB", (IMAGE_SIZE * SUPERSAMPLING,) * 2, background_rgb)
    _draw_shape(image, shape, shape_rgb, x, y, radius, rng)
    return Scene(image.reduce(SUPERSAMPLING), f"{color} {shape}", f"a {size} {color} {shape} on {background}")


def _jitter_color(rgb: tuple[int, ...], rng: random.Random) -> tuple[int, ...]:
    return tuple(channel + rng.randint(-20, 20) for channel in rgb)


def _draw_shape(
    image: Image.Image, shape: str, rgb: tuple[int, ...], x: float, y: float, radius: float, rng: random.Random
) -> None:
    """Draw `shape` on the supersampled `image`. `x`, `y` and `radius` are in pixels of the final image."""
    draw = ImageDraw.Draw(image)
    x *= SUPERSAMPLING
    y *= SUPERSAMPLING
    radius *= SUPERSAMPLING
    if shape == "ring":
        draw.circle((x, y), radius, outline=rgb, width=math.ceil(radius / 3))
    elif shape == "cross":
        for half_width, half_height in ((radius, radius / 4), (radius / 4, radius)):
            draw.rectangle((x - half_width, y - half_height, x + half_width, y + half_height), rgb)
    else:
        draw.regular_polygon((x, y, radius * 1.1), 4 if shape == "square" else 3, rng.uniform(-10, 10), rgb)
