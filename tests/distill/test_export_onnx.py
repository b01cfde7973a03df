"""ONNX exports: int8 quantization, onnxruntime's own tools, and the commands of docs/deploy.md."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import open_clip
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.quantization import quant_pre_process, quantize_dynamic
from PIL import Image
from tokenizers import Tokenizer
from typer.testing import CliRunner

import loopclip
from loopclip.cli import app
from loopclip.distill.config.architecture import CLIP_VISION
from loopclip.distill.export.onnx_graph import build_vision_graph
from loopclip.distill.export.quantization import quantize_gptq, quantize_tower_gptq
from loopclip.distill.export.to_onnx import save_graph
from loopclip.distill.export.tokenizer import write_tokenizer
from loopclip.models.towers import VisionTower

ROOT = Path(__file__).parents[2]
DEPLOY_PAGE = (ROOT / "docs/deploy.md").read_text(encoding="utf-8")


def make_tower(width=64):
    sizes = {"width": width, "heads": 2, "mlp_width": 4 * width, "pooling": "mean", "pre_norm": False}
    preprocess = CLIP_VISION.preprocess.model_copy(update={"size": 64, "mean": (0.5,) * 3, "std": (0.5,) * 3})
    config = CLIP_VISION.model_copy(update=sizes | {"preprocess": preprocess})
    return VisionTower(config, 32, torch.Generator().manual_seed(0)).requires_grad_(False)


def make_images(image_count):
    return torch.rand(image_count, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def compute_int8_cosine(tower, images, path, rescale_tokens=True):
    """Save `tower` to `path` in int8, and return its lowest cosine with the fp32 tower on `images`."""
    save_graph(build_vision_graph(tower, for_int8=rescale_tokens), path, "int8")
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})
    return F.cosine_similarity(torch.tensor(actual), tower(2 * images - 1)[0]).min()


def test_int8_stores_at_most_1_3_bytes_per_parameter(tmp_path):
    tower = make_tower(128)
    assert compute_int8_cosine(tower, make_images(2), tmp_path / "v.onnx") > 0.998
    assert (tmp_path / "v.onnx").stat().st_size < 1.3 * sum(weight.numel() for weight in tower.parameters())


def test_gptq_has_lower_error_than_round_to_nearest():
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(40, 300, generator=generator)
    mixing = torch.randn(20, 300, generator=generator)
    inputs = torch.randn(2000, 20, generator=generator) @ mixing + torch.randn(2000, 300, generator=generator)
    scale = matrix.abs().amax(1, keepdim=True) / 64
    nearest_error = (inputs @ ((matrix / scale).round() * scale - matrix).T).norm()
    gptq_error = (inputs @ (quantize_gptq(matrix, inputs.T @ inputs) - matrix).T).norm()
    assert gptq_error < 0.5 * nearest_error


def test_onnxruntime_quantizer_preserves_gptq_weights(tmp_path):
    tower = make_tower()
    original_weight = tower.stack.blocks[0].up_weight.clone()
    quantized_tower = quantize_tower_gptq(tower, make_images(4))
    save_graph(build_vision_graph(quantized_tower, for_int8=True), tmp_path / "v.onnx", "int8")
    initializers = onnx.load(tmp_path / "v.onnx").graph.initializer
    arrays = {initializer.name: onnx.numpy_helper.to_array(initializer) for initializer in initializers}
    actual = arrays["block0.up_quantized"] * arrays["block0.up_scale"]
    np.testing.assert_allclose(actual.T, quantized_tower.stack.blocks[0].up_weight.detach(), atol=1e-6)
    assert torch.equal(tower.stack.blocks[0].up_weight, original_weight)


def test_int8_rescales_outlier_token(tmp_path):
    """SigLIP's text tower has such a token in its first block. A traced graph has no rescaling."""
    tower = make_tower()
    direction = F.normalize(torch.tensor([1.0, -1.0]).repeat(32), dim=0)
    tower.class_token.copy_(100 * direction)  # mean pooling excludes this token
    for block in tower.stack.blocks:
        block.up_weight[0] = 1000 * direction
        block.up_bias[0] = -6000
        block.down_weight[:, 0] = 0
    assert compute_int8_cosine(tower, make_images(1), tmp_path / "v.onnx") > 0.998
    assert compute_int8_cosine(tower, make_images(1), tmp_path / "v.onnx", rescale_tokens=False) < 0.1


def test_int8_preserves_zero_mean_stem_filters(tmp_path):
    tower = make_tower()
    tower.kernel.sub_(tower.kernel.mean((2, 3), keepdim=True)).mul_(100)
    low_contrast_images = 0.9 + 0.02 * make_images(1)
    assert compute_int8_cosine(tower, low_contrast_images, tmp_path / "v.onnx") > 0.998


