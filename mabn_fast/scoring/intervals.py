"""How far a figure may lie from that of further images like the ones that were scored."""

from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance

from scipy.special import stdtrit

Interval = tuple[float, float]

LEVEL = 0.95
_PARTS = 10  # that a jackknife leaves out in turn. Each costs one more scoring


def of_means(groups: Sequence[Sequence[float]], lowest: int, level: float = LEVEL) -> Interval:
    """Of the mean of the groups' means, whose values run from `lowest` to 1.

    A few imagined values at each end keep it wide where the real ones are few and all alike, as Agresti and
    Coull (1998) do for a share, and Bonett and Price (2012) for a paired difference.
    """
    moments = [moments_of(group, lowest, len(groups)) for group in groups]
    centre, variance = fmean(mean for mean, _ in moments), sum(v for _, v in moments) / len(groups) ** 2
    return around(centre, variance, fmean(map(fmean, groups)), (lowest, 1), level)


def moments_of(values: Sequence[float], lowest: int, groups: int = 1) -> tuple[float, float]:
    """The mean and its variance, with one group's share of the imagined values."""
    imagined = 2 / (1 - lowest) / groups
    count = len(values) + 2 * imagined
    mean, square = ((sum(v**n for v in values) + imagined * (lowest**n + 1)) / count for n in (1, 2))
    return mean, (square - mean**2) / count


def around(centre: float, variance: float, estimate: float, limits: Interval, level: float) -> Interval:
    margin = NormalDist().inv_cdf((1 + level) / 2) * variance**0.5
    return max(min(centre - margin, estimate), limits[0]), min(max(centre + margin, estimate), limits[1])


def jackknife_parts(count: int) -> list[list[int]]:
    """The images that stay, as each part of them is left out. None, if there is only one."""
    parts = min(count, _PARTS)
    return [[n for n in range(count) if n % parts != part] for part in range(parts * (parts > 1))]


def of_jackknife(estimate: float, replicates: Sequence[float]) -> Interval | None:
    """For a figure that is no mean over images. `replicates` are its values on `jackknife_parts`."""
    if (count := len(replicates)) < 2 or any(value != value for value in replicates):
        return None
    margin = float(stdtrit(count - 1, (1 + LEVEL) / 2)) * ((count - 1) * pvariance(replicates)) ** 0.5
    return estimate - margin, estimate + margin
