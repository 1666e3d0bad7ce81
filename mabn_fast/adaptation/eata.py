"""EATA (Niu et al., 2022): TENT on the samples that are confident and unlike those seen so far, with a
Fisher penalty against forgetting.

As in the authors' code: SGD at 2.5e-4. Entropy under 0.4 of the largest. A Fisher weight of 2,000, from 2,000
source images.

Our own: The similarity limit is `0.05 * sqrt(1000 / classes)`. The rate falls with small batches, as SAR's
does. An adapter has no source images, and takes the Fisher from the first batch.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from mabn_fast.adaptation.online import Stream, WithRate, descend, entropy, samples
from mabn_fast.nn.norms import Norms
from mabn_fast.options import option

RATE, FISHER_WEIGHT, FISHER_IMAGES = 2.5e-4, 2000.0, 2000  # the authors', on ImageNet
RELIABLE = 0.4  # of the largest entropy
DECAY = 0.9


@dataclass(kw_only=True)
class Eata(WithRate):
    fisher_weight: float = option(FISHER_WEIGHT, "Of the penalty on forgetting.", "test", risk="overflow")

    def __post_init__(self) -> None:
        self.fisher: Tensor | None = None

    def calibrate(self, norms: Norms, sources: Iterable[Tensor]) -> None:
        first = next(batches := iter(sources))
        enough = islice(chain([first], batches), max(FISHER_IMAGES // len(first), 1))
        self.fisher = self.stream(norms).measure_fisher(enough)

    def stream(self, norms: Norms) -> "EataStream":
        return EataStream(norms, self.rate(RATE), self.fisher_weight, self.fisher)


class EataStream(Stream):
    """Without a `fisher` from source images, the first batch gives it."""

    name = "EATA"

    def __init__(self, norms: Norms, lr: float, weight: float, fisher: Tensor | None) -> None:
        super().__init__(norms)
        self.lr, self.weight, self.fisher = lr, weight, fisher
        self.source, self.optimizer = self.table.detach().clone(), torch.optim.SGD([self.table], momentum=0.9)
        self.seen: Tensor | None = None  # a moving average of the predictions that were stepped on

    @torch.enable_grad()
    def __call__(self, images: Tensor) -> Tensor:
        if self.fisher is None:
            self.fisher = self.measure_fisher([images])
        logits = self.logits(images, self.table)
        entropies, predictions = entropy(logits), samples(logits).detach().softmax(1)
        margin = RELIABLE * math.log(logits.shape[1])
        chosen = entropies < margin  # Eq. 3
        if self.seen is not None:
            chosen &= F.cosine_similarity(predictions, self.seen[None]) < _redundant(logits.shape[1])  # Eq. 5
        if chosen.any():
            mean = predictions[chosen].mean(0)
            self.seen = mean if self.seen is None else mean.lerp(self.seen, DECAY)  # Eq. 4
            weighted = (margin - entropies[chosen].detach()).exp() * entropies[chosen]
            forgetting = (self.fisher * (self.table - self.source).square()).sum()
            (gradient,) = torch.autograd.grad(weighted.mean() + self.weight * forgetting, self.table)  # Eq. 8
            descend(self.optimizer, gradient, self.lr, len(images))
        return logits.detach()

    @torch.enable_grad()
    def measure_fisher(self, batches: Iterable[Tensor]) -> Tensor:
        """Eq. 9, as the authors' code has it: the square of each batch's gradient, on its own predictions."""
        total, count = torch.zeros_like(self.source), 0
        for images in batches:
            logits = samples(self.logits(images, self.table))
            total += torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), self.table)[0].square()
            count += 1
        return total / count


def _redundant(classes: int) -> float:
    """The authors' 0.05 at 1,000 classes. A sure prediction has a cosine of 1 / sqrt(classes) with an even
    average, so with fewer classes a fixed threshold would pass nothing."""
    return 0.05 * math.sqrt(1000 / classes)
