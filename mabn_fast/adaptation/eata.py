"""EATA (Niu et al., 2022): TENT on the samples that are confident and unlike those seen so far, with a
Fisher penalty against forgetting."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from mabn_fast.adaptation.online import Stream, descend, entropy, samples
from mabn_fast.nn.norms import Norms

RATE, FISHER_WEIGHT = 2.5e-4, 2000.0  # the authors', on ImageNet
RELIABLE = 0.4  # of the largest entropy
DECAY = 0.9


class EataStream(Stream):
    """Without a `fisher` from source images, the first batch gives it."""

    name = "EATA"

    def __init__(
        self, norms: Norms, lr: float = RATE, weight: float = FISHER_WEIGHT, fisher: Tensor | None = None
    ) -> None:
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
