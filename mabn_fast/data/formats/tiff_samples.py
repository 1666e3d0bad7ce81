"""What a TIFF's tags say of its samples: which is white, which is alpha, their range, and no-data.

Libraries mark any fourth sample as alpha. In a GeoTIFF it is transparency only if most of it is clear or
opaque. Otherwise it is a band, such as infrared: `--channels 4` reads it, and a model of three channels gets
red, green and blue. In the files of tifffile, ImageJ and OME, and in any other TIFF of more than 8 bits, it
is a channel unless it is opaque throughout.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mabn_fast.data.depth import bright_level, range_of_bits
from mabn_fast.data.no_data import find_no_data
from mabn_fast.data.raster import Raster, ValueRange, Wanted, is_mask

Tags = Callable[[int], Any]  # a tag's value by its number, or None

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE = range(4)
BITS, PHOTOMETRIC, ORIENTATION, COLOUR_MAP, EXTRA_SAMPLES, NO_DATA = 258, 262, 274, 320, 338, 42113

_MOST, _SIGNED_LEAST, _SIGNED_MOST = 281, 340, 341
_GEOGRAPHIC = 33550, 33922, 34264, 34735, 42112, NO_DATA
_CAMERA_WHITES = 1023, 4095, 16383


def is_geographic(tags: Tags) -> bool:
    return any(tags(number) is not None for number in _GEOGRAPHIC)


def ends_in_alpha(tags: Tags) -> bool:
    return bool(tags(EXTRA_SAMPLES)) and np.ravel(tags(EXTRA_SAMPLES))[-1] in (1, 2)


def interpreted(values: np.ndarray, tags: Tags, wanted: Wanted) -> Raster:
    """`values` are [channels, height, width], as stored."""
    if values.dtype.kind == "c":
        raise ValueError("its values are complex. Save their magnitude")
    bits, legacy = _number(tags(BITS)) or 8, wanted.how.legacy
    clear = None
    if ends_in_alpha(tags) and len(values) != wanted.channels:
        # Libraries mark any fourth band as alpha, so the mark alone is not trusted.
        opaque = 1 if values.dtype.kind == "f" else 2 ** (bits - (values.dtype.kind == "i")) - 1
        if is_geographic(tags) and is_mask(values[-1], opaque):
            values, clear = values[:-1], values[-1] == 0
        elif (is_geographic(tags) and tags(PHOTOMETRIC) == RGB) or (values[-1] == opaque).all():
            values = values[:-1]
    raster = Raster(values, no_data=no_data_by(tags, values))
    if clear is not None:
        raster = replace(with_gaps(raster, clear), alpha=np.float32(1) - clear)
    if tags(PHOTOMETRIC) == PALETTE:
        colours = np.reshape(tags(COLOUR_MAP), (3, -1))
        colours = colours >> 8 if colours.max() > 255 else colours  # old programs wrote bytes there
        return replace(raster, values=colours.astype(np.uint8)[:, values[0]])
    is_packed = values.dtype.kind == "u" and 8 < bits < 16
    return replace(
        raster,
        declared=(0, 2**bits - 1) if is_packed else None,
        white_is_zero=tags(PHOTOMETRIC) == WHITE_IS_ZERO and not (legacy and values.itemsize > 1),
    )


def no_data_by(tags: Tags, values: np.ndarray) -> np.ndarray | None:
    marker = str(tags(NO_DATA) or "").strip().replace(",", ".")
    return find_no_data(values, float(marker) if marker else None)


def with_gaps(raster: Raster, gaps: np.ndarray | None) -> Raster:
    if gaps is None or not gaps.any():
        return raster
    return replace(raster, no_data=gaps if raster.no_data is None else gaps | raster.no_data)


def with_range(raster: Raster, tags: Tags, significant_bits: int, imagej: dict[str, Any]) -> Raster:
    """The extremes in the tags are often one image's own. They are the camera's if they are a depth's."""
    if raster.values.dtype == np.uint8 or raster.declared:
        return raster
    shown = _span(imagej.get("min"), imagej.get("max"))
    if (imagej.get("c0"), imagej.get("c1")) == (-32768, 1):  # as ImageJ stores signed values
        values = (raster.values.astype(np.int32) - 32768).astype(np.int16)
        return replace(raster, values=values, shown=shown and (shown[0] - 32768, shown[1] - 32768))
    spans = [shown, _span(tags(_SIGNED_LEAST), tags(_SIGNED_MOST)), _span(0, tags(_MOST))]
    depths = [range_of_bits(significant_bits)] if significant_bits and raster.values.dtype.kind == "u" else []
    depths += [span for span in spans if span and span[0] == 0 and span[1] in _CAMERA_WHITES]
    level = bright_level(raster.values, no_data=raster.no_data)
    declared = next((depth for depth in depths if depth and level <= depth[1]), None)  # or they were widened
    return replace(raster, declared=declared, shown=spans[0] or spans[1])


def _span(least: Any, most: Any) -> ValueRange:
    if most is None:
        return None
    black, white = float(np.min(least or 0)), float(np.max(most))
    return (black, white) if -1e30 < black < white < 1e30 else None


def _number(value: Any) -> int | None:
    """Some tags have one value for each sample."""
    return None if value is None else int(np.max(value))
