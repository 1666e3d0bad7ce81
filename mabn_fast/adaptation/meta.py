"""The meta-objective of the learned adaptation, for `mabn-plus` and for `Adapter.fit`.

Each domain's table comes from its support images, and is scored by the loss on its query images.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mabn_fast.adaptation import guarded
from mabn_fast.adaptation.blend import in_turn
from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.adaptation.precision import widened
from mabn_fast.adaptation.protocol import Support
from mabn_fast.adaptation.reference import Reference
from mabn_fast.adaptation.registry import DEFAULT
from mabn_fast.adaptation.site import Change
from mabn_fast.adaptation.steps import by_domain, outputs_by_domain, total
from mabn_fast.adaptation.subject import Subject
from mabn_fast.engine.stage import Update
from mabn_fast.nn.norms import Columns, Norms

Loss = Callable[[Any, Any], Tensor]  # of the outputs and the targets of one domain's query images
# Held-out images to adapt to, and what gives a change's loss and number of errors on others.
Trial = tuple[Tensor, Callable[[Change], tuple[float, int]]]

TRIALS = 20  # they add a fifth to the time of a default fit
RATE = 0.02  # Adam's, for one episode a step. It grows with the root of their number
CLIP = 1.0  # the largest norm of the episodes' mean gradient
LATE = 0.75  # of the way through the norms, from where their inputs are imitated


def meta_update(
    learned: LearnedAdaptation, loss: Callable[[Any], Tensor], domains: int, scale: float = 1
) -> Update:
    """`loss` gives the `MetaObjective` of a batch."""
    rate = RATE * domains**0.5 * scale
    return Update(
        loss, [([*learned.parameters()], rate)], separable=True, clip=CLIP * domains, training=False
    )


def beats_default(
    learned: LearnedAdaptation, subject: Subject, reference: Reference | None, trials: Iterable[Trial]
) -> bool:
    """Meta-training can learn its own images by heart. So it must have a lower loss on others than the rule
    that it started from, and no more errors, with each behind its guard."""
    totals = torch.zeros(2, 2, dtype=torch.float64)
    for images, score in trials:
        support = Support([*images], len(images), reference=reference)
        sites = (guarded.adapt(subject, support, each) for each in (DEFAULT, learned))
        totals += totals.new_tensor([score(site.change) for site in sites])
    loss, errors = totals[1] - totals[0]
    return bool(loss < 0 and errors <= 0)


@dataclass(frozen=True)
class MetaObjective:
    learned: LearnedAdaptation
    norms: Norms
    loss: Loss
    reference: Reference | None = None

    def __call__(self, support: Tensor, counts: Tensor, query: Tensor, targets: Any) -> Tensor:
        """The sum over the domains, which follow each other in every argument."""
        outputs = outputs_by_domain(
            self.norms, self.learned(self.norms, support, counts, self.reference), query
        )
        return total([*map(self.loss, outputs, by_domain(targets, len(counts)))], "loss")

    def restoring(self, support: Tensor, counts: Tensor, query: Tensor, unshifted: Tensor) -> Tensor:
        """With no targets, what the unadapted model computes before the shift takes their place."""
        tables = self.learned(self.norms, support, counts, self.reference)
        outputs, features = self._watched(tables, query)
        with torch.no_grad():
            targets, originals = self._watched(self.norms.table().expand_as(tables), unshifted)
        loss = total([*map(self.loss, outputs, targets)], "loss")
        for i in sorted(features.keys() & originals):
            loss = loss + sum(map(angle, features[i], originals[i]))
        return loss

    def _watched(self, tables: Tensor, images: Tensor) -> tuple[list[Any], dict[int, Tensor]]:
        """Each domain's outputs. To imitate, also the late batch norms' normalised inputs, [D, ...]: every
        position then teaches, where the outputs give one lesson an image."""
        norms, features = self.norms, {}
        if not self.learned.imitates:
            return outputs_by_domain(norms, tables, images), {}
        columns = norms.columns(tables, in_turn(images, len(tables)))

        def watch(i: int, x: Tensor) -> Columns:
            if i >= LATE * len(norms) and (stored := norms[i].stored) and len(x) == len(images):
                mean, variance = map(widened, stored)
                # A channel that was constant in training has no deviation to measure by.
                scale = torch.where(variance > norms[i].eps, (variance + norms[i].eps).rsqrt(), 0)
                features[i] = ((x.movedim(1, -1) - mean) * scale).unflatten(0, (len(tables), -1))
            return columns[i]

        with norms.lend(watch):
            return by_domain(norms.model(images), len(tables)), features


def angle(new: Tensor, old: Tensor) -> Tensor:
    """A squared error would reward fading out whatever a shift has made unsure."""
    cosine = F.cosine_similarity(new.flatten(), old.flatten(), dim=0)
    return 100 * (1 - cosine)  # so large that the clip evens out the episodes
