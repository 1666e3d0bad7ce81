"""What a stream of images looks like to one layer, in constant memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mabn_fast.adaptation.precision import widened
from mabn_fast.adaptation.statistics import pool
from mabn_fast.functional.statistics import domain_statistics
from mabn_fast.nn.norms import Pair

TINY = 1e-12  # in place of a zero that would make a gradient NaN
NEGLIGIBLE = 0.25  # of a yardstick: a gap under half the distance between images changes few answers


class Moments:
    """Each image has a mean and a deviation in each channel. These are their average and their variance.

    The units are those of the given statistics, so the images that those are of have mean 0 and variance 1.

    With `distinct`, it follows D domains at once: a batch holds each one's images in turn, of which those
    shares [D] aren't repeats. A channel's values are then [D, C], and the layer's [D, 1].
    """

    def __init__(self, statistics: Pair, eps: float, distinct: Tensor | None = None) -> None:
        stored = widened(torch.stack(statistics))
        self.origin, self.unit = stored[0], (stored[1] + eps).sqrt()
        self.floor = eps / self.unit.square()  # with eps, a channel that stays dead has variance 1
        # A channel that was constant in training has no deviation to measure by: any stir would look huge.
        live = (stored[1] > eps).to(stored.dtype)
        self._shares = live / live.sum().clamp(min=1)
        self._domains = () if distinct is None else distinct.shape
        self._distinct = stored.new_ones(()) if distinct is None else distinct[:, None].to(stored.dtype)
        self._seen = 0
        self.average = self.scatter = stored.new_zeros(2, *self._domains, stored.shape[1])

    def add(self, x: Tensor) -> None:
        """Pool a batch [N, C, ...] with those before it. Every image weighs the same."""
        mean, var = domain_statistics(x, torch.arange(len(x), device=x.device), len(x))
        deviation = var.clamp(min=TINY**2).sqrt()
        images = (torch.stack([mean - self.origin, deviation]) / self.unit).unflatten(1, (*self._domains, -1))
        scatter, average = torch.var_mean(images, -2, correction=0)
        self._seen += images.shape[-2]
        share = images.shape[-2] / self._seen
        self.average, self.scatter = pool((self.average, self.scatter), (average, scatter), share)

    def over_channels(self, values: Tensor) -> Tensor:
        """The average over the last axis, without the dead channels."""
        return (values * self._shares).sum(-1, keepdim=bool(self._domains))

    @property
    def count(self) -> Tensor:
        return self._seen * self._distinct

    @property
    def mean(self) -> Tensor:
        return self.average[0]

    @property
    def variance(self) -> Tensor:
        """Over all images and positions."""
        return self.average[1].square() + self.scatter.sum(0) + self.floor

    @property
    def _noise(self) -> Tensor:
        """[2]: the squared errors that sampling leaves in the average mean and deviation."""
        return self.over_channels(self.scatter) / (self.count - 1).clamp(min=1)

    @property
    def mean_gap(self) -> Tensor:
        """The squared distance from the stored mean, less what sampling alone would add."""
        return self.over_channels(self.mean.square()) - self._noise[0]

    @property
    def gap(self) -> Tensor:
        """The same for the mean and the deviation together: a squared Wasserstein distance."""
        deviation_gap = self.over_channels((self.variance.sqrt() - 1).square()) - self._noise[1]
        return (self.mean_gap + deviation_gap).clamp(min=0)

    @property
    def spread(self) -> Tensor:
        """That distance between one image and the average image, in units of the site's variance."""
        return self.over_channels((self.scatter.sum(0) / self.variance).nan_to_num())


def at_both_ends(layers: Sequence[Pair]) -> tuple[float, float]:
    """From each layer's gap and yardstick, their ratio in the first quarter of the layers and in the last."""
    pairs, quarter = torch.stack([*map(torch.stack, layers)]), max(len(layers) // 4, 1)
    early, late = (part.sum(0) for part in (pairs[:quarter], pairs[-quarter:]))
    return float(early[0] / (early[1] + TINY)), float(late[0] / (late[1] + TINY))
