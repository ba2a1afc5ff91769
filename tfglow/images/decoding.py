"""Decoding a picture as a viewer shows it: upright, in 8-bit sRGB or grey, and on white."""

import functools
import io
import operator
import os
import re
import warnings
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from tfglow.errors import DataError, TfglowError, UsageError
from tfglow.system.host import require_memory

Picture = str | os.PathLike[str] | bytes | Image.Image

MAX_PIXELS = 256_000_000  # phone cameras reach 200 million
MAX_PICTURE_SIDE = 250_000
# Pillow knows more, but some of those (EPS) are programs that it would run.
_FORMATS = (
    "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000", "ICO", "PSD", "QOI",
    "PCX", "DIB", "TGA",
)  # fmt: skip
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", re.S)
_PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"iCCP", b"eXIf")  # those that change what is seen
_SAVE_AS_PNG = "if a viewer opens it, save it as PNG"
_DRAFT_MARGIN = 4  # JPEG decodes faster at a reduced size; this much is left for the area resize


class _NoHeic(Exception):
    """A HEIC was met, and the extra that reads it is not installed."""


def read_pixels(picture: Picture, side: int = MAX_PICTURE_SIDE, name: str = "") -> np.ndarray:
    """Return a picture at its own size. A JPEG may come smaller, if it is to be resized to `side`."""
    if isinstance(picture, str | os.PathLike):
        name = name or os.fspath(picture)
    try:
        return _as_seen(picture) if isinstance(picture, Image.Image) else _decode(picture, side)
    except _NoHeic:  # no DataError, or the picture would be skipped, and the data would depend on the host
        summary = f"{name or 'a picture'} is a HEIC, which needs the package pillow-heif"
        raise UsageError(summary, fix="Run: pip install 'tfglow[heic]'") from None
    except Exception as error:  # decoders raise nearly every built-in exception on damaged files
        raise DataError(f"{name or 'the picture'} cannot be read: {failure_reason(error)}") from error


def array_as_seen(values: np.ndarray, ends: tuple[float, float] | None = None) -> np.ndarray:
    """Return `[H,W,C]` of any type as a viewer shows it. A second or fourth channel is transparency.

    `ends` are the values of black and white, if the type alone is not to decide them.
    """
    if values.shape[2] > 4:
        raise DataError(f"it has {values.shape[2]} channels, which a picture cannot show")
    pixels = values if values.dtype == np.uint8 else _to_8_bits(values, ends)
    return _as_seen(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def black_and_white(
    dtype: np.dtype,
    least: float,
    most: float,
    whites: Sequence[int] = (255, 1023, 4095, 16383, 65535),
    slack: float = 1,
) -> tuple[float, float]:
    """Return the ends of the narrowest usual range that holds these values, such as 0 and 4,095.

    Integers end at one of `whites`, which they may pass by the factor `slack`.
    """
    if dtype.kind == "f":
        whites, slack = (1, 255, 65535), 1.05
    white = next((white for white in whites if most <= white * slack), most)
    return (least if least < -0.05 * white else 0), white


def starts_as_picture(path: Path) -> bool:
    """Return whether a file has the header of a picture."""
    with suppress(Exception), open_file(path) as file:
        return _needs_heic(file.read(12)) or bool(Image.open(file, formats=_readable_formats()))
    return False


def check_pixels(what: str, height: int, width: int) -> None:
    """Raise DataError if a picture of this size is too large to read."""
    if height * width > MAX_PIXELS or max(height, width) > MAX_PICTURE_SIDE:
        raise DataError(
            f"{what} has more than the limit of {MAX_PIXELS:,} pixels, or {MAX_PICTURE_SIDE:,} a side"
        )


@functools.cache
def _readable_formats() -> tuple[str, ...]:
    """Set Pillow up, once, and return the formats to try."""
    with suppress(ModuleNotFoundError):  # see `_needs_heic`
        import pillow_heif

        pillow_heif.register_heif_opener()
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**24)  # colour profiles count too
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about damaged tags; what matters is raised
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _needs_heic(start: bytes) -> bool:
    return bool(_HEIC.match(start)) and "HEIF" not in _readable_formats()


def open_file(file: str | os.PathLike[str] | bytes) -> BinaryIO:
    """Open a file, or its bytes. A pipe is refused, since it would block."""
    if isinstance(file, bytes):
        return io.BytesIO(file)
    if os.path.exists(file) and not os.path.isfile(file):
        raise DataError("it is not a regular file")
    return open(file, "rb")


def _decode(file: str | os.PathLike[str] | bytes, side: int) -> np.ndarray:
    """Decode with Pillow; where it fails on a sound PNG, JPEG or TIFF, read that another way."""
    with open_file(file) as stream:
        start = stream.read(512)
        try:
            return _pillow_pixels(stream, side)
        except DataError:
            raise
        except (OSError, ValueError, SyntaxError) as error:
            if start.startswith(TIFF_SIGNATURES):
                return _tiff_pixels(stream)
            if start.startswith(b"\x89PNG"):
                return _pillow_pixels(_png_without_metadata(stream), side)
            if start.startswith(b"\xff\xd8") and not isinstance(error, UnidentifiedImageError):
                return _unended_jpeg_pixels(stream, side)
            if _needs_heic(start):
                raise _NoHeic from error
            raise


