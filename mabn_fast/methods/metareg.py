"""MetaReg (Balaji et al., 2018): learn an L1 penalty on the classifier under which steps on one source
domain suit another. Then train afresh with it.

Our own: The penalty starts at 0, and stays at 0 or above. Three inner steps at 0.01, and SGD at 0.01 on the
penalty. Each of the two stages takes `--joint-steps`.
"""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mabn_fast.data import Batch
from mabn_fast.engine import Stage, Update
from mabn_fast.methods.base import Method, Problem
from mabn_fast.methods.experts import other_groups, regrouped
from mabn_fast.methods.options import PenaltyOptions
from mabn_fast.models.network import Network

INNER_STEPS, INNER_LR, PENALTY_LR = 3, 0.01, 0.01


class MetaReg(Method):
    options: PenaltyOptions
    needs = ("two domains",)

    def __init__(self, network: Network, task: Problem, options: PenaltyOptions) -> None:
        super().__init__(network, task, options)
        self.features = deepcopy(network.backbone)  # so that the network itself is still untrained afterwards
        self.heads = nn.Parameter(self._head().detach().repeat(task.sources, 1, 1))
        self.penalties = nn.Parameter(torch.zeros_like(self.heads[0]))

    def stages(self) -> list[Stage]:
        domains = self.batch_domains
        supervised = self.joint_update(
            self.supervised_loss, [*self.features.parameters(), self.heads], domains
        )
        groups = [(list[Tensor]([self.penalties]), PENALTY_LR)]
        meta = Update(self.penalty_loss, groups, "sgd", after=self._keep_positive, draw=supervised.draw)
        first = Stage("penalty", self.options.joint_steps or 0, self, [supervised, meta], "cosine")
        return [first, *super().stages()]

    def joint_updates(self) -> list[Update]:
        return [self.joint_update(self.joint_loss, self.network.parameters())]

    def joint_loss(self, batch: Batch) -> Tensor:
        return super().joint_loss(batch) + self.penalty(1.0) * (self.penalties * self._head().abs()).sum()

    def supervised_loss(self, batch: Batch) -> Tensor:
        return (
            self._risk(self._own_heads(batch), self.features(batch.augmented()), batch.labels) / batch.groups
        )

    def penalty_loss(self, batch: Batch) -> Tensor:
        """Each group is the meta-train domain of one pair. Their losses add, so they step side by side."""
        features, labels = self.features(batch.augmented()).detach(), batch.labels
        heads = self._own_heads(batch).detach().requires_grad_()
        for _ in range(INNER_STEPS):
            (slope,) = torch.autograd.grad(self._risk(heads, features, labels), heads, create_graph=True)
            heads = heads - INNER_LR * (slope + self.penalties * heads.detach().sign())
        others = other_groups(batch)
        return self._risk(heads, regrouped(features, others), regrouped(labels, others)) / batch.groups

    def _risk(self, heads: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """The sum over groups, each under its own head."""
        outputs = F.pad(features, (0, 1), value=1.0).unflatten(0, (len(heads), -1)) @ heads.mT
        return self.task.losses(outputs.flatten(0, 1), labels).mean() * len(heads)

    def _head(self) -> Tensor:
        """The classifier, with its bias as a last column."""
        weight, bias = self.network.classifier.weight, self.network.classifier.bias
        return torch.cat([weight, torch.zeros_like(weight[:, :1]) if bias is None else bias[:, None]], dim=1)

    def _own_heads(self, batch: Batch) -> Tensor:
        return self.heads.index_select(0, batch.domains[:: batch.size])

    def _keep_positive(self) -> None:
        """A negative weight would reward the classifier for growing without end."""
        self.penalties.clamp_(min=0)
