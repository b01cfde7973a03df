"""A student of each teacher architecture, exported to each format and run with its model card's example."""

import json
import logging
import runpy
import string
import sys
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import open_clip
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import loopclip
from loopclip import UserError
from loopclip.distill.demo import save_open_clip
from loopclip.distill.runs.checkpoint import load_run_config

SENTENCE = "A photo of a dog."
ALL_FORMATS = ["safetensors", "onnx", "open_clip", "transformers"]
TEXT_CONFIG = {"context_length": 16, "layers": 2, "width": 16, "heads": 2}
TRANSFORMERS_CONFIG = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
TIMM_VIT_KWARGS = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}


def save_letter_tokenizer(directory, start=False):
    """Save a tokenizer of single letters whose end token is also its padding, as in SigLIP and transformers' CLIP."""
    vocabulary = {token: index for index, token in enumerate(["<unk>", "</s>", "<s>", *string.ascii_lowercase, "."])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "<s> $A </s>" if start else "$A </s>"
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("</s>", 1), ("<s>", 2)])
    special_tokens = {"eos_token": "</s>", "pad_token": "</s>", "bos_token": "<s>" if start else None}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(directory)


def perturb_parameters(model):
    """Add noise to biases and norms, so that a conversion that omits one fails."""
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return model


def save_open_clip_teacher(
    directory, vision, text=TEXT_CONFIG, kind=open_clip.CustomTextCLIP, preprocess=None, **config_changes
):
    config = {"embed_dim": 32, "vision_cfg": {"image_size": 32} | vision, "text_cfg": text} | config_changes
    save_open_clip(directory, perturb_parameters(kind(**config)), config | {"custom_text": True}, **(preprocess or {}))
    return f"local-dir:{directory}"


def make_timm_config(name, pool, **sizes):
    return {"timm_model_name": name, "timm_pool": pool, "timm_proj": "linear", "timm_model_kwargs": sizes}


def save_siglip_teacher(directory, **vit_changes):
    sizes = TIMM_VIT_KWARGS | vit_changes
    vision = make_timm_config("vit_base_patch16_siglip_224", "map", **sizes, act_layer="gelu_tanh")
    vision["timm_proj"] = "none"
    text = TEXT_CONFIG | {
        "context_length": 64,
        "vocab_size": 30,
        "no_causal_mask": True,
        "pool_type": "last",
        "proj_bias": True,
    }
    text |= {"hf_tokenizer_name": "letters", "tokenizer_kwargs": {"clean": "canonicalize"}}
    squash = {"resize_mode": "squash", "mean": [0.5] * 3, "std": [0.5] * 3}
    name = save_open_clip_teacher(directory, vision, text, preprocess=squash, init_logit_bias=-7, init_logit_scale=3)
    save_letter_tokenizer(directory)
    return name


def save_transformers_teacher(directory, family):
    text = TRANSFORMERS_CONFIG | {"vocab_size": 30, "max_position_embeddings": 64, "eos_token_id": 1, "bos_token_id": 2}
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=TRANSFORMERS_CONFIG | {"image_size": 32, "patch_size": 8}, projection_dim=32
    )
    perturb_parameters(transformers.AutoModel.from_config(config)).save_pretrained(directory)
    square = {"height": 32, "width": 32}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": square} if family == "CLIP" else {"size": square}
    getattr(transformers, f"{family}ImageProcessor")(**sizes).save_pretrained(directory)
    save_letter_tokenizer(directory, start=family == "CLIP")
    return f"hf:{directory}"


def save_coca_teacher(directory):
    vision = {"patch_size": 8, "layers": 2, "width": 32, "head_width": 16, "output_tokens": True}
    vision |= {"attentional_pool": True, "attn_pooler_heads": 2, "attn_pooler_queries": 4}
    text = TEXT_CONFIG | {"width": 32, "embed_cls": True, "output_tokens": True}
    return save_open_clip_teacher(
        directory, vision, text, open_clip.CoCa, multimodal_cfg=TEXT_CONFIG | {"width": 32, "layers": 1}
    )


def save_image_only_teacher(directory):
    config = transformers.Dinov2WithRegistersConfig(
        image_size=32, patch_size=8, num_register_tokens=2, **TRANSFORMERS_CONFIG
    )
    perturb_parameters(transformers.AutoModel.from_config(config)).save_pretrained(directory)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(directory)
    return f"hf:{directory}"


