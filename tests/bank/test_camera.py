"""Large JPEGs, which a bank decodes at a reduced size."""

import io
import shutil
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image

import loopclip
from loopclip.bank.deduplication import load_bank_thumbnails
from loopclip.bank.images import UnreadableImageError, compute_content_hash, decode_image, decode_reduced
from loopclip.bank.thumbnails import make_thumbnail
from loopclip.bank.transforms import get_center_crop_params
from loopclip.bank.write.holdout import HOLDOUT_RANK_LIMIT, compute_holdout_rank_bound
from loopclip.evals.contamination import (
    FINGERPRINT_DTYPE,
    TrainingImageIndex,
    attach_thumbnails,
    compute_fingerprint,
    load_bank_fingerprints,
)


def encode_photo(seed, size=(1400, 1050), format="JPEG", **options):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    data = io.BytesIO()
    Image.fromarray(coarse).resize(size).save(data, format, **options)
    return data.getvalue()


@pytest.fixture(scope="module")
def photo_bank(build, photo_directory, tmp_path_factory):
    """A read-only bank of `photo_directory`."""
    return build(tmp_path_factory.mktemp("workspace"), data=photo_directory)


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for seed in range(30):
        (directory / f"{seed}.jpg").write_bytes(encode_photo(seed))
    return directory


def get_rows_and_filenames(bank, split):
    """Return the rows of `split` and their file names."""
    keys = {
        sample["row"]: sample["key"] for sample in loopclip.bank_sql("SELECT row, key FROM samples", bank=bank.root)
    }
    return bank.get_split_rows(split), [keys[row].split("/")[-1] for row in bank.get_split_rows(split)]


def compute_min_cosine_to_open_clip(teacher, bank, directory, split):
    model, transform = open_clip.create_model_from_pretrained(teacher)
    rows, names = get_rows_and_filenames(bank, split)
    with torch.no_grad():
        expected = model.eval().encode_image(torch.stack([transform(Image.open(directory / name)) for name in names]))
    return F.cosine_similarity(expected, torch.from_numpy(bank.read_features("pooled", rows)).float()).min()


@pytest.mark.parametrize(
    ("size", "format", "expected"),
    [
        ((4000, 3000), "JPEG", (1000, 750)),
        ((1920, 1080), "JPEG", (960, 540)),
        ((6000, 4000), "JPEG", (750, 500)),
        ((4000, 895), "JPEG", (4000, 895)),
        ((1400, 1050), "BMP", (1400, 1050)),
    ],
)
def test_decode_reduced_reduces_only_large_jpegs(size, format, expected):
    image, is_reduced = decode_reduced(encode_photo(0, size, format))
    assert (image.size, is_reduced) == (expected, expected != size)


def test_decoder_version_2_keeps_512_pixels():
    assert decode_reduced(encode_photo(0, (2400, 1800)), version=2)[0].size == (1200, 900)


def test_bank_stores_reduced_jpeg_near_target_size_without_resizing(build, teacher, tmp_path):
    directory = tmp_path / "photos"
    directory.mkdir()
    for seed in range(30):
        (directory / f"{seed}.jpg").write_bytes(encode_photo(seed, (1280, 960)))
    bank = build(tmp_path, data=directory)
    stored_sizes = {decode_image(data).size for data in bank.read_encoded_images(bank.get_split_rows("train"))}
    assert stored_sizes == {(640, 480), (1280, 960)}  # the latter were candidates for the hold-out
    assert compute_min_cosine_to_open_clip(teacher, bank, directory, "train") > 0.999


