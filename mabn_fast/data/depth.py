"""From values of more than 8 bits to the bytes that the rest of the package works on."""

import math
import warnings
from collections.abc import Sequence

import numpy as np

from mabn_fast.errors import UserError

ValueRange = tuple[float, float] | None  # the values of black and of white

_DIM = 2**12  # of 65,535, this leaves 16 grey levels


def checked_range(values: Sequence[float] | None) -> ValueRange:
    if not values:
        return None
    if len(values) != 2 or not -math.inf < values[0] < values[1] < math.inf:
        raise UserError("--value-range takes the value of black and then that of white, such as 0 4095.")
    return float(values[0]), float(values[1])


def to_bytes(values: np.ndarray, value_range: ValueRange, bits: int = 16) -> np.ndarray:
    """Bytes stay as they are. Values beyond a stated range are clipped, and beyond an assumed one refused."""
    if values.dtype == np.uint8:
        return values
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise ValueError("it holds NaN or infinity")
    black, white = value_range or (0, 1 if values.dtype.kind == "f" else 2**bits - 1)
    if value_range is None and not black <= low <= high <= white:
        raise ValueError(f"its values, {low:g} to {high:g}, lie outside 0 to {white}. Give --value-range")
    if value_range is None and white == 65535 and 0 < high < _DIM:
        warnings.warn(  # with no name in it, so that it is shown once
            "Some 16-bit images have no value above 4,095, and are read as nearly black. "
            "If they are from a 12-bit camera, give --value-range 0 4095.",
            stacklevel=1,
        )
    levels = (values - np.float32(black)) * np.float32(255 / (white - black))
    return np.rint(levels.clip(0, 255)).astype(np.uint8)
