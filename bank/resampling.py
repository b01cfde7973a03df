"""Cropping and resizing a batch of images on any device, as `transforms.crop_and_resize` does with Pillow."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.runtime.device import DeviceContext

FILTER_RADII = {"bicubic": 2, "bilinear": 1}


def get_resampling_dtype(device_context: DeviceContext) -> torch.dtype:
    """Return the `dtype` that both stages pass to `resample_crops` on `device_context`."""
    uses_tensor_cores = device_context.is_cuda and device_context.precision != "fp32"
    return torch.float16 if uses_tensor_cores else torch.float32


def resample_crops(
    images: Tensor,
    image_sizes: Tensor,
    view_params: Tensor,
    size: int,
    interpolation: str,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Crop each of `images` to its box, resize it to `size` pixels and apply its flip. Returns uint8 [B, S, S, 3].

    `images` is uint8 [B, H, W, 3], with each image at the top left and any values in its padding. `image_sizes` [B, 2]
    has their widths and heights, and `view_params` is float32 [B, 8], as `AugmentationParams`. All are on one device.

    The shapes are static, and nothing is uploaded or read back, so a CUDA graph can capture the call. `dtype` is that
    of the two matrix products. float16 uses tensor cores, and moves a few percent of the values by one level.
    """
    batch_size, height, width, _ = images.shape
    # A box that a teacher pads can exceed the image, so the bound on the scale has a margin of 2.
    max_scale = max(1, 2 * max(height, width) / size)
    tap_count = math.ceil(2 * FILTER_RADII[interpolation] * max_scale) + 1
    first_indices, taps = _compute_filter_taps(image_sizes, view_params, size, interpolation, tap_count)
    taps = taps.to(dtype)
    column_weights = _expand_taps(first_indices[:, 0], taps[:, 0], width)
    row_weights = _expand_taps(first_indices[:, 1], taps[:, 1], height)
    pixels = convert_for_resampling(images, dtype).transpose(2, 3)  # contiguous [B, H, 3, W]
    # Like Pillow, resize the width first, and round to 8 bits after each pass. Some teachers are sensitive to both.
    with torch.autocast(images.device.type, enabled=False):
        pixels = torch.bmm(pixels.view(batch_size, height * 3, width), column_weights.mT).round_().clamp_(0, 255)
        pixels = torch.bmm(row_weights, pixels.view(batch_size, height, 3 * size)).round_().clamp_(0, 255)
    return pixels.to(torch.uint8).view(batch_size, size, 3, size).transpose(2, 3)


def convert_for_resampling(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `images` [B, H, W, 3] in the dtype and strides that `resample_crops` reads without another copy."""
    return images.transpose(2, 3).to(dtype, memory_format=torch.contiguous_format).transpose(2, 3)


def _compute_filter_taps(
    image_sizes: Tensor, view_params: Tensor, size: int, interpolation: str, tap_count: int
) -> tuple[Tensor, Tensor]:
    """Return the first input index [B, 2, S] of each output column and row, and its weights [B, 2, S, tap_count]."""
    lengths = image_sizes[:, :, None].float()  # [B, 2, 1], like the other values of each axis
    box_start = view_params[:, 0:2, None]
    box_stop = view_params[:, 2:4, None]
    clipped_start = box_start.clamp(min=0)
    clipped_stop = torch.minimum(box_stop, lengths)
    # The output is black where the box is outside the image.
    output_start = ((clipped_start - box_start) * size / (box_stop - box_start)).round()
    output_stop = ((clipped_stop - box_start) * size / (box_stop - box_start)).round()
    output_length = (output_stop - output_start).clamp(min=1)

    indices = torch.arange(size, device=lengths.device, dtype=torch.float32)
    is_flipped = F.pad(view_params[:, 4:5], (0, 1))[:, :, None] != 0  # rows are never flipped
    output_indices = torch.where(is_flipped, size - 1 - indices, indices) - output_start  # [B, 2, S]
    is_inside = (output_indices >= 0) & (output_indices < output_length)

    scale = (clipped_stop - clipped_start) / output_length
    filter_scale = scale.clamp(min=1)  # a filter that widens with the reduction prevents aliasing
    centers = clipped_start + (output_indices + 0.5) * scale
    first_indices = (centers - FILTER_RADII[interpolation] * filter_scale + 0.5).floor().clamp(min=0)
    first_indices = torch.minimum(first_indices, lengths - 1)
    input_indices = first_indices[..., None] + torch.arange(tap_count, device=lengths.device)
    distances = (input_indices - (centers[..., None] - 0.5)).abs() / filter_scale[..., None]
    taps = _evaluate_filter(distances, interpolation) * (input_indices < lengths[..., None])
    return first_indices.long(), torch.where(is_inside[..., None], taps / taps.sum(3, keepdim=True), 0)


def _evaluate_filter(distances: Tensor, interpolation: str) -> Tensor:
    """Evaluate the triangle filter, or Keys' cubic filter with a = -0.5, at the non-negative `distances`."""
    if interpolation == "bilinear":
        return (1 - distances).clamp(min=0)
    inner = (1.5 * distances - 2.5) * distances.square() + 1
    outer = 0.5 * (1 - distances) * (2 - distances).clamp(min=0).square()
    return torch.where(distances < 1, inner, outer)


def _expand_taps(first_indices: Tensor, taps: Tensor, length: int) -> Tensor:
    """Return matrices [B, S, length] that have `taps` [B, S, K] from the columns `first_indices` [B, S], else zeros.

    Each row is a window of its zero-padded taps. A scatter would be slow in deterministic mode.
    """
    windows = F.pad(taps.flatten(0, 1), (length, length)).unfold(1, length, 1)
    rows = torch.arange(len(windows), device=taps.device)
    return windows[rows, length - first_indices.flatten()].view(*first_indices.shape, length)
