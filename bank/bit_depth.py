"""Rescales samples of more than 8 bits. Cameras and scanners store 10, 12 or 14 bits in 16 without recording it."""

import sys
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image, ImageFile

WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)
# Pillow scales the other formats, which record their bit depth, to the full range.
UNSCALED_FORMATS = ("TIFF", "PNG", None)
# Pillow keeps each RGB sample's high byte. Unpacking with the opposite byte order gives the low byte.
_LOW_BYTE_RAW_MODES = {
    "RGB;16L": "RGB;16B",
    "RGB;16B": "RGB;16L",
    "RGB;16N": "RGB;16B" if sys.byteorder == "little" else "RGB;16L",
}


def rescale_gray(image: Image.Image, infers_bit_depth: bool) -> Image.Image:
    """Convert mode I, I;16 or F to mode L. Pillow's own conversion clips to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0).clip(min=0)
    peak = float(values.max())
    # 32-bit files do not state their range: take the smallest usual one that fits.
    levels = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white: float = next((level for level in levels if peak <= level), peak)
    if infers_bit_depth and white == 65535 and image.format in UNSCALED_FORMATS:
        bits_per_sample = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample)
        white = 4095 if bits_per_sample == (12,) else _infer_white_level(values)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    return _quantize(values, white)


def rescale_rgb(image: ImageFile.ImageFile, reopen: Callable[[], ImageFile.ImageFile]) -> None:
    """Rescale `image` in place if it is RGB with 16-bit samples of a smaller range. It must not be loaded yet."""
    if image.format not in UNSCALED_FORMATS:
        return
    tile_arguments = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]
    if not tile_arguments or any(arguments[0] not in _LOW_BYTE_RAW_MODES for arguments in tile_arguments):
        return
    high_bytes = np.asarray(image)
    if high_bytes.max() > WHITE_LEVELS[-2] >> 8:
        return
    low_bytes = reopen()
    low_bytes.tile = [
        tile._replace(args=(_LOW_BYTE_RAW_MODES[str(raw_mode)], *other_arguments))
        for tile, (raw_mode, *other_arguments) in zip(low_bytes.tile, tile_arguments, strict=True)
    ]
    values = high_bytes.astype(np.uint16) << 8 | np.asarray(low_bytes)
    image.paste(_quantize(values.astype(np.float32), _infer_white_level(values)))


def _infer_white_level(values: np.ndarray) -> int:
    """Return the smallest of WHITE_LEVELS that holds `values`."""
    peak = values.max()
    # A constant image shows no range, and 8 bits that were scaled to 16 are multiples of 257.
    if peak > WHITE_LEVELS[-2] or peak == values.min() or not (values % 257).any():
        return WHITE_LEVELS[-1]
    return next(level for level in WHITE_LEVELS if peak <= level)


def _quantize(values: np.ndarray, white: float) -> Image.Image:
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
