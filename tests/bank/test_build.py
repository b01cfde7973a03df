"""Bank builds compared with unmodified open_clip, Zarr and DuckDB; split rules; import and consensus."""

import io
import json
import re
import shutil

import duckdb
import numpy as np
import open_clip
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import zarr
from PIL import Image

import loopclip
from loopclip import UserError
from loopclip.bank.store.crop_loader import load_crops
from loopclip.bank.store.reader import Bank
from loopclip.bank.write.hash_index import HashIndex
from loopclip.bank.write.holdout import compute_holdout_size
from loopclip.bank.write.workers import PreprocessingPool


def write_noise_images(directory, sizes, seed=0):
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for index, size in enumerate(sizes):
        Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize(size).save(directory / f"{index:03}.png")
    return directory


def load_reference_model(teacher):
    model, transform = open_clip.create_model_from_pretrained(teacher)
    return model.eval().requires_grad_(False), transform


def compute_min_cosine(expected, stored):
    return F.cosine_similarity(expected, torch.from_numpy(stored).float(), dim=-1).min()


def select_rows(bank, query):
    return [tuple(row.values()) for row in loopclip.bank_sql(query, bank=bank.root)]


@pytest.fixture(scope="module")
def reference_model(teacher):
    return load_reference_model(teacher)[0]


@pytest.fixture(scope="module")
def reference_tokenizer(teacher):
    return open_clip.get_tokenizer(teacher)


@pytest.mark.parametrize("resize_mode", ["shortest", "squash", "longest"])
@pytest.mark.parametrize("pooling", ["tok", "avg"])  # the native implementation, and open_clip's own forward pass
def test_image_features_match_open_clip(make_teacher, build, tmp_path, resize_mode, pooling):
    vision = {"image_size": 32, "patch_size": 8, "layers": 3, "width": 32, "head_width": 16, "pool_type": pooling}
    teacher = make_teacher(preprocess={"resize_mode": resize_mode, "mean": [0.2, 0.5, 0.7]}, vision_cfg=vision)
    directory = write_noise_images(tmp_path / "photos", [(32, 32), (61, 40), (33, 90), (17, 20), (1, 1), (80, 79)])
    bank = build(tmp_path, teacher=teacher, data=directory, tokens="all")
    model, transform = load_reference_model(teacher)
    images = torch.stack([transform(Image.open(path)) for path in sorted(directory.iterdir())])
    expected = model.forward_intermediates(images, image_output_fmt="NLC", image_output_extra_tokens=True)
    rows = np.arange(6)
    assert compute_min_cosine(expected["image_features"], bank.read_features("pooled", rows)) > 0.9999
    layer_outputs = zip(expected["image_intermediates_prefix"], expected["image_intermediates"], strict=True)
    expected_layers = torch.stack([torch.cat(pair, 1) for pair in layer_outputs], 1)
    assert compute_min_cosine(expected_layers, bank.read_features("layers", rows)) > 0.999


def test_text_features_match_open_clip(bank, reference_model, reference_tokenizer):
    caption_indices = np.arange(160)
    expected = reference_model.encode_text(reference_tokenizer(bank.read_caption_texts(caption_indices)))
    assert compute_min_cosine(expected, bank.read_caption_features(caption_indices)) > 0.99999
    classes = bank.read_split_classes("scenes-test")
    means = [
        reference_model.encode_text(reference_tokenizer(texts), normalize=True).mean(0) for texts in classes.prompts
    ]
    assert compute_min_cosine(torch.stack(means), classes.features) > 0.99999


def test_bf16_features_match_fp32(build, bank, tmp_path):
    bf16_bank = build(tmp_path, precision="bf16")
    rows = np.arange(160)
    expected = torch.from_numpy(bank.read_features("pooled", rows)).float()
    assert compute_min_cosine(expected, bf16_bank.read_features("pooled", rows)) > 0.999
    assert bf16_bank.revision.check_cosine > 0.999


