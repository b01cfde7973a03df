"""Perceptual hashes match near duplicates and not merely similar images. All images are synthetic."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

import loopclip
from loopclip.bank import perceptual_hash
from loopclip.bank.images import decode_image
from loopclip.bank.perceptual_hash import NearDuplicateIndex, compute_perceptual_hash


def draw_noise(seed, size=(120, 90)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (7, 7, 3), np.uint8)).resize(size)


def recompress(image, scale=0.5, quality=50):
    data = io.BytesIO()
    image.resize((round(image.width * scale), round(image.height * scale))).save(data, "JPEG", quality=quality)
    return decode_image(data.getvalue())


def draw_polyline(seed):
    image = Image.new("RGB", (120, 120), "white")
    ImageDraw.Draw(image).line(np.random.default_rng(seed).integers(10, 110, 10).tolist(), "black", 2)
    return image


def draw_solid_color(seed):
    return Image.new("RGB", (50, 50), tuple(60 * int(step) for step in np.unravel_index(seed, (5, 5, 5))))


def draw_fixed_camera_frame(seed):
    image = draw_noise(1000, (200, 200))
    image.paste(draw_noise(seed, (25, 25)), (25 * (seed % 8), 25 * (seed // 8)))
    return image


def hash_images(images):
    return np.array([compute_perceptual_hash(image) for image in images])


@pytest.mark.parametrize("draw", [draw_noise, draw_polyline, draw_solid_color])
def test_find_nearest_matches_finds_only_duplicates(draw):
    index = NearDuplicateIndex(hash_images(map(draw, range(0, 60, 3))))
    actual = index.find_nearest_matches(hash_images(recompress(draw(seed)) for seed in range(60)))
    assert actual.tolist() == [-1 if seed % 3 else seed // 3 for seed in range(60)]


def test_match_radius_shrinks_for_fixed_camera_frames(monkeypatch):
    indexed_hashes, query_hashes = (
        hash_images(map(draw_fixed_camera_frame, seeds)) for seeds in (range(0, 64, 4), range(1, 64, 2))
    )
    assert (NearDuplicateIndex(indexed_hashes).find_nearest_matches(query_hashes) >= 0).mean() < 0.1
    assert (
        NearDuplicateIndex(indexed_hashes)
        .has_duplicate_in(hash_images(recompress(draw_fixed_camera_frame(seed)) for seed in range(0, 64, 4)))
        .all()
    )
    monkeypatch.setattr(perceptual_hash, "DENSITY_RADIUS_FRACTION", 100)  # the maximum radius matches most frames
    assert (NearDuplicateIndex(indexed_hashes).find_nearest_matches(query_hashes) >= 0).mean() > 0.5


def test_blocked_search_equals_brute_force(monkeypatch):
    monkeypatch.setattr(perceptual_hash, "HASH_CHUNK_SIZE", 130)
    monkeypatch.setattr(perceptual_hash, "DISTANCE_BLOCK_SIZE", 17)
    rng = np.random.default_rng(0)
    indexed_hashes = rng.normal(0, 16, (200, 64)).astype(np.int8)
    query_hashes = (indexed_hashes[rng.integers(200, size=400)] + rng.normal(0, 3, (400, 64))).round().astype(np.int8)
    scales = np.array([0.04] * 3 + [1 / 127] * 61)
    is_match = np.linalg.norm((query_hashes[:, None].astype(float) - indexed_hashes) * scales, axis=2) <= 0.28
    assert 100 < is_match.sum() < 300
    assert np.array_equal(NearDuplicateIndex(indexed_hashes).has_duplicate_in(query_hashes), is_match.any(0))
    assert np.array_equal(
        NearDuplicateIndex(indexed_hashes).find_nearest_matches(query_hashes),
        np.where(is_match.any(1), is_match.argmax(1), -1),
    )
    assert not NearDuplicateIndex(indexed_hashes).has_duplicate_in(query_hashes[:0]).any()
    assert (NearDuplicateIndex(indexed_hashes[:0]).find_nearest_matches(query_hashes) == -1).all()


def test_bank_excludes_and_lists_duplicates_of_evaluation_images(build, tmp_path):
    for directory_name in ("a", "b"):
        (tmp_path / directory_name).mkdir()
    for seed in range(40):
        draw_noise(seed).save(tmp_path / f"{'a' if seed >= 5 else 'b'}/{seed}.png")
        recompress(draw_noise(seed), scale=2 if seed % 2 else 0.5).save(tmp_path / f"a/{seed}.jpg")
    bank = build(tmp_path, data=tmp_path / "a", evals={"b": tmp_path / "b"})

    def parse_seed(key):
        return int(key.partition("/")[2].partition(".")[0])

    samples = loopclip.bank_sql("SELECT key, split FROM samples ORDER BY row", bank=bank.root)
    evaluation_seeds = {parse_seed(row["key"]) for row in samples if row["split"] != "train"}
    assert {parse_seed(samples[row]["key"]) for row in bank.get_split_rows("train")} == set(
        range(40)
    ) - evaluation_seeds
    pairs = loopclip.bank_sql("FROM excluded", bank=bank.root)
    assert all(parse_seed(row["key"]) == parse_seed(row["copy_of"]) for row in pairs)
    assert {row["reason"] for row in pairs} == {"a near copy is in b", "a near copy is in holdout"}