CLIP_VISION = {"patch_size": 8, "layers": 3, "width": 32, "head_width": 16}
CONVNEXT = make_timm_config("convnext_atto", "", depths=[1, 1, 1, 1], dims=[8, 8, 16, 16])
REGISTERS = make_timm_config("vit_base_patch16_224", "avg", **TIMM_VIT_KWARGS, reg_tokens=2, global_pool="avg") | {
    "timm_proj_bias": True
}
LOOPED = {"student": "1b1i+1b2i", "width": 16, "heads": 2}
# By family: a function that saves the teacher, the student's settings, and the formats that support that student.
FAMILIES = {
    "clip": (
        lambda directory: save_open_clip_teacher(directory, CLIP_VISION, quick_gelu=True),
        LOOPED | {"text": "1b2i"},
        ALL_FORMATS,
    ),
    "retrofit": (
        lambda directory: save_open_clip_teacher(
            directory, CLIP_VISION | {"pool_type": "avg"}, preprocess={"resize_mode": "longest"}
        ),
        {"student": "1+1b2i+1"},
        ALL_FORMATS[:2],
    ),
    "siglip": (save_siglip_teacher, LOOPED, ALL_FORMATS),
    # The default student: the teacher's width, fewer tokens and a loop with deltas. SigLIP's MLPs are pruned too.
    "clip-default": (
        lambda directory: save_open_clip_teacher(directory, CLIP_VISION | {"patch_size": 4}),
        {"speedup": 3},
        ALL_FORMATS,
    ),
    # Pruning removes a multiple of 16 neurons and at most 10% of them, so the teacher needs 160.
    "siglip-default": (
        lambda directory: save_siglip_teacher(directory, patch_size=4, mlp_ratio=5),
        {"speedup": 4.9},
        ALL_FORMATS,
    ),
    "hf-siglip": (
        lambda directory: save_transformers_teacher(directory, "Siglip"),
        LOOPED | {"width": 18, "heads": 3},
        ALL_FORMATS,
    ),
    "hf-clip": (lambda directory: save_transformers_teacher(directory, "CLIP"), LOOPED, ALL_FORMATS),
    "registers": (lambda directory: save_open_clip_teacher(directory, REGISTERS), LOOPED, ALL_FORMATS[:3]),
    "convnext": (lambda directory: save_open_clip_teacher(directory, CONVNEXT), LOOPED, ALL_FORMATS),
    "eva": (
        lambda directory: save_open_clip_teacher(
            directory, make_timm_config("eva02_tiny_patch14_224", "token", **TIMM_VIT_KWARGS)
        ),
        LOOPED,
        ALL_FORMATS,
    ),
    "coca": (save_coca_teacher, LOOPED, ALL_FORMATS[:3]),
    "image-only": (save_image_only_teacher, LOOPED, ALL_FORMATS[:2]),
}


@pytest.fixture(scope="module")
def get_family_run(build, tmp_path_factory):
    """Return a family's read-only run directory. A high learning rate makes its gates and loop iterations differ."""

    @cache
    def train_family(family):
        torch.manual_seed(0)
        home = tmp_path_factory.mktemp(family)
        save_teacher, settings, _ = FAMILIES[family]
        bank = build(home, teacher=save_teacher(home / "source"), limit=40)
        run = loopclip.distill(bank=bank.root, home=home, steps=3, batch_size=8, lr=0.02, device="cpu", **settings)
        return run.folder

    return train_family


@pytest.fixture(scope="module")
def photo(scenes, tmp_path_factory):
    path = tmp_path_factory.mktemp("photo") / "photo.jpg"
    Image.open(scenes / "test/00000.png").resize((80, 40)).save(path)
    return path


@pytest.fixture(scope="module")
def get_expected_outputs(get_family_run, photo):
    """Return the outputs of a family's student for `photo` and `SENTENCE`, computed once for all formats."""

    @cache
    def compute_outputs(family):
        run = get_family_run(family)
        model, transform, tokenizer = loopclip.load_student(run)
        model.requires_grad_(False)
        outputs = {"image": model.encode_image(transform(Image.open(photo))[None], True)[0]}
        if tokenizer is not None:
            outputs["text"] = model.encode_text(tokenizer([SENTENCE]), True)[0]
            outputs["log_scale"] = model.logit_scale.item()
            outputs["bias"] = float(model.logit_bias or 0)
            (outputs["classification"],) = loopclip.classify(run, photo, classes="ring,cross", precision="fp32")
        return outputs

    return compute_outputs


