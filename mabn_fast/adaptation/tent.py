"""TENT (Wang et al., 2021): one step on gamma and beta for each test batch, to lower its entropy."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mabn_fast.adaptation.adabn import PooledStatistics
from mabn_fast.adaptation.logits import logits_of
from mabn_fast.errors import UserError
from mabn_fast.nn.norms import Norms

RATE = 1e-3  # the paper's, for Adam


def adapt(norms: Norms, batches: Iterable[Tensor]) -> Tensor:
    """One domain's table, after one pass. It holds the statistics of the batches after their steps."""
    if not norms:
        raise UserError("TENT steps on the norms' gamma and beta, and this model has none.")
    stream, pooled = TentStream(norms, norms.table(), RATE, batch_statistics=True), PooledStatistics(norms)
    table = stream.tables.detach()[0]
    for images in batches:
        stream(images)
        pooled.observe(table, images)
    return pooled.folded_into(table)


class TentStream:
    """Predicts one domain's batches in turn, starting from `table`."""

    def __init__(self, norms: Norms, table: Tensor, lr: float, batch_statistics: bool) -> None:
        self.norms, self.batch_statistics = norms, batch_statistics
        precise = torch.promote_types(table.dtype, torch.float32)  # a step is below half precision's rounding
        self.tables = table.detach()[None].to(precise, copy=True).requires_grad_()
        self.optimizer = torch.optim.Adam([self.tables], lr)

    @torch.enable_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """The logits from before the step."""
        with self.norms.lend(
            self.norms.columns(self.tables, None, "batch" if self.batch_statistics else None)
        ):
            logits = logits_of(self.norms.model(images))
        if logits is None or logits.shape[1] < 2:
            raise UserError("TENT lowers the entropy of class scores, and this model returns none.")
        if not logits.requires_grad:
            raise UserError("TENT needs gradients, and this model's scores have none for its norms.")
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
        (self.tables.grad,) = torch.autograd.grad(entropy, self.tables)
        self.optimizer.step()
        return logits.detach()
