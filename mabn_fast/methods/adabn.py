"""AdaBN (Li et al., 2017): replace every layer's statistics with the target domain's."""

from torch import nn

from mabn_fast.adaptation.adabn import adapt_domains
from mabn_fast.methods.base import Method, Site
from mabn_fast.models.auxiliary import Batch
from mabn_fast.nn.norms import Norms


def adabn(network: nn.Module, support: Batch) -> Site:
    return {"table": adapt_domains(Norms.fused(network), support.plain(), support.group, support.groups)}


class AdaBn(Method):
    adapts_on = "support"
    needs_batch_norm = True

    def adapt(self, support: Batch) -> Site:
        return adabn(self.network, support)
