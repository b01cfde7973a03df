"""Reading, decoding, hashing and downscaling images. Extraction, training and evaluation all use this decoder."""

import errno
import hashlib
import io
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from loopclip.bank import remote
from loopclip.bank.bit_depth import rescale_gray, rescale_rgb
from loopclip.bank.nclx import build_srgb_filter
from loopclip.runtime.errors import UserError, import_extra

PERMANENT_ERRNOS = (errno.EACCES, errno.EPERM, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
# Prefixes of the skip reasons that describe access to a file rather than its content.
MISSING_FILE = "missing file"
UNREADABLE_FILE = "unreadable file"
SERVER_BUSY = "server busy"
MAX_BYTES = 256 * 2**20
MAX_PIXELS = 150_000_000
MAX_SIDE = 1_000_000  # pixels. A view's box is float32, which cannot locate a pixel in a much longer side
# The bank format that last changed decoding. 3 infers bit depths, applies `nclx` boxes and enforces MAX_SIDE.
DECODER_VERSION = 3
MIN_REDUCED_SIDES = {2: 512, 3: 448}  # by decoder version, because content hashes depend on it
MIN_RESIZED_SIDE = 512  # a JPEG that is reduced below this is stored at that size, since resizing saves little disk
HASH_STRIP_PIXELS = 2**18  # pixels hashed per update, so that they fit in the CPU cache
# A training image whose shorter side exceeds the threshold is stored at the target. Both multiply the input size.
DOWNSCALE_THRESHOLD_RATIO = 3
DOWNSCALE_TARGET_RATIO = 2
MIN_INPUT_SIDE = 224  # a smaller teacher input counts as this size, because duplicate detection needs the detail
DOWNSCALE_JPEG_QUALITY = 95
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".heic", ".heif", ".hif"),
)

HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")

if find_spec("pillow_heif"):  # an extra, because its wheels are under the GPL
    import_extra("pillow_heif", "heic").register_heif_opener()
Image.init()  # registers the decoders now, before threads race to do it
# Raster formats only: Pillow would hand EPS to Ghostscript.
_FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM") if name in Image.OPEN
]
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_MANY_PIXELS_REASON = f"oversized: more than {MAX_PIXELS:,} pixels"

# Size and broken EXIF are handled below, and catch_warnings is not thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")


class UnreadableImageError(Exception):
    """An image cannot be read or decoded. The message becomes its `reason` in the bank's `skipped` table."""


def is_transient_reason(reason: str) -> bool:
    """Return whether an image skipped for `reason` may become readable while its source's fingerprint is unchanged."""
    return reason.startswith((MISSING_FILE, UNREADABLE_FILE, SERVER_BUSY))


def is_local_path(path: object) -> bool:
    return isinstance(path, Path)  # fsspec's paths only behave like one


def read_image_bytes(image: Path | bytes) -> bytes:
    """Return the encoded bytes of `image`, which is a local path, a remote path or the bytes themselves.

    Raises UnreadableImageError if the image should be skipped, and UserError if the command should be repeated.
    """
    if isinstance(image, bytes):
        _check_size(len(image))
        return image
    try:
        return _read_local_file(image) if is_local_path(image) else _read_remote_file(image)
    except UnreadableImageError:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:  # ValueError: an invalid name
        raise UnreadableImageError(MISSING_FILE) from error
    except remote.HttpStatusError as error:
        raise UnreadableImageError(f"{SERVER_BUSY if error.is_busy else UNREADABLE_FILE}: {error}") from error
    except Exception as error:  # each storage client has its own exceptions
        if isinstance(error, OSError) and error.errno in PERMANENT_ERRNOS and is_local_path(image):
            raise UnreadableImageError(f"{UNREADABLE_FILE}: {error.strerror}") from error
        # A dropped connection or a stale mount says nothing about the image, so it must not be skipped permanently.
        raise UserError(f"Cannot read {image}: {error}. Repeat the command to continue.") from error


