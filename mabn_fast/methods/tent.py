"""TENT (Wang et al., 2021): one step on gamma and beta for each test batch, to lower its entropy."""

import torch
from torch import Tensor, nn

from mabn_fast.methods.base import Method, Site, one_domain
from mabn_fast.methods.statistics import with_batch_statistics
from mabn_fast.nn.affine import affine_call, affine_table


class TentStream:
    """Predicts one domain's batches in turn, from the network's gamma and beta or from a site's."""

    def __init__(self, network: nn.Module, site: Site | None, lr: float, batch_statistics: bool) -> None:
        self.network, self.batch_statistics = network, batch_statistics
        table = affine_table(network) if site is None else site["table"]
        self.tables = table.detach()[None].clone().requires_grad_()
        self.optimizer = torch.optim.Adam([self.tables], lr)

    @torch.enable_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """The logits from before the step."""
        arguments = self.network, self.tables, one_domain(images), images
        logits = with_batch_statistics(*arguments)[0] if self.batch_statistics else affine_call(*arguments)
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
        (self.tables.grad,) = torch.autograd.grad(entropy, self.tables)
        self.optimizer.step()
        return logits.detach()


class Tent(Method):
    """Plain training. The `tent` option, which any method may set, does the rest."""

    needs_classes = True
    needs_batch_norm = True