def test_onnxruntime_tools_preprocess_and_quantize_export(train, tmp_path):
    run = train(student="1b4i", width=192, image_size=32, text="1b1i", text_width=64, steps=0)
    directory = loopclip.export(run.folder, out=tmp_path / "out", format="onnx", bank=run.bank)
    tokenizer = Tokenizer.from_file(f"{directory}/tokenizer/tokenizer.json")
    inputs_by_tower = {
        "vision": {"images": np.random.default_rng(0).random((1, 3, 32, 32), np.float32)},
        "text": {"tokens": np.array([tokenizer.encode("a ring").ids])},
    }
    preprocessed_path = tmp_path / "preprocessed.onnx"
    quantized_path = tmp_path / "quantized.onnx"
    for tower, inputs in inputs_by_tower.items():
        exported_path = directory / f"{tower}.onnx"
        quant_pre_process(exported_path, preprocessed_path)
        quantize_dynamic(preprocessed_path, quantized_path, per_channel=True, reduce_range=True)
        expected, preprocessed, quantized = (
            onnxruntime.InferenceSession(path).run(None, inputs)[0][0]
            for path in (exported_path, preprocessed_path, quantized_path)
        )
        assert expected @ preprocessed > 0.99999
        assert expected @ quantized > 0.95
        assert quantized_path.stat().st_size < exported_path.stat().st_size / 3


def test_tokenizer_json_matches_open_clip_tokenizer(tmp_path):
    texts = [
        "It's 9:45 — DON’T walk!!!",
        "Ünïcode 犬と猫 🐕 ΟΔΟΣ",
        "fish &amp; chips <b>",
        " tabs\tand\nlines ",
        "x " * 99,
    ]
    write_tokenizer(open_clip.SimpleTokenizer(), tmp_path)
    encodings = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode_batch(texts)
    assert [encoding.ids for encoding in encodings] == open_clip.tokenize(texts).tolist()


def test_deploy_page_runs_as_printed(make_teacher, scenes, tmp_path, monkeypatch, capsys):
    teacher = make_teacher()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOOPCLIP_HOME", raising=False)
    header = DEPLOY_PAGE.split("```csv\n")[1].splitlines()[0]
    products = [f"A-{path.stem},{path}" for path in sorted((scenes / "train").glob("*.png"))]
    Path("catalogue.csv").write_text("\n".join([header, *products]))
    Image.open(scenes / "test/00000.png").resize((80, 40)).save("photo.jpg")
    queries = DEPLOY_PAGE.split("```text\n")[1].split("```")[0]
    Path("queries.txt").write_text(queries)
    Path("searches.txt").write_text(queries + "".join(f"a chair of size {size}\n" for size in range(40)))
    Path("search.py").write_text(DEPLOY_PAGE.split("```python\n")[1].split("```")[0])
    for line in DEPLOY_PAGE.splitlines():
        if line.startswith("loopclip "):
            command_line = re.sub(r"--minutes \S+", "--steps 4", line).replace("laion2b", teacher)
            result = CliRunner().invoke(app, shlex.split(command_line)[1:], catch_exceptions=False)
            assert result.exit_code == 0
            assert "--caption-column" not in result.output  # an id is no caption
    assert all(word in result.stdout for word in ("recall", "text", "image", "teacher", "student", "mixed"))

    int8_section = Path("student/README.md").read_text().split("## What int8 costs")[1].split("## ")[0]
    assert all(f"{row} |" in int8_section for row in ("index_overlap", "text_overlap", "vision tower", "text tower"))
    index = pq.read_table("index.parquet").to_pydict()
    model, transform, tokenizer = loopclip.load_student("pair")
    query_embeddings = {
        "photo.jpg": model.requires_grad_(False).encode_image(transform(Image.open("photo.jpg"))[None], True),
        "a wooden chair": model.encode_text(tokenizer(["a wooden chair"]), True),
    }
    for query, embedding in query_embeddings.items():
        monkeypatch.setattr("sys.argv", ["search.py", query])
        capsys.readouterr()
        runpy.run_path("search.py")
        printed_cosines, keys = zip(*map(str.split, capsys.readouterr().out.splitlines()), strict=True)
        actual = [float(cosine) for cosine in printed_cosines]
        expected = dict(zip(index["sku"], np.array(index["embedding"]) @ embedding[0].numpy(), strict=True))
        assert actual == pytest.approx([expected[key] for key in keys], abs=0.03)
        assert actual == pytest.approx(sorted(expected.values(), reverse=True)[:10], abs=0.03)

    # Applying an ONNX export must import neither open_clip nor timm, which each take seconds.
    script = f"""import sys
sys.path.insert(0, {str(ROOT)!r})
import loopclip
loopclip.classify("student", "photo.jpg", classes="a,b")
print({{"open_clip", "timm"}} & set(sys.modules))"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"

    loopclip.export("pair", out="student", format="onnx", int8=True)
    assert "text tower's loss was not measured" in Path("student/README.md").read_text()
