"""Pictures of images with their masks, boxes or classes, before and after adapting."""

import colorsys
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

SIDE, _TITLE, _GAP = 480, 28, 6
_GOLDEN = (5**0.5 - 1) / 2  # of a turn between hues, which keeps any run of them apart


def colours(count: int) -> np.ndarray:
    """uint8 [count, 3], by class."""
    shades = [colorsys.hsv_to_rgb(n * _GOLDEN % 1, 0.85, 1 - n % 3 / 5) for n in range(count)]
    return (255 * np.array(shades)).astype(np.uint8)


def strip(picture: Image.Image, answers: Sequence[Any], names: Sequence[str], least: float) -> bytes:
    """A PNG of the picture, and of each answer over it: a mask, or those boxes with a score of at `least`."""
    small = ImageOps.contain(picture.convert("RGB"), (SIDE, SIDE))
    titles = ["image", *(["before", "after"] if len(answers) > 1 else ["unadapted"])]
    page = Image.new("RGB", (len(titles) * (small.width + _GAP), small.height + _TITLE + _GAP), "white")
    for place, (title, answer) in enumerate(zip(titles, [None, *answers], strict=True)):
        panel = small.copy()
        if isinstance(answer, np.ndarray):
            shown = np.asarray(
                Image.fromarray(answer.astype(np.int32)).resize(small.size, Image.Resampling.NEAREST)
            )
            panel = Image.blend(panel, Image.fromarray(colours(len(names))[shown]), 0.55)
        elif answer:
            _draw_boxes(
                panel, [box for box in answer if box.score >= least], names, small.width / picture.width
            )
        page.paste(panel, (left := place * (small.width + _GAP), _TITLE))
        ImageDraw.Draw(page).text((left + 2, 2), title, "black", ImageFont.load_default(0.7 * _TITLE))
    return _png(page)


def answers_strip(
    title: str, pictures: Sequence[Image.Image], truth: Sequence[str], answers: dict[str, list[str]]
) -> bytes:
    """A PNG of a row of pictures, over a named line for each model's answers. Wrong ones are on red."""
    side, margin, font = 64, 170, ImageFont.load_default(0.6 * _TITLE)
    height = side + (len(answers) + 1) * _TITLE
    page = Image.new("RGB", (margin + len(pictures) * (side + _GAP), height), "white")
    pen = ImageDraw.Draw(page)
    pen.text((_GAP, side // 2), title, "black", font, "lm")
    for place, picture in enumerate(pictures):
        page.paste(picture.resize((side, side)), (margin + place * (side + _GAP), 0))
    for line, (name, own) in enumerate(answers.items()):
        top = side + line * _TITLE + 2
        pen.text((_GAP, top + _TITLE // 2), name, "black", font, "lm")
        for place, (answer, right) in enumerate(zip(own, truth, strict=True)):
            left, (ground, ink) = (
                margin + place * (side + _GAP),
                ("#E8E8E8", "black") if answer == right else ("#C03020", "white"),
            )
            pen.rectangle((left, top, left + side - 1, top + _TITLE - 3), ground)
            pen.text((left + side // 2, top + _TITLE // 2), answer, ink, font, "mm")
    return _png(page)


def stacked(strips: Sequence[bytes]) -> bytes:
    rows: list[Image.Image] = [Image.open(io.BytesIO(each)) for each in strips] or [
        Image.new("RGB", (1, 1), "white")
    ]
    page = Image.new("RGB", (max(row.width for row in rows), sum(row.height for row in rows)), "white")
    for place, row in enumerate(rows):
        page.paste(row, (0, sum(above.height for above in rows[:place])))
    return _png(page)


def _draw_boxes(panel: Image.Image, boxes: Sequence[Any], names: Sequence[str], scale: float) -> None:
    pen, font, palette = ImageDraw.Draw(panel), ImageFont.load_default(12), colours(len(names))
    for box in boxes:
        left, top, width, height = (scale * value for value in box.bbox)
        colour, name = tuple(palette[box.label].tolist()), names[box.label]
        pen.rectangle((left, top, left + max(width, 0), top + max(height, 0)), outline=colour, width=2)
        caption = f"{name if name.isascii() else box.label} {box.score:.2f}"  # the font has few letters
        pen.text((left + 3, top + 1), caption, "white", font, stroke_width=1, stroke_fill="black")


def _png(page: Image.Image) -> bytes:
    page.save(content := io.BytesIO(), "png")
    return content.getvalue()
