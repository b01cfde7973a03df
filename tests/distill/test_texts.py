"""Distilling a text tower from lists of texts. The texts are synthetic, and the teacher is untrained."""

import json
import shutil
from itertools import product

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F

import loopclip
from loopclip import UserError
from loopclip.bank.store.reader import Bank
from loopclip.bank.write.text_files import NewTexts
from loopclip.distill.runs.checkpoint import load_run_config, load_training_texts
from loopclip.distill.student import Student
from loopclip.ledgers.summary import format_score_summary
from tests.distill.test_resume import interrupt_at_step

CPU_OPTIONS = {"device": "cpu", "precision": "fp32"}
LINES = [
    " ".join(words)
    for words in product(
        ("one", "two", "old", "new", "wet", "dry", "big", "tiny"),
        ("cat", "dog", "car", "boat", "tree", "house", "bird", "horse", "chair", "lamp"),
        ("at night", "in snow", "on sand", "by a lake", "indoors", "in town", "at dawn", "in fog", "alone", "far away"),
    )
]


def write_lines(path, lines):
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def read_text_splits(bank):
    return {row["text"]: row["split"] for row in loopclip.bank_sql("SELECT text, split FROM texts", bank=bank)}


def read_holdout_texts(bank):
    return [text for text, split in read_text_splits(bank).items() if split == "holdout"]


def read_training_texts(run):
    return load_training_texts(run.folder, load_run_config(run.folder), Bank(run.bank)).read_strings()


@pytest.fixture(scope="module")
def texts_path(tmp_path_factory):
    """A file of LINES, with blank lines and with duplicates that differ in case and whitespace."""
    return write_lines(
        tmp_path_factory.mktemp("log") / "log.txt", [*LINES, "", " ", *(f" {line.upper()}" for line in LINES[:50])]
    )


@pytest.fixture(scope="module")
def text_bank(teacher, texts_path, tmp_path_factory):
    """A read-only bank that has only texts."""
    return loopclip.build_bank(
        teacher=teacher, texts=texts_path, name="log", home=tmp_path_factory.mktemp("home"), **CPU_OPTIONS
    )


@pytest.fixture(scope="module")
def embed_with_teacher(teacher):
    """A function that returns the teacher's L2-normalized text embeddings, computed by open_clip."""
    model = open_clip.create_model(teacher).eval()
    tokenizer = open_clip.get_tokenizer(teacher)
    return lambda texts: model.encode_text(tokenizer(texts), normalize=True).detach()


@pytest.fixture
def train_text(text_bank, tmp_path):
    shutil.copytree(text_bank.root, tmp_path / "banks/log")

    def train_text(**changes):
        defaults = {"bank": "log", "recipe": "text", "text_speedup": 2, "steps": 4, "batch_size": 16, "home": tmp_path}
        return loopclip.distill(**defaults | CPU_OPTIONS | changes)

    return train_text


def test_bank_stores_each_text_once_with_teacher_embedding(text_bank, embed_with_teacher):
    rows = loopclip.bank_sql("FROM texts", bank=text_bank)
    assert [row["text"] for row in rows] == LINES
    assert len(read_holdout_texts(text_bank)) == 40
    torch.testing.assert_close(
        torch.tensor([row["embedding"] for row in rows]), embed_with_teacher(LINES), atol=1e-3, rtol=0
    )
    info = loopclip.bank_info(bank=text_bank)
    assert (info["texts"], info["held_out_texts"], info["sources"]) == (800, 40, [])
    assert info["check_cosine"] > 0.999


