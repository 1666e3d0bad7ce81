"""The blend: each layer's channels move toward the reference's statistics as far as the evidence goes.

    weight = gap / (gap + caution * spread)        caution = (1 - depth)^2 + 1 / images

`gap` is the distance from the reference's statistics to the site's, and `spread` that between the site's
images. A network has learned to ignore what varies from image to image, and its later layers do the ignoring.
So an early gap counts only if it stands out from the spread, and a late one if it stands out from sampling
noise. With a reference, the model's two ends are corrected too: see patches.py and head.py.
"""

from dataclasses import replace

import torch
from torch import Tensor

from mabn_fast.adaptation.head import offset_of
from mabn_fast.adaptation.layers import Layers
from mabn_fast.adaptation.moments import TINY, Moments
from mabn_fast.adaptation.patches import matching
from mabn_fast.adaptation.protocol import Adaptation, Support
from mabn_fast.adaptation.reference import moments_against
from mabn_fast.adaptation.site import Change
from mabn_fast.nn.norms import Norms, Pair


class Blend(Adaptation):
    includes_guard = takes_reference = True

    def adapt(self, norms: Norms, support: Support) -> Change:
        """In one pass. Each layer sees the images as the layers before it have corrected them."""
        layers, reference, scores = Layers(norms), support.reference, list[Tensor]()
        sites = {name: each for name in layers.body if (each := moments_against(reference, layers, name))}
        depths = {name: place / max(len(sites) - 1, 1) for place, name in enumerate(sites)}

        def rule(name: str, x: Tensor) -> Pair | None:
            if name == layers.head:
                scores.append(x.clone())  # the model may go on to change it in place
            if (site := sites.get(name)) is None:
                return None
            site.add(x)
            one, depth = torch.ones_like(site.mean), depths[name]
            if name == layers.patches:  # its map has done all but the mean
                return one, -site.unit * site.mean
            scale, shift = blended((one, one * 0), site, depth)
            return scale, site.origin * (1 - scale) + site.unit * shift

        with (
            layers.ruled_by(rule) as so_far,
            matching(norms.model, layers.patches, reference.patches if reference else None) as maps,
        ):
            for images in support:
                norms.model(images)
            change = replace(so_far(), inputs=maps)
        if layers.head and sites and scores and reference and reference.centres is not None:
            offset = offset_of(torch.cat(scores), reference.centres)
            change.outputs[layers.head] = torch.stack([torch.ones_like(offset), -offset])
        return change


def in_turn(rows: Tensor, domains: int = 1) -> Tensor | None:
    """Each row's domain, where the domains have equal runs of them."""
    return torch.arange(len(rows), device=rows.device) // (len(rows) // domains) if domains > 1 else None


def blended(affine: Pair, site: Moments, depth: float) -> Pair:
    """The affine that does, with the reference's statistics, what `affine` does with the blended ones."""
    gap, caution = site.gap, (1 - depth) ** 2 + 1 / site.count
    weight = gap / (gap + caution * site.spread + TINY) * (site.count > 1.5)  # one image has no spread
    variance = site.variance
    if depth > 0:  # lost variance may be lost signal, as under blur. Only the input's gain is safe to undo
        weight = torch.where(variance < 1, weight.square(), weight)
    before, unit = variance.sqrt(), (1 - weight + weight * variance).sqrt()
    # The share of the way to 1 that the output's deviation goes: (before / unit - before) / (1 - before).
    # The mean goes the same share, since a channel that is centred but still faint would seldom fire.
    progress = (weight * before * (1 + before) / (unit * (1 + unit))).nan_to_num(1)
    gamma = affine[0] / unit
    return gamma, affine[1] + ((1 - progress) * affine[0] - gamma) * site.mean
