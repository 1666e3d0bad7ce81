"""The blend: each layer's channels move toward the reference's statistics as far as the evidence goes.

    weight = gap / (gap + caution * spread)        caution = (1 - depth)^2 + 1 / images

`gap` is the distance from the reference's statistics to the site's, and `spread` that between the site's
images. A network has learned to ignore what varies from image to image, and its later layers do the ignoring.
So an early gap counts only if it stands out from the spread, and a late one if it stands out from sampling
noise. kernels/blend.py has the formula. With a reference, the model's two ends are corrected too: see
patches.py and head.py.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import final

import torch
from torch import Tensor

from mabn_fast.adaptation.head import offset_of
from mabn_fast.adaptation.layers import Layers
from mabn_fast.adaptation.moments import Moments
from mabn_fast.adaptation.patches import matching
from mabn_fast.adaptation.protocol import Adaptation, Support, Together
from mabn_fast.adaptation.reference import Reference, moments_against
from mabn_fast.adaptation.site import Change
from mabn_fast.functional.statistics import Measurable
from mabn_fast.kernels.blend import Affine, Learned
from mabn_fast.nn.norms import Norms, Pair


class Blend(Adaptation):
    includes_guard = takes_reference = True

    @final  # the guard calls the next one
    def adapt(self, norms: Norms, support: Support) -> Change:
        return self.adapt_together(norms, [support])[0]

    def adapt_together(self, norms: Norms, supports: Sequence[Support]) -> list[Change]:
        """In one pass. Each layer sees the images as the layers before it have corrected them."""
        layers, together, scores = Layers(norms), Together(supports), list[Tensor]()
        reference, is_one_pass = supports[0].reference, supports[0].is_one_batch
        sites, depths = measured_layers(layers, reference, ends=together.ends)
        centres = reference.centres if reference and sites else None

        def offsets(centres: Tensor) -> list[Tensor]:
            return [offset_of(own, centres) for own in together.apart(torch.cat(scores))]

        def rule(name: str, x: Measurable, affine: Affine) -> Pair | None:
            if name == layers.head and centres is not None and isinstance(x, Tensor):
                scores.append(x.clone())  # the model may go on to change it in place
                return _less(together.as_rows(offsets(centres))) if is_one_pass else None
            if (site := sites.get(name)) is None:
                return None
            if name == layers.patches:  # its map has done all but the mean
                site.add(x)
                return _less(site.offset)
            return site.blend(x, affine, depths[name], self.correction(layers, name, depths[name]))

        with (
            layers.ruled_by(rule, together.domain) as so_far,
            matching(norms.model, layers.patches, reference.patches if reference else None) as maps,
        ):
            for images in together:
                outputs = norms.model(images)
            changes = [replace(so_far(row), inputs=maps) for row in range(len(supports))]
        if is_one_pass and len(scores) < 2 and all(site.batches < 2 for site in sites.values()):
            for support, own in zip(supports, together.apart(outputs), strict=True):
                support.answered(own)
        elif layers.head and scores and centres is not None:
            for change, offset in zip(changes, offsets(centres), strict=True):
                change.outputs[layers.head] = torch.stack(_less(offset))
        return changes

    def correction(self, layers: Layers, name: str, depth: float) -> Learned | None:
        """What meta-training adds at this layer."""
        return None


def measured_layers(
    layers: Layers, reference: Reference | None, **domains: Tensor | None
) -> tuple[dict[str, Moments], dict[str, float]]:
    """Each one's empty moments, and its depth."""
    known = {name: moments_against(reference, layers, name, **domains) for name in layers.body}
    sites = {name: each for name, each in known.items() if each}
    return sites, {name: place / max(len(sites) - 1, 1) for place, name in enumerate(sites)}


def _less(offset: Tensor) -> Pair:
    return torch.ones_like(offset), -offset


def in_turn(rows: Tensor, domains: int = 1) -> Tensor | None:
    """Each row's domain, where the domains have equal runs of them."""
    return torch.arange(len(rows), device=rows.device) // (len(rows) // domains) if domains > 1 else None
