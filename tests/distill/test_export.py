"""Exports as third-party libraries load them, and the commands that apply a model."""

import subprocess
import sys

import numpy as np
import onnxruntime
import open_clip
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import loopclip
from loopclip import UserError
from loopclip.distill.export import tokenizer as export_tokenizer
from tests.distill.test_resume import interrupt  # noqa: F401

TEXTS = ["a red ring", "a large green cross on white"]


@pytest.fixture(scope="module")
def photo(scenes):
    return Image.open(scenes / "test/00000.png").resize((70, 45))


@pytest.fixture(scope="module")
def shared_run(bank, tmp_path_factory):
    """A read-only run with a text tower of its own."""
    options = {"student": "2b2i", "text": "1b2i", "steps": 4, "batch_size": 16, "device": "cpu", "precision": "fp32"}
    return loopclip.distill(bank=bank.root, home=tmp_path_factory.mktemp("shared"), **options)


def compute_expected_embeddings(run, photo):
    """Return the embeddings of `photo` and `TEXTS` by the student of `run`."""
    model, transform, tokenizer = loopclip.load_student(run.folder, bank=run.bank)
    with torch.no_grad():
        return model.encode_image(transform(photo)[None], True), model.encode_text(tokenizer(TEXTS), True)


def export_run(run, format):
    return loopclip.export(run.folder, out=run.folder.parents[1] / format, format=format, bank=run.bank)


@pytest.mark.parametrize(
    "settings", [{}, {"width": 16, "text": "1b3i", "arm": "clip"}, {"recipe": "paper", "text": "2b2i"}]
)
def test_open_clip_loads_unrolled_student(train, photo, settings):
    run = train(**settings)
    model_name = f"local-dir:{export_run(run, 'open_clip')}"
    model, transform = open_clip.create_model_from_pretrained(model_name)
    actual = (
        model.encode_image(transform(photo)[None], True),
        model.encode_text(open_clip.get_tokenizer(model_name)(TEXTS), True),
    )
    torch.testing.assert_close(actual, compute_expected_embeddings(run, photo), atol=2e-3, rtol=0)


def test_export_rejects_loop_adapter_in_open_clip_but_not_safetensors(train):
    run = train(student="1+1b2i+1", steps=0)
    with pytest.raises(UserError, match="adapter"):
        export_run(run, "open_clip")
    assert "teacher's licence applies" in (export_run(run, "safetensors") / "README.md").read_text()


def test_safetensors_export_stores_shared_weights_once_and_loads_without_loopclip(train, photo):
    run = train(student="1b8i")
    directory = export_run(run, "safetensors")
    assert (directory / "vision.safetensors").stat().st_size < 4 * run.scores[0]["vision_params"] + 2000
    np.save(directory / "photo.npy", np.asarray(photo).transpose(2, 0, 1)[None] / 255)
    script = """import load, numpy, torch
print(*load.Student().embed_images(torch.tensor(numpy.load("photo.npy")))[0].tolist())"""
    result = subprocess.run([sys.executable, "-c", script], cwd=directory, capture_output=True, text=True, check=True)
    actual = torch.tensor([[float(value) for value in result.stdout.split()]])
    assert F.cosine_similarity(actual, compute_expected_embeddings(run, photo)[0]) > 0.9999


def test_onnx_export_stores_shared_weights_once(train, photo):
    run = train(student="1b4i", width=192, text="1b1i", text_width=16, steps=1)
    directory = export_run(run, "onnx")
    assert (directory / "vision.onnx").stat().st_size < 1.2 * 4 * run.scores[0]["vision_params"]
    assert b"site-packages" not in (directory / "vision.onnx").read_bytes()
    tokens = open_clip.get_tokenizer(f"local-dir:{directory / 'tokenizer'}")(TEXTS * 4).numpy()
    (actual,) = onnxruntime.InferenceSession(directory / "text.onnx").run(None, {"tokens": tokens})
    assert np.allclose(actual[:2], compute_expected_embeddings(run, photo)[1], atol=1e-4)


def test_export_includes_noncausal_frozen_text_tower(make_teacher, build, train, photo, tmp_path):
    text = {"context_length": 16, "layers": 1, "width": 16, "heads": 2, "no_causal_mask": True, "pool_type": "last"}
    teacher = make_teacher(text_cfg=text)
    run = train(bank=build(tmp_path, teacher=teacher, limit=30).root, steps=0)
    reference_model = open_clip.create_model_from_pretrained(teacher)[0]
    expected = reference_model.encode_text(open_clip.get_tokenizer(teacher)(TEXTS), True)
    torch.testing.assert_close(compute_expected_embeddings(run, photo)[1], expected)
    for format in ("safetensors", "open_clip"):
        assert (export_run(run, format) / "README.md").exists()


def test_text_with_literal_end_token_is_pooled_as_by_teacher(train, teacher, tmp_path):
    texts = ["a ring <end_of_text> on a green cross", "a dog and a dog", "<end_of_text>", "a ring"]
    reference_model = open_clip.create_model_from_pretrained(teacher)[0].requires_grad_(False)
    expected = reference_model.encode_text(open_clip.get_tokenizer(teacher)(texts), True)
    run = train(steps=0)
    for model in (run.folder, export_run(run, "safetensors"), export_run(run, "onnx")):
        output_path = loopclip.embed(model, text=texts, out=tmp_path / "e.parquet", precision="fp32")
        np.testing.assert_allclose(pq.read_table(output_path)["embedding"].to_pylist(), expected, atol=1e-4)


