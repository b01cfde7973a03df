"""Grounding: annotation readers, geometry, baselines, the head on frozen features, and HiVG."""

import json
import os
import pickle
import random
import tarfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torchvision.ops import box_convert, box_iou

import loopclip
from loopclip import UserError
from loopclip.bank.sources import SourceOptions
from loopclip.distill.config.architecture import CLIP_TEXT, CLIP_VISION
from loopclip.distill.demo import save_crowded_scenes
from loopclip.distill.student import Student, StudentConfig
from loopclip.evals.adapt.grounding.annotations import Phrase, read_phrases
from loopclip.evals.adapt.grounding.data import make_batch
from loopclip.evals.adapt.grounding.metrics import compute_box_accuracy, compute_paired_iou, score_with_baselines
from loopclip.evals.adapt.grounding.model import (
    Backbone,
    Grounder,
    GrounderConfig,
    GrounderOutput,
    compute_hivg_loss,
)
from loopclip.evals.adapt.grounding.trainer import GroundingTrainer, count_adapted_blocks
from loopclip.models.config import CLIP_PREPROCESS, LoopSchedule

FILENAME_TO_SPLIT = {"1.jpg": "train", "2.jpg": "val", "3.jpg": "test"}
BOX_XYXY = (10, 20, 40, 60)
BOX_XYWH = (10, 20, 30, 40)


def write_refer(directory):
    references = [
        {"image_id": image_id, "ann_id": 9, "split": split, "sentences": [{"sent": "a dog"}]}
        for image_id, split in enumerate(FILENAME_TO_SPLIT.values())
    ]
    (directory / "refs(unc).p").write_bytes(pickle.dumps(references, 0))
    images = [{"id": image_id, "file_name": filename} for image_id, filename in enumerate(FILENAME_TO_SPLIT)]
    instances = {"images": images, "annotations": [{"id": 9, "bbox": BOX_XYWH}]}
    (directory / "instances.json").write_text(json.dumps(instances))
    return directory


def write_transvg(dataset, fields, directory):
    for filename, split in FILENAME_TO_SPLIT.items():
        torch.save([(filename, *fields)], directory / f"{dataset}_{split}.pth")
    return directory


def write_flickr_entities(directory):
    edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>5</name><bndbox>{edges.format(*box)}</bndbox></object>"
        for box in ((11, 21, 20, 30), (30, 40, 40, 60))
    )
    members = {
        "Annotations/{}.xml": f"<a><size><width>50</width><height>70</height></size>{objects}</a>",
        "Sentences/{}.txt": "[/EN#5/animals a dog] in [/EN#6/scene snow]",
    }
    archive_path = directory / "entities.tar.gz"
    with tarfile.open(archive_path, "w:gz") as archive:
        for filename, split in FILENAME_TO_SPLIT.items():
            image_id = filename.removesuffix(".jpg")
            (directory / f"{split}.txt").write_text(image_id)
            for name, text in members.items():
                (directory / "member").write_text(text)
                archive.add(directory / "member", name.format(image_id))
    return archive_path


def write_table(box_header, box_cells, directory):
    rows = [f"{filename};a dog;{box_cells};{split}\n" for filename, split in FILENAME_TO_SPLIT.items()]
    (directory / "t.csv").write_text(f"Image;Phrase;{box_header};Split\n" + "".join(rows))
    return directory


ANNOTATION_WRITERS = {
    "refer": write_refer,
    "flickr-entities": write_flickr_entities,
    "table-xyxy": partial(write_table, "X0;Y0;X1;Y1", "10;20;40;60"),
    "table-xywh": partial(write_table, "x;y;w;h", "10;20;30;40"),
    "table-box-column": partial(write_table, "bbox", "[10, 20, 30, 40]"),
    "transvg-unc": partial(write_transvg, "unc", ("", list(BOX_XYWH), "a dog", [])),
    "transvg-flickr": partial(write_transvg, "flickr", (np.array(BOX_XYXY), "a dog")),
}


@pytest.mark.parametrize("annotation_format", ANNOTATION_WRITERS)
def test_read_phrases_gives_same_result_for_every_format(tmp_path, annotation_format):
    for filename in FILENAME_TO_SPLIT:
        (tmp_path / filename).write_text("")
    data_path = ANNOTATION_WRITERS[annotation_format](tmp_path)
    splits = read_phrases(str(data_path), SourceOptions(), "xywh")
    actual = {split: [phrase[:3] for phrase in phrases] for split, phrases in splits.items()}
    expected = {split: [(tmp_path / filename, "a dog", BOX_XYXY)] for filename, split in FILENAME_TO_SPLIT.items()}
    assert actual == expected


@pytest.mark.parametrize("filename", ["refs(unc).p", "unc_train.pth"])
def test_read_phrases_rejects_pickle_with_code(tmp_path, filename):
    marker_path = tmp_path / "executed"

    class CreatesMarker:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    save = torch.save if filename.endswith("pth") else pickle.dump
    with (tmp_path / filename).open("wb") as file:
        save([CreatesMarker()], file)
    with pytest.raises(UserError, match="plain data"):
        read_phrases(str(tmp_path), SourceOptions(), None)
    assert not marker_path.exists()


