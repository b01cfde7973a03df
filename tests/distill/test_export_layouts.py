"""The hub_onnx and immich layouts, run as their consumers run them, and exports that join two runs."""
# ruff: noqa: F811

import json

import numpy as np
import onnxruntime
import pytest
import transformers
from PIL import Image
from tokenizers import Tokenizer

import loopclip
from benchmarks import latency
from loopclip import UserError
from tests.distill.test_export_families import (  # noqa: F401
    ALL_FORMATS,
    embed_to_array,
    get_family_run,
    photo,
    run_card_example,
)

TEXTS = ["A photo of a dog.", "", "wow!!! a ring_2", "very long " * 99]


def compute_expected_outputs(run, photo_path):
    """Return the embeddings of `photo_path` and `TEXTS` by the student of `run`, and their logits."""
    model, transform, tokenizer = loopclip.load_student(run)
    image, texts, scale, *bias = model.requires_grad_(False)(transform(Image.open(photo_path))[None], tokenizer(TEXTS))
    return image.numpy(), texts.numpy(), (scale * image @ texts.T + sum(bias)).numpy()


def run_graph(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


@pytest.mark.parametrize(
    ("family", "options", "suffix", "tolerance"),
    [("clip", {}, "", 1e-4), ("siglip", {}, "", 1e-4), ("siglip", {"int8": True}, "_quantized", 0.05)],
)
def test_hub_onnx_matches_run_with_stock_preprocessing(
    get_family_run, photo, tmp_path, monkeypatch, family, options, suffix, tolerance
):
    run = get_family_run(family)
    directory = loopclip.export(run, out=tmp_path / "out", format="hub_onnx", **options)
    expected_image, expected_texts, expected_logits = compute_expected_outputs(run, photo)
    processor = transformers.AutoImageProcessor.from_pretrained(directory / "onnx", backend="pil")
    pixel_values = processor(Image.open(photo), return_tensors="np")["pixel_values"]
    vision_outputs = run_graph(directory / f"onnx/vision_model{suffix}.onnx", pixel_values=pixel_values)
    assert list(vision_outputs) == ["image_embeds", "pooler_output"]
    for actual in vision_outputs.values():
        np.testing.assert_allclose(actual, expected_image, atol=tolerance)
    np.testing.assert_allclose(
        embed_to_array(directory, tmp_path / "e.parquet", data=photo), expected_image, atol=tolerance
    )
    np.testing.assert_allclose(
        run_card_example(directory, photo, monkeypatch)["image"], expected_image[0], atol=tolerance
    )

    # A batch is padded only to its longest text, and one batch is not truncated.
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    for text_count in (1, 3, 4):
        input_ids = tokenizer(TEXTS[:text_count], padding=True, return_tensors="np")["input_ids"]
        text_outputs = run_graph(directory / f"onnx/text_model{suffix}.onnx", input_ids=input_ids)
        np.testing.assert_allclose(text_outputs["text_embeds"], expected_texts[:text_count], atol=tolerance)
    outputs = run_graph(directory / f"onnx/model{suffix}.onnx", input_ids=input_ids, pixel_values=pixel_values)
    np.testing.assert_allclose(outputs["logits_per_image"], expected_logits, atol=20 * tolerance)
    np.testing.assert_allclose(outputs["logits_per_text"], expected_logits.T, atol=20 * tolerance)

    config = json.loads((directory / "config.json").read_text())
    assert (config["model_type"], config["transformers.js_config"]["dtype"]) == (family, "q8" if suffix else "fp32")
    exact_config = json.loads((directory / "onnx/preprocessor_config.json").read_text())
    expected_config = exact_config | {"do_resize": True, "resample": Image.Resampling.LANCZOS}
    assert json.loads((directory / "preprocessor_config.json").read_text()) == expected_config
    assert ("One text took" in (directory / "README.md").read_text()) == bool(suffix)


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_immich_layout_matches_run(get_family_run, photo, tmp_path, monkeypatch, family):
    run = get_family_run(family)
    directory = loopclip.export(run, out=tmp_path / "out", format="immich")
    expected_image, expected_texts, _ = compute_expected_outputs(run, photo)
    config = json.loads((directory / "visual/preprocess_cfg.json").read_text())
    size = config["size"]
    width = size if config["resize_mode"] == "squash" else 2 * size  # the photo's aspect ratio is 2
    resized = Image.open(photo).resize((width, size), Image.Resampling[config["interpolation"].upper()])
    crop = np.asarray(resized)[:, (width - size) // 2 :][:, :size]
    pixels = ((crop / 255 - config["mean"]) / config["std"]).astype(np.float32).transpose(2, 0, 1)[None]
    (actual_image,) = run_graph(directory / "visual/model.onnx", image=pixels).values()
    np.testing.assert_allclose(actual_image, expected_image, atol=1e-4)

    # Immich replaces the padding of tokenizer.json by the one that the two config files give.
    context_length = json.loads((directory / "config.json").read_text())["text_cfg"]["context_length"]
    pad_token = json.loads((directory / "textual/tokenizer_config.json").read_text())["pad_token"]
    tokenizer = Tokenizer.from_file(str(directory / "textual/tokenizer.json"))
    tokenizer.enable_padding(length=context_length, pad_token=pad_token, pad_id=tokenizer.token_to_id(pad_token))
    tokens = np.array([tokenizer.encode(text).ids for text in TEXTS], np.int32)
    (actual_texts,) = run_graph(directory / "textual/model.onnx", text=tokens).values()
    np.testing.assert_allclose(actual_texts, expected_texts, atol=1e-4)

    example = run_card_example(directory, photo, monkeypatch)
    assert example["cosine"] == pytest.approx(expected_image[0] @ expected_texts[0], abs=1e-4)
    expected_cosine = loopclip.classify(run, photo, classes="ring,cross", precision="fp32")[0]["cosine"]
    assert loopclip.classify(directory, photo, classes="ring,cross")[0]["cosine"] == pytest.approx(
        expected_cosine, abs=1e-4
    )


def test_hub_onnx_restores_zero_padding_for_noncausal_tower(make_teacher, build, train, photo, tmp_path):
    text = {"context_length": 16, "layers": 1, "width": 16, "heads": 2, "no_causal_mask": True, "pool_type": "last"}
    run = train(bank=build(tmp_path, teacher=make_teacher(text_cfg=text), limit=20).root, steps=0).folder
    directory = loopclip.export(run, out=tmp_path / "out", format="hub_onnx", towers="text")
    input_ids = transformers.AutoTokenizer.from_pretrained(directory)(
        TEXTS, padding=True, return_tensors="np"
    ).input_ids
    actual = run_graph(directory / "onnx/text_model.onnx", input_ids=input_ids)["text_embeds"]
    np.testing.assert_allclose(actual, compute_expected_outputs(run, photo)[1], atol=1e-4)
    with pytest.raises(UserError, match="takes both towers"):
        loopclip.export(run, out=tmp_path / "immich", format="immich", towers="text")


@pytest.fixture(scope="module")
def pair_home(varied_bank, bank, tmp_path_factory):
    """A read-only workspace with an image run and a text run of one teacher, and an image run of another."""
    home = tmp_path_factory.mktemp("pair")
    options = {"steps": 1, "batch_size": 8, "device": "cpu", "precision": "fp32", "home": home}
    loopclip.distill(name="images", bank=varied_bank.root, student="1b2i", **options)
    loopclip.distill(name="texts", bank=varied_bank.root, student="frozen", text="1b2i", **options)
    loopclip.distill(name="other", bank=bank.root, student="1b2i", **options)
    return home


@pytest.mark.parametrize("format", [*ALL_FORMATS, "hub_onnx", "immich"])
def test_text_run_exports_one_tower_of_each_run(pair_home, photo, tmp_path, format):
    directory = loopclip.export("images", text_run="texts", out=tmp_path / "out", format=format, home=pair_home)
    output_path = tmp_path / "e.parquet"
    for run, other_run, inputs in (("images", "texts", {"data": photo}), ("texts", "images", {"text": TEXTS})):
        actual = embed_to_array(directory, output_path, **inputs)
        np.testing.assert_allclose(actual, embed_to_array(run, output_path, home=pair_home, **inputs), atol=1e-4)
        if format == "onnx":
            assert not np.allclose(actual, embed_to_array(other_run, output_path, home=pair_home, **inputs), atol=1e-2)
    card = (directory / "README.md").read_text()
    assert all(card.count(f"## Scores of the {tower} tower") == 1 for tower in ("image", "text"))
    assert card.count("## Use") == 1
    assert "| text | frozen" not in card


@pytest.mark.parametrize(
    ("run", "arguments", "message"),
    [
        ("other", {"text_run": "texts"}, "different teachers"),
        ("texts", {"text_run": "images"}, "texts trained no image tower"),
        ("images", {"text_run": "images"}, "leave out --text-run"),
        ("images", {"text_run": "texts", "towers": "text"}, "exports two towers"),
    ],
)
def test_text_run_rejects_invalid_pair(pair_home, tmp_path, run, arguments, message):
    with pytest.raises(UserError, match=message):
        loopclip.export(run, out=tmp_path / "out", home=pair_home, **arguments)


def test_latency_benchmark_times_each_trained_tower_beside_teacher(pair_home, varied_bank):
    towers = latency.load_towers(["images", "texts"], [], [2], [], varied_bank.root, pair_home)
    rows = latency.measure_towers(towers, "fp32", 1, 1)
    assert [(row["tower"], row["model"]) for row in rows] == [
        ("vision", "varied"),
        ("vision", "images"),
        ("text", "varied"),
        ("text", "texts"),
        ("text", "--text-speedup 2"),
    ]
    assert [row["measured_speedup"] for row in rows[:3:2]] == [1, 1]
