"""Reading and decoding images: formats, modes, orientation and size limits."""

import io
import os

import numpy as np
import pytest
from PIL import Image, ImageOps

from loopclip.bank import images
from loopclip.bank.images import UnreadableImageError, decode_image, decode_reduced, read_image_bytes

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8))


def encode_image(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP"])
def test_decode_image_matches_pillow_for_rgb(format):
    data = encode_image(NOISE, format)
    assert decode_image(data).tobytes() == Image.open(io.BytesIO(data)).tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_image_applies_orientation_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(NOISE, format, exif=exif)
    image = decode_image(data)
    assert image.size == ((24, 40) if orientation > 4 else (40, 24))
    assert image.tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()
    assert decode_image(encode_image(image, "PNG")).tobytes() == image.tobytes()


@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"])
def test_decode_image_ignores_corrupt_exif(exif):
    assert (
        decode_image(encode_image(NOISE, "JPEG", exif=exif)).tobytes()
        == decode_image(encode_image(NOISE, "JPEG")).tobytes()
    )


@pytest.mark.parametrize(
    ("mode", "value", "format", "options", "expected"),
    [
        ("CMYK", (0, 255, 255, 0), "TIFF", {}, (255, 0, 0)),
        ("L", 77, "PNG", {}, (77, 77, 77)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("I;16", 200, "PNG", {}, (1, 1, 1)),
        ("I;16", 500, "PNG", {"transparency": 500}, (255, 255, 255)),
        ("I", 100 * 257, "TIFF", {}, (100, 100, 100)),
        ("F", 0.2, "TIFF", {}, (51, 51, 51)),
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "PNG", {}, (255, 127, 127)),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("P", (9, 8, 7), "PNG", {}, (9, 8, 7)),
        ("P", (9, 8, 7), "PNG", {"transparency": 0}, (255, 255, 255)),
    ],
)
def test_decode_image_converts_mode_to_rgb(mode, value, format, options, expected):
    image = decode_image(encode_image(Image.new(mode, (1, 1), value), format, **options))
    assert (image.mode, image.getpixel((0, 0))) == ("RGB", expected)


def test_decode_image_returns_first_frame():
    red, blue = (Image.new("RGB", (4, 4), color) for color in ("red", "blue"))
    assert decode_image(encode_image(red, "GIF", save_all=True, append_images=[blue])).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_decode_image_rejects_truncated_file(format):
    data = encode_image(NOISE, format)
    with pytest.raises(UnreadableImageError):
        decode_image(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("data", [b"<html>404</html>", encode_image(NOISE, "EPS")], ids=["html", "eps"])
def test_decode_image_rejects_non_raster_formats(data):
    with pytest.raises(UnreadableImageError, match=r"^not an image in a supported format$"):
        decode_image(data)


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_decode_image_rejects_pixel_count_from_header(side):
    with pytest.raises(UnreadableImageError, match="oversized"):
        decode_image(b"P5 %d %d 255\n" % (side, side))


@pytest.mark.parametrize("size", [(1, 30_000_000), (1_000_001, 1)])
def test_decode_image_rejects_long_side_from_header(size):
    for decode_function in (decode_image, decode_reduced):
        with pytest.raises(UnreadableImageError, match="a side of more than 1,000,000"):
            decode_function(b"P5 %d %d 255\n" % size)


def test_read_image_bytes_gives_reasons_without_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", 4)
    for name, data in {"empty": b"", "large": b"12345", "valid": b"1234"}.items():
        (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "pipe")
    assert read_image_bytes(tmp_path / "valid") == read_image_bytes(b"1234") == b"1234"
    reasons = {
        "absent": "missing",
        "empty": "empty",
        "large": "oversized",
        "pipe": "not a regular",
        "": "not a regular",
    }
    for name, reason in reasons.items():
        with pytest.raises(UnreadableImageError, match=f"^{reason}[^/]*$"):
            read_image_bytes(tmp_path / name)
