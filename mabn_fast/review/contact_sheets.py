"""Numbered pictures of the images to label. They show nothing of what either model says."""

import io
from collections.abc import Mapping

from PIL import Image, ImageDraw, ImageFont, ImageOps

PER_SHEET, ACROSS, SIDE = 20, 5, 400
_CAPTION, _GAP = 40, 12


def tile(picture: Image.Image) -> Image.Image:
    """A small picture is enlarged, and none is cropped."""
    shrunk = max(picture.size) / SIDE
    size = max(round(picture.width / shrunk), 1), max(round(picture.height / shrunk), 1)
    return ImageOps.expand(picture.convert("RGB").resize(size, Image.Resampling.BICUBIC), 1, "grey")


def sheet(tiles: Mapping[int, Image.Image]) -> bytes:
    """A PNG of the tiles under their numbers."""
    width = max(each.width for each in tiles.values()) + _GAP
    height = max(each.height for each in tiles.values()) + _CAPTION + _GAP
    across, down = min(len(tiles), ACROSS), -(-len(tiles) // ACROSS)
    page = Image.new("RGB", (across * max(width, 100) + _GAP, down * height + _GAP), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(0.75 * _CAPTION)
    for place, (number, picture) in enumerate(tiles.items()):
        left, top = _GAP + place % ACROSS * max(width, 100), _GAP + place // ACROSS * height
        pen.text((left, top), str(number), "black", font)
        page.paste(picture, (left, top + _CAPTION))
    page.save(content := io.BytesIO(), "png")
    return content.getvalue()