def _pillow_pixels(stream: BinaryIO, side: int) -> np.ndarray:
    with Image.open(stream, formats=_readable_formats()) as image:
        check_pixels("it", image.height, image.width)
        image.draft(None, (side * _DRAFT_MARGIN,) * 2)
        return _as_seen(image)


def _png_without_metadata(stream: BinaryIO) -> BinaryIO:
    """Drop the chunks that Pillow may refuse and a viewer ignores: long text, or a wrong checksum."""
    stream.seek(0)
    data, at = stream.read(), 8
    kept = [data[:at]]
    while at < len(data):
        chunk = data[at : at + 12 + int.from_bytes(data[at : at + 4])]
        if chunk[4:8] in _PNG_CHUNKS and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept.append(chunk)
        elif chunk[4:8] in _PNG_CHUNKS[:4]:
            raise DataError("it is truncated or damaged")
        at += len(chunk)
    return io.BytesIO(b"".join(kept))


def _unended_jpeg_pixels(stream: BinaryIO, side: int) -> np.ndarray:
    """Decode a JPEG that lacks its end marker. It is whole if no pixel depends on what is appended."""
    marker = b"\xff\xd9" if Image.open(stream).info.get("progressive") else b""  # only those wait for it
    stream.seek(0)
    data = stream.read().removesuffix(b"\xff")
    one, other = (_pillow_pixels(io.BytesIO(data + end * 16 + marker), side) for end in (b"\0", b"Z"))
    if not np.array_equal(one, other):
        raise DataError("it is truncated")
    return one


def _tiff_pixels(stream: BinaryIO) -> np.ndarray:
    """Decode the grey and RGB TIFFs that Pillow lacks, such as those of floats."""
    import tifffile

    tifffile.logger().disabled = True  # what matters is raised
    with tifffile.TiffFile(stream, offset=0) as tiff:
        page = tiff.pages.first
        check_pixels("it", page.imagelength * page.imagedepth, page.imagewidth)
        if max(map(operator.add, page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
            raise DataError("it is truncated")
        if page.photometric not in (1, 2) or page.samplesperpixel > 4:  # 1 is grey, 2 is RGB
            raise ValueError(f"this kind of TIFF, with {page.samplesperpixel} channels, is unsupported")
        require_memory(page.nbytes + 12 * page.size, "it", "")
        values = np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else page.asarray()
        image = Image.fromarray(_to_8_bits(values))
        image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
    return _as_seen(image)


def _as_seen(image: Image.Image) -> np.ndarray:
    """Return the pixels upright, in 8-bit sRGB or grey, on white where they are transparent."""
    image.load()
    with suppress(Exception):  # a viewer shows a picture whose tags are damaged
        image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))  # Pillow's own conversion would clip them to white
        return np.where(values == image.info.get("transparency", np.nan), np.uint8(255), _to_8_bits(values))
    profile = image.info.get("icc_profile")
    grey = image.mode in ("1", "L", "LA", "La")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if grey else "RGBA")
        alpha = image.getchannel("A")
    if image.mode != "CMYK":
        image = image.convert("L" if grey else "RGB")
    to_srgb = _to_srgb(profile, image.mode) if isinstance(profile, bytes) else None
    if to_srgb:
        image = to_srgb.apply(image)
    image = image.convert("RGB") if image.mode == "CMYK" else image
    if alpha is not None:
        image = Image.composite(image, Image.new(image.mode, image.size, "white"), alpha)
    return np.atleast_3d(np.asarray(image))


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if the profile changes nothing or is damaged."""
    try:
        source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (ImageCms.PyCMSError, OSError):
        return None
    colours = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T * np.uint8(51)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None


def _to_8_bits(values: np.ndarray, ends: tuple[float, float] | None = None) -> np.ndarray:
    """Scale to uint8. Without `ends`, integers are taken to use 8 or 16 bits, as a viewer does."""
    dtype, values = values.dtype, np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    whites = (255 if dtype.itemsize == 1 else 65535,)
    black, white = ends or black_and_white(dtype, float(values.min()), float(values.max()), whites, 1.05)
    return ((values - black) * (255 / (white - black)) + 0.5).clip(0, 255).astype(np.uint8)


def failure_reason(error: Exception) -> str:
    """Return why a decoder failed, in words that follow a file's name."""
    if isinstance(error, Image.DecompressionBombError):
        return f"it has more than the limit of {MAX_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return f"it is damaged, unsupported or not a picture; {_SAVE_AS_PNG}"
    if isinstance(error, TfglowError):
        return error.summary
    if "truncated" in str(error).lower():
        return "it is truncated"
    return getattr(error, "strerror", None) or f"{str(error) or type(error).__name__}; {_SAVE_AS_PNG}"
