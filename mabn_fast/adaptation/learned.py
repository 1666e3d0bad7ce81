"""The blend with a meta-learned correction, and then any gradient steps. Untrained, it is the blend.

    correction = evidence * tanh(sum of coefficient * finding + up @ down @ (mean, log deviation))

It is added to the log of each channel's output deviation, and to its output mean. The findings are what the
blend has done to the channel, what it has left, how much the images differ there, and 1. A layer's channels
share the coefficients, and the second term lets them inform each other. `evidence` is near 0 where the images
show no shift.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor, nn

from mabn_fast.adaptation.blend import Blend, in_turn, measured_layers
from mabn_fast.adaptation.layers import Layers
from mabn_fast.adaptation.logits import Task
from mabn_fast.adaptation.precision import widened
from mabn_fast.adaptation.protocol import Support
from mabn_fast.adaptation.reference import Reference
from mabn_fast.adaptation.site import Change
from mabn_fast.adaptation.steps import GradientSteps, InnerLoss
from mabn_fast.kernels.blend import FINDINGS, RANK, Affine, Learned
from mabn_fast.nn.norms import Columns, Norms, joined

STEPPED_ON = 32  # of a site's images, or a whole batch if that is more
# Adam moves every parameter about as far, and the many of `up` see little signal, so they count for less.
MIXING_PACE = 0.3


class LearnedAdaptation(nn.Module, Blend):
    """It holds what is learned, and none of the model: each call takes the norms."""

    imitates = False
    """Whether it learns only to restore what the model computed before a shift. It then knows nothing of
    classes, which are the late layers' concern, and can't improve on a model that copes."""
    is_kept = True
    """False if it didn't beat the blend on held-out images. It then adapts as the blend does."""
    referenced = False
    """It was learned against a reference. If not, its corrections suit only the stored statistics."""

    def __init__(
        self, norms: Norms, steps: int = 0, inner_loss: InnerLoss | None = None, rank: int = RANK
    ) -> None:
        super().__init__()
        draw = torch.Generator().manual_seed(0)
        self.corrections = nn.ModuleDict()
        for i, norm in enumerate(norms):
            if norm.stored:  # a late layer's channels stand for classes, and would learn the sources' own
                pace = MIXING_PACE * (1 - i / len(norms)) ** 2
                self.corrections[str(i)] = Correction(norm.width, rank, pace, draw)
        self.steps = GradientSteps(norms, steps, inner_loss) if steps else None

    @property
    def trained(self) -> bool:
        return self.is_kept and not self.imitates

    @property
    def takes_reference(self) -> bool:  # type: ignore[override]
        return not self.is_kept or (self.referenced and bool(self.corrections))

    def adapt_together(self, norms: Norms, supports: Sequence[Support]) -> list[Change]:
        if not self.is_kept:
            return Blend().adapt_together(norms, supports)
        supports = [each if self.referenced else replace(each, reference=None) for each in supports]
        blended = [replace(each, answered=Support.answered) for each in supports] if self.steps else supports
        if self.corrections:
            changes = super().adapt_together(norms, blended)
        else:
            changes = [Change(widened(norms.table())) for _ in supports]
        return [self._stepped(norms, *each) for each in zip(supports, changes, strict=True)]

    def _stepped(self, norms: Norms, support: Support, change: Change) -> Change:
        if not self.steps or change.table is None:
            return change
        images = next(iter(replace(support, batch_size=max(support.batch_size, STEPPED_ON))))
        counts = change.table.new_full((1,), len(images))
        # With no offset for the head: the steps may have corrected that too.
        return Change(self.steps(norms, change.table[None], images, counts)[0])

    def correction(self, layers: Layers, name: str, depth: float) -> Learned:
        return self.corrections[str(layers.places[name])]((1 - depth) ** 2 if self.imitates else 1)

    def unsuited(self, norms: Norms, task: Task | None) -> str | None:
        return None if self.steps else super().unsuited(norms, task)

    def forward(
        self, norms: Norms, images: Tensor, counts: Tensor, reference: Reference | None = None
    ) -> Tensor:
        """For training: the tables [D, 2, channels] that `adapt` gives, with fixed shapes and no host sync.

        `images` are each domain's in turn. Domain d has `counts[d]` that differ, repeated to fill its share.
        """
        layers, domains = Layers(norms), len(counts)
        sites, depths = measured_layers(layers, reference, distinct=counts * domains / len(images))
        names, affines = (
            {layers.places[name]: name for name in sites if name in layers.stored},
            [norm.affine for norm in norms],
        )
        domain_of = cache(lambda rows: in_turn(counts.new_empty(rows), domains))

        def columns(i: int, x: Tensor) -> Columns:
            norm, name = norms[i], names.get(i)
            if name is None or not x.numel():
                return Columns(*norm.affine)
            affine, depth = Affine(*norm.affine, *norm.stored or ()), depths[name]
            affines[i] = sites[name].blend(x, affine, depth, self.correction(layers, name, depth))
            return Columns(*affines[i], domain_of(len(x)))

        if names:
            with norms.lend(columns):
                norms.model(images)
        tables = joined([[each.expand(domains, -1) for each in affine] for affine in affines])
        return self.steps(norms, tables, images, counts) if self.steps else tables


class Correction(nn.Module):
    """One batch norm's."""

    def __init__(self, channels: int, rank: int, pace: float, draw: torch.Generator) -> None:
        super().__init__()
        self.pace = pace / math.sqrt(2 * channels)
        self.coefficients = nn.Parameter(torch.zeros(FINDINGS, 2, 1))
        self.down = nn.Parameter(torch.randn(2 * channels, rank, generator=draw))
        self.up = nn.Parameter(torch.zeros(rank, 2 * channels))
        self.log_threshold = nn.Parameter(torch.zeros(()))

    def forward(self, heed: float) -> Learned:
        return Learned(self.down, self.up, self.coefficients, self.log_threshold, self.pace, heed)
