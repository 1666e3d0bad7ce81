"""SAR (Niu et al., 2023): a sharpness-aware entropy step on confident samples, and a reset on collapse.

As in the authors' code: SGD at 2.5e-4, and less in proportion under 32 images. A radius of 0.05, and EATA's
limit on entropy. A reset keeps the average loss.

Our own: The last quarter of the norms are frozen, which in ResNet-18 is the authors' `layer4`. The reset's
0.2 is scaled by `log(classes) / log(1000)`. A batch with no confident image takes no step.
"""

import math

import torch
from torch import Tensor

from mabn_fast.adaptation.online import Stream, WithRate, descend, entropy
from mabn_fast.nn.norms import Norms

RATE, RADIUS = 2.5e-4, 0.05
# Shares of the largest entropy. The authors give the second as 0.2, for 1,000 classes.
RELIABLE, COLLAPSED = 0.4, 0.2 / math.log(1000)
DECAY = 0.9


class Sar(WithRate):
    def stream(self, norms: Norms) -> Stream:
        return SarStream(norms, self.rate(RATE))


class SarStream(Stream):
    name = "SAR"
    average: Tensor | None = None  # of the loss. As in the authors' code, it outlasts a reset

    def __init__(self, norms: Norms, lr: float) -> None:
        super().__init__(norms)
        self.lr, self.source = lr, self.table.detach().clone()
        # The last quarter of the norms stay as they are: in ResNet-18, that is the authors' layer4.
        self.free = sum(norm.width for norm in norms[: len(norms) - len(norms) // 4])
        self._reset()

    @torch.enable_grad()
    def __call__(self, images: Tensor) -> Tensor:
        logits = self.logits(images, self.table)
        entropies, largest = entropy(logits), math.log(logits.shape[1])
        reliable = entropies < RELIABLE * largest  # Eq. 2
        if not reliable.any():
            return logits.detach()
        slope = self._gradient(entropies[reliable].mean())
        entropies = entropy(
            self.logits(images, self.table + RADIUS * slope / (slope.norm() + 1e-12))
        )  # Eq. 4
        reliable &= entropies < RELIABLE * largest
        if reliable.any():
            loss = entropies[reliable].mean()
            descend(self.optimizer, self._gradient(loss), self.lr, len(images))
            self.average = loss.detach().lerp(loss.detach() if self.average is None else self.average, DECAY)
            if self.average < COLLAPSED * largest:
                self._reset()
        return logits.detach()

    def _gradient(self, loss: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(loss, self.table)
        gradient[:, self.free :].zero_()
        return gradient

    def _reset(self) -> None:
        self.table.detach().copy_(self.source)
        self.optimizer = torch.optim.SGD([self.table], momentum=0.9)
