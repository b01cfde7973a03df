"""Sending decoded images to a device once, and making all of their views there.

A decoding worker fills an `ImagePacker`. The process that runs the model joins the results in a `ViewRenderer`.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from loopclip.bank.resampling import convert_for_resampling, get_resampling_dtype, resample_crops
from loopclip.bank.transforms import AugmentationParams, crop_and_resize, get_color_factors
from loopclip.models.config import PreprocessConfig
from loopclip.runtime.device import DeviceContext, copy_to_device, select_thread_device

# Beyond these limits, the worker crops an image with Pillow and sends only the crops.
MAX_BYTES_PER_VIEW = 2 * 2**20
MAX_PACKED_BYTES = 48 * 2**20
MAX_PACKED_SIDE = 8192

MIN_BUCKET_SIDE = 512  # images up to this size are padded together, and larger ones by powers of two
SIDE_ALIGNMENT = 8  # for tensor cores
# `offset` is an index into `crops` if `is_cropped`, and otherwise into `pixels`.
ENTRY_DTYPE = np.dtype([(name, np.int64) for name in ("offset", "width", "height", "first_view", "is_cropped")])


class PackedImages(NamedTuple):
    """N images with V views each, in a few arrays, which are cheap to send between processes."""

    entries: np.ndarray  # ENTRY_DTYPE [N]
    view_params: np.ndarray  # float32 [N, V, 8]
    pixels: Tensor  # uint8 [bytes]: whole images, one after another
    crops: Tensor  # uint8 [M, S, S, 3]: the views of the other images, from each one's `first_view`

    @property
    def byte_count(self) -> int:
        return self.pixels.nbytes + self.crops.nbytes

    def copy_for_upload(self, device_context: DeviceContext) -> "PackedImages":
        """Return a copy that outlives a worker's shared memory. On CUDA it is pinned, so its upload does not block."""
        select_thread_device(device_context.device)
        pixels = _copy_to_host_buffer(self.pixels.numpy(), device_context)
        crops = _copy_to_host_buffer(self.crops.numpy(), device_context)
        return PackedImages(self.entries.copy(), self.view_params.copy(), pixels, crops)


class ImagePacker:
    """Collects images with the views `view_indices`, for a model with `preprocess` on `device_context`."""

    def __init__(self, preprocess: PreprocessConfig, view_indices: range, device_context: DeviceContext) -> None:
        self._preprocess = preprocess
        self._view_count = len(view_indices)
        self._sends_whole_images = should_send_whole_images(view_indices, device_context)
        self._entries: list[tuple[int, int, int, int, bool]] = []
        self._view_params: list[np.ndarray] = []
        self._pixels = bytearray()
        self._crops: list[np.ndarray] = []

    def add_image(self, image: Image.Image, view_params: np.ndarray, first_view: int = 0) -> None:
        """Add the RGB `image` with its `view_params` [V, 8]. The first `first_view` of them are not rendered."""
        view_count = self._view_count - first_view
        max_byte_count = min(MAX_BYTES_PER_VIEW * view_count, MAX_PACKED_BYTES - len(self._pixels))
        fits = 3 * image.width * image.height <= max_byte_count and max(image.size) <= MAX_PACKED_SIDE
        self._view_params.append(view_params)
        if fits and self._sends_whole_images:
            self._entries.append((len(self._pixels), *image.size, first_view, False))
            self._pixels += image.tobytes()
            return
        self._entries.append((len(self._crops), 0, 0, first_view, True))
        size = self._preprocess.size
        for params in view_params[first_view:]:
            self._crops.append(
                crop_and_resize(image, AugmentationParams(*params), size, self._preprocess.interpolation)
            )

    def pack_images(self) -> PackedImages:
        size = self._preprocess.size
        params_shape = (len(self._entries), self._view_count, len(AugmentationParams._fields))
        return PackedImages(
            entries=np.array(self._entries, ENTRY_DTYPE),
            view_params=np.array(self._view_params, np.float32).reshape(params_shape),
            pixels=torch.from_numpy(np.frombuffer(self._pixels, np.uint8)),
            crops=torch.from_numpy(np.array(self._crops, np.uint8).reshape(-1, size, size, 3)),
        )


def should_send_whole_images(view_indices: range, device_context: DeviceContext) -> bool:
    """Whether to make `view_indices` on the device. Without CUDA, Pillow makes view 0 alone in less time."""
    return device_context.is_cuda or view_indices.stop > 1


class _Bucket(NamedTuple):
    """Images of similar size on the device. If `images` is None, their workers have cropped them."""

    first_view: int
    offsets: Tensor  # [n]
    sizes: Tensor  # [n, 2]
    view_params: Tensor  # [V, n, 8]
    images: Tensor | None  # [n, H, W, 3]