def test_load_crops_reproduces_teacher_input(build, reference_model, tmp_path):
    directory = write_noise_images(tmp_path / "photos", [(50, 70), (90, 40), (400, 300), (600, 64)] * 3)
    bank = build(tmp_path, data=directory, views=4)
    rows = np.arange(12)
    for view_index in range(4):
        images = load_crops(bank, rows, view_index, 32).to_model_input(bank.teacher.preprocess, torch.device("cpu"))
        stored = bank.read_features("pooled", rows, view_index)
        assert compute_min_cosine(reference_model.encode_image(images), stored) > 0.9999
    assert len(np.unique(bank.read_features("params", np.zeros(4, int), np.arange(4)), axis=0)) == 4


def test_build_downscales_only_large_training_images(build, tmp_path, monkeypatch):
    monkeypatch.setattr("loopclip.bank.write.preprocessing.MIN_INPUT_SIDE", 32)
    training_directory = write_noise_images(tmp_path / "a", [(200, 150)] * 60, seed=60)
    eval_directory = write_noise_images(tmp_path / "b", [(200, 150)] * 3, seed=3)
    bank = build(tmp_path, data=training_directory, evals={"b": eval_directory})
    originals = {path.read_bytes() for path in (*training_directory.iterdir(), *eval_directory.iterdir())}
    for split in ("b", "holdout"):
        assert set(bank.read_encoded_images(bank.get_split_rows(split))) <= originals
    training_images = bank.read_encoded_images(bank.get_split_rows("train"))
    assert (85, 64) in {Image.open(io.BytesIO(data)).size for data in training_images}


def test_zarr_and_duckdb_read_bank_directly(bank):
    stored = zarr.open_group(bank.root / "features.zarr", mode="r")["part-000-000000/view1_pooled"][:]
    assert np.array_equal(stored, bank.read_features("pooled", np.arange(120), 1))
    counts = duckdb.sql(f"SELECT split, count(*) FROM '{bank.root}/samples/*.parquet' GROUP BY ALL").fetchall()
    assert dict(counts) == {"train": 114, "holdout": 6, "scenes-test": 40}


@pytest.mark.parametrize(("image_count", "expected"), [(1, 1), (20, 1), (3000, 150), (10**6, 2000)])
def test_holdout_size_is_five_percent_up_to_2000(image_count, expected):
    assert compute_holdout_size(image_count) == expected


def test_hash_index_finds_repeated_and_missing_hashes():
    index = HashIndex(np.array([7, -3, 7, 5]))
    assert [index.find_indices(query_hash).tolist() for query_hash in (7, -3, 6)] == [[0, 2], [1], []]
    assert index.find_first_indices(np.array([7, 5, 6, 8, -4])).tolist() == [0, 3, -1, -1, -1]


def test_build_excludes_duplicate_of_evaluation_image(build, tmp_path):
    training_directory = write_noise_images(tmp_path / "a", [(40, 40)] * 30)
    eval_directory = write_noise_images(tmp_path / "b", [(40, 40)] * 3, seed=1)
    Image.open(eval_directory / "001.png").save(training_directory / "copy.bmp")
    bank = build(tmp_path, data=training_directory, evals={"b": eval_directory})
    assert select_rows(bank, "FROM excluded") == [("a/copy.bmp", "the same image is in b", "b/001.png")]
    training_hashes = bank.read_content_hashes(bank.get_split_rows("train"))
    assert not np.isin(training_hashes, bank.read_content_hashes(bank.get_split_rows("b"))).any()


def test_group_by_holds_out_complete_groups(build, tmp_path):
    write_noise_images(tmp_path / "images", [(32, 32)] * 90)
    lines = [f"{index:03}.png,{index // 3:03}\n" for index in range(90)]
    (tmp_path / "t.csv").write_text("image,Product\n" + "".join(lines))
    bank = build(tmp_path, data=tmp_path / "t.csv", group_by="product")
    assert select_rows(bank, "SELECT count(*), count(DISTINCT product) FROM samples WHERE split = 'holdout'") == [
        (3, 1)
    ]


