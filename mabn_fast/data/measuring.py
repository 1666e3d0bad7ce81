"""Black and white for data of more than 8 bits that doesn't declare them.

Images of other bits than a run's are an error that asks for --value-range:

- In every command: most of an image lies beyond the range.

- In `adapt`, `predict` and `score`: a tenth of an image lies beyond twice the range. Or it fills at most a
  sixteenth of the range, as 12 bits do of 16, and at most half as much as the dimmest image that was
  measured. A blank image is read.

- In `train`: all of up to 20 images of a domain glare in that way, or fill at most a sixteenth of the range
  and an eighth as much as the bright images. A domain of under 3 images is not judged.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mabn_fast.data.depth import SLACK, black_and_white, bright_level
from mabn_fast.data.images import decoded
from mabn_fast.data.preprocessing import Preprocessing
from mabn_fast.data.raster import Decoding, Raster, ValueRange
from mabn_fast.errors import UnreadableImage, UserError

_MEASURED = 100  # images
_OF_A_DOMAIN = 3, 20  # the fewest images that tell its depth, and the most that are tried
_SIDE = 2048  # a longer one is thinned to about this


def with_measured_range(
    how: Preprocessing, training: Sequence[str], domains: Mapping[str, Sequence[str]]
) -> Preprocessing:
    """One range for all the files, so that a dim image stays dimmer than a bright one. None for bytes."""
    declared, extents, levels = [], [], []
    for _, image in _deep_images(training, _MEASURED, how):
        if image and image.declared:
            declared.append(image.declared)
        elif image and (extent := _extent(image)):
            extents.append(extent)
        if image and (level := _level(image)) is not None:
            levels.append(level)
    if not (found := _range(declared, extents)):
        return how
    black, white = found
    shares = np.maximum(np.subtract(levels or [black], black) / (white - black), 0)
    how = replace(how, measured_range=found, dimmest=float(shares.min()))
    # The sample may hold a domain of another depth, so a domain is held against the bright images.
    strict = replace(how.decoding, dimmest=float(np.quantile(shares, 0.98, method="lower")) / 4)
    for domain, files in domains.items():
        _check_depth(domain, files, how, strict)
    return how


def _deep_images(files: Sequence[str], count: int, how: Preprocessing) -> Iterator[tuple[str, Raster | None]]:
    """A sample. None stands for bytes, and for an unreadable file, which training names."""
    for place in np.random.default_rng(0).permutation(len(files))[:count]:
        deep = None
        with suppress(UnreadableImage), decoded(files[place], how.channels, how.decoding) as image:
            deep = image if isinstance(image, Raster) and image.values.dtype != np.uint8 else None
        yield files[place], deep


def _level(image: Raster) -> float | None:
    """Its bright level, in its own numbers. None for a blank image, which is blank at any depth."""
    values = image.values if image.no_data is None else image.values[:, ~image.no_data]
    if not values.size or (least := float(values.min())) == values.max():
        return None
    return least + bright_level(values, least)


def _range(declared: list[tuple[float, float]], extents: list[tuple[float, float]]) -> ValueRange:
    if len(declared) > len(extents):  # for an array of the same values, which declares nothing
        black, white = statistics.mode(declared)
        return float(black), float(white)
    if not extents:
        return None
    lows, highs = np.transpose(extents)
    bulk = np.quantile(lows, 0.02, method="higher"), np.quantile(highs, 0.98, method="lower")
    return _rounded(*_without_outliers(np.ravel(extents), *bulk))


def _check_depth(domain: str, files: Sequence[str], how: Preprocessing, strict: Decoding) -> None:
    """One image may be dark or glaring by chance. All of a domain's are so because of its camera."""
    fewest, most = _OF_A_DOMAIN
    faults = []
    for file, image in _deep_images(files, most, how):
        if image is None:
            return
        try:
            black_and_white(image, strict)
            return
        except ValueError as error:
            faults.append(f"{file}: {error}")
    if len(faults) >= fewest:
        raise UserError(
            f"The domain {domain} seems to be from a camera of other bits than the rest. If so, save its "
            f"images on their scale, or with its depth declared. For example, {faults[0]}"
        )


def _extent(image: Raster) -> tuple[float, float] | None:
    """The least and the greatest value, but for hot and dead pixels, which stand alone."""
    rows, columns = (slice(None, None, math.ceil(side / _SIDE)) for side in image.values.shape[1:])
    values = image.values[:, rows, columns]
    low, high = values.min(0).astype(np.float64), values.max(0).astype(np.float64)
    if image.no_data is not None:
        low[image.no_data[rows, columns]] = high[image.no_data[rows, columns]] = np.nan
    if np.isnan(high).all():
        return None
    bulk = _held_by_a_patch(-low), _held_by_a_patch(high)
    return _without_outliers(np.stack([low, high]), -bulk[0], bulk[1])


def _held_by_a_patch(values: np.ndarray) -> float:
    """The greatest value that 2 x 2 neighbours all reach."""
    pairs = np.minimum(values[1:], values[:-1])
    patches = np.minimum(pairs[:, 1:], pairs[:, :-1])
    return float(np.nanmax(values if np.isnan(patches).all() else patches))


def _without_outliers(values: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """The extremes of those that lie beyond the bulk by no more than its own width."""
    low, high = sorted((low, high))
    kept = values[(values >= 2 * low - high) & (values <= 2 * high - low)]
    return float(kept.min()), float(kept.max())


def _rounded(low: float, high: float) -> tuple[float, float]:
    """To the camera's depth, such as 0 to 4,095, unless that leaves the data few levels."""
    white = 2 ** math.ceil(math.log2(max(high / (1 + SLACK), 1) + 1)) - 1.0
    if low >= -SLACK * white and high >= white / 4 and not 0 < high - low < white / 8:
        return 0.0, white
    if low == high:
        return min(low, 0.0), max(high, 1.0)
    margin = (high - low) / 8  # for a site that is a little brighter or darker
    return low - margin if low < 0 else max(low - margin, 0.0), high + margin
