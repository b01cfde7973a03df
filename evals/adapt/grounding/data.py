"""Batches for grounding: each image is fitted into a padded square, with HiVG's augmentation for training."""

import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from loopclip.bank.images import UnreadableImageError, decode_image, read_image_bytes
from loopclip.bank.transforms import AugmentationParams, crop_and_resize, get_color_factors, preprocess_crops
from loopclip.evals.adapt.grounding.annotations import Phrase
from loopclip.evals.contamination import (
    FINGERPRINT_DTYPE,
    Fingerprint,
    SplitFingerprints,
    TrainingImageIndex,
    compute_fingerprint,
    make_thumbnail_loader,
    split_fingerprints,
)
from loopclip.evals.embedder import Embedder
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.parallel import count_usable_cores, map_with_prefetch

SCALE_COUNT = 7  # an augmented image's long side fills 1/7 to 7/7 of the square
COLOR_JITTER = 0.4
POSITION_WORD_PATTERN = re.compile("left|right|top|bottom|middle")  # a crop could make such a phrase false
MAX_UNREADABLE_FRACTION = 1 / 3


class GroundingBatch(NamedTuple):
    images: Tensor
    patch_padding_mask: Tensor  # [B, G, G]: true for patches that are padding
    tokens: Tensor
    corners: Tensor  # [B, 4], as fractions of the padded square


def filter_readable_phrases(
    split: str, phrases: Sequence[Phrase], training_images: TrainingImageIndex
) -> tuple[list[Phrase], SplitFingerprints]:
    """Drop the `phrases` of `split` whose image is unreadable or in `training_images`.

    Returns the rest, with boxes scaled to their files' pixels, and the fingerprints of all readable images.
    """
    paths = list(dict.fromkeys(phrase.image_path for phrase in phrases))
    with Progress(f"reading {split}", len(paths), "images") as progress:
        results = progress.track(map_with_prefetch(_read_size_and_fingerprint, paths, count_usable_cores(), 64))
        readable = {path: result for path, result in zip(paths, results, strict=True) if result}
    fingerprints = np.array([fingerprint for _, fingerprint in readable.values()], FINGERPRINT_DTYPE)
    load_thumbnails = make_thumbnail_loader(readable.keys, open_image, range(len(readable)))
    seen_mask = training_images.contains(fingerprints, load_thumbnails)
    sizes = {path: readable[path][0] for path, is_seen in zip(readable, seen_mask, strict=True) if not is_seen}
    summary = f"{len(paths) - len(readable):,} unreadable images and {len(readable) - len(sizes):,} trained on"
    if not sizes or len(readable) < (1 - MAX_UNREADABLE_FRACTION) * len(paths):
        raise UserError(f"The split {split} has {summary}, of {len(paths):,}. Check --images, or use other images.")
    if len(sizes) < len(paths):
        log_info(f"{split}: left out {summary}.")
    usable_phrases = [_scale_box(phrase, sizes[phrase.image_path]) for phrase in phrases if phrase.image_path in sizes]
    return usable_phrases, split_fingerprints(fingerprints, load_thumbnails)


def open_image(path: Path) -> Image.Image:
    return decode_image(read_image_bytes(path))


def _read_size_and_fingerprint(path: Path) -> tuple[tuple[int, int], Fingerprint] | None:
    try:
        image = open_image(path)
    except UnreadableImageError:
        return None
    return image.size, compute_fingerprint(image)


def _scale_box(phrase: Phrase, image_size: tuple[int, int]) -> Phrase:
    """Scale the box of `phrase` from the annotated image's size to `image_size`."""
    annotated_width, annotated_height = phrase.image_size or image_size
    x_scale = image_size[0] / annotated_width
    y_scale = image_size[1] / annotated_height
    x0, y0, x1, y1 = phrase.box
    return phrase._replace(box=(x0 * x_scale, y0 * y_scale, x1 * x_scale, y1 * y_scale), image_size=image_size)