def test_limit_samples_every_class_and_is_part_of_request(build, tmp_path):
    bank = build(tmp_path, name="a", limit=20)
    query = "SELECT count(*), count(DISTINCT label) FROM samples WHERE split <> 'scenes-test'"
    assert select_rows(bank, query) == [(20, 20)]
    assert build(tmp_path, name="a", limit=20).content_hash == bank.content_hash
    with pytest.raises(UserError, match="other settings"):
        build(tmp_path, name="a", limit=21)


def test_build_skips_unreadable_images_up_to_a_third(build, tmp_path):
    directory = write_noise_images(tmp_path / "photos", [(32, 32)] * 9)
    (directory / "cut.png").write_bytes((directory / "000.png").read_bytes()[:80])
    ((key, reason),) = select_rows(build(tmp_path, data=directory), "FROM skipped")
    assert key == "photos/cut.png"
    assert reason.startswith("truncated")
    for index in range(6):
        (directory / f"{index}.jpg").write_text("<html>")
    with pytest.raises(UserError, match=r"Over a third.*not an image"):
        build(tmp_path, data=directory, name="bad")
    other_directory = write_noise_images(tmp_path / "other", [(32, 32)] * 9)
    assert build(tmp_path, data=other_directory, name="bad").revision_number == 1


def test_add_matches_single_build_and_rewrites_no_file(build, bank, tmp_path):
    initial = build(tmp_path, tokens="grid:2")
    modified_times = {path: (initial.root / path).stat().st_mtime_ns for path in initial.files}
    directory = write_noise_images(tmp_path / "more", [(40, 40)] * 25)
    extended = loopclip.add_to_bank(bank=initial.root, views=2, data=directory, device="cpu", precision="fp32")
    assert (extended.revision_number, Bank(initial.root, 1).content_hash) == (2, initial.content_hash)
    assert modified_times == {path: (initial.root / path).stat().st_mtime_ns for path in modified_times}
    rows = np.arange(120)
    assert np.array_equal(extended.read_features("layers", rows, 1), bank.read_features("layers", rows, 1))
    assert set(initial.get_split_rows("holdout")) < set(extended.get_split_rows("holdout"))
    assert loopclip.add_to_bank(bank=initial.root, data=directory, device="cpu").revision_number == 2


def test_search_bank_ranks_by_cosine(bank, scenes, reference_model, reference_tokenizer):
    results = loopclip.search_bank(scenes / "test" / "00007.png", bank=bank.root, top=1, precision="fp32")
    assert results[0]["key"].endswith("test/00007.png")
    query = "it's'; DROP TABLE samples"
    query_features = reference_model.encode_text(reference_tokenizer([query]), normalize=True)[0].numpy()
    expected = np.sort(bank.read_features("pooled", np.arange(160)).astype("f4") @ query_features)[::-1][:3]
    results = loopclip.search_bank(query, bank=bank.root, top=3, precision="fp32")
    assert [row["score"] for row in results] == pytest.approx(expected, abs=2e-3)


def test_build_rejects_teacher_without_weights(teacher, build, tmp_path):
    directory = shutil.copytree(teacher.removeprefix("local-dir:"), tmp_path / "bare")
    (directory / "open_clip_model.safetensors").unlink()
    with pytest.raises(UserError, match="did not load"):
        build(tmp_path, teacher=f"local-dir:{directory}")
    with pytest.raises(UserError, match="names no weights"):
        build(tmp_path, teacher="ViT-B-16")


