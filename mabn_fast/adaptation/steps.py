"""Label-free gradient steps on gamma and beta, with rates and a loss that are meta-learned."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from mabn_fast.adaptation.blend import in_turn
from mabn_fast.adaptation.logits import logits_of
from mabn_fast.adaptation.online import entropy, samples
from mabn_fast.errors import UserError
from mabn_fast.nn.inner_step import inner_gradients
from mabn_fast.nn.norms import Norms

InnerLoss = Callable[[Any], Tensor]  # of the model's outputs for one domain's images

FIRST_RATE = 0.5  # over the number of norms, since their changes add up. Meta-training moves it either way
HALF_TRUST = 16  # images, from which a step is half as long as from very many


class GradientSteps(nn.Module):
    """The default loss is the predictions' entropy, less that of their average: be sure, but stay varied."""

    def __init__(self, norms: Norms, steps: int, inner_loss: InnerLoss | None) -> None:
        super().__init__()
        self.inner_loss = inner_loss
        self.log_rates = nn.Parameter(torch.zeros(steps, 2, len(norms)))
        self.log_sharpness, self.log_variety = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def forward(self, norms: Norms, tables: Tensor, images: Tensor, counts: Tensor) -> Tensor:
        """`images` are each domain's in turn, of which `counts` [D] differ. `tables` are [D, 2, channels]."""
        is_learning, own = torch.is_grad_enabled(), norms.table().detach()
        trust = (counts / (counts + HALF_TRUST))[:, None, None]
        for log_rates in self.log_rates:
            rates = torch.cat(
                [log_rates[:, i, None].expand(2, n.width) for i, n in enumerate(norms)], 1
            ).exp()
            # The fused attention kernels have no second derivative.
            with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
                change = torch.zeros_like(tables, requires_grad=True)
                outputs = outputs_by_domain(norms, _changed(tables, change, own), images)
                loss = total([*map(self.inner_loss or self._entropy, outputs)], "inner loss")
                (gradient,) = inner_gradients(loss, [change], is_learning, allow_unused=True)
            if gradient is None:  # the default loss has parameters of its own, so `total` can't tell
                raise UserError("Gradient steps need outputs that have a gradient for gamma and beta.")
            tables = _changed(tables, -FIRST_RATE / len(norms) * trust * rates * gradient, own)
        return tables

    def _entropy(self, outputs: Any) -> Tensor:
        if (logits := logits_of(outputs)) is None or logits.shape[1] < 2:
            raise UserError("This model returns no class scores, so gradient steps need an inner_loss.")
        logits = samples(logits) * self.log_sharpness.exp()
        average = logits.softmax(1).mean(0)
        variety = -(average * (average + 1e-6).log()).sum()
        return entropy(logits).mean() - self.log_variety.exp() * variety


def outputs_by_domain(norms: Norms, tables: Tensor, images: Tensor) -> list[Any]:
    """`images` are each domain's in turn. With several domains, every output must have a row an image."""
    with norms.lend(norms.columns(tables, in_turn(images, len(tables)))):
        return by_domain(norms.model(images), len(tables))


def by_domain(values: Any, domains: int) -> list[Any]:
    if domains == 1:
        return [values]
    leaves, structure = pytree.tree_flatten(values)
    parts = [leaf.chunk(domains) if isinstance(leaf, Tensor) else [leaf] * domains for leaf in leaves]
    return [pytree.tree_unflatten(list(own), structure) for own in zip(*parts, strict=True)]


def total(losses: list[Any], name: str) -> Tensor:
    """The sum of the domains' mean losses."""
    if not all(isinstance(loss, Tensor) and loss.requires_grad for loss in losses):
        raise UserError(f"The {name} must be a tensor that has a gradient for the model's gamma and beta.")
    return torch.stack([loss.mean() for loss in losses]).sum()


def _changed(tables: Tensor, change: Tensor, own: Tensor) -> Tensor:
    """Scales each output about its own beta, and shifts it in units of its own gamma.

    A step on the raw gamma would mostly move the output's mean, as a shifted input isn't centred.
    """
    (gamma, beta), (scale, shift) = tables.unbind(1), change.unbind(1)
    return torch.stack([gamma + scale * gamma, beta + scale * (beta - own[1]) + shift * own[0]], dim=1)
