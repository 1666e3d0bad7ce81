"""The blend: each batch norm moves toward the site's statistics as far as the evidence goes.

    weight = gap / (gap + caution * spread)        caution = (1 - depth)^2 + 1 / images

`gap` is the distance from the stored statistics to the site's, and `spread` that between the site's images.
A network has learned to ignore what varies from image to image, and its later layers do the ignoring. So an
early gap counts only if it stands out from the spread, and a late one if it stands out from sampling noise.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from mabn_fast.adaptation.moments import Moments
from mabn_fast.nn.norms import Columns, Norms, Pair, joined


@torch.no_grad()
def blended_table(norms: Norms, batches: Iterable[Tensor]) -> Tensor:
    """One pass, in which each norm sees the images as the norms before it have corrected them."""
    sites = {i: Moments(norm) for i, norm in enumerate(norms) if norm.stored}
    depths = {i: place / max(len(sites) - 1, 1) for place, i in enumerate(sites)}
    affines = [norm.affine for norm in norms]

    def columns(i: int, x: Tensor) -> Columns:
        if i in sites and x.numel():
            sites[i].add(x)
            affines[i] = blended(norms[i].affine, sites[i], depths[i])
        return Columns(*affines[i])

    with norms.lend(columns):
        for images in batches:
            norms.model(images)
    return joined(affines)


def blended(affine: Pair, site: Moments, depth: float) -> Pair:
    """The gamma and beta that do, with the stored statistics, what `affine` does with the blended ones."""
    if site.count < 2:  # one image has no spread
        return affine
    gap, variance, caution = site.gap, site.variance, (1 - depth) ** 2 + 1 / site.count
    weight = (gap / (gap + caution * site.spread)).nan_to_num()
    if depth > 0:  # lost variance may be lost signal, as under blur. Only the input's gain is safe to undo
        weight = torch.where(variance < 1, weight.square(), weight)
    before, unit = variance.sqrt(), (1 + weight * (variance - 1)).sqrt()
    # The share of the way to 1 that the output's deviation goes: (before / unit - before) / (1 - before).
    # The mean goes the same share, since a channel that is centred but still faint would seldom fire.
    progress = (weight * before * (1 + before) / (unit * (1 + unit))).nan_to_num(1)
    gamma = affine[0] / unit
    return gamma, affine[1] + ((1 - progress) * affine[0] - gamma) * site.mean
