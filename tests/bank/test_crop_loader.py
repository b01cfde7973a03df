"""Crops from decoded images on the device, and the cache of center crops, against Pillow's crops."""

import numpy as np
import pytest
import torch
from PIL import Image

from loopclip.bank.store.crop_loader import (
    ViewBatch,
    can_crop_from_canvases,
    get_canvas_size,
    load_crops,
    load_decoded_images,
)
from loopclip.bank.store.reader import Bank
from loopclip.evals.center_crops import cache_center_crops, load_center_crops

CPU = torch.device("cpu")


@pytest.mark.parametrize(("size", "tolerance"), [(32, 0.01), (16, 0.04)])  # only a canvas for 16 shrinks the images
def test_views_of_decoded_images_match_pillow(build, tmp_path, size, tolerance):
    rng = np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    for index in range(8):
        noise = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
        noise.resize(rng.integers(33, 64, 2).tolist()).save(tmp_path / f"images/{index}.png")
    bank = build(tmp_path, data=tmp_path / "images", options=None, views=4)
    rows = bank.get_split_rows("train")
    preprocess = bank.teacher.preprocess.with_size(size)
    images = load_decoded_images(bank, rows, get_canvas_size(size))
    for view_index in range(4):
        view_params = torch.from_numpy(bank.read_features("params", rows, view_index))
        actual = ViewBatch(images, view_params, preprocess.interpolation).to_model_input(preprocess, CPU)
        expected = load_crops(bank, rows, view_index, size).to_model_input(preprocess, CPU)
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("image_size", "expected"), [((192, 108), True), ((240, 60), False), ((60, 240), False)])
def test_canvases_are_used_only_if_they_keep_detail(build, tmp_path, image_size, expected):
    rng = np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    for index in range(4):
        noise = Image.fromarray(rng.integers(256, size=(*image_size[::-1], 3), dtype=np.uint8))
        noise.save(tmp_path / f"images/{index}.png")
    bank = build(tmp_path, data=tmp_path / "images", options=None, views=1)
    rows = bank.get_split_rows("train")
    preprocess = bank.teacher.preprocess.with_size(16)
    view_params = torch.from_numpy(bank.read_features("params", rows, 0))
    views = ViewBatch(load_decoded_images(bank, rows, get_canvas_size(16)), view_params, preprocess.interpolation)
    crop_batches = (views, load_crops(bank, rows, 0, 16))
    contrast, pillow_contrast = (crops.to_model_input(preprocess, CPU).std((2, 3)).mean() for crops in crop_batches)
    assert (contrast > 0.88 * pillow_contrast) == expected
    assert can_crop_from_canvases(bank, rows) == expected


def test_center_crops_are_decoded_once_inside_cache_context(bank, monkeypatch):
    rows = np.array([5, 2, 9, 7])
    expected = {size: load_crops(bank, rows, 0, size).crops.numpy() for size in (16, 32)}
    decode_image = Bank.decode_image
    decoded = []
    monkeypatch.setattr(Bank, "decode_image", lambda self, data: decoded.append(data) or decode_image(self, data))
    with cache_center_crops(bank):
        load_center_crops(bank, rows[1:3], 16)
        for size in (16, 32, 16, 32):
            np.testing.assert_array_equal(load_center_crops(bank, rows, size), expected[size])
    assert len(decoded) == 2 * len(rows)
    load_center_crops(bank, rows, 16)
    assert len(decoded) == 3 * len(rows)
