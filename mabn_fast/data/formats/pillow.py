"""What Pillow has decoded, made upright and opaque."""

from dataclasses import replace
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from mabn_fast.data.no_data import find_no_data
from mabn_fast.data.raster import Raster, Wanted, upright
from mabn_fast.data.stacks import one_picture

_MARGIN = 2  # times the final size. The usual filter then does the last of the shrinking, which shows most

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


def opened(file: IO[bytes], formats: list[str], wanted: Wanted) -> Image.Image:
    """Not yet loaded."""
    Image.init()
    image = Image.open(file, formats=[name for name in formats if name in Image.OPEN])
    wanted.check_size(image.height, image.width)
    if side := wanted.how.resized_to:
        image.draft(None, (_MARGIN * side,) * 2)  # only a JPEG heeds it
    return image


def is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def plain(image: Image.Image) -> Image.Image:
    """An image of bytes as grey or RGB."""
    orientation = orientation_of(image)
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    image = image.convert("LA") if image.mode == "La" else image
    # Programs that write 32-bit BMP often leave its alpha empty, so viewers then ignore it.
    is_unused = (image.format, image.mode) == ("BMP", "RGBA") and not image.getchannel("A").getbbox()
    if image.has_transparency_data and not is_unused:  # the colour under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(mode)
    image = image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image
    image.info = {}  # or a user's preprocessing might turn it again
    return image


def raster_of(image: Image.Image) -> Raster:
    if not is_deep(image):
        return Raster.of_samples(np.asarray(plain(image)))
    values = upright(np.asarray(image), orientation_of(image))[None]  # Pillow's conversion clips these at 255
    clear = image.info.get("transparency")
    alpha = None if clear is None else (values[0] != clear).astype(np.float32)
    return Raster(values, alpha=alpha, no_data=find_no_data(values))


def from_animation(image: Image.Image, wanted: Wanted) -> Raster | None:
    """A JPEG's further images are previews and gain maps, not frames."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return None
    has_poster = bool(image.info.get("default_image")) and not wanted.how.legacy  # which viewers don't show

    def frame(place: tuple[int, ...]) -> Raster:
        image.seek(place[0] + has_poster)
        wanted.check_size(image.height, image.width)  # a GIF may grow
        return raster_of(image)

    return one_picture((image.n_frames - has_poster,), frame, wanted.how)  # type: ignore[attr-defined]


def turned_like(raster: Raster, image: Image.Image) -> Raster:
    """For values that another library decoded from the same file."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    alpha = None if raster.alpha is None else upright(raster.alpha, orientation)
    return replace(raster, values=upright(raster.values, orientation), alpha=alpha)


def orientation_of(image: Image.Image) -> int | None:
    image.load()  # which turns a TIFF upright by itself, and drops its tag
    return image.getexif().get(ExifTags.Base.Orientation)
