"""Synthetic 8-bit images that are stored with more bits must decode to their original values."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from loopclip.bank.images import decode_image

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3))
GRAY = RGB[..., 0]


def scale_to_bits(pixels, bit_count):
    return (pixels * (2**bit_count - 1) / 255).round().astype(np.uint16)


def encode_with_pillow(values, format):
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, format)
    return buffer.getvalue()


def encode_tiff(strip, bit_count, channel_count, byte_order="<", is_compressed=False):
    """Pillow writes neither 16-bit RGB nor packed 12-bit samples."""
    strip = zlib.compress(strip) if is_compressed else strip
    height, width = GRAY.shape
    tags = {256: width, 257: height, 258: bit_count, 259: 8 if is_compressed else 1}
    tags |= {262: 1 if channel_count == 1 else 2, 273: 8, 277: channel_count, 278: height, 279: len(strip)}
    padded_strip = strip + bytes(len(strip) % 2)
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HI", 42, 8 + len(padded_strip))
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return header + padded_strip + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4)


def encode_rgb_png(values):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def decode_gray(data, **options):
    return np.asarray(decode_image(data, **options))[..., 0]


@pytest.mark.parametrize("format", ["TIFF", "PNG"])
@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
def test_decode_infers_gray_bit_depth(format, bit_count):
    assert np.array_equal(decode_gray(encode_with_pillow(scale_to_bits(GRAY, bit_count), format)), GRAY)


@pytest.mark.parametrize("bit_count", [10, 12, 16])
def test_decode_infers_rgb_bit_depth(bit_count):
    values = scale_to_bits(RGB, bit_count)
    files = [encode_rgb_png(values)]
    for byte_order in "<>":
        strip = values.astype(f"{byte_order}u2").tobytes()
        files += [encode_tiff(strip, 16, 3, byte_order, is_compressed) for is_compressed in (False, True)]
    for data in files:
        assert np.array_equal(decode_image(data), RGB)


def test_decode_keeps_dark_image_dark_where_range_is_known():
    dark = GRAY // 8
    twelve_bits = scale_to_bits(dark, 12)
    packed = np.packbits(twelve_bits.reshape(-1, 1) >> np.arange(11, -1, -1) & 1).tobytes()
    assert np.array_equal(decode_gray(encode_tiff(packed, 12, 1)), dark)
    assert np.array_equal(decode_gray(encode_with_pillow(scale_to_bits(dark, 16), "TIFF")), dark)
    assert np.array_equal(decode_gray(encode_with_pillow(scale_to_bits(dark, 16) + 1, "PPM")), dark)


def test_decoder_version_2_keeps_16_bit_range():
    values = scale_to_bits(RGB, 12)
    assert np.array_equal(decode_image(encode_rgb_png(values), version=2), values >> 8)
    gray_file = encode_with_pillow(values[..., 0], "TIFF")
    assert np.array_equal(decode_gray(gray_file, version=2), (values[..., 0] / 257).round())
