"""Everything that release 0.3.0 stored opens, scores the same, resumes and grows. write_format_2.py wrote it."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import loopclip
from loopclip.bank.store.manifest import sync_and_checksum
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.loading import load_teacher
from loopclip.bank.write.repair import repair_bank
from loopclip.distill.demo import save_scenes

DEVICE_OPTIONS = {"device": "cpu", "precision": "fp32"}
BANKS = ["clip", "siglip", "transformers"]
RUNS = ["default", "both-towers", "transformers", "text"]
EXPORTED_RUNS = {"safetensors": "default", "open_clip": "both-towers", "transformers": "transformers", "onnx": "text"}
TEXTS = ["a red ring", "A large GREEN cross &amp; a ring."]
IMAGE_PATH = "scenes/test/00000.png"
METRICS = ["agree_cos", "eff_rank", "zero_shot", "i2t_r1", "t2i_r5", "knn", "teacher_zero_shot", "rotated_agree_cos"]


@pytest.fixture(scope="module")
def original_workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-2")
    with tarfile.open(Path(__file__).with_name("workspace_format_2.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory / "workspace"


@pytest.fixture
def workspace(original_workspace, tmp_path):
    """A copy for each test, so that their order does not matter."""
    return shutil.copytree(original_workspace, tmp_path / "workspace")


@pytest.fixture(scope="module")
def expected_embeddings(original_workspace):
    return json.loads((original_workspace / "expected.json").read_text())


def test_bank_keeps_decoder_of_its_release(workspace, bank):
    buffer = io.BytesIO()
    Image.fromarray(np.array([[0, 4095]], np.uint16)).save(buffer, "TIFF")
    old_bank = Bank(workspace / "banks/clip")
    old_bank.manifest.save(old_bank.root)  # as `bank add` does, in the current format
    for opened, expected_white in ((old_bank, 16), (Bank(old_bank.root), 16), (bank, 255)):
        for image in (opened.decode_image(buffer.getvalue()), opened.decode_for_hash(buffer.getvalue())[0]):
            assert image.getpixel((1, 0)) == (expected_white,) * 3


def select_scores(rows):
    return {row["dataset"]: {name: row[name] for name in METRICS} for row in rows}


def read_recorded_scores(workspace, run):
    rows = loopclip.ledger_sql(f"SELECT * FROM ledger WHERE run = '{run}' AND kind = 'eval'", home=workspace)
    assert rows
    return {dataset: pytest.approx(scores, abs=1e-3) for dataset, scores in select_scores(rows).items()}


def read_splits(workspace, bank):
    return {
        row["key"]: row["split"]
        for row in loopclip.bank_sql("SELECT key, split FROM samples", bank=bank, home=workspace)
    }


def assert_same_embeddings(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), torch.tensor(expected), atol=1e-4, rtol=0)


def assert_model_matches(workspace, name, expected):
    model, transform, tokenizer = loopclip.load_student(name, home=workspace)
    assert_same_embeddings(
        model.encode_image(transform(Image.open(workspace / IMAGE_PATH))[None], True), expected["image"]
    )
    assert_same_embeddings(model.encode_text(tokenizer(TEXTS), True), expected["texts"])


@pytest.mark.parametrize("name", BANKS)
def test_bank_is_complete(workspace, name):
    loopclip.verify_bank(bank=name, home=workspace)
    query = "SELECT (SELECT count(*) FROM samples) AS samples, (SELECT count(*) FROM captions) AS captions"
    assert loopclip.bank_sql(query, bank=name, home=workspace) == [{"samples": 140, "captions": 140}]


@pytest.mark.parametrize("name", [*RUNS, "fewshot"])
def test_model_gives_recorded_embeddings(workspace, expected_embeddings, name):
    assert_model_matches(workspace, name, expected_embeddings[name])


def test_runs_load_without_their_banks(workspace, expected_embeddings):
    shutil.rmtree(workspace / "banks")
    for name in ("default", "text", "fewshot"):
        assert_model_matches(workspace, name, expected_embeddings[name])


@pytest.mark.parametrize("name", RUNS)
def test_run_gives_recorded_scores(workspace, name):
    expected = read_recorded_scores(workspace, name)
    assert select_scores(loopclip.evaluate(name, home=workspace, **DEVICE_OPTIONS)) == expected


@pytest.mark.parametrize("name", ["default", "text"])
def test_interrupted_run_resumes_to_weights_of_uninterrupted_run(workspace, weights, name):
    resumed = loopclip.distill(name=f"interrupted-{name}", home=workspace, device="cpu")
    finished = loopclip.distill(name=name, home=workspace, device="cpu")
    assert {row["step"] for row in resumed.scores} == {6}
    torch.testing.assert_close(weights(resumed), weights(finished), atol=1e-4, rtol=0)


def test_repeated_adaptation_finds_existing_result(workspace):
    ledger_path = workspace / "ledgers/fewshot.jsonl"
    expected_ledger = ledger_path.read_bytes()
    settings = {"shots": 1, "steps": 3, "lr": 0.03}
    (row,) = loopclip.adapt_fewshot("default", name="fewshot", home=workspace, **settings, **DEVICE_OPTIONS)
    assert row["step"] == 3
    assert ledger_path.read_bytes() == expected_ledger


def test_run_initializes_new_run(workspace, expected_embeddings):
    run = loopclip.distill(bank="clip", init="default", steps=0, batch_size=8, home=workspace, **DEVICE_OPTIONS)
    assert_model_matches(workspace, run.name, expected_embeddings["default"])


@pytest.mark.parametrize("export_format", EXPORTED_RUNS)
def test_export_gives_embeddings_of_its_run(workspace, expected_embeddings, export_format):
    export_directory = workspace / "exports" / export_format
    expected = expected_embeddings[EXPORTED_RUNS[export_format]]
    (workspace / "image").mkdir()
    shutil.copy(workspace / IMAGE_PATH, workspace / "image")
    path = loopclip.embed(export_directory, workspace / "image", out=workspace / "image.parquet", **DEVICE_OPTIONS)
    assert_same_embeddings(pq.read_table(path)["embedding"].to_pylist(), expected["image"])
    if export_format != "safetensors":  # it has only the image tower
        path = loopclip.embed(export_directory, text=TEXTS, out=workspace / "texts.parquet", **DEVICE_OPTIONS)
        assert_same_embeddings(pq.read_table(path)["embedding"].to_pylist(), expected["texts"])


def test_bank_grows_and_keeps_its_rows(workspace):
    old_splits = read_splits(workspace, "clip")
    old_features = Bank(workspace / "banks/clip").read_features("pooled", np.arange(140))
    expected_scores = read_recorded_scores(workspace, "default")
    table_path = save_scenes(workspace / "more", "added", 10)
    bank = loopclip.add_to_bank(bank="clip", data=table_path, views=3, home=workspace, **DEVICE_OPTIONS)
    loopclip.verify_bank(bank="clip", home=workspace)
    splits = read_splits(workspace, "clip")
    assert len(splits) == 150
    assert old_splits.items() <= splits.items()
    np.testing.assert_array_equal(bank.read_features("pooled", np.arange(140)), old_features)
    assert select_scores(loopclip.evaluate("default", home=workspace, **DEVICE_OPTIONS)) == expected_scores


def test_added_text_uses_text_cleaning_of_bank(workspace, expected_embeddings):
    """The run `transformers` has the teacher's text tower, so its recorded embeddings are the teacher's."""
    (workspace / "added.txt").write_text(TEXTS[1])
    bank = loopclip.add_to_bank(bank="transformers", texts=workspace / "added.txt", home=workspace, **DEVICE_OPTIONS)
    assert bank.read_texts(np.array([150])) == [TEXTS[1]]
    expected = expected_embeddings["transformers"]["texts"][1:]
    np.testing.assert_allclose(bank.read_text_features(np.array([150])), expected, atol=1e-3)


def test_repeated_build_of_moved_source_keeps_rows_and_features(workspace, contents):
    expected = contents(workspace / "banks/siglip")
    options = loopclip.SourceOptions(prompts=workspace / "prompts.txt")
    teacher = f"local-dir:{shutil.move(workspace / 'siglip-teacher', workspace / 'siglip')}"
    loopclip.build_bank(
        teacher=teacher, data=workspace / "scenes", name="siglip", options=options, home=workspace, **DEVICE_OPTIONS
    )
    assert len(read_splits(workspace, "siglip")) == 140
    actual = contents(workspace / "banks/siglip")
    assert all(actual[path] == content for path, content in expected.items() if path.parts[0] == "features.zarr")


def test_repaired_teacher_keeps_text_cleaning_of_bank(workspace, contents):
    """`rebuild_bank` replaces a repeated `bank build`, whose original teacher directory the archive lacks."""
    bank = Bank(workspace / "banks/transformers")
    expected = contents(bank.root / "teacher")[Path("open_clip_config.json")]
    teacher_directory = shutil.copytree(bank.root / "teacher", workspace / "teacher")
    (bank.root / "teacher/open_clip_config.json").unlink()

    def rebuild_bank(directory):
        load_teacher(f"hf:{teacher_directory}").save(directory / "teacher", "transformers")
        shutil.copytree(bank.root / "features.zarr", directory / "features.zarr", dirs_exist_ok=True)
        part = bank.parts[0]
        files = sync_and_checksum(directory, [directory / path for path in part.files])
        return bank.manifest.model_copy(update={"parts": (part.model_copy(update={"files": files}),)})

    repair_bank(bank.root, [], None, None, rebuild_bank)
    assert (bank.root / "teacher/open_clip_config.json").read_bytes() == expected