def embed_to_array(model, output_path, **inputs):
    loopclip.embed(model, out=output_path, precision="fp32", **inputs)
    return np.array(pq.read_table(output_path)["embedding"].to_pylist())


def run_card_example(directory, photo, monkeypatch):
    """Run the Python example in the model card of `directory`, and return its global variables."""
    (directory / "photo.jpg").write_bytes(photo.read_bytes())
    example = (directory / "README.md").read_text().split("```python\n")[1].split("```")[0]
    (directory / "example.py").write_text(example)
    with monkeypatch.context() as patch:
        patch.chdir(directory)
        patch.syspath_prepend(directory)
        try:
            return runpy.run_path("example.py")
        finally:
            sys.modules.pop("load", None)


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_card_example_reproduces_student(
    get_family_run, get_expected_outputs, photo, tmp_path, monkeypatch, capsys, family, format
):
    run = get_family_run(family)
    if format not in FAMILIES[family][2]:
        with pytest.raises(UserError, match=f"{format} cannot express"):
            loopclip.export(run, out=tmp_path / "out", format=format)
        return
    directory = loopclip.export(run, out=tmp_path / "out", format=format)
    assert ("ORT_DISABLE_TELEMETRY=1" in (directory / "README.md").read_text()) == (format == "onnx")
    expected = get_expected_outputs(family)
    capsys.readouterr()
    actual = run_card_example(directory, photo, monkeypatch)
    printed_words = capsys.readouterr().out.split()
    assert np.dot(actual["image"].tolist(), expected["image"].tolist()) > 0.999  # libraries differ in resizing
    image_embedding = embed_to_array(directory, tmp_path / "e.parquet", data=photo)[0]
    np.testing.assert_allclose(image_embedding, expected["image"], atol=1e-4)
    if "text" not in expected:
        return
    np.testing.assert_allclose(actual["text"], expected["text"], atol=1e-4)
    expected_logit = np.exp(expected["log_scale"]) * actual["cosine"] + expected["bias"]
    assert float(printed_words[-1]) == pytest.approx(expected_logit, abs=1e-3)
    if "model" in actual:  # an open_clip or transformers model, which stores the scale and bias itself
        assert actual["model"].requires_grad_(False).logit_scale.item() == expected["log_scale"]
        assert float(getattr(actual["model"], "logit_bias", 0) or 0) == expected["bias"]
    (actual_row,) = loopclip.classify(directory, photo, classes="ring,cross", precision="fp32")
    expected_row = expected["classification"]
    assert actual_row == expected_row | {"cosine": pytest.approx(expected_row["cosine"], abs=1e-4)}


def test_siglip_default_student_keeps_teacher_width_and_prunes_mlp(get_family_run):
    """This is what makes the family cover zero-padded MLPs and SiglipModel's native image tower."""
    config = load_run_config(get_family_run("siglip-default")).shape.vision
    teacher_width = TIMM_VIT_KWARGS["embed_dim"]
    assert config.width == teacher_width
    assert config.mlp_width < config.pool_neurons == 5 * teacher_width


def test_full_width_siglip_exports_to_transformers_in_fp16(
    get_family_run, get_expected_outputs, photo, tmp_path, monkeypatch
):
    directory = loopclip.export(
        get_family_run("siglip-default"), out=tmp_path / "out", format="transformers", fp16=True
    )
    weights = load_file(directory / "model.safetensors")
    assert {tensor.dtype for tensor in weights.values() if tensor.ndim > 1} == {torch.float16}
    assert "is also padded" not in (directory / "README.md").read_text()
    actual = run_card_example(directory, photo, monkeypatch)
    expected = get_expected_outputs("siglip-default")
    assert actual["image"] @ expected["image"] > 0.999
    assert actual["text"] @ expected["text"] > 0.999


