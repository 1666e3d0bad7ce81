"""The default adaptation: each batch norm moves toward the site's statistics as far as the evidence goes."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mabn_fast.adaptation.guard import FEWEST
from mabn_fast.adaptation.moments import Moments
from mabn_fast.adaptation.outcome import Adaptation
from mabn_fast.adaptation.screening import Screening
from mabn_fast.nn.norms import Columns, Norms, Pair, joined


@torch.no_grad()
def adapt(norms: Norms, batches: Iterable[Tensor]) -> Adaptation:
    """One pass, in which each norm sees the images as the norms before it have corrected them."""
    own = norms.table() if norms else torch.empty(2, 0)
    own = own.to(torch.promote_types(own.dtype, torch.float32))
    moments = {i: Moments(norm) for i, norm in enumerate(norms) if norm.stored}
    if not moments:
        return Adaptation(own, "unneeded", "The model has no batch statistics, so there is nothing to adapt.")
    affines = [norm.affine for norm in norms]

    def columns(i: int, x: Tensor) -> Columns:
        if i in moments and x.numel():
            moments[i].add(x)
            affines[i] = blended(norms[i].affine, moments[i])
        return Columns(*affines[i])

    screening = Screening()
    with norms.lend(columns):
        for images in screening.usable(batches):
            norms.model(images)
    if objection := screening.objection(FEWEST):
        return Adaptation(own, "unusable", objection)
    return Adaptation(joined(affines).to(own.dtype), "use", f"Adapted to {screening.passed} images.")


def blended(affine: Pair, site: Moments) -> Pair:
    """The gamma and beta that do, with the stored statistics, what `affine` does with the blended ones."""
    weight = (site.gap / (site.gap + site.spread)).nan_to_num()
    gamma = affine[0] * (1 + weight * (site.variance - 1)).rsqrt()
    return gamma, affine[1] - gamma * weight * site.mean
