"""Finding and decoding image files."""

import io
import os
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from mabn_fast.data import tiff
from mabn_fast.data.depth import ValueRange, to_bytes
from mabn_fast.data.preprocessing import Size, height_and_width
from mabn_fast.errors import UnreadableImage, UserError, imported

MAX_PIXELS = 80_000_000

Picture = str | os.PathLike[str] | bytes | Image.Image  # a file, its content, or an open image

# Raster formats only: Pillow hands some others, such as EPS, to external programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF")
# HEIC can't be decoded. It is listed so that a phone's photos get an error and aren't passed over.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
)
# As a header gives them: RGB, grey with alpha, and RGBA of 16 bits, of which Pillow would keep the upper 8.
_DEEP_PNG = b"\x10\x02", b"\x10\x04", b"\x10\x06"
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
# By EXIF orientation. Pillow's `exif_transpose` also writes the tags anew, and fails on any that is odd.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(source: Picture, size: Size, channels: int = 3, value_range: ValueRange = None) -> Tensor:
    """The whole image, upright and resized: uint8 [channels, height, width]. Grey serves as RGB."""
    height, width = height_and_width(size)
    layers = _layers(source, channels, value_range)
    pixels = np.dstack(
        [np.asarray(each.resize((width, height), Image.Resampling.BILINEAR)) for each in layers]
    )
    return torch.from_numpy(np.broadcast_to(pixels, (height, width, channels)).transpose(2, 0, 1).copy())


def open_image(source: Picture, keep_grey: bool = False, value_range: ValueRange = None) -> Image.Image:
    """Decoded, upright and in RGB."""
    layers = _layers(source, 3, value_range)
    image = layers[0] if len(layers) == 1 else Image.merge("RGB", layers)
    return image if keep_grey or image.mode == "RGB" else image.convert("RGB")


def image_shape(source: Picture, channels: int, value_range: ValueRange) -> tuple[int, int]:
    """The height and width, upright."""
    first = _layers(source, channels, value_range)[0]
    return first.height, first.width


def _layers(source: Picture, channels: int, value_range: ValueRange) -> list[Image.Image]:
    """One RGB image, or a grey one for each channel."""
    try:
        if isinstance(source, Image.Image):
            layers = [_from_pillow(source, value_range)]
        else:
            with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
                layers = _from_file(file, channels, value_range)
        found = sum(len(layer.getbands()) for layer in layers)
        if found == channels or (found, channels) == (1, 3):
            return layers
        cause = f"its number of channels is {found}, and the model's {channels}. train --channels sets that"
    except UnidentifiedImageError:
        cause = f"it is damaged, or not one of {', '.join(_FORMATS)}"
    except Image.DecompressionBombError:
        cause = f"it is past the limit of {MAX_PIXELS:,} pixels"
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file, decoders raise errors of almost any type
        cause = getattr(error, "strerror", None) or str(error)
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", "") or "in memory"
    raise UnreadableImage(f"Can't read the image {name}: {cause}")


def _from_file(file: IO[bytes], channels: int, value_range: ValueRange) -> list[Image.Image]:
    head = file.read(26)
    file.seek(0)
    if head.startswith(tiff.SIGNATURES) and (planes := tiff.read_planes(file, channels, MAX_PIXELS)):
        return _from_planes(planes, value_range)
    Image.init()
    with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
        if image.format != "PNG" or head[24:] not in _DEEP_PNG:
            return [_from_pillow(image, value_range)]
        _check_size(image)
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        file.seek(0)
        values = imported("imagecodecs", "A 16-bit PNG file").png_decode(file.read())
        colour, alpha = np.split(values, [3 if values.shape[2] > 2 else 1], axis=2)
        pixels = np.dstack([to_bytes(colour, value_range), (alpha >> 8).astype(np.uint8)])
        return [_upright(_from_pillow(Image.fromarray(pixels), None), orientation)]


def _from_planes(planes: tiff.Planes, value_range: ValueRange) -> list[Image.Image]:
    values = to_bytes(planes.values, value_range, planes.bits)
    return [_upright(Image.fromarray(plane), planes.orientation) for plane in values]


def _from_pillow(image: Image.Image, value_range: ValueRange) -> Image.Image:
    _check_size(image)
    image.load()  # which turns a TIFF upright by itself, and drops its tag
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        image = Image.fromarray(to_bytes(np.asarray(image), value_range))
    if image.has_transparency_data:  # the colour under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    upright = _upright(image.convert(mode), orientation)
    upright.info = {}  # or a user's preprocessing might turn it again
    return upright


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:  # known from the header, before any decoding
        raise ValueError(f"{image.width} x {image.height} is past the limit of {MAX_PIXELS:,} pixels")


def _upright(image: Image.Image, orientation: Any) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def visible_files(folder: str | os.PathLike[str]) -> list[str]:
    """Sorted names relative to `folder`, with forward slashes. Links are followed."""
    try:
        return list(_walk(os.fspath(folder), "", ()))
    except OSError as error:
        raise UserError(f"Can't list the folder {error.filename}: {error.strerror}") from None


def _walk(folder: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link back up the tree
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*ancestors, real))
        else:
            yield prefix + entry.name
