"""AdaBN (Li et al., 2017): replace every layer's statistics with the target domain's."""

from torch import nn

from mabn_fast.adaptation.adabn import adapt_domains
from mabn_fast.data import Batch
from mabn_fast.methods.base import Method
from mabn_fast.methods.options import Options
from mabn_fast.methods.sessions import Adapted
from mabn_fast.nn.norms import Norms


def adabn(network: nn.Module, support: Batch) -> Adapted:
    return {"table": adapt_domains(Norms.fused(network), support.plain(), support.group, support.groups)}


class AdaBn(Method):
    options: Options
    adapts_statistics = True
    adapts_on = "support"
    needs_batch_norm = True
    trains_plainly = True

    def adapt(self, support: Batch) -> Adapted:
        return adabn(self.network, support)
