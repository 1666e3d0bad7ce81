"""Decoding image files."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mabn_fast.data.depth import to_bytes
from mabn_fast.data.formats.choosing import from_file, from_pillow
from mabn_fast.data.formats.pillow import plain
from mabn_fast.data.no_data import mirrored
from mabn_fast.data.preprocessing import Size, height_and_width
from mabn_fast.data.raster import Decoding, Raster, ValueRange, Wanted
from mabn_fast.errors import NoData, UnreadableImage

MAX_PIXELS = 80_000_000

Picture = str | os.PathLike[str] | bytes | Image.Image | Raster  # a file, its content, or a decoded image


def read_image(source: Picture, size: Size, channels: int = 3, how: Decoding | ValueRange = None) -> Tensor:
    """The whole image, upright and resized: uint8 [channels, height, width]. Grey serves as RGB."""
    height, width = height_and_width(size)
    layers = _layers(source, channels, Decoding.of(how))
    pixels = np.dstack(
        [np.asarray(each.resize((width, height), Image.Resampling.BILINEAR)) for each in layers]
    )
    return torch.from_numpy(np.broadcast_to(pixels, (height, width, channels)).transpose(2, 0, 1).copy())


def open_image(source: Picture, keep_grey: bool = False, how: Decoding | ValueRange = None) -> Image.Image:
    """Decoded, upright and in RGB."""
    layers = _layers(source, 3, Decoding.of(how))
    image = layers[0] if len(layers) == 1 else Image.merge("RGB", layers)
    return image if keep_grey or image.mode == "RGB" else image.convert("RGB")


def image_shape(source: Picture, channels: int, how: Decoding | ValueRange) -> tuple[int, int]:
    """The height and width, upright. They are the same in any range, and for any plane of a stack."""
    how = Decoding.of(how)
    with decoded(source, channels, replace(how, stack=how.stack or "first", resized_to=None)) as image:
        return image.values.shape[1:] if isinstance(image, Raster) else plain(image).size[::-1]


@contextmanager
def decoded(source: Picture, channels: int, how: Decoding) -> Iterator[Raster | Image.Image]:
    """Its numbers or, for an ordinary picture, an image that Pillow has yet to load.

    Any fault, within the block too, is raised as UnreadableImage.
    """
    wanted = Wanted(channels, how, MAX_PIXELS)
    try:
        if isinstance(source, Raster):
            yield source
        elif isinstance(source, Image.Image):
            yield from_pillow(source, wanted)
        else:
            file: IO[bytes]
            with io.BytesIO(source) if isinstance(source, bytes) else open(os.fspath(source), "rb") as file:
                yield from_file(file, wanted)
        return
    except NoData:
        raise
    except Image.DecompressionBombError:
        cause = f"it is past the limit of {MAX_PIXELS:,} pixels. Cut it into tiles"
    except MemoryError:
        cause = "it doesn't fit in the memory that is left. Cut it into tiles"
    except Exception as error:  # on a damaged file, decoders raise errors of almost any type
        cause = getattr(error, "strerror", None) or str(error)
    raise UnreadableImage(f"Can't read the image {_name(source)}: {cause}")


def _layers(source: Picture, channels: int, how: Decoding) -> list[Image.Image]:
    """One RGB image, or a grey one for each channel."""
    with decoded(source, channels, how) as image:
        if isinstance(image, Image.Image):
            image = plain(image)
            _check_channels(len(image.getbands()), channels)
            return [image]
        _check_channels(len(image.values), channels, image.advice)
        if how.filling is None or (gaps := image.no_data) is None:
            return [*map(Image.fromarray, to_bytes(image, how))]
        if gaps.mean() > 0.5:
            raise NoData(f"Can't adapt to the image {_name(source)}: most of it is no-data")
        how.filling()
        return [*map(Image.fromarray, mirrored(to_bytes(image, how), gaps))]


def _check_channels(found: int, channels: int, advice: str = "") -> None:
    if found != channels and (found, channels) != (1, 3):
        cure = "train --channels sets that. " + (advice or "Or save only those that the model takes")
        raise ValueError(f"its number of channels is {found}, and the model's {channels}. {cure}")


def _name(source: Picture) -> object:
    return source if isinstance(source, str | os.PathLike) else getattr(source, "filename", "") or "in memory"
