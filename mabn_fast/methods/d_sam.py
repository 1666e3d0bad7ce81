"""D-SAM (D'Innocente and Caputo, 2018): each source domain has a module that aggregates the outputs of the
shared backbone's blocks and classifies. An unseen domain averages the modules.

As in the authors' code: Nodes of dropout, a 1x1 convolution and ReLU, twice as wide as their blocks. Logits
are averaged.

Our own: Validation averages all modules, where the authors leave out the domain's own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mabn_fast.data import Batch
from mabn_fast.engine import Tensors, Update
from mabn_fast.methods.base import Problem
from mabn_fast.methods.experts import ExpertOptions, WithExperts
from mabn_fast.models.blocks import Block, outputs_of, stages_of
from mabn_fast.models.network import Network
from mabn_fast.options import FRACTION, option

WIDENING = 2


@dataclass(frozen=True, kw_only=True)
class DSamOptions(ExpertOptions):
    node_dropout: float = option(
        0.5, "Before each node and classifier. The demo and your own --data choose 0.", "joint", FRACTION
    )


class DSam(WithExperts):
    options: DSamOptions

    def __init__(self, network: Network, task: Problem, options: DSamOptions) -> None:
        super().__init__(network, task, options)
        stages, outputs = stages_of(network.backbone), network.classifier.out_features
        self.blocks = [block for stage in stages for block in stage]
        self.experts = nn.ModuleList(
            _Aggregation(stages, outputs, options.node_dropout) for _ in range(self.count)
        )

    def joint_updates(self) -> list[Update]:
        return [self.update_by_expert(self.joint_loss, self.parameters())]

    def joint_loss(self, batch: Batch) -> Tensor:
        groups = zip(*(each.chunk(self.count) for each in self._maps(batch.augmented())), strict=True)
        outputs = [expert(maps) for expert, maps in zip(self.experts, groups, strict=True)]
        return self.task.losses(torch.cat(outputs), batch.labels).mean()

    def predict(self, images: Tensor, site: Tensors | None = None) -> Tensor:
        maps = self._maps(images)
        return torch.stack([expert(maps) for expert in self.experts]).mean(0)

    def _maps(self, images: Tensor) -> list[Tensor]:
        with outputs_of(self.blocks) as maps:
            self.network(images)
        return maps


class _Aggregation(nn.Module):
    """Each node joins the next block's output to all that came before, by a 1x1 convolution."""

    def __init__(self, stages: list[list[Block]], outputs: int, dropout: float) -> None:
        super().__init__()
        self.reductions, self.nodes = nn.ModuleList(), nn.ModuleList()
        first, *rest = ((block.width, block is stage[0]) for stage in stages for block in stage)
        width = first[0]
        for added, halves in rest:
            self.reductions.append(nn.Sequential(*[nn.Conv2d(width, width, 1, 2), nn.ReLU()] * halves))
            self.nodes.append(
                nn.Sequential(nn.Dropout2d(dropout), nn.Conv2d(width + added, WIDENING * added, 1), nn.ReLU())
            )
            width = WIDENING * added
        self.classifier = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, outputs))

    def forward(self, maps: list[Tensor]) -> Tensor:
        joined = maps[0]
        for reduction, node, added in zip(self.reductions, self.nodes, maps[1:], strict=True):
            joined = node(torch.cat([reduction(joined), added], dim=1))
        return self.classifier(joined.mean((2, 3)))
