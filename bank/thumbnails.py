"""Thumbnails, and the two pixel-level tests that distinguish a duplicate of an image from a similar image."""

from functools import cache

import numpy as np
from PIL import Image

# Runs and adaptations store thumbnails, so a change to these or to `make_thumbnail` is a change of format.
INTERMEDIATE_SIDE = 448
LUMA_SIDE = 128
CHROMA_SIDE = 32
THUMBNAIL_DTYPE = np.dtype(
    [("size", "<i4", 2), ("luma", "u1", (1, LUMA_SIDE, LUMA_SIDE)), ("chroma", "u1", (2, CHROMA_SIDE, CHROMA_SIDE))]
)

# A compared cell spans at least this many pixels of the smaller image in each direction.
LUMA_CELL_PIXELS = 2
CHROMA_CELL_PIXELS = 6
MIN_GRID_SIDE = 4
WINDOW_CELLS = 4

# Errors, offsets and contrasts are in 8-bit levels. A noise level is an error divided by the local contrast.
MAX_OFFSET = 4.0
BASE_CONTRAST = 8.0
NOISE_QUANTILE = 0.7
MAX_COMPRESSION_NOISE = 0.25
MIN_NOISE_LIMIT = 0.05
RESAMPLING_TOLERANCE = 18.0  # nearest-neighbor resampling drops or doubles thin lines
MAX_RESAMPLING_NOISE = 0.5
MAX_OUTLIER_RATIO = 3.5
MAX_RESAMPLED_OUTLIER_RATIO = 4.0
CHROMA_TOLERANCE = 5.0
MAX_CHROMA_NOISE = 0.3

MAX_DETAIL_LOSS = 0.3
MIN_Z_SCORE = 3.0


def make_thumbnail(image: Image.Image) -> np.ndarray:
    """Return one THUMBNAIL_DTYPE record for an RGB image."""
    original_size = image.size
    scale = INTERMEDIATE_SIDE / min(image.size)
    if scale < 1:
        # A bank downscales large training images like this for a 224 px teacher. Resizing clips the overshoot at
        # sharp edges, so an evaluation image needs the same steps to stay comparable.
        intermediate_size = round(image.width * scale), round(image.height * scale)
        image = image.resize(intermediate_size, Image.Resampling.BICUBIC, reducing_gap=2)
    resized = image.resize((LUMA_SIDE, LUMA_SIDE), Image.Resampling.BICUBIC).convert("YCbCr")
    luma = np.asarray(resized.getchannel("Y"))[None]
    chroma = np.asarray(resized.reduce(LUMA_SIDE // CHROMA_SIDE)).transpose(2, 0, 1)[1:]
    return np.array((original_size, luma, chroma), THUMBNAIL_DTYPE)


def differs_only_by_noise(first: np.ndarray, second: np.ndarray) -> bool:
    """Test whether resizing and recompression can explain the difference between two thumbnails.

    Both leave an error in proportion to the local contrast, all over the image. A different word or logo leaves an
    error in one window that is far above the noise level of the others.
    """
    size = np.minimum(first["size"], second["size"])
    grid = _get_grid(size, LUMA_CELL_PIXELS, LUMA_SIDE)
    errors, contrasts = _measure_windows(first["luma"], second["luma"], grid, WINDOW_CELLS)
    scales = contrasts + BASE_CONTRAST
    if (first["size"] == second["size"]).all():
        # Larger cells average more of the compression noise away.
        cell_pixels = max(np.sqrt(np.prod(size / grid)), LUMA_CELL_PIXELS)
        limits = max(MAX_COMPRESSION_NOISE * LUMA_CELL_PIXELS / cell_pixels, MIN_NOISE_LIMIT) * scales
        max_outlier_ratio = MAX_OUTLIER_RATIO
    else:
        limits = RESAMPLING_TOLERANCE + MAX_RESAMPLING_NOISE * contrasts
        max_outlier_ratio = MAX_RESAMPLED_OUTLIER_RATIO
    weights = contrasts + 1e-3  # a blank background says nothing about the noise
    if np.average(errors <= limits, weights=weights) < NOISE_QUANTILE:
        return False
    noise = np.quantile(errors / scales, NOISE_QUANTILE, weights=weights, method="inverted_cdf")
    if (errors > max_outlier_ratio * (1 + noise * scales)).any():
        return False
    grid = _get_grid(size, CHROMA_CELL_PIXELS, CHROMA_SIDE)
    errors, contrasts = _measure_windows(first["chroma"], second["chroma"], grid, WINDOW_CELLS // 2)
    return bool((errors <= CHROMA_TOLERANCE + MAX_CHROMA_NOISE * contrasts).all())


def lacks_distinctive_detail(query: np.ndarray, original: np.ndarray, neighbors: np.ndarray) -> bool:
    """Test whether `query` lacks the detail in which `original` differs from `neighbors`, an array of thumbnails.

    The residual `query - original` is projected on the directions from `original` to its neighbors. That gives about 0
    for a duplicate, however noisy, and about 0.5 for another similar image.
    """
    if not len(neighbors):
        return False
    grid = _get_grid(np.minimum(query["size"], original["size"]), LUMA_CELL_PIXELS, LUMA_SIDE)
    residual = _resize(query["luma"].astype(np.float32) - original["luma"], grid)
    directions = _resize(neighbors["luma"].astype(np.float32) - original["luma"], grid)
    products = residual * directions.mean(0)
    projection = products.sum()
    is_large = projection > MAX_DETAIL_LOSS * np.square(directions).sum() / len(neighbors)
    return bool(is_large and projection > MIN_Z_SCORE * np.linalg.norm(products))


def _get_grid(size: np.ndarray, cell_pixels: int, max_side: int) -> np.ndarray:
    """Return the (width, height) in cells at which to compare images, the smaller of which has `size`."""
    return (size // cell_pixels).clip(MIN_GRID_SIDE, max_side)


def _measure_windows(
    first: np.ndarray, second: np.ndarray, grid: np.ndarray, window_cells: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the RMS difference and the RMS gradient per cell in each window, for two uint8 [channels, side, side]."""
    window_grid = np.maximum(grid // window_cells, 2)
    difference = _resize(first.astype(np.float32) - second, grid)
    # Codecs shift whole images by a few levels.
    difference -= np.median(difference[:, ::3, ::3], (1, 2), keepdims=True).clip(-MAX_OFFSET, MAX_OFFSET)
    x_gradient, y_gradient = np.gradient((first.astype(np.float32) + second) / 2, axis=(2, 1))
    x_step, y_step = (first.shape[-1] / grid).tolist()
    squared_gradient = np.square(x_gradient * x_step) + np.square(y_gradient * y_step)
    errors = np.sqrt(_resize(np.square(difference).sum(0), window_grid))
    contrasts = np.sqrt(_resize(squared_gradient.sum(0), window_grid))
    return errors.ravel(), contrasts.ravel()


def _resize(values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Downsample float32 [..., height, width] to `grid`, which is (width, height)."""
    height, width = values.shape[-2:]
    if (width, height) == tuple(grid):
        return values
    return _build_triangle_filter(height, int(grid[1])) @ values @ _build_triangle_filter(width, int(grid[0])).T


@cache
def _build_triangle_filter(input_length: int, output_length: int) -> np.ndarray:
    """Return float32 [output_length, input_length] weights whose rows sum to 1."""
    step = input_length / output_length
    offsets = (np.arange(input_length) + 0.5) / step - (np.arange(output_length)[:, None] + 0.5)
    weights = (1 - np.abs(offsets)).clip(min=0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
