"""The blend with a meta-learned correction, and then any gradient steps. Untrained, it is the blend.

    correction = evidence * tanh(sum of coefficient * finding + up @ down @ (mean, log deviation))

It is added to the log of each channel's output deviation, and to its output mean. The findings are what the
blend has done to the channel, what it has left, how much the images differ there, and 1. A layer's channels
share the coefficients, and the second term lets them inform each other. `evidence` is near 0 where the images
show no shift.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor, nn

from mabn_fast.adaptation.blend import in_turn
from mabn_fast.adaptation.logits import Task
from mabn_fast.adaptation.moments import Moments
from mabn_fast.adaptation.precision import widened
from mabn_fast.adaptation.protocol import Adaptation, Support
from mabn_fast.adaptation.site import Change
from mabn_fast.adaptation.steps import GradientSteps, InnerLoss
from mabn_fast.kernels.blend import FINDINGS, RANK, Affine, Learned
from mabn_fast.nn.norms import Columns, Norms, joined

STEPPED_ON = 32  # of a site's images, or a whole batch if that is more
# Adam moves every parameter about as far, and the many of `up` see little signal, so they count for less.
MIXING_PACE = 0.3


class LearnedAdaptation(nn.Module, Adaptation):
    """It holds what is learned, and none of the model: each call takes the norms."""

    includes_guard = True
    imitates = False
    """Whether it learns only to restore what the model computed before a shift. It then knows nothing of
    classes, which are the late layers' concern, and can't improve on a model that copes."""
    is_kept = True
    """False if it did worse than no fit on held-out images. It is then never applied."""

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
        return not self.imitates

    def adapt(self, norms: Norms, support: Support) -> Change:
        table = widened(self.blend(norms, support if self.corrections else []))
        if self.steps:
            images = next(iter(replace(support, batch_size=max(support.batch_size, STEPPED_ON))))
            table = self.steps(norms, table[None], images, table.new_full((1,), len(images)))[0]
        return Change(table)

    def unsuited(self, norms: Norms, task: Task | None) -> str | None:
        return None if self.steps else super().unsuited(norms, task)

    def forward(self, norms: Norms, images: Tensor, counts: Tensor) -> Tensor:
        """[D, 2, channels], with fixed shapes and no host sync.

        `images` are each domain's in turn. Domain d has `counts[d]` that differ, repeated to fill its share.
        """
        tables = self.blend(norms, [images] if self.corrections else [], counts * len(counts) / len(images))
        return self.steps(norms, tables, images, counts) if self.steps else tables

    def blend(self, norms: Norms, batches: Iterable[Tensor], distinct: Tensor | None = None) -> Tensor:
        """Each norm sees the images as the norms before it have corrected them.

        With `distinct`, as in `Moments`, there is a table for each domain.
        """
        sites = {i: Moments(norm.stored, norm.eps, distinct) for i, norm in enumerate(norms) if norm.stored}
        depths = {i: place / max(len(sites) - 1, 1) for place, i in enumerate(sites)}
        affines, domains = [norm.affine for norm in norms], () if distinct is None else distinct.shape

        def columns(i: int, x: Tensor) -> Columns:
            norm = norms[i]
            if i not in sites or not x.numel():
                return Columns(*norm.affine)
            learned = self.corrections[str(i)]((1 - depths[i]) ** 2 if self.imitates else 1)
            affines[i] = sites[i].blend(x, Affine(*norm.affine, *norm.stored or ()), depths[i], learned)
            return Columns(*affines[i], domain_of(len(x)))

        @cache
        def domain_of(rows: int) -> Tensor | None:
            return None if distinct is None else in_turn(distinct.new_empty(rows), len(distinct))

        with norms.lend(columns):
            for images in batches:
                outputs = norms.model(images)
        is_final = not self.steps and all(site.batches < 2 for site in sites.values())
        if is_final and isinstance(batches, Support) and batches.is_one_batch:
            batches.answered(outputs)
        return joined([[each.expand(*domains, -1) for each in affine] for affine in affines])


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