def test_export_uses_checkpoint_of_stopped_run(interrupt, train, bank_copy, photo, tmp_path):  # noqa: F811
    settings = {"bank": bank_copy, "schedule": "constant", "warmup_steps": 0}
    interrupt(name="long", **settings)
    directory = loopclip.export("long", out=tmp_path / "out", home=tmp_path)
    assert "checkpoint at step 2 of 4" in (directory / "README.md").read_text()
    photo.save(tmp_path / "photo.png")
    output_path = loopclip.embed(directory, tmp_path / "photo.png", out=tmp_path / "e.parquet", precision="fp32")
    expected, _ = compute_expected_embeddings(train(steps=2, **settings), photo)
    np.testing.assert_allclose(pq.read_table(output_path)["embedding"].to_pylist(), expected, atol=1e-4)


def test_export_overwrites_only_its_own_unedited_files(shared_run, tmp_path, contents):
    directory = tmp_path / "out"
    arguments = {"out": directory, "bank": shared_run.bank}
    directory.mkdir()
    (directory / "notes.txt").write_text("user notes")
    with pytest.raises(UserError, match="holds other files"):
        loopclip.export(shared_run.folder, **arguments)
    loopclip.export(shared_run.folder, force=True, **arguments)
    loopclip.export(shared_run.folder, format="onnx", **arguments)
    assert not list(directory.glob("*.safetensors"))
    assert (directory / "notes.txt").read_text() == "user notes"
    (directory / "README.md").write_text("edited card")
    expected = contents(directory)
    with pytest.raises(UserError, match="md was edited"):
        loopclip.export(shared_run.folder, **arguments)
    assert contents(directory) == expected
    loopclip.export(shared_run.folder, force=True, **arguments)
    assert "licence" in (directory / "README.md").read_text()


def test_embed_overwrites_only_its_own_unedited_file(bank, tmp_path):
    output_path = tmp_path / "e.parquet"
    arguments = {"bank": bank.root, "out": output_path}
    loopclip.embed("teacher", text="a ring", **arguments)
    table = pq.read_table(loopclip.embed("teacher", text="a cross", **arguments))
    pq.write_table(table.append_column("note", [["edited"]]), output_path)  # this preserves the schema's metadata
    with pytest.raises(UserError, match="was edited"):
        loopclip.embed("teacher", text="a ring", **arguments)
    assert pq.read_table(output_path)["note"].to_pylist() == ["edited"]
    loopclip.embed("teacher", text="a ring", force=True, **arguments)
    assert pq.read_table(output_path)["key"].to_pylist() == ["a ring"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"int8": True}, "Add --format onnx"),
        ({"int8": True, "fp16": True, "format": "onnx"}, "Choose one"),
        ({"queries": "queries.txt"}, "measures what --int8"),
        ({"towers": "image"}, "both, vision or text"),
        ({"towers": "vision", "format": "transformers"}, "takes both towers"),
    ],
)
def test_export_rejects_invalid_arguments(shared_run, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        loopclip.export(shared_run.folder, out=tmp_path / "out", bank=shared_run.bank, **arguments)


def test_export_deletes_existing_tower_only_with_force(shared_run, tmp_path, contents, capsys):
    directory = loopclip.export(shared_run, out=tmp_path / "out", towers="vision")
    expected = contents(directory)
    with pytest.raises(UserError, match="holds the vision tower"):
        loopclip.export(shared_run, out=directory, towers="text")
    assert contents(directory) == expected
    loopclip.export(shared_run, out=directory, towers="text", force=True)
    assert "replaces: vision.safetensors." in capsys.readouterr().err
    loopclip.export(shared_run, out=directory)
    assert {path.stem for path in directory.glob("*.safetensors")} == {"vision", "text"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_export_raises_os_error_if_tokenizer_fills_disk(shared_run, tmp_path, monkeypatch):
    monkeypatch.setattr(export_tokenizer, "TOKENIZER_FILENAME", "/dev/full")
    with pytest.raises(OSError, match="No space left on device"):
        loopclip.export(shared_run, out=tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_score_matches_final_evaluation_of_run(shared_run, scenes):
    options = loopclip.SourceOptions(prompts=scenes.parent / "prompts.txt")
    actual = loopclip.score(shared_run.folder, scenes, options=options, bank=shared_run.bank, precision="fp32")
    columns = ("images", "zero_shot", "zero_shot_top5", "i2t_r5", "t2i_r10")
    assert [actual[column] for column in columns] == [shared_run.scores[-1][column] for column in columns]


def test_embed_and_classify_match_bank_features(bank, scenes, tmp_path):
    arguments = {"bank": bank.root, "precision": "fp32"}
    output_path = loopclip.embed("teacher", scenes / "test", out=tmp_path / "e.parquet", **arguments)
    table = pq.read_table(output_path).to_pydict()
    bank_features = bank.read_features("pooled", bank.get_split_rows("scenes-test")).astype("f4")
    assert table["key"][3] == "00003.png"
    assert np.allclose(table["embedding"], bank_features, atol=1e-3)
    options = loopclip.SourceOptions(prompts=scenes.parent / "prompts.txt")
    rows = loopclip.classify("teacher", scenes / "test", classes=bank.sources[1].classes, options=options, **arguments)
    expected = (bank_features @ bank.read_split_classes("scenes-test").features.T).max(1)
    assert [row["cosine"] for row in rows] == pytest.approx(expected, abs=2e-3)
