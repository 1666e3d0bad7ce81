"""AdaBN (Li et al., 2017): replace every layer's statistics with the target domain's."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mabn_fast.adaptation.precision import widened
from mabn_fast.adaptation.statistics import fold, pool, with_batch_statistics
from mabn_fast.errors import UserError
from mabn_fast.nn.norms import Columns, Norms, Pair, joined


def adapt(norms: Norms, batches: Iterable[Tensor]) -> Tensor:
    """One domain's table."""
    if not any(norm.stored for norm in norms):
        raise UserError("AdaBN replaces batch norm's statistics, and this model keeps none.")
    pooled, table = PooledStatistics(norms), norms.table()
    for images in batches:
        pooled.observe(table, images)
    return pooled.folded_into(table)


def adapt_domains(norms: Norms, images: Tensor, domain: Tensor, num_domains: int) -> Tensor:
    """A table for each domain of one batch."""
    tables = norms.table().expand(num_domains, -1, -1)
    return fold(norms, tables, with_batch_statistics(norms, tables, domain, images)[1])


class PooledStatistics:
    """Each norm's statistics over all batches so far, by which it normalises the latest.

    For one batch, that is batch norm in training mode. Unlike that, it suits batches of any size.
    """

    def __init__(self, norms: Norms) -> None:
        stored = norms.stored()
        self.norms, self.counts = norms, [0] * len(norms)
        self.pooled = norms.split(widened(stored)[None])

    @torch.no_grad()
    def observe(self, table: Tensor, images: Tensor) -> None:
        affine = self.norms.split(table[None])
        with self.norms.lend(lambda i, x: Columns(*affine[i], None, self._with(i, x))):
            self.norms.model(images)

    def folded_into(self, table: Tensor) -> Tensor:
        return fold(self.norms, table, joined(self.pooled)[0])

    def _with(self, i: int, x: Tensor) -> Pair | None:
        if not (self.norms[i].stored and x.numel()):
            return None
        old, count = self.pooled[i], x[:, 0].numel()
        var, mean = torch.var_mean(x.to(old[0].dtype), [0, *range(2, x.dim())], correction=0)
        self.counts[i] += count
        self.pooled[i] = pool(old, (mean, var), count / self.counts[i])
        return self.pooled[i]
