"""Finding and decoding image files."""

import io
import os
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from mabn_fast.errors import UserError

MAX_PIXELS = 80_000_000

Picture = str | os.PathLike[str] | bytes | Image.Image  # a file, its content, or an open image

# Raster formats only: Pillow hands some others, such as EPS, to external programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF")
# HEIC can't be decoded. It is listed so that a phone's photos get an error and aren't passed over.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def read_image(source: Picture, size: int) -> Tensor:
    """The whole image, upright, in RGB and resized to a square: uint8 [3, size, size]."""
    image = open_image(source).resize((size, size), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())


def open_image(source: Picture, keep_grey: bool = False) -> Image.Image:
    """Decoded, upright and in RGB."""
    try:
        if isinstance(source, Image.Image):
            return _decoded(source, keep_grey)
        Image.init()
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            return _decoded(image, keep_grey)
    except UnidentifiedImageError:
        cause = f"it is damaged, or not one of {', '.join(_FORMATS)}"
    except Image.DecompressionBombError:
        cause = f"it is past the limit of {MAX_PIXELS:,} pixels"
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file, Pillow's decoders raise errors of almost any type
        cause = getattr(error, "strerror", None) or str(error)
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", "") or "in memory"
    raise UserError(f"Can't read the image {name}: {cause}")


def _decoded(image: Image.Image, keep_grey: bool) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:  # known from the header, before any decoding
        raise ValueError(f"{image.width} x {image.height} is past the limit of {MAX_PIXELS:,} pixels")
    colour = _to_rgb(ImageOps.exif_transpose(image))
    return colour.convert("L") if keep_grey and Image.getmodebase(image.mode) == "L" else colour


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}; save it with 8 or 16 bits a channel")
        image = Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    if image.has_transparency_data:  # the colour under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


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
