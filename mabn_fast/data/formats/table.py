"""The formats of image files.

To add a format, write its reader in a new file here, and add a row to `FORMATS`. The suffixes choose a
folder's images, and the signature, a regular expression for a file's first 132 bytes, chooses the reader.
That takes `(file, wanted)`, with the file open for bytes at its start, calls `wanted.check_size(height,
width)` before decoding, and returns a `Raster` (`data/raster.py`), such as `Raster.of_samples(array)` for
`[height, width, channels]`. A format that Pillow reads needs only the row, under Pillow's name for it.
"""

import re
from collections.abc import Callable
from typing import IO, NamedTuple

from PIL import Image

from mabn_fast.data.formats import deep, png, pnm, tiff
from mabn_fast.data.raster import Raster, Wanted

HEAD = 132  # bytes that a signature may look at: DICOM's comes after 128


class Format(NamedTuple):
    name: str
    """Pillow's name for it, if Pillow may open it."""
    suffixes: tuple[str, ...]
    """In lower case. They choose a folder's images."""
    signature: bytes
    """A regular expression for the start of a file. It chooses the reader, whatever the file's name."""
    read: Callable[[IO[bytes], Wanted], Raster | Image.Image | None] = lambda *_: None
    """Returns None to leave the file to Pillow. Any error that it raises is reported as the file's fault."""
    advice: str = ""
    """Only for a format that can't be read: what to do with such a file."""


# Raster formats only: Pillow hands some others, such as EPS, to external programs. The first match wins.
FORMATS = [
    Format("JPEG", (".jpg", ".jpeg", ".jpe", ".jfif"), rb"\xff\xd8\xff", deep.read_jpeg),
    Format("PNG", (".png",), re.escape(png.SIGNATURE), png.read_png),
    Format("TIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]", tiff.read_tiff),
    Format("BMP", (".bmp",), rb"BM.{4}\0{4}"),
    Format("GIF", (".gif",), rb"GIF8[79]a"),
    Format("WEBP", (".webp",), rb"RIFF.{4}WEBP"),
    Format("PPM", (".ppm", ".pgm", ".pbm"), rb"P[1-6](\s+\d+){0,2}\s*#|P[1-6](\s+\d+){2}\s", pnm.read_pnm),
    Format("JPEG2000", (".jp2",), rb"\0\0\0\x0cjP  |\xffO\xffQ", deep.read_jpeg_2000),
    Format("AVIF", (".avif",), rb".{4}ftyp(avi[fs]|m[is]f1)", deep.read_avif),
    Format(
        "HEIC",
        (".heic", ".heif"),
        rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)",
        advice="Convert it to JPEG, as with heif-convert, or set an iPhone's camera to Most Compatible",
    ),
    Format("DICOM", (), rb".{128}DICM", advice="Convert it to PNG or TIFF"),
]


def is_image(name: str) -> bool:
    name = name.lower()
    return any(name.endswith(each.suffixes) for each in FORMATS)


def supported() -> list[str]:
    return [each.name for each in FORMATS if not each.advice]


def formats_of(head: bytes) -> list[Format]:
    return [each for each in FORMATS if re.match(each.signature, head, re.DOTALL)]


def refusal(formats: list[Format]) -> str | None:
    """Why a file of one of these can't be read, if that is known."""
    return next((f"it is {f.name}, which isn't supported. {f.advice}" for f in formats if f.advice), None)
