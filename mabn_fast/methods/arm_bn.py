"""ARM-BN (Zhang et al., 2021): normalise a domain's chunk by its own statistics, in training and at test."""

from torch import Tensor

from mabn_fast.adaptation.statistics import track_average, with_batch_statistics
from mabn_fast.data import Batch
from mabn_fast.methods.adabn import adabn
from mabn_fast.methods.base import Method, Objective
from mabn_fast.methods.options import DomainOptions
from mabn_fast.methods.sessions import Adapted
from mabn_fast.nn.affine import affine_table


class ArmBn(Method):
    options: DomainOptions
    adapts_on = "batch"
    needs_batch_norm = True

    def joint_updates(self) -> list[Objective]:
        return [self.joint_update(self.joint_loss, domains=self.batch_domains)]

    def joint_loss(self, batch: Batch) -> Tensor:
        tables = affine_table(self.network).expand(batch.groups, -1, -1)
        outputs, statistics = with_batch_statistics(self.norms, tables, batch.group, batch.augmented())
        track_average(self.norms, statistics)  # only for use without adaptation
        return self.task.losses(outputs, batch.labels).mean()

    def observe(self, batch: Batch) -> None:
        self.joint_loss(batch)

    def adapt(self, support: Batch) -> Adapted:
        return adabn(self.network, support)
