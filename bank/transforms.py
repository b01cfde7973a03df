"""Image augmentation: sampling a view's crop, flip and color parameters, and applying them at any resolution."""

import math
import random
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from loopclip.bank.store.manifest import AugmentationConfig
from loopclip.models.config import PreprocessConfig
from loopclip.runtime.device import copy_to_device
from loopclip.runtime.seeding import derive_seed

RESAMPLING_FILTERS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class AugmentationParams(NamedTuple):
    """The parameters of one view: a crop box in the stored image's pixels, then changes in the order listed."""

    x0: float
    y0: float
    x1: float
    y1: float
    flip: float = 0.0
    brightness: float = 1.0
    contrast: float = 1.0
    saturation: float = 1.0


def get_center_crop_params(width: int, height: int, preprocess: PreprocessConfig) -> AugmentationParams:
    """Return the box that `preprocess` keeps of a `width` x `height` image, with the teacher library's rounding."""
    size = preprocess.size
    resize = preprocess.resize
    if preprocess.resize_mode == "squash":
        resized = [resize, resize]
    elif preprocess.resize_mode == "shortest":
        resized = [int(resize * side / min(width, height)) for side in (width, height)]
    else:
        resized = [max(1, round(resize * side / max(width, height))) for side in (width, height)]
    round_offset = math.floor if preprocess.rounds_down else round
    x, y = (round_offset((side - size) / 2) if side >= size else -((size - side) // 2) for side in resized)
    resized_width, resized_height = resized
    return AugmentationParams(
        x * width / resized_width,
        y * height / resized_height,
        (x + size) * width / resized_width,
        (y + size) * height / resized_height,
    )


def sample_augmentation(
    image: Image.Image, content_hash: int, view_index: int, preprocess: PreprocessConfig, config: AugmentationConfig
) -> AugmentationParams:
    """Sample the parameters of view `view_index` of `image` according to `config`.

    View 0 is the center crop of `preprocess`. The random state derives from `content_hash`, so banks of other teachers
    sample the same views.
    """
    width, height = image.size
    if view_index == 0:
        return get_center_crop_params(width, height, preprocess)
    rng = random.Random(derive_seed(config.seed, "view", content_hash, view_index))
    area = width * height * rng.uniform(config.min_area, 1)
    aspect = config.max_aspect ** rng.uniform(-1, 1)
    crop_width = min(width, math.sqrt(area * aspect))
    crop_height = min(height, math.sqrt(area / aspect))
    x = rng.uniform(0, width - crop_width)
    y = rng.uniform(0, height - crop_height)
    flip = float(rng.random() < config.flip_chance)
    jitter_range = config.colour_range if rng.random() < config.colour_chance else 0
    return AugmentationParams(
        x, y, x + crop_width, y + crop_height, flip, *(1 + rng.uniform(-jitter_range, jitter_range) for _ in range(3))
    )


def crop_and_resize(image: Image.Image, params: AugmentationParams, size: int, interpolation: str) -> np.ndarray:
    """Crop `image` to the box of `params`, resize it and apply the flip. Returns uint8 [size, size, 3]."""
    x0, y0, x1, y1 = np.array(params[:4], np.float32).tolist()  # as stored, so that extraction and replay agree
    clipped_box = (max(x0, 0), max(y0, 0), min(x1, image.width), min(y1, image.height))
    # A box reaches past the image only for teachers that pad, and they pad with black.
    left, right = (round((x - x0) * size / (x1 - x0)) for x in clipped_box[::2])
    top, bottom = (round((y - y0) * size / (y1 - y0)) for y in clipped_box[1::2])
    resized_size = (max(right - left, 1), max(bottom - top, 1))
    resized = image.resize(resized_size, RESAMPLING_FILTERS[interpolation], box=clipped_box)
    if resized_size != (size, size):
        resized = resized.crop((-left, -top, size - left, size - top))
    return np.asarray(resized.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if params.flip else resized)


def resize_and_center_crop(image: Image.Image, preprocess: PreprocessConfig) -> np.ndarray:
    """Return view 0 of `image` for `preprocess`, as uint8 [S, S, 3]."""
    return crop_and_resize(
        image, get_center_crop_params(*image.size, preprocess), preprocess.size, preprocess.interpolation
    )


def get_color_factors(view_params: np.ndarray) -> Tensor | None:
    """Return the brightness, contrast and saturation [B, 3] of `view_params` [B, 8], or None if all are 1."""
    factors = view_params[:, AugmentationParams._fields.index("brightness") :]
    return None if (factors == 1).all() else torch.from_numpy(factors.astype(np.float32))


def preprocess_crops(crops: Tensor, color_factors: Tensor | None, preprocess: PreprocessConfig) -> Tensor:
    """Apply `color_factors` [B, 3] to uint8 `crops` [B, S, S, 3], and normalize them as `preprocess` specifies.

    Returns float32 [B, 3, S, S] on the device of `crops`.
    """
    images = crops.permute(0, 3, 1, 2).contiguous().float().div_(255)
    if color_factors is not None:
        luma = _get_channel_constants(LUMA_WEIGHTS, images.device)
        brightness, contrast, saturation = color_factors.T[:, :, None, None, None]
        images = images.mul_(brightness).clamp_(0, 1)
        images = torch.lerp((images * luma).sum(1, keepdim=True).mean((2, 3), keepdim=True), images, contrast).clamp_(
            0, 1
        )
        images = torch.lerp((images * luma).sum(1, keepdim=True), images, saturation).clamp_(0, 1)
    return normalize_images(images, preprocess)


def normalize_images(images: Tensor, preprocess: PreprocessConfig) -> Tensor:
    """Normalize `images` [B, 3, S, S], with values in [0, 1], in place by the mean and std of `preprocess`."""
    mean = _get_channel_constants(preprocess.mean, images.device)
    std = _get_channel_constants(preprocess.std, images.device)
    return images.sub_(mean).div_(std)


@cache
def _get_channel_constants(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return `values` as [3, 1, 1] on `device`. Cached, because a captured CUDA graph cannot copy from the host."""
    return copy_to_device(torch.tensor(values), device)[:, None, None]
