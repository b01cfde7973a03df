"""Color profiles and HEIC, checked against the formulas of the sRGB standard."""

import io
import struct
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms

from loopclip import UserError
from loopclip.bank.images import compute_content_hash, decode_image

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)).resize((96, 64))


def encode_image(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def build_linear_profile():
    """Return an ICC profile with sRGB's primaries and a linear transfer function."""
    start = SRGB.index(b"para")
    return SRGB[:start] + b"para" + struct.pack(">IHHI", 0, 0, 0, 1 << 16) + SRGB[start + 16 :]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_decode_image_converts_icc_profile_to_srgb(format):
    data = encode_image(IMAGE, format, icc_profile=build_linear_profile(), lossless=True)
    light = np.asarray(IMAGE) / 255
    expected = 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    assert np.abs(np.asarray(decode_image(data)) - expected).max() <= 2
    assert decode_image(data, to_srgb=False).tobytes() == IMAGE.tobytes()
    assert (
        decode_image(encode_image(decode_image(data), "PNG")).tobytes() == decode_image(data).tobytes()
    )  # not converted twice


def test_decode_image_composites_on_white_after_color_conversion():
    image = Image.new("RGBA", (1, 1), (55, 55, 55, 128))  # 55/255 of the light is 128 in sRGB
    assert decode_image(encode_image(image, "PNG", icc_profile=build_linear_profile())).getpixel(
        (0, 0)
    ) == pytest.approx([191] * 3, abs=1)


@pytest.mark.parametrize(("mode", "profile"), [("RGB", SRGB), ("RGB", b"broken"), ("L", SRGB), ("P", SRGB)])
def test_decode_image_ignores_srgb_and_invalid_profiles(mode, profile):
    image = IMAGE.convert(mode)
    assert compute_content_hash(decode_image(encode_image(image, "PNG", icc_profile=profile))) == compute_content_hash(
        image.convert("RGB")
    )


def test_decode_image_applies_heic_orientation_and_profile():
    exif = Image.Exif()
    exif[0x0112] = 6
    options = {"exif": exif.tobytes(), "icc_profile": build_linear_profile()}
    actual, expected = (decode_image(encode_image(IMAGE, format, quality=95, **options)) for format in ("HEIF", "PNG"))
    assert actual.size == expected.size == (64, 96)
    assert np.abs(np.asarray(actual, float) - np.asarray(expected)).mean() < 4


def encode_heic(color, primaries, transfer):
    options = {"color_primaries": primaries, "transfer_characteristics": transfer}
    return encode_image(
        Image.new("RGB", (16, 16), color), "HEIF", quality=-1, chroma=444, matrix_coefficients=0, **options
    )


@pytest.mark.parametrize(
    ("primaries", "transfer", "color", "expected"),
    [
        (1, 13, (200, 100, 50), (200, 100, 50)),
        (12, 13, (200, 100, 50), (215, 93, 31)),  # by the matrix from Display P3 to sRGB in CSS Color 4
        (9, 16, (97, 97, 97), (101, 101, 101)),  # BT.2408's gray card: 26 nits, 38% in PQ and in HLG
        (9, 18, (97, 97, 97), (101, 101, 101)),
        (9, 16, (148, 148, 148), (240, 240, 240)),  # its diffuse white: 58% in PQ and 75% in HLG
        (9, 18, (191, 191, 191), (240, 240, 240)),
        (9, 16, (255, 255, 255), (255, 255, 255)),
    ],
)
def test_decode_converts_heic_nclx_to_srgb(primaries, transfer, color, expected):
    data = encode_heic(color, primaries, transfer)
    assert decode_image(data).getpixel((8, 8)) == pytest.approx(expected, abs=3)  # the lookup table interpolates
    assert decode_image(data, version=2).getpixel((8, 8)) == pytest.approx(color, abs=1)


def test_decode_image_gives_install_command_for_missing_heic_extra(monkeypatch):
    data = encode_image(IMAGE, "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match=r'pip install ".\[heic\]"'):
        decode_image(data)