def test_bank_info_rejects_newer_format(bank_copy):
    manifest = json.loads((bank_copy / "manifest.json").read_text())
    (bank_copy / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        loopclip.bank_info(bank=bank_copy)


def test_consensus_of_rotated_features_preserves_similarities(bank, scenes, tmp_path):
    keys = [key.partition(".csv/")[2] for (key,) in select_rows(bank, "SELECT key FROM samples ORDER BY row LIMIT 120")]
    features = bank.read_features("pooled", np.arange(120)).astype("f4")

    def import_rotated_features(embed_dim):
        rotation = np.linalg.qr(np.random.default_rng(embed_dim).normal(size=(embed_dim, 24)))[0].T
        path = tmp_path / f"{embed_dim}.parquet"
        pq.write_table(pa.table({"image_id": keys[::-1], "features": list((features @ rotation)[::-1])}), path)
        return loopclip.import_bank(path, data=scenes / "train.csv", home=tmp_path).root

    consensus = loopclip.consensus_bank(list(map(import_rotated_features, (24, 40, 31))), home=tmp_path)
    targets = consensus.read_features("consensus", np.arange(120)).astype("f4")
    assert np.abs(targets @ targets.T - features @ features.T).max() < 3e-3
    assert loopclip.verify_bank(bank=consensus.root) == []
    run = loopclip.distill(bank=consensus.root, arm="consensus", width=16, image_size=16, steps=2, home=tmp_path)
    assert run.scores[0]["agree_cos"] is not None
    assert (run.scores[0]["zero_shot"], run.scores[0]["i2t_r1"]) == (None, None)


def test_consensus_rejects_single_bank_name(bank, tmp_path):
    with pytest.raises(UserError, match="two or more"):
        loopclip.consensus_bank(str(bank.root), home=tmp_path)


@pytest.mark.parametrize("row_shift", [0, 1])
def test_import_checks_clip_retrieval_features_against_teacher(bank, scenes, teacher, tmp_path, row_shift):
    for name in ("img_emb", "metadata"):
        (tmp_path / "out" / name).mkdir(parents=True)
    np.save(tmp_path / "out/img_emb/img_emb_0.npy", np.roll(bank.read_features("pooled", np.arange(120)), row_shift, 0))
    image_paths = [f"/elsewhere/train/{index:05}.png" for index in range(120)]
    pq.write_table(pa.table({"image_path": image_paths}), tmp_path / "out/metadata/metadata_0.parquet")
    options = {"data": scenes / "train.csv", "teacher": teacher, "home": tmp_path, "precision": "fp32"}
    if row_shift:
        with pytest.raises(UserError, match="not this teacher's features"):
            loopclip.import_bank(tmp_path / "out", **options)
    else:
        assert loopclip.import_bank(tmp_path / "out", **options).revision.check_cosine > 0.9999


@pytest.mark.parametrize(
    "ids_text",
    [
        "".join(f"train/{index:05}.png\n" for index in range(119, -1, -1)),
        "\ufeffImage_ID\r\n" + "".join(f'"{index:05}.png"\r\n\r\n' for index in range(119, -1, -1)),
        "\n".join(map(str, range(119, -1, -1))),
    ],
    ids=["paths", "spreadsheet", "numbers"],
)
def test_import_joins_array_with_id_list(bank, scenes, tmp_path, ids_text):
    features = bank.read_features("pooled", np.arange(120))
    np.save(tmp_path / "f.npy", 3 * features[::-1].astype("f4"))
    (tmp_path / "ids.txt").write_bytes(ids_text.encode())
    options = {"data": scenes / "train.csv", "home": tmp_path}
    imported = loopclip.import_bank(tmp_path / "f.npy", ids=tmp_path / "ids.txt", **options)
    assert np.abs(imported.read_features("pooled", np.arange(120)) - features).max() < 1e-3
    with pytest.raises(UserError, match="--ids"):
        loopclip.import_bank(tmp_path / "f.npy", **options)
    np.save(tmp_path / "f.npy", features[1:])
    with pytest.raises(UserError, match=r"119 rows, but .* 120 ids"):
        loopclip.import_bank(tmp_path / "f.npy", ids=tmp_path / "ids.txt", **options)


def test_image_only_teacher_is_scored_by_knn(build, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(
        image_size=32, patch_size=8, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
    )
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "vit")
    bank = build(tmp_path, teacher=f"hf:{tmp_path / 'vit'}")
    assert bank.revision.check_cosine > 0.999
    assert bank.manifest.layers == (0, 1)
    scores = loopclip.distill(bank=bank.root, student="1b2i", steps=2, home=tmp_path).scores[-1]
    assert scores["zero_shot"] is None
    assert 0 <= scores["knn"] <= 1
    assert scores["teacher_knn"] is not None


def test_source_columns_do_not_shadow_split_query_columns(build, tmp_path):
    directory = write_noise_images(tmp_path / "images", [(32, 32)] * 30)
    lines = [f"{index:03}.png,x,y\n" for index in range(30)]
    (tmp_path / "t.csv").write_text("image,reason,exact_split\n" + "".join(lines))
    (tmp_path / "test").mkdir()
    shutil.copy(directory / "004.png", tmp_path / "test")
    bank = build(tmp_path, data=tmp_path / "t.csv", evals={"b": tmp_path / "test"})
    assert select_rows(bank, "SELECT reason FROM excluded") == [("the same image is in b",)]


def test_add_of_extended_directory_creates_no_duplicates(build, tmp_path):
    bank = build(tmp_path, data=write_noise_images(tmp_path / "photos", [(32, 32)] * 40))
    directory = write_noise_images(tmp_path / "photos", [(32, 32)] * 80)
    bank = loopclip.add_to_bank(bank=bank.root, data=directory, device="cpu")
    holdout_rows = bank.get_split_rows("holdout")
    content_hashes = bank.read_content_hashes(np.concatenate([bank.get_split_rows("train"), holdout_rows]))
    assert len(content_hashes) == len(set(content_hashes)) == 80
    assert len(holdout_rows) == 4


def test_layers_accepts_list_of_indices(build, tmp_path):
    directory = write_noise_images(tmp_path / "photos", [(32, 32)] * 3)
    assert build(tmp_path, data=directory, layers=[3, 1]).manifest.layers == (1, 3)


@pytest.mark.parametrize("option", ["views", "batch_size", "layers", "tokens", "job"])
def test_build_rejects_huge_number_with_flag_name(build, tmp_path, option):
    digits = "9" * 5000
    value = {"layers": digits, "tokens": f"grid:{digits}", "job": f"0/{digits}"}.get(option, 10**30)
    with pytest.raises(UserError, match=f"--{option.replace('_', '-')}"):
        build(tmp_path, **{option: value})


@pytest.mark.parametrize(("option", "value"), [("layers", "0,20"), ("tokens", "grid:16")])
def test_only_build_checks_layers_and_tokens_against_teacher(build, tmp_path, option, value):
    directory = write_noise_images(tmp_path / "photos", [(32, 32)] * 3)
    assert loopclip.preview_bank(data=directory, device="cpu", **{option: value})["disk_bytes"] > 0
    with pytest.raises(UserError, match=f"--{option} {value} is out of range"):
        build(tmp_path, data=directory, **{option: value})
    with pytest.raises(UserError, match=f"--{option} first is not valid"):
        loopclip.preview_bank(data=directory, device="cpu", **{option: "first"})


def test_progress_is_logged_during_captions_and_prompts(build, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("loopclip.runtime.console.LOG_INTERVAL_SECONDS", 0)
    build(tmp_path, limit=20)
    assert set(re.findall(r"left; now at \d+ (\w+)", capsys.readouterr().err)) == {"captions", "prompts"}


def test_class_prompts_are_embedded_once_across_splits_and_revisions(build, scenes, tmp_path, monkeypatch):
    prompts = []
    tokenize_texts = PreprocessingPool.tokenize_texts

    def record_prompts(pool, texts):
        prompts.extend(text for text in texts if text.startswith("a drawing of"))
        return tokenize_texts(pool, texts)

    monkeypatch.setattr(PreprocessingPool, "tokenize_texts", record_prompts)
    options = loopclip.SourceOptions(prompts=scenes.parent / "prompts.txt")
    bank = loopclip.add_to_bank(bank=build(tmp_path, limit=20), evals={"again": scenes / "test.csv"}, options=options)
    assert len(prompts) == len(set(prompts)) == len({name for entry in bank.sources for name in entry.classes})
