"""AdaBN (Li et al., 2017): replace every layer's statistics with the target domain's."""

from torch import Tensor

from mabn_fast.adaptation.statistics import fold, with_batch_statistics
from mabn_fast.nn.norms import Norms


def adapt_domains(norms: Norms, images: Tensor, domain: Tensor, num_domains: int) -> Tensor:
    """A table for each domain of one batch."""
    tables = norms.table().expand(num_domains, -1, -1)
    return fold(norms, tables, with_batch_statistics(norms, tables, domain, images)[1])