def test_interrupted_sharded_and_repaired_builds_give_identical_bytes(
    text_bank, teacher, texts_path, tmp_path, contents, monkeypatch
):
    def build(home, **changes):
        return loopclip.build_bank(
            **{"teacher": teacher, "texts": texts_path, "name": "log", "home": home} | CPU_OPTIONS | changes
        )

    def extract_first_part_only(texts, name, start, *rest):
        if start:
            raise InterruptedError
        return extract_part(texts, name, start, *rest)

    extract_part = NewTexts.extract_part
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(NewTexts, "extract_part", extract_first_part_only)
        build(tmp_path)
    bank = build(tmp_path)
    assert contents(bank.root) == contents(text_bank.root)
    assert build(tmp_path / "jobs", job="1/2") is None
    assert contents(build(tmp_path / "jobs", job="0/2").root) == contents(text_bank.root)

    corrupt_path = bank.root / "features.zarr/texts-001-000001/pooled/c.0.0"
    corrupt_path.write_bytes(bytes(corrupt_path.stat().st_size))
    assert [row["part"] for row in loopclip.verify_bank(bank=bank)] == ["texts-001-000001"]
    assert contents(build(tmp_path).root) == contents(text_bank.root)
    with pytest.raises(UserError, match="bank add"):
        build(tmp_path, texts=write_lines(tmp_path / "other.txt", LINES[1:]))


def test_text_bank_supports_add_and_revert(text_bank, scenes, tmp_path):
    bank_directory = shutil.copytree(text_bank.root, tmp_path / "banks/log")
    longer = write_lines(tmp_path / "longer.txt", [*(f"no {line}" for line in LINES[:200]), *LINES])
    assert [
        loopclip.add_to_bank(bank=bank_directory, texts=longer, **CPU_OPTIONS).revision_number for _ in range(2)
    ] == [2, 2]
    extended_splits = read_text_splits(bank_directory)
    assert len(extended_splits) == 1000
    assert len(read_holdout_texts(bank_directory)) == 50
    assert read_text_splits(text_bank).items() <= extended_splits.items()
    assert (
        loopclip.add_to_bank(bank=bank_directory, data=scenes, limit=40, **CPU_OPTIONS).revision.splits["holdout"] == 2
    )
    assert read_text_splits(bank_directory) == extended_splits
    assert loopclip.revert_bank(1, bank=bank_directory).sources == ()
    assert read_text_splits(bank_directory) == read_text_splits(text_bank)
    assert loopclip.verify_bank(bank=bank_directory) == []


def test_manifest_without_texts_has_no_text_fields(bank):
    manifest = json.loads((bank.root / "manifest.json").read_text())
    assert not any("text" in key for entry in manifest["revisions"] + manifest["parts"] for key in entry)


def test_text_run_improves_and_scores_match_loaded_model(train_text, text_bank, embed_with_teacher, tmp_path):
    run = train_text(steps=150, eval_every=150)
    (row,) = run.scores
    texts = read_holdout_texts(text_bank)
    (initial_row,) = loopclip.ledger_sql(
        "SELECT centred_cos FROM ledger WHERE kind = 'eval' AND step = 0", home=tmp_path
    )
    assert row["centred_cos"] > initial_row["centred_cos"] > row["floor_centred_cos"] + 0.3
    assert sorted(read_training_texts(run) + texts) == sorted(LINES)

    model, _, tokenizer = loopclip.load_student(run)
    student_embeddings = model.encode_text(tokenizer(texts), True).detach()
    teacher_embeddings = embed_with_teacher(texts)
    center = teacher_embeddings.mean(0)
    centered_cosine = F.cosine_similarity(student_embeddings - center, teacher_embeddings - center).mean().item()
    assert row["centred_cos"] == pytest.approx(centered_cosine, abs=2e-3)
    is_self_match = torch.tensor([[line == text for line in LINES] for text in texts])
    gallery = embed_with_teacher(LINES)
    actual_top = (student_embeddings @ gallery.T).masked_fill(is_self_match, -2).topk(10).indices
    expected_top = (teacher_embeddings @ gallery.T).masked_fill(is_self_match, -2).topk(10).indices
    overlap = np.mean([np.isin(*indices).mean() for indices in zip(actual_top, expected_top, strict=True)])
    assert row["index_overlap"] == pytest.approx(overlap, abs=0.02)
    assert (row["dataset"], row["images"], row["headline"]) == ("texts", 40, "index_overlap")
    assert "nearest texts" in format_score_summary(row)
    assert loopclip.evaluate(run)[0]["kept"] == row["kept"] == pytest.approx(overlap, abs=0.05)
    assert loopclip.list_workspace(home=tmp_path)[-1]["score"] == row["index_overlap"]
    assert "40 texts" in loopclip.write_report(home=tmp_path).read_text()


