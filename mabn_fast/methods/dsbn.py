"""DSBN (Chang et al., 2019): a whole batch norm for each source domain. Unseen ones average them.

The branches' logits are averaged, and their stored variances are biased.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from mabn_fast.data import Batch, Draw
from mabn_fast.engine import Tensors, Update
from mabn_fast.methods.base import Method, Problem, one_domain
from mabn_fast.methods.options import DomainOptions
from mabn_fast.models.network import Network
from mabn_fast.nn.affine import affine_table
from mabn_fast.nn.norms import Columns, joined


class Dsbn(Method):
    options: DomainOptions
    needs = ("batch norm",)
    statistics: Tensor

    def __init__(self, network: Network, task: Problem, options: DomainOptions) -> None:
        super().__init__(network, task, options)
        self.tables = nn.Parameter(affine_table(network).detach().repeat(task.sources, 1, 1))
        self.register_buffer("statistics", self.norms.stored().repeat(task.sources, 1, 1))

    def joint_updates(self) -> list[Update]:
        return [self.joint_update(self.joint_loss, domains=self.batch_domains)]

    def joint_loss(self, batch: Batch) -> Tensor:
        sources = batch.domains[:: batch.size]
        outputs, seen = self._branches(batch.augmented(), batch.group, sources)
        momentum = self.norms[0].module.momentum or 0.0
        running = self.statistics.index_select(0, sources).lerp(seen.detach(), momentum)
        self.statistics.index_copy_(0, sources, running)
        return self.task.losses(outputs, batch.labels).mean()

    def observe(self, batch: Batch) -> None:
        self.joint_loss(batch)

    def observed_draws(self, draw: Draw) -> Iterator[Draw]:
        """Fixed domains, which cover them all. Random ones would leave some statistics stale."""
        sources = range(self.task.sources)
        for first in sources[:: draw.groups]:
            pools = tuple((domain,) for domain in sources[first : first + draw.groups])
            yield replace(draw, groups=len(pools), pools=pools)

    def predict(self, images: Tensor, site: Tensors | None = None) -> Tensor:
        sources = torch.arange(self.task.sources, device=images.device).split(1)
        return torch.stack([self._branches(images, one_domain(images), one)[0] for one in sources]).mean(0)

    def _branches(self, images: Tensor, group: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        """Group g goes through the branch `sources[g]`. Also returns the statistics, as [D, 2, channels]."""
        norms = self.norms
        columns = norms.columns(self.tables.index_select(0, sources), group, "batch")
        if not self.training:
            stored = norms.split(self.statistics.index_select(0, sources))
            columns = [own._replace(statistics=pair) for own, pair in zip(columns, stored, strict=True)]
        return self._run(images, columns, sources)

    def _run(self, images: Tensor, columns: list[Columns], sources: Tensor) -> tuple[Tensor, Tensor]:
        with self.norms.lend(columns) as seen:
            return self.network(images), joined(seen)
