"""What a stream of images looks like to one layer, in constant memory."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from mabn_fast.adaptation.precision import widened
from mabn_fast.functional.blend import blended
from mabn_fast.functional.statistics import Measurable
from mabn_fast.kernels.blend import TINY, Affine, Learned, Rule, Site
from mabn_fast.nn.norms import Pair

NEGLIGIBLE = 0.25  # of a yardstick: a gap under half the distance between images changes few answers


class Moments:
    """Each image has a mean and a deviation in each channel. These are their average and their variance, in
    units of the given mean and variance. A third statistic, the variance between images, is the yardstick.

    With `distinct`, it follows D domains at once: a batch holds each one's images in turn, of which those
    shares [D] aren't repeats. With `ends` likewise, for one batch in which their numbers differ.
    """

    summary: Tensor  # the gap and the yardstick

    def __init__(
        self,
        statistics: Sequence[Tensor],
        eps: float,
        distinct: Tensor | None = None,
        ends: Tensor | None = None,
    ) -> None:
        origin, variance, between, *_ = *map(widened, statistics), None
        distinct = distinct if distinct is None else distinct.to(origin)
        self._site, self.batches = Site(origin, variance, between, distinct, None, 0, eps, ends), 0

    def add(self, x: Measurable) -> None:
        """Pool a batch [N, C, ...] with those before it."""
        self._add(x, None)

    def blend(self, x: Measurable, affine: Affine, depth: float, learned: Learned | None = None) -> Pair:
        """The same. Gives the gamma and beta that do to the images so far what `affine` does once they are
        blended."""
        return self._add(x, Rule(Affine(*(t if t is None else widened(t) for t in affine)), depth, learned))

    def _add(self, x: Measurable, rule: Rule | None) -> Any:
        site = self._site
        site = site._replace(seen=site.seen + len(x) // (1 if site.distinct is None else len(site.distinct)))
        self._moments, self.summary, *affine = blended(x, site, rule)
        self._site, self.batches = site._replace(before=self._moments), self.batches + 1
        return tuple(affine)

    @property
    def offset(self) -> Tensor:
        """From the given mean to the images', in the layer's own units."""
        return self._moments[0] * (self._site.variance + self._site.eps).sqrt()

    @property
    def statistics(self) -> Tensor:
        """[3, C], in those units too: the mean, the variance, and the part of that between images."""
        site, moments = self._site, self._moments
        square = site.variance + site.eps
        between = square * moments[2:].sum(0)
        return torch.stack([site.origin + self.offset, square * moments[1].square() + between, between])


def summaries(layers: Iterable[Moments]) -> Tensor:
    """[layers, 2] or [layers, D, 2], on the CPU."""
    return torch.stack([each.summary for each in layers]).cpu()


def at_both_ends(pairs: Tensor) -> tuple[float, float]:
    """From the layers' `summaries`, the gap over the yardstick in the first quarter and in the last."""
    quarter = max(len(pairs) // 4, 1)
    early, late = (part.sum(0) for part in (pairs[:quarter], pairs[-quarter:]))
    return float(early[0] / (early[1] + TINY)), float(late[0] / (late[1] + TINY))
