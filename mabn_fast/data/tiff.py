"""TIFF as instruments and analysis programs write it: any depth, layout and number of channels."""

import math
import warnings
from typing import IO, Any, NamedTuple

import numpy as np

from mabn_fast.errors import imported

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"  # in each byte order, and as BigTIFF

_MEASURED = 1, 2  # of PhotometricInterpretation: grey and RGB, as opposed to a palette or inks
_ALPHA = (1,), (2,)  # of ExtraSamples
_ORIENTATION = 274


class Planes(NamedTuple):
    values: np.ndarray  # [channels, height, width]
    bits: int
    orientation: int


def read_planes(file: IO[bytes], channels: int, most_pixels: int) -> Planes | None:
    """Of a stack in depth or time, the first. None for a drawing or a print, which Pillow knows better."""
    with imported("tifffile", "A TIFF file").TiffFile(file, name="image") as tiff:
        if not tiff.series:
            raise ValueError("it is damaged")
        series, page = tiff.series[0], tiff.series[0].keyframe
        # Libraries mark any fourth channel as alpha, so the mark is trusted only in an ordinary picture.
        has_alpha = channels == 3 and page.extrasamples in _ALPHA
        is_scientific = tiff.is_shaped or tiff.is_ome or tiff.is_imagej or page.bitspersample > 8
        if page.photometric not in _MEASURED or page.bitspersample < 8 or (has_alpha and not is_scientific):
            return None
        axes = _named(series.axes, series.shape, channels)
        source, axes = (series, axes) if "C" in axes else (page, page.axes)
        if page.imagelength * page.imagewidth > most_pixels or math.prod(source.shape) > 4 * most_pixels:
            shape = " x ".join(map(str, source.shape))
            raise ValueError(f"{shape} is past the limit of {most_pixels:,} pixels")
        values = _channels_first(source.asarray(), axes)
        if values.size < series.size:
            warnings.warn(  # with no name in it, so that it is shown once
                "Some TIFF files are stacks in depth or time, and only their first plane is read. "
                "Project them first or, if the pages are channels, train with --channels.",
                stacklevel=1,
            )
        opaque = 1 if values.dtype.kind == "f" else 2**page.bitspersample - 1
        if has_alpha and (values[-1] == opaque).all():
            values = values[:-1]
        return Planes(values, min(page.bitspersample, 16), page.tags.valueof(_ORIENTATION, 1))


def _named(axes: str, shape: tuple[int, ...], channels: int) -> str:
    """With C for channels that the file doesn't call so: a bare array's, or as many pages as are wanted."""
    if axes == "QYX":
        return "YXC" if shape[2] < min(shape[:2]) else "CYX"
    return "CYX" if axes in ("IYX", "ZYX") and shape[0] == channels != 3 else axes


def _channels_first(values: Any, axes: str) -> np.ndarray:
    first = values[tuple(slice(None) if axis in "CSYX" else 0 for axis in axes)]
    kept = [axis for axis in axes if axis in "CSYX"]
    planes = np.moveaxis(first, (kept.index("Y"), kept.index("X")), (-2, -1))
    return planes.reshape(-1, *planes.shape[-2:])
