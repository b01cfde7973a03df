"""`embed` for ingestion, and `bank search` with a student."""

import csv
import multiprocessing
import os
import random
import shutil
import signal
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import loopclip
from loopclip import UserError
from loopclip.bank import packed_images
from loopclip.distill.inference import image_pipeline
from loopclip.evals.embedder import Embedder

OPTIONS = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def run(varied_bank, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    return loopclip.distill(bank=varied_bank.root, student="2b2i", steps=0, home=home, **OPTIONS).folder


@pytest.fixture(scope="module")
def embed_directly(run):
    """A function that embeds one image file through the open_clip interface, without `embed`'s pipeline."""
    model, transform, _ = loopclip.load_student(run)
    return torch.no_grad()(lambda path: F.normalize(model.encode_image(transform(Image.open(path))[None]))[0].numpy())


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch of images that a model has embedded."""
    sizes = []
    embed_crops = Embedder.embed_crops

    def record_batch(embedder, crops):
        sizes.append(len(crops))
        return embed_crops(embedder, crops)

    monkeypatch.setattr(Embedder, "embed_crops", record_batch)
    return sizes


def save_image(path, seed):
    path.parent.mkdir(exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).resize((40, 40)).save(path)


@pytest.fixture
def photos(tmp_path):
    for index in range(12):
        save_image(tmp_path / f"photos/{index:02}.png", index)
    return tmp_path / "photos"


@pytest.fixture
def embed(run, tmp_path):
    """A function that embeds a source into index.parquet, and returns that file's columns if it was written."""

    def embed_source(source, model=run, **overrides):
        path = loopclip.embed(model, source, out=tmp_path / "index.parquet", **OPTIONS | overrides)
        return path and pq.read_table(path).to_pydict()

    return embed_source


@pytest.fixture
def assert_matches_directory(embed_directly):
    def compare_with_files(columns, directory):
        assert sorted(columns["key"]) == sorted(path.name for path in directory.iterdir())
        assert np.allclose(columns["embedding"], [embed_directly(directory / key) for key in columns["key"]], atol=1e-5)

    return compare_with_files


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_embed_resumes_after_kill_even_if_source_changed(embed, photos, batch_sizes, assert_matches_directory):
    def embed_until_killed():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        embed_crops = Embedder.embed_crops

        def kill_at_fourth_batch(embedder, crops):
            if len(batch_sizes) == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            return embed_crops(embedder, crops)

        Embedder.embed_crops = kill_at_fourth_batch
        embed(photos, batch_size=3)

    process = multiprocessing.get_context("fork").Process(target=embed_until_killed, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    (log_path,) = photos.parent.glob(".*.partial/*.log")
    log = bytearray(log_path.read_bytes())
    log[20] ^= 1  # corrupts the first image's entry
    log_path.write_bytes(log[:-5])  # truncates the ninth's
    save_image(photos / "01.png", 100)
    (photos / "02.png").rename(photos / "renamed.png")
    columns = embed(photos, batch_size=4)
    assert batch_sizes == [4, 2]
    assert_matches_directory(columns, photos)
    assert not list(photos.parent.glob(".*.partial"))


@pytest.mark.parametrize("seed", range(2))
def test_append_embeds_only_unseen_content_and_keeps_row_order(embed, embed_directly, photos, batch_sizes, seed):
    rng = random.Random(seed)
    expected = {}
    seed_by_name = {f"{index:02}.png": index for index in range(12)}
    indexed_seeds = {}
    for _ in range(5):
        prune = rng.random() < 0.4
        batch_sizes.clear()
        columns = embed(photos, append=True, prune=prune)
        assert sum(batch_sizes) == sum(value not in indexed_seeds.values() for value in seed_by_name.values())
        expected |= {name: embed_directly(photos / name) for name in sorted(seed_by_name)}
        expected = {name: value for name, value in expected.items() if name in seed_by_name or not prune}
        indexed_seeds = {name: (indexed_seeds | seed_by_name)[name] for name in expected}
        assert columns["key"] == list(expected)
        assert np.allclose(columns["embedding"], list(expected.values()), atol=1e-5)
        for name in (f"{index:02}.png" for index in rng.sample(range(16), 5)):
            if name in seed_by_name and rng.random() < 0.4:
                del seed_by_name[name]
                (photos / name).unlink()
            else:
                seed_by_name[name] = rng.randrange(30)
                save_image(photos / name, seed_by_name[name])


def test_append_keeps_row_of_unreadable_image(embed, photos):
    expected = embed(photos)
    (photos / "03.png").write_bytes(b"half an upload")
    assert embed(photos, append=True, prune=True) == expected
    assert "03.png" not in embed(photos)["key"]


def test_append_rejects_other_model_and_edited_file(embed, photos, run, varied_bank, tmp_path):
    embed(photos)
    path = tmp_path / "index.parquet"
    original_bytes = path.read_bytes()
    with pytest.raises(UserError, match="would mix"):
        embed(photos, "teacher", bank=varied_bank.root, append=True, force=True)
    assert path.read_bytes() == original_bytes
    table = pq.read_table(path)
    for edited_table, message in (
        (table.append_column("note", table["key"]), "extra columns"),
        (table.replace_schema_metadata(), "does not record"),
    ):
        pq.write_table(edited_table, path)
        with pytest.raises(UserError, match=message):
            embed(photos, append=True)


def test_append_replaces_another_sources_rows_only_with_force(embed, embed_directly, photos, tmp_path):
    expected = embed(photos)
    save_image(tmp_path / "more/new.png", 50)
    assert embed(tmp_path / "more", append=True, prune=True)["key"] == [*expected["key"], "new.png"]
    save_image(tmp_path / "more/00.png", 51)
    with pytest.raises(UserError, match=r"'00\.png'.*another source"):
        embed(tmp_path / "more", append=True)
    columns = embed(tmp_path / "more", append=True, force=True)
    assert np.allclose(columns["embedding"][0], embed_directly(tmp_path / "more/00.png"), atol=1e-5)


def test_embed_carries_every_id_of_a_table(embed, photos, tmp_path, batch_sizes):
    rows = [("007", "photos/00.png", "a"), ("8", "photos/01.png", "b"), ("9", "photos/00.png", "c")]
    with (tmp_path / "items.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("SKU", "image", "key"), *rows, ("10", "photos/missing.png", "d")])
    columns = embed(tmp_path / "items.csv")
    assert sorted(zip(columns["SKU"], columns["key"], strict=True)) == [row[:2] for row in rows]
    assert columns["embedding"][0] == columns["embedding"][1] and batch_sizes == [2]
    assert embed(tmp_path / "items.csv", id_column="key")["source_key"] == ["a", "c", "b"]
    assert len(embed(tmp_path / "items.csv", id_column="none")["key"]) == 2
    with pytest.raises(UserError, match="SKU, key"):
        embed(tmp_path / "items.csv", id_column="ean")

    def save_shard(image_count):
        images = [path.read_bytes() for path in sorted(photos.iterdir())[:image_count]]
        pq.write_table(pa.table({"id": [2**62 + index for index in range(image_count)], "image": images}), shard_path)

    shard_path = tmp_path / "shard.parquet"
    save_shard(2)
    embed(shard_path)
    save_shard(3)
    assert embed(shard_path, append=True)["id"] == [2**62, 2**62 + 1, 2**62 + 2] and batch_sizes[-1] == 1


def test_jobs_divide_splits_and_last_one_writes(embed, scenes, batch_sizes):
    expected = embed(scenes)
    batch_sizes.clear()
    assert [embed(scenes, job=job) for job in ("3/5", "0/5", "3/5", "4/5", "1/5")] == [None] * 5
    actual = embed(scenes, job="2/5")
    assert sum(batch_sizes) == 160 and actual["key"] == expected["key"]
    assert np.allclose(actual["embedding"], expected["embedding"], atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_accelerator_pipeline_keeps_each_embedding_with_its_key(embed, varied_bank, scenes, tmp_path, monkeypatch):
    directory = shutil.copytree(scenes / "test", tmp_path / "copy")
    for index, size in enumerate([(600, 90), (40, 50), (900, 900), (70, 530), (33, 33)]):  # reordered by size class
        with Image.open(directory / f"{index:05}.png") as image:
            image.resize(size).save(directory / f"{index:05}-resized.png")
    (directory / "00002-broken.png").write_bytes(b"")
    expected = embed(directory, "teacher", bank=varied_bank.root)
    monkeypatch.setattr(image_pipeline, "should_fork_workers", lambda _: True)
    monkeypatch.setattr(packed_images, "should_send_whole_images", lambda *_: True)
    for batch_size in (3, 40):
        actual = embed(directory, "teacher", bank=varied_bank.root, batch_size=batch_size)
        assert actual["key"] == expected["key"] and len(actual["key"]) == 45
        assert (np.array(actual["embedding"]) * expected["embedding"]).sum(1).min() > 0.999


def test_embed_teacher_computes_only_images_that_bank_lacks(
    embed, varied_bank, varied_teacher, scenes, tmp_path, batch_sizes
):
    directory = shutil.copytree(scenes / "test", tmp_path / "copy")
    save_image(directory / "new.png", 0)
    actual = embed(directory, "teacher", bank=varied_bank.root)
    assert batch_sizes == [1]
    assert embed(directory, varied_teacher, append=True) == actual  # the same weights under another name
    expected = embed(directory, varied_teacher)
    assert sum(batch_sizes) == 42 and np.allclose(actual["embedding"], expected["embedding"], atol=1e-3)


def test_search_bank_embeds_query_with_student(run, embed_directly, varied_bank, bank, scenes, tmp_path):
    query = scenes / "test/00007.png"
    scores = varied_bank.read_features("pooled", np.arange(160)).astype("f4") @ embed_directly(query)
    rows = loopclip.search_bank(query, model=run, bank=varied_bank.root, top=3, **OPTIONS)
    assert [row["score"] for row in rows] == pytest.approx(np.sort(scores)[::-1][:3], abs=1e-3)
    assert rows[0]["score"] < 0.99  # the teacher would find the query itself
    export = loopclip.export(run, out=tmp_path, towers="vision")
    export_rows = loopclip.search_bank(query, model=export, bank=varied_bank.root, top=3, **OPTIONS)
    assert [row["key"] for row in export_rows] == [row["key"] for row in rows]
    for model in (run, export):
        with pytest.raises(UserError, match="embedding space"):
            loopclip.search_bank(query, model=model, bank=bank.root, **OPTIONS)
