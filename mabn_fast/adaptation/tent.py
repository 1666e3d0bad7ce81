"""TENT (Wang et al., 2021): one step on gamma and beta for each test batch, to lower its entropy."""

import torch
from torch import Tensor

from mabn_fast.nn.norms import Norms


class TentStream:
    """Predicts one domain's batches in turn, starting from `table`."""

    def __init__(self, norms: Norms, table: Tensor, lr: float, batch_statistics: bool) -> None:
        self.norms, self.batch_statistics = norms, batch_statistics
        self.tables = table.detach()[None].clone().requires_grad_()
        self.optimizer = torch.optim.Adam([self.tables], lr)

    @torch.enable_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """The logits from before the step."""
        with self.norms.lend(
            self.norms.columns(self.tables, None, "batch" if self.batch_statistics else None)
        ):
            logits = self.norms.model(images)
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
        (self.tables.grad,) = torch.autograd.grad(entropy, self.tables)
        self.optimizer.step()
        return logits.detach()
