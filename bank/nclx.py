"""Converts to sRGB from a color space that a HEIF file's `nclx` box gives as ITU-T H.273 code points."""

from functools import lru_cache

import numpy as np
from PIL import ImageFilter

LUT_SIZE = 52  # a grid point at every fifth 8-bit level
HDR_WHITE_NITS = 203  # diffuse white, in ITU-R BT.2408
HLG_PEAK_NITS = 1000
HLG_SYSTEM_GAMMA = 1.2
TONE_MAP_KNEE = 0.75  # relative to diffuse white; brighter values are compressed

BT709 = 1
D65 = (0.3127, 0.3290)
# The xy chromaticities of red, green and blue, by ColourPrimaries code point. Other values are read as BT.709.
PRIMARIES = {
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
# TransferCharacteristics code points. The others are sRGB's curve or are displayed like it.
LINEAR = 8
PQ = 16
HLG = 18


@lru_cache(maxsize=8)
def build_srgb_filter(primaries: int, transfer: int) -> ImageFilter.Color3DLUT | None:
    """Build an RGB or RGBA filter from the code points `primaries` and `transfer` to sRGB, or None if they are sRGB."""
    if primaries not in PRIMARIES:
        primaries = BT709
    if primaries == BT709 and transfer not in (LINEAR, PQ, HLG):
        return None
    signal = np.indices([LUT_SIZE] * 3).reshape(3, -1)[::-1].T / (LUT_SIZE - 1)  # [N, 3], red varying fastest
    to_xyz = _compute_xyz_matrix(primaries)
    to_srgb = np.linalg.solve(_compute_xyz_matrix(BT709), to_xyz)
    light = _linearize(signal, transfer, luminance_weights=to_xyz[1]) @ to_srgb.T
    if transfer in (PQ, HLG):
        light = _compress_highlights(light)
    return ImageFilter.Color3DLUT(LUT_SIZE, _encode_srgb(light).astype(np.float32))


def _compute_xyz_matrix(primaries: int) -> np.ndarray:
    """Return the [3, 3] matrix from linear RGB in `primaries` to CIE XYZ, with (1, 1, 1) at D65."""
    *colors, white = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*PRIMARIES[primaries], D65)])
    unscaled = np.transpose(colors)
    return unscaled * np.linalg.solve(unscaled, white)


def _linearize(signal: np.ndarray, transfer: int, luminance_weights: np.ndarray) -> np.ndarray:
    """Return displayed light, in which 1 is diffuse white. The constants are those of ITU-R BT.2100 and sRGB."""
    if transfer == LINEAR:
        return signal
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        return nits / HDR_WHITE_NITS
    if transfer == HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = HLG_PEAK_NITS * scene * (scene @ luminance_weights)[:, None] ** (HLG_SYSTEM_GAMMA - 1)
        return nits / HDR_WHITE_NITS
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _compress_highlights(light: np.ndarray) -> np.ndarray:
    """Map values above TONE_MAP_KNEE smoothly into the range below 1."""
    excess = (light - TONE_MAP_KNEE).clip(min=0)
    headroom = 1 - TONE_MAP_KNEE
    return light - excess + headroom * excess / (headroom + excess)


def _encode_srgb(light: np.ndarray) -> np.ndarray:
    """Apply the sRGB curve to linear `light`. Out-of-gamut values keep their sign: Pillow clips after interpolating."""
    magnitude = np.abs(light)
    return np.sign(light) * np.where(magnitude <= 0.0031308, 12.92 * magnitude, 1.055 * magnitude ** (1 / 2.4) - 0.055)
