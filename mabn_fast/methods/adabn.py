"""AdaBN (Li et al., 2017): replace every layer's statistics with the target domain's."""

from torch import nn

from mabn_fast.methods.base import Method, Site
from mabn_fast.methods.statistics import fold, with_batch_statistics
from mabn_fast.models.auxiliary import Batch
from mabn_fast.nn.affine import affine_table


def adabn(network: nn.Module, support: Batch) -> Site:
    tables = affine_table(network).expand(support.groups, -1, -1)
    _, statistics = with_batch_statistics(network, tables, support.group, support.plain())
    return {"table": fold(network, tables, statistics)}


class AdaBn(Method):
    adapts_on = "support"
    needs_batch_norm = True

    def adapt(self, support: Batch) -> Site:
        return adabn(self.network, support)