def test_text_run_resumes_exactly_without_queries_option(train_text, weights, tmp_path):
    queries = write_lines(tmp_path / "queries.txt", LINES[:100])
    with interrupt_at_step(2):
        train_text(name="stopped", queries=queries)
    resumed = loopclip.distill(name="stopped", device="cpu", home=tmp_path)
    uninterrupted = train_text(name="uninterrupted", queries=queries)
    torch.testing.assert_close(weights(resumed), weights(uninterrupted), rtol=0, atol=0)
    assert [(row["dataset"], row["images"]) for row in uninterrupted.scores] == [("texts", 40), ("queries", 100)]
    later = write_lines(tmp_path / "later.txt", ["a new query", *read_training_texts(uninterrupted)[:5], LINES[0]])
    assert loopclip.evaluate(uninterrupted, queries=later)[1]["images"] == 2


def test_child_is_not_scored_on_parent_training_texts(train_text, teacher, tmp_path):
    parent = train_text(name="parent")
    lines = write_lines(tmp_path / "seen.txt", read_training_texts(parent)[:100])
    bank = loopclip.build_bank(teacher=teacher, texts=lines, home=tmp_path, **CPU_OPTIONS)
    assert len(read_holdout_texts(bank)) == 5
    assert train_text(bank=bank, init="parent", text_speedup=None).scores == []


def build_truncated_bank(teacher, tmp_path, name, endings):
    """Build a bank whose texts get each of `endings` after the tokenizer's 16 tokens, where it is truncated."""
    lines = [f"{line}{' and so on' * 5} {ending}" for line in LINES[:100] for ending in endings]
    return loopclip.build_bank(
        teacher=teacher, texts=write_lines(tmp_path / f"{name}.txt", lines), home=tmp_path, **CPU_OPTIONS
    )


def test_texts_with_the_tokens_of_a_held_out_text_are_not_trained_on(train_text, teacher, tmp_path):
    bank = build_truncated_bank(teacher, tmp_path, "pairs", ["first", "second"])
    trained_texts = read_training_texts(train_text(bank=bank, steps=0))
    tokenizer = open_clip.get_tokenizer(teacher)
    holdout_tokens = set(map(tuple, tokenizer(read_holdout_texts(bank)).tolist()))
    assert holdout_tokens.isdisjoint(map(tuple, tokenizer(trained_texts).tolist()))
    assert len(trained_texts) == 200 - 2 * len(holdout_tokens)


def test_child_is_not_scored_on_texts_that_tokenize_like_its_parents(train_text, teacher, tmp_path):
    parent = train_text(bank=build_truncated_bank(teacher, tmp_path, "first", ["first"]), steps=0)
    bank = build_truncated_bank(teacher, tmp_path, "second", ["second"])
    expected_count = sum(
        text.replace("second", "first") not in read_training_texts(parent) for text in read_holdout_texts(bank)
    )
    child = train_text(bank=bank, init=parent.name, text_speedup=None, steps=0)
    assert sum(row["images"] for row in child.scores) == expected_count < len(read_holdout_texts(bank))


def test_text_run_on_image_bank_excludes_scored_texts_and_reads_no_image(
    train_text, bank_copy, teacher, tmp_path, monkeypatch
):
    def read_captions(operator):
        query = f"SELECT text FROM captions JOIN samples USING (key) WHERE split {operator} 'train'"
        return {row["text"] for row in loopclip.bank_sql(query, bank=bank_copy)}

    scored = read_captions("<>")
    prompt = Bank(bank_copy).read_split_classes("scenes-test").prompts[0][1]
    lines = [*LINES[:100], *(text.upper() for text in scored), prompt]
    loopclip.add_to_bank(bank=bank_copy, texts=write_lines(tmp_path / "log.txt", lines), **CPU_OPTIONS)
    with monkeypatch.context() as patch:
        patch.delattr(Bank, "read_encoded_images")
        patch.delattr(Student, "encode_image")
        run = train_text(bank=bank_copy, queries=write_lines(tmp_path / "queries.txt", LINES[:10]))
    texts = set(read_training_texts(run))
    assert texts & set(lines) == set(LINES[10:100]) - set(read_holdout_texts(bank_copy))
    assert set() < texts - set(lines) <= read_captions("=") - scored
    rows = {row["dataset"]: row for row in run.scores}
    test_row = rows["scenes-test"]
    assert list(rows) == ["holdout", "scenes-test", "texts"]
    assert test_row["index_overlap"] is test_row["agree_cos"] is None
    assert test_row["index_t2i_r1"] == test_row["t2i_r1"] is not None
    assert 0 < test_row["index_text_overlap"] <= 1
    assert "scenes-test" in loopclip.write_report(home=tmp_path).read_text()

    images = torch.randn(2, 3, 32, 32)
    expected = open_clip.create_model(teacher).eval().encode_image(images)
    torch.testing.assert_close(loopclip.load_student(run)[0].encode_image(images), expected, atol=1e-4, rtol=0)