def test_narrow_siglip_is_padded_for_transformers_and_rejects_fp16(get_family_run, tmp_path):
    arguments = {"out": tmp_path / "out", "format": "transformers"}
    with pytest.raises(UserError, match="overflow fp16"):
        loopclip.export(get_family_run("siglip"), fp16=True, **arguments)
    assert "is also padded" in (loopclip.export(get_family_run("siglip"), **arguments) / "README.md").read_text()


@pytest.mark.parametrize("family", ["siglip", "siglip-default"])
def test_siglip_export_to_transformers_logs_no_warning(get_family_run, tmp_path, caplog, monkeypatch, family):
    run = get_family_run(family)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    logging.Logger.warning_once.cache_clear()  # transformers adds this method, which logs each message once
    caplog.clear()
    loopclip.export(run, out=tmp_path / "out", format="transformers")
    assert caplog.messages == []


def test_metadata_has_siglip_logit_scale_and_bias(get_family_run, tmp_path):
    metadata = json.loads((loopclip.export(get_family_run("siglip"), out=tmp_path) / "loopclip.json").read_text())
    assert (metadata["logit_scale"], metadata["logit_bias"]) == pytest.approx((np.exp(3), -7))


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_pipeline_and_sentence_transformers_load_export(get_family_run, photo, tmp_path, family):
    run = get_family_run(family)
    labels = ["a RED ring!", "a cross, and not a ring"]
    directory = str(loopclip.export(run, out=tmp_path / "out", format="transformers"))
    model, transform, tokenizer = loopclip.load_student(run)
    image, texts, scale, *bias = model.requires_grad_(False)(transform(Image.open(photo))[None], tokenizer(labels))
    logits = scale * texts @ image[0]
    expected = (logits + bias[0]).sigmoid() if bias else logits.softmax(0)
    pipeline = transformers.pipeline("zero-shot-image-classification", directory)
    predictions = pipeline(str(photo), candidate_labels=labels, hypothesis_template="{}")
    actual = {prediction["label"]: prediction["score"] for prediction in predictions}
    assert [actual[label] for label in labels] == pytest.approx(expected.tolist(), rel=0.03)

    sentence_model = pytest.importorskip("sentence_transformers").SentenceTransformer(directory, device="cpu")
    np.testing.assert_allclose(sentence_model.encode(labels, normalize_embeddings=True), texts, atol=1e-4)
    assert sentence_model.encode([Image.open(photo)], normalize_embeddings=True)[0] @ image[0].numpy() > 0.999


@pytest.mark.parametrize("format", ["safetensors", "onnx"])
@pytest.mark.parametrize(("tower", "omitted_tower"), [("vision", "text"), ("text", "vision")])
def test_export_writes_single_tower(get_family_run, photo, tmp_path, monkeypatch, format, tower, omitted_tower):
    run = get_family_run("siglip")
    directory = loopclip.export(run, out=tmp_path / "out", format=format, towers=tower, fp16=True)
    assert [path.stem for path in directory.glob(f"*.{format}")] == [tower]
    inputs = {"data": photo} if tower == "vision" else {"text": SENTENCE}
    (expected,) = embed_to_array(run, tmp_path / "e.parquet", **inputs)
    actual = run_card_example(directory, photo, monkeypatch)["image" if tower == "vision" else "text"]
    assert expected @ actual.tolist() > 0.999
    with pytest.raises(UserError, match=f"no {omitted_tower} tower"):
        loopclip.classify(directory, photo, classes=["a", "b"])


def test_format_1_export_loads_without_running_its_code(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "released/workspace.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    home = tmp_path / "workspace"
    directory = home / "exported"
    (directory / "load.py").write_text("raise SystemExit('load.py was executed')")
    texts_path = tmp_path / "texts.txt"
    texts_path.write_bytes(b"\xef\xbb\xbfa red ring\r\n\r\na large green cross on white\r\n")
    image_path = home / "scenes/test/00000.png"
    output_path = tmp_path / "e.parquet"
    expected = json.loads((home / "expected.json").read_text())["embeddings"]["folded"]
    np.testing.assert_allclose(embed_to_array(directory, output_path, data=image_path), expected["image"], atol=1e-4)
    np.testing.assert_allclose(embed_to_array(directory, output_path, texts=texts_path), expected["texts"], atol=1e-4)
    assert loopclip.classify(directory, image_path, classes=["ring", "cross"])[0]["key"] == "00000.png"