def test_read_phrases_requires_box_format_for_single_box_column(tmp_path):
    write_table("box", "1 2 3 4", tmp_path)
    with pytest.raises(UserError, match="--box-format"):
        read_phrases(str(tmp_path), SourceOptions(), None)


@pytest.mark.parametrize("seed", [None, *range(8)])
def test_make_batch_transforms_box_with_image(tmp_path, seed):
    image = Image.new("RGB", (300, 200))
    ImageDraw.Draw(image).rectangle((60, 50, 209, 149), "white")
    image.save(tmp_path / "a.png")
    embedder = SimpleNamespace(preprocess=CLIP_PREPROCESS, tokenizer=open_clip.tokenize)
    rng = None if seed is None else random.Random(seed)
    batch = make_batch(embedder, [Phrase(tmp_path / "a.png", "it", (60, 50, 210, 150))], 14, lambda tokens: tokens, rng)
    red_channel = batch.images[0, 0]
    ys, xs = (red_channel > (red_channel.max() + red_channel.min()) / 2).nonzero().T.numpy()
    assert (batch.corners[0] * 224).tolist() == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=1.5)
    assert not batch.patch_padding_mask[0, ys // 16, xs // 16].any()
    if rng is None:
        assert batch.patch_padding_mask[0].all(1).nonzero().flatten().tolist() == [0, 1, 12, 13]


def test_mask_logits_equal_transposed_convolutions():
    torch.manual_seed(0)
    kernels = torch.randn(3, 6, 6, 2, 2)
    patches = torch.randn(2, 3, 3, 6)
    phrases = torch.randn(2, 6)
    feature_maps = patches.permute(0, 3, 1, 2)
    for kernel in kernels:
        feature_maps = F.conv_transpose2d(feature_maps, kernel, stride=2)
    actual = Grounder.compute_mask_logits(SimpleNamespace(upsampling=kernels), patches, phrases)
    torch.testing.assert_close(actual, torch.einsum("bwyx,bw->byx", feature_maps, phrases), atol=1e-4, rtol=1e-4)


def test_hivg_loss_matches_closed_form():
    corners = torch.tensor([[0, 0, 0.5, 0.5]])
    output = GrounderOutput(torch.full((1, 4), 0.5), torch.zeros(1, 1), torch.zeros(1, 2, 2), torch.zeros(1, 4, 4))
    # Every probability is 0.5, and a quarter of the cells are in the box.
    focal_loss = 0.25 * np.log(2) * (0.25 * 0.25 + 0.75 * 0.75)
    mask_losses = [
        20 * focal_loss + 2 * (1 - (cell_count / 4 + 1) / (cell_count * 3 / 4 + 1)) for cell_count in (4, 64)
    ]
    giou = 1 / 7 - 2 / 9
    expected = 2 * 0.5 + 2 * (1 - giou) + sum(mask_losses)
    actual = compute_hivg_loss(output, corners, torch.ones(1, 1, dtype=torch.bool), 8)
    assert actual.item() == pytest.approx(expected, rel=1e-4)


def test_box_accuracy_includes_iou_threshold():
    predicted_corners = torch.tensor([[0, 0, 0.5, 0.25], [0, 0, 0.5, 0.24]])
    assert compute_box_accuracy(predicted_corners, torch.tensor([[0, 0, 0.5, 0.5]] * 2)) == 0.5


def test_paired_iou_matches_torchvision():
    sizes = torch.rand(2, 50, 4, generator=torch.Generator().manual_seed(0))
    first, second = box_convert(sizes, "xywh", "xyxy")
    torch.testing.assert_close(compute_paired_iou(first[:, None], second), box_iou(first, second))


def test_baselines_match_model_that_ignores_phrase():
    text_to_box = {"left": (0, 0, 5, 10), "right": (5, 0, 10, 10)}
    phrases = [Phrase("a.png", text, text_to_box[text], (10, 10)) for text in ["left"] * 150 + ["right"] * 50]

    def score(predict_box):
        def predict_corners(batch):
            return torch.tensor([predict_box(phrase.text) for phrase in batch]) / 10

        return score_with_baselines(predict_corners, phrases, phrases[100:] + phrases[150:], seed=0)

    # The constant box comes from the training phrases, where "right" is the majority.
    ignoring_scores = score(lambda text: text_to_box["left"])
    assert ignoring_scores == {"box_accuracy": 0.75, "shuffled_phrases": 0.75, "constant_box": 0.25}
    oracle_scores = score(text_to_box.get)
    assert oracle_scores["box_accuracy"] == 1
    assert oracle_scores["shuffled_phrases"] == pytest.approx(0.75**2 + 0.25**2, abs=0.07)


def test_adapt_ground_beats_constant_box_and_shuffled_phrases(varied_teacher, tmp_path):
    data = save_crowded_scenes(tmp_path / "crowded", 400)
    options = {"precision": "fp32", "home": tmp_path}
    result = loopclip.adapt_ground(varied_teacher, data=data, epochs=12, batch_size=48, **options)
    scores = {row["metric"]: row["score_after"] for row in result}
    # A model that ignores the phrase scores the same with shuffled phrases.
    assert scores["box_accuracy"] > scores["shuffled_phrases"] + 0.2
    assert scores["box_accuracy"] > scores["constant_box"] + 0.2

    # The saved head finds the shapes of test images, in pixels.
    phrases = read_phrases(str(data), SourceOptions(), None)["test"][:9]
    boxes = [list(loopclip.locate(result, phrase.image_path, phrase.text, **options).values()) for phrase in phrases]
    ious = box_iou(torch.tensor(boxes), torch.tensor([phrase.box for phrase in phrases])).diagonal()
    assert (ious > 0.3).sum() >= 6


def test_adapt_ground_rejects_hivg_option_for_head(tmp_path):
    with pytest.raises(UserError, match="--text-layers applies only to --method hivg"):
        loopclip.adapt_ground("teacher", data=tmp_path, method="head", text_layers="all")


def test_adapted_block_counts_match_published_phases():
    expected = {1: [0, 1], 2: [0, 1, 2], 3: [0, 1, 2, 3], 6: [0, 2, 4, 6], 12: [0, 5, 8, 12]}
    assert {block_count: count_adapted_blocks(block_count) for block_count in expected} == expected


def test_hivg_saves_model_that_locate_loads(train, tmp_path):
    run = train()
    data = save_crowded_scenes(tmp_path / "crowded", 60)
    options = {"precision": "fp32", "bank": run.bank, "home": tmp_path}
    result = loopclip.adapt_ground(
        run.name, data=data, epochs=3, batch_size=16, micro_batch=8, width=64, layers=1, name="g", **options
    )
    assert [row["metric"] for row in result] == ["box_accuracy", "shuffled_phrases", "constant_box"]
    image_path = next((tmp_path / "crowded").rglob("*.png"))
    output_path = tmp_path / "box.png"
    boxes = {
        text: loopclip.locate(result, image_path, text, out=output_path, **options)
        for text in ("a ring", "A ring", "blue")
    }
    assert boxes["a ring"] == boxes["A ring"] != boxes["blue"]
    assert Image.open(output_path).size == Image.open(image_path).size


def test_interrupted_hivg_blocks_removal_of_base_and_resumes(train, tmp_path, monkeypatch, capsys):
    train(name="base")
    data = save_crowded_scenes(tmp_path / "crowded", 30)
    options = {"method": "hivg", "epochs": 1, "batch_size": 8, "width": 64, "layers": 1, "home": tmp_path}
    run_phase = GroundingTrainer.run_phase

    def interrupt_after_first_phase(trainer, phase):
        if phase:
            raise KeyboardInterrupt
        run_phase(trainer, phase)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GroundingTrainer, "run_phase", interrupt_after_first_phase)
        loopclip.adapt_ground("base", data=data, name="g", **options)
    with pytest.raises(UserError, match="g: adapts base, and can no longer continue"):
        loopclip.remove("base", home=tmp_path)
    assert loopclip.adapt_ground("base", data=data, name="g", **options)
    assert "Continuing after phase 1" in capsys.readouterr().err