@pytest.mark.parametrize(("format_version", "group_by", "expected"), [(3, None, 510), (3, "sku", 810), (2, None, 810)])
def test_rank_bound_limits_images_that_are_decoded_whole(format_version, group_by, expected):
    # 8,000 images hold out 400. The margin is 5 × √400 + 10 for single images, and otherwise 400 + 10.
    bank = SimpleNamespace(
        manifest=SimpleNamespace(sources=[SimpleNamespace(split="train", count=8000)], group_by=group_by),
        revision=SimpleNamespace(format_version=format_version),
        added_source_ids=[0],
    )
    assert 8000 * compute_holdout_rank_bound(bank) / HOLDOUT_RANK_LIMIT == pytest.approx(expected)


def test_decode_reduced_applies_orientation_and_ignores_other_metadata():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    plain, commented, upright = (
        decode_reduced(encode_photo(0, **options))[0] for options in ({}, {"comment": "a"}, {"exif": exif})
    )
    assert compute_content_hash(plain) == compute_content_hash(commented)
    assert upright.tobytes() == plain.transpose(Image.Transpose.ROTATE_270).tobytes()


def test_decode_reduced_rejects_truncated_jpeg():
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_reduced(encode_photo(0)[:-2000])


def test_bank_matches_open_clip_and_downscales_only_training_images(photo_bank, teacher, photo_directory):
    for split in ("train", "holdout"):
        assert compute_min_cosine_to_open_clip(teacher, photo_bank, photo_directory, split) > 0.999
    assert {
        decode_image(data).size for data in photo_bank.read_encoded_images(photo_bank.get_split_rows("holdout"))
    } == {(1400, 1050)}
    assert (597, 448) in {
        decode_image(data).size for data in photo_bank.read_encoded_images(photo_bank.get_split_rows("train"))
    }


def test_training_image_index_recognizes_full_size_originals(photo_bank, photo_directory):
    rows = photo_bank.get_split_rows("train")
    training_index = TrainingImageIndex.from_fingerprints(
        attach_thumbnails(load_bank_fingerprints(photo_bank, rows), load_bank_thumbnails(photo_bank, rows))
    )
    for split in ("train", "holdout"):
        images = [
            decode_image((photo_directory / name).read_bytes()) for name in get_rows_and_filenames(photo_bank, split)[1]
        ]
        fingerprints = np.array([compute_fingerprint(image) for image in images], FINGERPRINT_DTYPE)
        thumbnails = np.array([make_thumbnail(image) for image in images])
        assert set(training_index.contains(fingerprints, thumbnails.__getitem__)) == {split == "train"}


def test_bank_excludes_jpegs_with_lossless_duplicates_in_evaluation_set(build, photo_directory, tmp_path):
    (tmp_path / "test").mkdir()
    for index in range(8):
        Image.open(photo_directory / f"{index}.jpg").save(tmp_path / f"test/{index}.bmp")
    bank = build(tmp_path, data=photo_directory, evals={"test": tmp_path / "test"})
    assert not {f"{index}.jpg" for index in range(8)} & set(get_rows_and_filenames(bank, "train")[1])


def test_view_boxes_match_stored_images_after_files_are_renamed(build, photo_directory, tmp_path):
    directory = shutil.copytree(photo_directory, tmp_path / "grown")
    bank = build(tmp_path, data=directory)
    for index in range(30):
        (directory / f"{index}.jpg").rename(directory / f"new{index}.jpg")
    for index in range(30, 120):  # with more images, fewer may be held out
        (directory / f"{index}.png").write_bytes(encode_photo(index, (40, 40), "PNG"))
    bank = loopclip.add_to_bank(bank=bank.root, data=directory, home=tmp_path, device="cpu")
    for sample in loopclip.bank_sql("SELECT row, key, width, height FROM samples", bank=bank.root):
        assert (sample["width"], sample["height"]) == ((1400, 1050) if sample["key"].endswith(".jpg") else (40, 40))
        rows = np.array([sample["row"]])
        stored_size = decode_image(bank.read_encoded_images(rows)[0]).size
        expected = get_center_crop_params(*stored_size, bank.teacher.preprocess)
        np.testing.assert_allclose(bank.read_features("params", rows)[0], expected, rtol=1e-6)
