"""DSBN (Chang et al., 2019): a whole batch norm for each source domain. Unseen ones average them."""

from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.functional import domain_batch_norm, frozen_batch_norm
from mabn_fast.methods.base import Method, Site, Task, Update, one_domain
from mabn_fast.methods.options import Options
from mabn_fast.methods.statistics import Pair, stacked, stored_statistics
from mabn_fast.models.auxiliary import Batch
from mabn_fast.models.network import Network
from mabn_fast.nn.affine import affine_layers, affine_table, overridden, split_tables


class Dsbn(Method):
    needs_batch_norm = True
    statistics: Tensor

    def __init__(self, network: Network, task: Task, options: Options) -> None:
        super().__init__(network, task, options)
        self.plain_network = self.serves_tables = False
        self.tables = nn.Parameter(affine_table(network).detach().repeat(task.sources, 1, 1))
        self.register_buffer("statistics", stored_statistics(network).repeat(task.sources, 1, 1))

    def joint_updates(self) -> list[Update]:
        return [self.joint_update(self.joint_loss, domains=self.batch_domains)]

    def joint_loss(self, batch: Batch) -> Tensor:
        sources = batch.domains[:: batch.size]
        outputs, seen = self._branches(batch.augmented(), batch.group, sources)
        momentum = affine_layers(self.network)[0].momentum or 0.0
        running = self.statistics.index_select(0, sources).lerp(stacked(seen).detach(), momentum)
        self.statistics.index_copy_(0, sources, running)
        return self.task.losses(outputs, batch.labels).mean()

    def observe(self, batch: Batch) -> None:
        self.joint_loss(batch)

    def predict(self, images: Tensor, site: Site | None = None) -> Tensor:
        sources = torch.arange(self.task.sources, device=images.device).split(1)
        return torch.stack([self._branches(images, one_domain(images), one)[0] for one in sources]).mean(0)

    def _branches(self, images: Tensor, group: Tensor, sources: Tensor) -> tuple[Tensor, dict[int, Pair]]:
        """Group g goes through the branch `sources[g]`. Also returns each layer's statistics."""
        layers, seen = affine_layers(self.network), {}
        affines = split_tables(layers, self.tables.index_select(0, sources))
        stored = split_tables(layers, self.statistics.index_select(0, sources))

        def normalise(i: int, x: Tensor, *tail: Any) -> Tensor:
            frozen = None if self.training else stored[i]
            y, seen[i] = self._normalise(i, sources, x, frozen, affines[i], group, *tail, layers[i].eps)
            return y

        with overridden(layers, normalise):
            return self.network(images), seen

    def _normalise(
        self,
        layer: int,
        sources: Tensor,
        x: Tensor,
        frozen: Pair | None,
        affine: Pair,
        group: Tensor,
        *tail: Any,
    ) -> tuple[Tensor, Pair]:
        if frozen is not None:
            return frozen_batch_norm(x, *frozen, *affine, group, *tail), frozen
        y, mean, var = domain_batch_norm(x, *affine, group, len(sources), *tail)
        return y, (mean, var)