class ViewRenderer:
    """Makes one view at a time of all images in `chunks`, which are results of `PackedImages.copy_for_upload`.

    The constructor does no device work, so another thread may call it. No method waits for the device.
    """

    def __init__(
        self, chunks: Sequence[PackedImages], preprocess: PreprocessConfig, device_context: DeviceContext
    ) -> None:
        self._chunks = chunks
        self._preprocess = preprocess
        self._device_context = device_context
        self._dtype = get_resampling_dtype(device_context)
        self._view_params = np.concatenate([chunk.view_params for chunk in chunks])
        entries = np.concatenate([chunk.entries for chunk in chunks])
        chunk_lengths = np.array([(len(chunk.pixels), len(chunk.crops)) for chunk in chunks])
        chunk_starts = (chunk_lengths.cumsum(0) - chunk_lengths).repeat([len(chunk.entries) for chunk in chunks], 0)
        entries["offset"] += np.where(entries["is_cropped"], chunk_starts[:, 1], chunk_starts[:, 0])
        self._entries = entries
        size_classes = [np.ceil(np.log2(entries[side].clip(min=MIN_BUCKET_SIDE))) for side in ("width", "height")]
        keys = np.stack([entries["first_view"], entries["is_cropped"], *size_classes], 1)
        self._order = np.lexsort(keys.T)  # of the images in each rendered batch
        self._bucket_indices = np.split(self._order, np.flatnonzero(np.diff(keys[self._order], axis=0).any(1)) + 1)

    def get_image_indices(self, view: int) -> np.ndarray:
        """Return the index, among all images of `chunks`, of each row that `render_view(view)` returns."""
        return self._order[self._entries["first_view"][self._order] <= view]

    def render_view(self, view: int) -> tuple[Tensor, Tensor | None]:
        """Return the uint8 crops [B, S, S, 3] of `view` and their color factors, which `preprocess_crops` takes."""
        buckets = [bucket for bucket in self._buckets if bucket.first_view <= view]
        crops = torch.cat([self._render_bucket(bucket, view) for bucket in buckets])
        color_factors = get_color_factors(self._view_params[self.get_image_indices(view), view])
        return crops, None if color_factors is None else self._upload_array(color_factors.numpy())

    def _render_bucket(self, bucket: _Bucket, view: int) -> Tensor:
        if bucket.images is None:
            return self._crops[bucket.offsets + (view - bucket.first_view)]
        size = self._preprocess.size
        interpolation = self._preprocess.interpolation
        # View 0 must match the teacher's own transform, and float16 can lower SigLIP's cosine with that to 0.9991.
        dtype = torch.float32 if view == 0 else self._dtype
        return resample_crops(bucket.images, bucket.sizes, bucket.view_params[view], size, interpolation, dtype)

    @cached_property
    def _crops(self) -> Tensor:
        return torch.cat([copy_to_device(chunk.crops, self._device_context.device) for chunk in self._chunks])

    @cached_property
    def _buckets(self) -> list[_Bucket]:
        device = self._device_context.device
        # The padded last row of the last image reads past its end.
        margin = torch.zeros(3 * MAX_PACKED_SIDE, dtype=torch.uint8, device=device)
        pixels = torch.cat([*(copy_to_device(chunk.pixels, device) for chunk in self._chunks), margin])
        return [self._create_bucket(pixels, indices) for indices in self._bucket_indices]

    def _create_bucket(self, pixels: Tensor, image_indices: np.ndarray) -> _Bucket:
        entries = self._entries[image_indices]
        offsets = self._upload_array(entries["offset"])
        sizes = self._upload_array(np.stack([entries["width"], entries["height"]], 1))
        view_params = self._upload_array(self._view_params[image_indices].swapaxes(0, 1))
        images = None
        if not entries["is_cropped"][0]:
            width = _align_side(entries["width"].max())
            height = _align_side(entries["height"].max())
            # Each padded row is a window of `pixels`. The resampler ignores what the padding holds.
            row_indices = torch.minimum(torch.arange(height, device=pixels.device), sizes[:, 1:] - 1)
            rows = pixels.unfold(0, 3 * width, 1)[offsets[:, None] + row_indices * 3 * sizes[:, :1]]
            images = convert_for_resampling(rows.unflatten(2, (width, 3)), self._dtype)
        return _Bucket(int(entries["first_view"][0]), offsets, sizes, view_params, images)

    def _upload_array(self, values: np.ndarray) -> Tensor:
        return copy_to_device(_copy_to_host_buffer(values, self._device_context), self._device_context.device)


def _align_side(side: int) -> int:
    return -(-int(side) // SIDE_ALIGNMENT) * SIDE_ALIGNMENT


def _copy_to_host_buffer(values: np.ndarray, device_context: DeviceContext) -> Tensor:
    """Return a contiguous copy of `values`, which is pinned on CUDA."""
    dtype = getattr(torch, values.dtype.name)
    buffer = torch.empty(values.shape, dtype=dtype, pin_memory=device_context.is_cuda)
    np.copyto(buffer.numpy(), values)  # on one thread, since the decoding workers occupy the other cores
    return buffer
