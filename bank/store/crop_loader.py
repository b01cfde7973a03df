"""Loading the crops of stored views at any model's resolution, with an optional cache in shared memory."""

import mmap
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from loopclip.bank.resampling import resample_crops
from loopclip.bank.store.reader import Bank
from loopclip.bank.transforms import AugmentationParams, crop_and_resize, get_color_factors, preprocess_crops
from loopclip.models.config import PreprocessConfig
from loopclip.runtime.device import copy_to_device
from loopclip.runtime.seeding import sample_rows

CANVAS_SCALE = 2  # of the crop size. The smallest default view spans about half of an image's longer side
MIN_CENTER_CROP_SPAN = 0.9 / CANVAS_SCALE  # of a side. An image whose view 0 spans less is elongated
MAX_ELONGATED_FRACTION = 0.05
ELONGATION_SAMPLE_SIZE = 1000


class CropBatch(NamedTuple):
    """A batch of crops on the host, before color jitter and normalization."""

    crops: Tensor  # uint8 [B, S, S, 3]
    color_factors: Tensor | None  # [B, 3]

    def to_model_input(self, preprocess: PreprocessConfig, device: torch.device) -> Tensor:
        """Copy the batch to `device` and normalize it as `preprocess` specifies. Returns float32 [B, 3, S, S]."""
        color_factors = None if self.color_factors is None else copy_to_device(self.color_factors, device)
        return preprocess_crops(copy_to_device(self.crops, device), color_factors, preprocess)


class DecodedImages(NamedTuple):
    """Whole images, each at the top left of a canvas of one size."""

    canvases: Tensor  # uint8 [B, C, C, 3]
    sizes: Tensor  # float32 [B, 2]: the width and height in the canvas
    scales: Tensor  # float32 [B, 2]: those divided by the stored image's


class ViewBatch(NamedTuple):
    """A batch of views that are cropped on the device of `images`."""

    images: DecodedImages
    view_params: Tensor  # [B, 8]
    interpolation: str
    dtype: torch.dtype = torch.float32  # of the resampler

    def to_model_input(self, preprocess: PreprocessConfig, device: torch.device) -> Tensor:
        """Crop the views and normalize them as `preprocess` specifies. Returns float32 [B, 3, S, S]."""
        canvases, sizes, scales = self.images
        boxes, flips, color_factors = self.view_params.split([4, 1, 3], 1)
        view_params = torch.cat([boxes * scales.repeat(1, 2), flips, color_factors], 1)
        crops = resample_crops(canvases, sizes, view_params, preprocess.size, self.interpolation, self.dtype)
        return preprocess_crops(crops, color_factors, preprocess)


def get_canvas_size(crop_size: int) -> int:
    """Return the side of the canvas from which crops of `crop_size` pixels are made."""
    return CANVAS_SCALE * crop_size


def can_crop_from_canvases(bank: Bank, rows: np.ndarray) -> bool:
    """Return whether few of `rows` are so elongated that a square canvas would blur their views."""
    boxes = bank.read_features("params", sample_rows(rows, ELONGATION_SAMPLE_SIZE, 0), 0)
    starts = boxes[:, 0:2]
    stops = boxes[:, 2:4]
    image_sizes = starts + stops  # view 0 is centered
    is_elongated = (stops - starts < MIN_CENTER_CROP_SPAN * image_sizes).any(1)
    return bool(is_elongated.mean() <= MAX_ELONGATED_FRACTION)


def load_decoded_images(bank: Bank, rows: np.ndarray, canvas_size: int) -> DecodedImages:
    """Decode the images of `rows`, and shrink each side that exceeds `canvas_size` to it."""
    canvases = np.zeros((len(rows), canvas_size, canvas_size, 3), np.uint8)
    sizes = np.empty((len(rows), 2), np.float32)
    scales = np.empty_like(sizes)
    for index, encoded_image in enumerate(bank.read_encoded_images(rows)):
        image = bank.decode_image(encoded_image)
        width, height = (min(side, canvas_size) for side in image.size)
        # Lanczos keeps the frequencies that the crop's own filter passes, so resampling twice adds almost no blur.
        canvases[index, :height, :width] = np.asarray(image.resize((width, height), Image.Resampling.LANCZOS))
        sizes[index] = width, height
        scales[index] = width / image.width, height / image.height
    return DecodedImages(*map(torch.from_numpy, (canvases, sizes, scales)))


class CropCache:
    """Decoded crops of `size` pixels for `view_count` views of `rows`, shared by threads and forked processes."""

    def __init__(self, rows: np.ndarray, view_count: int, size: int) -> None:
        self._rows = np.sort(rows)
        self._crops = _allocate_shared_zeros(len(rows), view_count, size, size, 3)
        self._filled = _allocate_shared_zeros(len(rows), view_count)

    def get(self, rows: np.ndarray, view_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the crops for `rows` and `view_indices`, and the batch indices of those not cached yet."""
        slots = self._rows.searchsorted(rows), view_indices
        missing_indices = np.flatnonzero(
            self._filled[slots] == 0
        )  # read first, since another worker may be filling them
        return self._crops[slots], missing_indices

    def put(self, rows: np.ndarray, view_indices: np.ndarray, crops: np.ndarray) -> None:
        """Store `crops` for `rows` and `view_indices`."""
        slots = self._rows.searchsorted(rows), view_indices
        self._crops[slots] = crops
        self._filled[slots] = 1


def _allocate_shared_zeros(*shape: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(-1, int(np.prod(shape))), np.uint8).reshape(shape)


def load_crops(
    bank: Bank, rows: np.ndarray, view_indices: np.ndarray | int, size: int, cache: CropCache | None = None
) -> CropBatch:
    """Replay the views `view_indices` of `rows` at `size` pixels, reading from and filling `cache` if given."""
    view_params = bank.read_features("params", rows, view_indices)
    view_indices = np.broadcast_to(view_indices, len(rows))
    if cache:
        crops, missing_indices = cache.get(rows, view_indices)
    else:
        crops = np.empty((len(rows), size, size, 3), np.uint8)
        missing_indices = np.arange(len(rows))
    for batch_index, encoded_image in zip(
        missing_indices, bank.read_encoded_images(rows[missing_indices]), strict=True
    ):
        crops[batch_index] = crop_and_resize(
            bank.decode_image(encoded_image),
            AugmentationParams(*view_params[batch_index]),
            size,
            bank.teacher.preprocess.interpolation,
        )
    if cache:
        cache.put(rows[missing_indices], view_indices[missing_indices], crops[missing_indices])
    return CropBatch(torch.from_numpy(crops), get_color_factors(view_params))