@pytest.mark.parametrize("prefix_count", [0, 1, 3])
@pytest.mark.parametrize("is_causal", [True, False])
def test_grounder_pooling_matches_towers(prefix_count, is_causal):
    tower_fields = {"layout": LoopSchedule.parse("2b1i"), "width": 16, "heads": 2, "mlp_width": 16}
    vision_fields = {"prefix": prefix_count, "patch_size": 56}
    if not prefix_count:
        vision_fields |= {"pooling": "attention", "pool_heads": 2, "pool_neurons": 8}
    text_fields = {"vocabulary": 9, "tokens": 8, "causal": is_causal, "pooling": "end" if is_causal else "last"}
    vision_config = CLIP_VISION.model_copy(update=tower_fields | vision_fields)
    text_config = CLIP_TEXT.model_copy(update=tower_fields | text_fields)
    student = Student(StudentConfig(embed_dim=8, vision=vision_config, text=text_config), 0)
    images = torch.randn(2, 3, 224, 224)
    tokens = torch.tensor([[1, 2, 3, 0, 0, 0, 0, 0], [4, 5, 0, 0, 0, 0, 0, 0]])
    backbone = Backbone(
        student.visual, student.text, prefix_count, pad_id=0, trim_tokens=student.text.trim_tokens, logit_scale=1.0
    )
    grounder = Grounder(backbone, GrounderConfig(width=64, layers=1), images, tokens).eval()

    output = grounder(images, torch.zeros(2, 4, 4, dtype=torch.bool), backbone.trim_tokens(tokens))
    untrimmed_text_embeddings = F.normalize(student.text(tokens)[0], dim=1)
    expected = student.encode_image(images, True) @ untrimmed_text_embeddings.T
    torch.testing.assert_close(output.contrastive_logits, expected)
    assert grounder.grid_size == 4
    assert output.region_logits.shape == (2, 4, 4)
