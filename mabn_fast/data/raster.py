"""The numbers in an image, and the choices that make a picture of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Self

import numpy as np

ValueRange = tuple[float, float] | None  # the values of black and of white
Filling = Callable[[], object] | None


@dataclass(frozen=True)
class Decoding:
    value_range: ValueRange = None
    """The user's, which overrules a file's own."""
    measured_range: ValueRange = None
    """That of a run's training images, for files that declare none."""
    stack: str | None = None
    legacy: bool = False
    """For a run from before ranges were measured, whose model knows its images as they were read then."""
    filling: Filling = None
    """If given, no-data is filled with a mirror image of the rest, and this is then called."""
    dimmest: float | None = None
    """How much of the measured range the dimmest training image fills. With it, an image is refused if it
    looks to be of another depth. Training can't refuse single images, which may well be its dimmest."""
    resized_to: int | None = None
    """The longest side that it will be resized to. A much larger JPEG is then decoded at a fraction of its
    size, which is several times as fast."""

    def is_as_pillow_scales(self, channels: int, white: int) -> bool:
        """An older run saw some formats stretched to 8 or 16 bits, and its range may be in those numbers."""
        return self.legacy and not (channels == 1 and self.value_range and self.value_range[1] <= white)

    @classmethod
    def of(cls, given: Self | ValueRange) -> Self:
        return cls(given) if given is None or isinstance(given, Sequence) else given


class Wanted(NamedTuple):
    """What a decoder is asked for."""

    channels: int
    how: Decoding
    most_pixels: int

    def check_size(self, height: int, width: int, channels: int = 1, item_bytes: int = 1) -> None:
        """From a header, before any decoding."""
        shape, most = [channels] * (channels > 1) + [width, height], self.most_pixels
        size = " x ".join(map(str, shape))
        if height * width > most or math.prod(shape) > 4 * most:
            raise ValueError(f"{size} is past the limit of {most:,} pixels. Cut it into tiles")
        if math.prod(shape) * item_bytes > 12 * most:  # as much as RGB takes in float32
            limit = f"{12 * most / 1e6:,.0f} MB"
            raise ValueError(
                f"{size} of {8 * item_bytes} bits is past the limit of {limit}. Cut it into tiles"
            )


@dataclass(frozen=True)
class Raster:
    """Upright, and not yet scaled."""

    values: np.ndarray  # [channels, height, width]
    declared: ValueRange = None  # the range of the instrument, where the file gives it
    shown: ValueRange = None  # a range for this one image, which the next may not share
    white_is_zero: bool = False
    alpha: np.ndarray | None = None  # [height, width], from 0 to 1
    no_data: np.ndarray | None = None  # [height, width], bool
    advice: str = ""  # in case it has the wrong number of channels

    @classmethod
    def of_samples(cls, samples: np.ndarray, opaque: float | None = None, **others: Any) -> Self:
        """From [height, width] or [height, width, channels]. With `opaque`, the last channel is alpha."""
        values = np.moveaxis(np.atleast_3d(samples), 2, 0)
        if opaque is None:
            return cls(values, **others)
        return cls(values[:-1], alpha=values[-1] / np.float32(opaque), **others)


def path_of(file: IO[bytes]) -> str | None:
    return name if isinstance(name := getattr(file, "name", None), str) else None


def is_mask(samples: np.ndarray, opaque: float) -> bool:
    """Whether a last channel is an outline, and not one more band, such as infrared."""
    solid, clear = np.count_nonzero(samples == opaque), np.count_nonzero(samples == 0)
    return bool(clear == samples.size or (solid and 2 * (solid + clear) >= samples.size))


def upright(planes: np.ndarray, orientation: Any) -> np.ndarray:
    """[..., height, width], turned as a TIFF or EXIF orientation says."""
    if orientation in (5, 6, 7, 8):
        planes = planes.swapaxes(-1, -2)
    if orientation in (2, 3, 6, 7):
        planes = planes[..., ::-1]
    return planes[..., ::-1, :] if orientation in (3, 4, 7, 8) else planes
