"""The torch resampler, against Pillow."""

import numpy as np
import pytest
import torch
from PIL import Image

from loopclip.bank.resampling import resample_crops
from loopclip.bank.store.manifest import AugmentationConfig
from loopclip.bank.transforms import AugmentationParams, crop_and_resize, get_center_crop_params, sample_augmentation
from loopclip.models.config import CLIP_PREPROCESS

IMAGE_SIZES = [(150, 97), (120, 150), (24, 24), (13, 9), (1, 1), (150, 2), (3, 140)]


def make_batch(rng):
    """Return noise images, the hardest input for a filter, and a batch of them whose padding is noise too."""
    batch = rng.integers(0, 256, (len(IMAGE_SIZES), 150, 152, 3), np.uint8)
    # Pillow may resize the height of a tall image first. Without overshoot to clip, that changes only the rounding.
    batch[-1] = batch[-1] // 2 + 64
    images = [Image.fromarray(batch[index, :height, :width]) for index, (width, height) in enumerate(IMAGE_SIZES)]
    return images, torch.from_numpy(batch)


def measure_errors(images, batch, params, size, interpolation, dtype=torch.float32):
    view_params = np.array(params, np.float32)
    crops = resample_crops(batch, torch.tensor(IMAGE_SIZES), torch.from_numpy(view_params), size, interpolation, dtype)
    expected = [
        crop_and_resize(image, AugmentationParams(*row), size, interpolation)
        for image, row in zip(images, view_params, strict=True)
    ]
    assert crops.dtype == torch.uint8
    return np.abs(crops.numpy().astype(int) - np.stack(expected))


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("size", [7, 24, 200])
def test_random_boxes_and_flips_match_pillow(interpolation, size):
    images, batch = make_batch(np.random.default_rng(size))
    for view_index in range(1, 5):
        params = [
            sample_augmentation(image, seed, view_index, CLIP_PREPROCESS, AugmentationConfig())
            for seed, image in enumerate(images)
        ]
        errors = measure_errors(images, batch, params, size, interpolation)
        assert errors.max() <= 2
        assert errors[:-1].mean() < 0.02


@pytest.mark.parametrize("resize_mode", ["shortest", "squash", "longest"])
@pytest.mark.parametrize("resize", [22, 24, 27])
def test_center_crops_match_pillow_with_cropping_and_padding(resize_mode, resize):
    images, batch = make_batch(np.random.default_rng(resize))
    preprocess = CLIP_PREPROCESS.model_copy(update={"size": 24, "resize": resize, "resize_mode": resize_mode})
    params = [get_center_crop_params(*size, preprocess) for size in IMAGE_SIZES]
    for size in (24, 13):
        errors = measure_errors(images, batch, params, size, "bicubic")
        assert errors.max() <= 2
        assert errors[:-1].mean() < 0.02


def test_float16_products_stay_close_to_pillow_under_autocast():
    images, batch = make_batch(np.random.default_rng(0))
    params = [get_center_crop_params(*size, CLIP_PREPROCESS) for size in IMAGE_SIZES]
    with torch.autocast("cpu", torch.bfloat16):
        errors = measure_errors(images, batch, params, 24, "bicubic", torch.float16)
    assert errors.max() <= 2
    assert errors[:-1].mean() < 0.1
