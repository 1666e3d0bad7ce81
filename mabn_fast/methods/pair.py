"""PAIR (Chen et al., 2023): after plain training, descend the risk, IRMv1 and V-REx together, with each
step's weights from the linear programme of Exact Pareto Optimal search (Mahapatra and Rajan, 2020).

As in the authors' code: Exact Pareto Optimal search on all weights. A preference of 1e-12, 0.01 and 0.99. A
negative IRMv1 is multiplied by -0.01.

Our own: It is the meta stage: SGD with momentum, on `--support` plus `--query` images a domain, all
normalised together. The programme is solved on the device, corner by corner.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mabn_fast.data import Batch, Draw
from mabn_fast.engine import Update
from mabn_fast.errors import UserError
from mabn_fast.methods.base import Method, group_means
from mabn_fast.methods.irm import losses_and_penalty
from mabn_fast.methods.options import OuterOptions
from mabn_fast.options import Range, option

BALANCED = 1e-4  # the non-uniformity under which all three objectives may fall
NEGATIVE_IRM = -1e-2  # IRMv1's estimate may be negative, and the programme needs it positive


@dataclass(frozen=True, kw_only=True)
class PairOptions(OuterOptions):
    preference: tuple[float, ...] = option(
        (1e-12, 1e-2, 0.99),
        "For the risk, IRMv1 and V-REx. It seeks a point where each, times its preference, is equal.",
        "meta",
        Range(1e-30, 1, "from 1e-30 to 1"),
    )


class ParetoInvariance(Method):
    options: PairOptions
    needs = ("two domains",)

    @classmethod
    def check(cls, options: PairOptions) -> None:
        if len(options.preference) != 3:
            raise UserError("--preference takes three numbers: for the risk, IRMv1 and V-REx.")
        if options.meta_batch < 2:
            raise UserError("V-REx compares domains, so --meta-batch must be at least 2.")

    def meta_updates(self) -> list[Update]:
        draw = Draw(min(self.options.meta_batch, self.task.sources), self.episodes.size)
        return [
            Update(self.meta_loss, [([*self.network.parameters()], self.options.meta_lr)], "sgd", draw=draw)
        ]

    def meta_loss(self, batch: Batch) -> Tensor:
        losses, irm = losses_and_penalty(self.task, self.network(batch.augmented()), batch)
        risks = group_means(losses, batch)
        objectives = risks.mean(), torch.where(irm < 0, NEGATIVE_IRM * irm, irm), risks.var()
        weights = list(self.network.parameters())
        slopes = [torch.autograd.grad(each, weights, retain_graph=True) for each in objectives]
        rows = (torch.stack(own).flatten(1).double() for own in zip(*slopes, strict=True))
        products = torch.stack([each @ each.T for each in rows]).sum(0)
        preference = torch.stack([products.new_full((), each) for each in self.options.preference])
        values = torch.stack(objectives)
        shares = pareto_weights(values.detach().double(), products, preference / preference.sum())
        return (shares.to(values.dtype) * values).sum()


def pareto_weights(values: Tensor, products: Tensor, preference: Tensor) -> Tensor:
    """`products` are the gradients' inner products, so weights w lower the objectives by products @ w."""
    weighted = (preference * values).clamp(min=1e-300)
    shares = weighted / weighted.sum()
    excess = (3 * shares).log()
    non_uniformity = (shares * excess).sum()
    balancing = products @ (preference * (excess - non_uniformity))

    # Move toward the preference. The worst objective mustn't rise, nor another more than `balancing` allows.
    is_worst = weighted == weighted.max()
    bounds = (products - torch.where(is_worst, 0, balancing)[:, None]) * (is_worst | (balancing <= 0))[
        :, None
    ]
    balance = _best_corner(balancing, bounds, preference)
    # Once there, lower them all.
    stays = balancing - balancing.max().clamp(max=0)
    descent = _best_corner(products.sum(1), torch.cat([products, stays[None]]), preference)
    return torch.where(non_uniformity > BALANCED, balance, descent)


def _best_corner(gain: Tensor, bounds: Tensor, fallback: Tensor) -> Tensor:
    """The three weights w on the simplex with the largest gain @ w, where bounds @ w >= 0.

    A solver would need the host. The best is where two bounds meet, and there are few such corners.
    """
    bounds = torch.cat([torch.eye(3, dtype=bounds.dtype, device=bounds.device), bounds])
    bounds = bounds / bounds.abs().amax(1, keepdim=True)  # an empty bound becomes NaN, and is never broken
    corners = torch.linalg.cross(bounds[:, None], bounds[None]).flatten(0, 1)
    corners = corners / corners.sum(1, keepdim=True)
    allowed = corners.isfinite().all(1) & ~(corners @ bounds.T < -1e-12).any(1)
    best = torch.where(allowed, corners @ gain, -torch.inf).argmax(0, keepdim=True)
    return torch.where(allowed.any(), corners.index_select(0, best)[0], fallback)
