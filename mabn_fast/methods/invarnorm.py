"""InvarNorm: "Invariant Batch Normalization for Multi-Source Domain Generalization" (anonymous).

Eq. 4, with encoder phi, shared gamma and beta omega, and each domain's own omega_d:

    min over phi, omega   max over omega_d   R(phi, omega) + lambda * (R(phi, omega) - R(phi, omega_d))

Where the paper is silent, we chose:

- Penalty weight: 1.

- Fine-tuning: one step on the domains' own gamma and beta for each step of the encoder.

- A domain's own gamma and beta: an offset from the shared ones, so a domain that is seldom drawn keeps up.

- Batches: each phase draws its own, from up to 4 domains, and averages over them.

- Optimiser: one for all three phases; weight decay applies in the first alone.

- Stored statistics: the moving average of the domains' means and biased variances, from the penalty's shared
  pass, which is the one that predicts.

- + IN: each layer learns one mix of batch and instance statistics. With `erm`, this is BN + IN.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from mabn_fast.adaptation.statistics import track_average
from mabn_fast.data import Batch
from mabn_fast.engine import Update
from mabn_fast.methods.base import Problem
from mabn_fast.methods.options import PenaltyOptions
from mabn_fast.methods.shared_norm import NormOptions, SharedNorm
from mabn_fast.models.network import Network
from mabn_fast.options import between, option


@dataclass(frozen=True, kw_only=True)
class InvarNormOptions(NormOptions, PenaltyOptions):
    tuning_steps: int = option(
        1,
        "Steps on each domain's own gamma and beta, for each step of the encoder.",
        "joint",
        between(0, 1000),
    )


class InvarNorm(SharedNorm):
    options: InvarNormOptions
    needs = ("batch norm",)

    def __init__(self, network: Network, task: Problem, options: InvarNormOptions) -> None:
        super().__init__(network, task, options)
        # omega_d - omega, so that a domain which is seldom drawn keeps up with the shared layer.
        self.offsets = nn.Parameter(self.shared_tables(task.sources).detach() * 0)

    def joint_updates(self) -> list[Update]:
        """The three phases of Algorithm 1."""
        shared = [p for p in self.parameters() if p is not self.offsets]
        encoder = [p for m in self.network.modules() if isinstance(m, nn.Conv2d) for p in m.parameters()]
        phases = (self.joint_loss, shared), (self.own_risk, [self.offsets]), (self.penalty_loss, encoder)
        erm, tune, penalise = (self.joint_update(*phase, domains=self.batch_domains) for phase in phases)
        tune.weight_decay = penalise.weight_decay = 0.0  # the first phase has applied it
        return [erm, *[tune] * self.options.tuning_steps, penalise]

    def joint_loss(self, batch: Batch) -> Tensor:
        """The ERM term: each domain's own statistics, with the shared gamma and beta."""
        return self._risk(batch, self.shared_tables(batch.groups), "own")[0]

    def shared_risk(self, batch: Batch) -> Tensor:
        """R(phi, omega). This branch is the one that predicts, so its statistics are the ones to store."""
        risk, statistics = self._risk(batch, self.shared_tables(batch.groups), "averaged")
        track_average(self.norms, statistics)
        return risk

    def own_risk(self, batch: Batch) -> Tensor:
        """R(phi, omega_d)"""
        tables = self.shared_tables(batch.groups) + self.offsets.index_select(0, batch.domains[:: batch.size])
        return self._risk(batch, tables, "own")[0]

    def penalty_loss(self, batch: Batch) -> Tensor:
        return self.penalty(1.0) * (self.shared_risk(batch) - self.own_risk(batch))

    def observe(self, batch: Batch) -> None:
        self.shared_risk(batch)
