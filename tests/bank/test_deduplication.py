"""Near duplicates are separated from distinct but similar images. All images are synthetic."""

import io
import random
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

import loopclip
from loopclip import UserError
from loopclip.bank import deduplication
from loopclip.bank.deduplication import ImageSet, find_near_duplicates
from loopclip.bank.images import decode_image, downscale_and_encode
from loopclip.bank.perceptual_hash import compute_perceptual_hash
from loopclip.bank.thumbnails import make_thumbnail
from loopclip.distill.demo import draw_scenes
from loopclip.evals.contamination import select_for_thumbnails


def draw_glyphs(image, rng, left, top, glyph_count, pixel_size=1):
    """Paste random bitmaps of 7 x 5 pixels, which stand in for text and are much faster to draw."""
    bits = np.random.default_rng(rng.getrandbits(32)).random((7, 6 * glyph_count)) < 0.4
    bits[:, 5::6] = False
    image.paste("black", (left, top), Image.fromarray(bits.repeat(pixel_size, 0).repeat(pixel_size, 1)))


def draw_document(seed, size=(240, 320), pixel_size=1):
    rng = random.Random(seed)
    image = Image.new("RGB", size, "white")
    for top in range(20, size[1] - 20, 14 * pixel_size):
        draw_glyphs(image, rng, 20, top, (size[0] - 40) // (6 * pixel_size), pixel_size)
    return image


def draw_form(seed, size=(240, 320), pixel_size=1):
    """Draw a form. Forms of different seeds differ in one field."""
    image = draw_document(0, size, pixel_size)
    image.paste("white", (0, 140, size[0], 190))
    ImageDraw.Draw(image).rectangle((40, 148, 200, 180), outline="black")
    draw_glyphs(image, random.Random(seed), 50, 158, 8, pixel_size)
    return image


def draw_product(seed):
    rng = random.Random(seed)
    image = Image.new("RGB", (200, 200), "white")
    ImageDraw.Draw(image).ellipse((30, 20, 170, 180), (200, 60, 60))
    draw_glyphs(image, rng, 80, 90, 3, pixel_size=2)
    return image


def recompress(image, scale=1.0, quality=90, resample=Image.Resampling.BICUBIC):
    encoded = io.BytesIO()
    size = round(image.width * scale), round(image.height * scale)
    image.resize(size, resample).save(encoded, "JPEG", quality=quality)
    return decode_image(encoded.getvalue())


def build_image_set(images):
    hashes = np.array([compute_perceptual_hash(image) for image in images])
    thumbnails = np.array([make_thumbnail(image) for image in images])
    return ImageSet(len(images), hashes.__getitem__, thumbnails.__getitem__)


def save_images(directory, images):
    directory.mkdir(parents=True)
    for index, image in enumerate(images):
        image.save(directory / f"{index}.png")
    return directory


@pytest.mark.parametrize("draw", [draw_document, draw_form, draw_product])
def test_find_near_duplicates_separates_duplicates_from_similar_images(draw, monkeypatch):
    monkeypatch.setattr(deduplication, "THUMBNAIL_CHUNK_SIZE", 16)
    evaluation_images = [recompress(draw(seed)) for seed in range(20)]
    distinct = [recompress(draw(seed)) for seed in range(20, 50)]
    duplicates = [recompress(image, quality=50) for image in evaluation_images[:5]]
    duplicates += [recompress(image, scale=0.5, quality=75) for image in evaluation_images[5:10]]
    duplicates += [
        recompress(image, scale=0.75, resample=Image.Resampling.NEAREST) for image in evaluation_images[10:15]
    ]
    pairs = find_near_duplicates(build_image_set(distinct + duplicates), build_image_set(evaluation_images))
    assert set(pairs[:, 0]) == set(range(30, 45))
    assert {(30 + index, index) for index in range(15)} <= set(map(tuple, pairs))


def test_find_near_duplicates_keeps_distinct_documents_of_another_size():
    evaluation_images = [draw_document(seed) for seed in range(10)]
    halved = [recompress(draw_document(seed), scale=0.5) for seed in range(5, 25)]
    pairs = find_near_duplicates(build_image_set(halved), build_image_set(evaluation_images))
    assert pairs.tolist() == [[index, index + 5] for index in range(5)]


def test_find_near_duplicates_separates_forms_downscaled_for_storage():
    forms = [draw_form(seed, (700, 900), pixel_size=2) for seed in range(10)]
    stored = [decode_image(downscale_and_encode(image, 448)) for image in forms[2:]]
    assert find_near_duplicates(build_image_set(stored), build_image_set(forms[:4])).tolist() == [[0, 2], [1, 3]]


def test_find_near_duplicates_keeps_distinct_small_drawings():
    training = [scene.image for scene in draw_scenes(120, "train")]
    evaluation_images = [scene.image for scene in draw_scenes(40, "test")]
    assert len(find_near_duplicates(build_image_set(training), build_image_set(evaluation_images))) == 0


def test_find_near_duplicates_matches_many_encodings_of_one_image():
    encodings = [recompress(draw_document(0), 0.6 + index / 100, 40 + 2 * index) for index in range(24)]
    pairs = find_near_duplicates(build_image_set(encodings[::2]), build_image_set(encodings[1::2]))
    assert set(pairs[:, 0]) == set(range(12))


def test_find_near_duplicates_tests_a_bounded_number_of_pairs_per_image(monkeypatch):
    tested_pairs = []
    monkeypatch.setattr(deduplication, "differs_only_by_noise", lambda *pair: tested_pairs.append(pair))
    images = [draw_product(seed) for seed in range(120)]
    find_near_duplicates(build_image_set(images[:60]), build_image_set(images[60:]))
    assert 60 <= len(tested_pairs) <= 2 * 120


def test_thumbnail_selection_skips_images_without_neighbors(monkeypatch):
    monkeypatch.setattr("loopclip.evals.contamination.LOOKALIKE_SAMPLE_SIZE", 100)
    hashes = np.random.default_rng(0).normal(0, 16, (300, 64)).astype(np.int8)
    hashes[100:120] = hashes[100]
    needs_thumbnail = select_for_thumbnails(ImageSet(300, hashes.__getitem__, None))
    assert np.flatnonzero(needs_thumbnail).tolist() == list(range(100, 120))


def test_bank_and_run_agree_on_duplicates_among_similar_images(build, train, tmp_path):
    forms = [draw_form(seed) for seed in range(56)]
    duplicates = [recompress(image, scale=0.5) for image in forms[40:44]]
    data = save_images(tmp_path / "data", forms[:40] + duplicates)
    evals = {"test": save_images(tmp_path / "scored", forms[40:50])}
    bank = build(tmp_path, data=data, evals=evals)
    excluded = {row["key"]: row["copy_of"] for row in loopclip.bank_sql("FROM excluded", bank=bank.root)}
    assert excluded == {f"data/{40 + index}.png": f"scored/{index}.png" for index in range(4)}

    trained_keys = loopclip.bank_sql("SELECT key FROM samples WHERE split = 'train' LIMIT 40", bank=bank.root)
    trained_paths = [tmp_path / row["key"] for row in trained_keys if row["key"] not in excluded]
    leaked = [recompress(Image.open(path), quality=60) for path in trained_paths[:4]]
    for label, images in (("new", forms[50:]), ("leaked", leaked)):
        save_images(tmp_path / "later" / label, images)
    run = train(bank=bank.root, steps=0)
    child = train(bank=bank.root, steps=0, init=run.name, where="row < 10")
    assert {row["dataset"]: row["images"] for row in child.scores} == {"holdout": 3, "test": 10}
    shutil.rmtree(bank.root)
    shutil.rmtree(run.folder)
    assert loopclip.evaluate(child, evals={"later": tmp_path / "later"})[0]["images"] == 6
    assert loopclip.score(child, tmp_path / "later")["images"] == 6


def test_adaptation_separates_duplicates_of_its_shots_from_similar_images(teacher, tmp_path):
    for offset, label in ((0, "invoice"), (10, "receipt")):
        forms = [draw_form(offset + index) for index in range(5)]
        save_images(tmp_path / "data" / "train" / label, forms[:2])
        save_images(tmp_path / "data" / "test" / label, [recompress(forms[0], scale=0.5), *forms[2:]])
    adapted = loopclip.adapt_fewshot(teacher, data=tmp_path / "data", shots=2, steps=1, home=tmp_path)
    assert adapted[0]["images"] == 6
    assert loopclip.score(adapted, tmp_path / "data" / "test", home=tmp_path)["images"] == 6


def test_build_draws_no_holdout_that_would_exclude_all_training_images(build, tmp_path):
    image = draw_product(0).resize((64, 64))
    data = save_images(tmp_path / "data", [recompress(image, quality=quality) for quality in range(70, 90)])
    assert build(tmp_path, data=data).revision.splits == {"train": 20, "holdout": 0}
    assert loopclip.verify_bank(home=tmp_path) == []


def test_build_refuses_eval_set_that_covers_all_training_images(build, tmp_path):
    data = save_images(tmp_path / "data", [draw_product(seed) for seed in range(6)])
    with pytest.raises(UserError, match="would have no training images"):
        build(tmp_path, data=data, evals={"test": shutil.copytree(data, tmp_path / "test")})
    assert build(tmp_path, data=data).revision.splits["train"] == 5