def test_text_run_trains_on_captions_without_text_file(train_text, bank):
    assert [row["dataset"] for row in train_text(bank=bank).scores] == ["holdout", "scenes-test"]


def test_both_towers_train_on_text_file_and_uncaptioned_images(build, train, scenes, texts_path, tmp_path, weights):
    photos = tmp_path / "photos"
    photos.mkdir()
    for index, image in enumerate(sorted(scenes.rglob("*.png"))[:40]):
        shutil.copy(image, photos / f"{index}.png")
    bank = build(tmp_path, data=photos, texts=texts_path, options=None)
    untrained_run = train(bank=bank, text="1b2i", steps=0)
    run = train(bank=bank, text="1b2i", steps=4)
    assert not torch.equal(weights(untrained_run)["text.head"], weights(run)["text.head"])
    image_row, text_row = run.scores
    assert image_row["index_text_overlap"] is not None
    assert image_row["text_queries"] == text_row["images"] == 40


def test_text_tower_exports_in_int8(train_text, tmp_path):
    pytest.importorskip("onnxruntime")
    output_directory = loopclip.export(train_text(), out=tmp_path / "out", format="onnx", towers="text", int8=True)
    assert [path.name for path in output_directory.glob("*.onnx")] == ["text.onnx"]
    card = (output_directory / "README.md").read_text()
    assert "Measured at export, on 40 held-out texts." in card
    assert "on 760 texts" in card


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": "default"}, "Use --recipe text"),
        ({"recipe": "default", "student": "frozen", "text_speedup": None}, "nothing would train"),
        ({"arm": "clipkd"}, "The term clip needs images"),
        ({"speedup": 4}, "--text-speedup"),
        ({"embed_dim": 8}, "Leave out --embed-dim"),
    ],
)
def test_text_run_rejects_conflicting_options(train_text, changes, message):
    with pytest.raises(UserError, match=message):
        train_text(**changes)


def test_texts_require_teacher_with_text_tower(scenes, texts_path, tmp_path):
    names = [f"train/{path.name}" for path in sorted((scenes / "train").iterdir())]
    np.save(tmp_path / "features.npy", np.random.default_rng(0).normal(size=(len(names), 8)).astype("f4"))
    ids = write_lines(tmp_path / "ids.txt", names)
    bank = loopclip.import_bank(tmp_path / "features.npy", ids=ids, data=scenes / "train.csv", home=tmp_path)
    with pytest.raises(UserError, match="--texts needs a text tower"):
        loopclip.add_to_bank(bank=bank, texts=texts_path)
    with pytest.raises(UserError, match="distils a text tower"):
        loopclip.distill(bank=bank, recipe="text", home=tmp_path)


def test_build_bank_rejects_invalid_text_files(teacher, tmp_path):
    (tmp_path / "latin.txt").write_bytes("café".encode("latin-1"))
    write_lines(tmp_path / "blank.txt", ["", " "])
    for name, cause in [("latin.txt", "not UTF-8"), ("blank.txt", "holds no text"), ("absent.txt", "Cannot read")]:
        with pytest.raises(UserError, match=cause):
            loopclip.build_bank(teacher=teacher, texts=tmp_path / name, home=tmp_path)
