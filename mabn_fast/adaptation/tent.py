"""TENT (Wang et al., 2021): one step on gamma and beta for each test batch, to lower its entropy."""

import torch
from torch import Tensor

from mabn_fast.adaptation.online import Stream, entropy
from mabn_fast.nn.norms import Norms

RATE = 1e-3  # the paper's, for Adam


class TentStream(Stream):
    name = "TENT"

    def __init__(self, norms: Norms, lr: float = RATE, batch_statistics: bool = True) -> None:
        super().__init__(norms)
        self.batch_statistics, self.optimizer = batch_statistics, torch.optim.Adam([self.table], lr)

    @torch.enable_grad()
    def __call__(self, images: Tensor) -> Tensor:
        logits = self.logits(images, self.table)
        (self.table.grad,) = torch.autograd.grad(entropy(logits).mean(), self.table)
        self.optimizer.step()
        return logits.detach()