def get_square_view(width: float, height: float) -> AugmentationParams:
    """Return the smallest square that contains a centered image of `width` × `height`."""
    side = max(width, height)
    return AugmentationParams((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)


def normalize_box(box: Sequence[float], view: AugmentationParams) -> list[float]:
    """Convert `box` from image pixels to fractions of the square `view`."""
    return [(edge - view[index % 2]) / (view.x1 - view.x0) for index, edge in enumerate(box)]


def get_true_corners(phrases: Sequence[Phrase]) -> Tensor:
    """Return the boxes of `phrases`, which must have an `image_size`, as fractions of the padded square."""
    corners = [normalize_box(phrase.box, get_square_view(*phrase.image_size or ())) for phrase in phrases]
    return torch.tensor(corners).clamp(0, 1)


def make_batch(
    embedder: Embedder,
    phrases: Sequence[Phrase],
    grid_size: int,
    trim_tokens: Callable[[Tensor], Tensor],
    rng: random.Random | None,
) -> GroundingBatch:
    """Load `phrases` as a CPU batch for a model with `grid_size` patches a side. If `rng` is given, augment it."""
    assert embedder.tokenizer is not None
    preprocess = embedder.preprocess
    crops = []
    views = []
    boxes = []
    image_extents = []
    for phrase in phrases:
        image = open_image(phrase.image_path)
        box = list(phrase.box)
        if rng and rng.random() < 0.5 and not POSITION_WORD_PATTERN.search(phrase.text.lower()):
            image, box = _crop_randomly(image, box, rng)
        view = _sample_view(image, rng) if rng else get_square_view(*image.size)
        crops.append(crop_and_resize(image, view, preprocess.size, preprocess.interpolation))
        views.append(view)
        boxes.append(normalize_box(box, view))
        image_extents.append(normalize_box((0, 0, *image.size), view))
    return GroundingBatch(
        preprocess_crops(torch.from_numpy(np.stack(crops)), get_color_factors(np.array(views)), preprocess),
        _compute_patch_padding_mask(torch.tensor(image_extents), grid_size),
        trim_tokens(embedder.tokenizer([phrase.text.lower() for phrase in phrases])),
        torch.tensor(boxes).clamp(0, 1),
    )


def _compute_patch_padding_mask(image_extents: Tensor, grid_size: int) -> Tensor:
    """Return a [B, G, G] mask of the patches that lie entirely outside `image_extents` [B, 4]."""
    patch_starts = torch.arange(grid_size) / grid_size
    patch_ends = patch_starts + 1 / grid_size
    x0, y0, x1, y1 = image_extents.split(1, dim=1)
    is_padding_column = (patch_ends <= x0) | (patch_starts >= x1)
    is_padding_row = (patch_ends <= y0) | (patch_starts >= y1)
    return is_padding_row[:, :, None] | is_padding_column[:, None]


def _sample_view(image: Image.Image, rng: random.Random) -> AugmentationParams:
    """Sample a square that contains `image` at a random scale and offset, with color jitter."""
    side = max(image.size) * SCALE_COUNT / rng.randint(1, SCALE_COUNT)
    x, y = (-rng.uniform(0, side - length) for length in image.size)
    color_factors = [1 + rng.uniform(-COLOR_JITTER, COLOR_JITTER) for _ in range(3)]
    return AugmentationParams(x, y, x + side, y + side, 0, *color_factors)


def _crop_randomly(image: Image.Image, box: list[float], rng: random.Random) -> tuple[Image.Image, list[float]]:
    """Crop `image` so that it still contains the center of `box`, and clip `box` to the crop.

    Each side of the crop is 384 to 600 pixels, at a scale where the image's short side is 400, 500 or 600.
    """
    scale = min(image.size) / rng.choice((400, 500, 600))
    offsets = []
    lengths = []
    for axis, full_length in enumerate(image.size):
        length = max(1, min(full_length, round(rng.uniform(384, 600) * scale)))
        center = (box[axis] + box[axis + 2]) / 2
        offsets.append(round(min(max(rng.uniform(center - length, center), 0), full_length - length)))
        lengths.append(length)
    crop = image.crop((offsets[0], offsets[1], offsets[0] + lengths[0], offsets[1] + lengths[1]))
    return crop, [min(max(edge - offsets[index % 2], 0), lengths[index % 2]) for index, edge in enumerate(box)]
