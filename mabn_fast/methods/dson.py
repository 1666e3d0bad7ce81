"""DSON (Seo et al., 2020): DSBN, where each branch learns its own mix of batch and instance statistics."""

from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.functional.statistics import domain_statistics
from mabn_fast.methods.base import Task
from mabn_fast.methods.dsbn import Dsbn
from mabn_fast.methods.instance import mixed_norm
from mabn_fast.methods.options import Options
from mabn_fast.methods.statistics import Pair
from mabn_fast.models.network import Network
from mabn_fast.nn.affine import affine_layers


class Dson(Dsbn):
    def __init__(self, network: Network, task: Task, options: Options) -> None:
        super().__init__(network, task, options)
        self.scores = nn.Parameter(torch.zeros(len(affine_layers(network)), task.sources, 2, 2))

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
        batch = frozen or domain_statistics(x, group, len(sources))
        return mixed_norm(x, batch, affine, self.scores[layer].index_select(0, sources), group, *tail), batch