def _read_local_file(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # reading a pipe would hang
        raise UnreadableImageError("not a regular file")
    _check_size(status.st_size)
    return path.read_bytes()


def _read_remote_file(path: Path) -> bytes:
    info = remote.get_file_info(path)
    if info.kind != "file":
        raise UnreadableImageError("not a regular file")
    if info.size is not None:
        _check_size(info.size)
    data = remote.read_file(path, info.size)
    _check_size(len(data))  # an HTTP server need not state the size
    return data


def decode_image(data: bytes, *, to_srgb: bool = True, version: int = DECODER_VERSION) -> Image.Image:
    """Decode the first frame of `data` to upright, fully loaded 8-bit RGB. Thread-safe.

    `to_srgb` applies the embedded color profile. With `version`, it reproduces the pixels of older banks.
    """
    with _open_image(data, version) as image:
        return to_upright_rgb(image, to_srgb, version)


def decode_reduced(data: bytes, version: int = DECODER_VERSION) -> tuple[Image.Image, bool]:
    """Decode `data` like `decode_image`, but a JPEG at 1/2, 1/4 or 1/8 scale, down to MIN_REDUCED_SIDES.

    Returns the image and whether it was reduced.
    """
    with _open_image(data, version) as image:
        _check_sides(image)  # in every version, since an image enters a bank through this function
        full_size = image.size
        if isinstance(image, JpegImageFile):
            min_side = MIN_REDUCED_SIDES[version]
            image.draft(None, (min_side, min_side))
        is_reduced = image.size != full_size
        return to_upright_rgb(image, version=version), is_reduced


@contextmanager
def _open_image(data: bytes, version: int) -> Iterator[Image.Image]:
    """Open `data` lazily, enforce the size limits, and convert decoder errors to UnreadableImageError."""
    formats = _FORMATS
    if data[4:8] == b"ftyp" and data[8:12] in HEIC_BRANDS:
        import_extra("pillow_heif", "heic")  # without it, the command fails: a valid file must not be skipped
        formats = [*_FORMATS, "HEIF"]
    try:
        open_with_pillow = partial(Image.open, formats=formats)
        image = open_with_pillow(io.BytesIO(data))
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImageError(_TOO_MANY_PIXELS_REASON)
        if version >= 3:
            _check_sides(image)
            rescale_rgb(image, lambda: open_with_pillow(io.BytesIO(data)))
        yield image
    except (UnreadableImageError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(_TOO_MANY_PIXELS_REASON) from error
    except Exception as error:  # decoders raise nearly every type on corrupt input
        raise UnreadableImageError(f"truncated or damaged: {error}") from error


def to_upright_rgb(image: Image.Image, to_srgb: bool = True, version: int = DECODER_VERSION) -> Image.Image:
    """Convert `image` to 8-bit RGB and apply its EXIF orientation. `to_srgb` and `version` are as in `decode_image`."""
    image.load()
    transpose = _get_exif_transpose(image)
    rgb = _to_rgb(image, image.info.get("icc_profile") if to_srgb else None, version)
    if transpose is not None:
        rgb = rgb.transpose(transpose)
    if rgb is not image:
        rgb.info = {}  # the old orientation and color profile no longer apply
    return rgb


def _check_size(size: int) -> None:
    if size == 0:
        raise UnreadableImageError("empty file")
    if size > MAX_BYTES:
        raise UnreadableImageError(f"oversized: more than {MAX_BYTES // 2**20} MiB")


def _check_sides(image: Image.Image) -> None:
    if max(image.size) > MAX_SIDE:
        raise UnreadableImageError(f"oversized: a side of more than {MAX_SIDE:,} pixels")


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails on many real files.
    try:
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels are valid even if the EXIF data is corrupt
        return None


def _to_rgb(image: Image.Image, profile: object, version: int) -> Image.Image:
    nclx = image.info.get("nclx_profile") if version >= 3 and not profile else None
    if image.mode.startswith(("I", "F")):
        image = rescale_gray(image, infers_bit_depth=version >= 3)
    srgb_filter = build_srgb_filter(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else None
    if srgb_filter:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB").filter(srgb_filter)
    transform = _build_srgb_transform(profile, _get_profile_mode(image)) if isinstance(profile, bytes) else None
    if transform:
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image = transform.apply((image.convert("RGBA") if alpha else image).convert(_get_profile_mode(image)))
        if alpha:
            image.putalpha(alpha)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _get_profile_mode(image: Image.Image) -> str:
    """Return the Pillow mode that a color profile of `image` must describe."""
    return {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")


@lru_cache(maxsize=32)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from the ICC `profile` to sRGB for images of `mode`.

    Returns None if `profile` is sRGB already, or is corrupt or for another mode. Image viewers ignore those too.
    """
    try:
        # Without its cache of the last pixel, a transform can be shared by threads.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    # The many variants of sRGB differ by rounding, which would give one image several content hashes.
    probe = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).convert(mode)
    difference = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).mean() > 0.5 else None


def compute_content_hash(image: Image.Image) -> int:
    """Return a 64-bit hash of the pixels of `image`, which is independent of file name, container and metadata."""
    hasher = hashlib.sha256(repr(image.size).encode())
    strip_height = max(HASH_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, strip_height):
        hasher.update(image.crop((0, top, image.width, min(top + strip_height, image.height))).tobytes())
    return int.from_bytes(hasher.digest()[:8], signed=True)


def read_upright_size(jpeg_data: bytes) -> tuple[int, int]:
    """Return the width and height of a JPEG after its EXIF orientation is applied, without decoding it."""
    image = Image.open(io.BytesIO(jpeg_data), formats=["JPEG"])
    with suppress(Exception):  # the decoder also ignores corrupt EXIF data, which raises many types
        if image.getexif().get(ExifTags.Base.Orientation) in TRANSPOSING_ORIENTATIONS:
            return image.height, image.width
    return image.size


def downscale_and_encode(image: Image.Image, shorter_side: int) -> bytes:
    """Resize `image` so that its shorter side is `shorter_side`, and encode it for storage in a bank."""
    scale = shorter_side / min(image.size)
    size = round(image.width * scale), round(image.height * scale)
    # `reducing_gap` averages blocks of pixels first, which takes under half the time.
    downscaled = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    encoded = io.BytesIO()
    # The source's EXIF orientation is already applied, and JPEG limits a side to 65,500 pixels.
    file_format = "JPEG" if max(downscaled.size) <= 65_500 else "PNG"
    downscaled.save(encoded, file_format, quality=DOWNSCALE_JPEG_QUALITY, exif=b"")
    return encoded.getvalue()
