"""Adapting a norm's statistics without touching them: the change is folded into gamma and beta."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from mabn_fast.nn.norms import Norms, Pair, folded_affine, joined


def fold(norms: Norms, tables: Tensor, statistics: Tensor) -> Tensor:
    """Tables that do, with the stored statistics, what `tables` do with `statistics` ([..., 2, channels])."""
    runs = groupby(norms, lambda norm: norm.eps)  # usually one
    eps = torch.cat([statistics.new_full((sum(norm.width for norm in run),), each) for each, run in runs])
    pairs = tables.unbind(-2), statistics.unbind(-2), norms.stored().unbind()
    return torch.stack(folded_affine(*pairs, eps), dim=-2)


def with_batch_statistics(norms: Norms, tables: Tensor, domain: Tensor, *args: Any) -> tuple[Any, Tensor]:
    """`affine_call` with each domain's own statistics. Returns those too, as [D, 2, channels]."""
    with norms.lend(norms.columns(tables, domain, "batch")) as seen:
        return norms.model(*args), joined(seen)


@torch.no_grad()
def track_average(norms: Norms, statistics: Tensor) -> None:
    """Move the running statistics toward the average of the domains' ([D, 2, channels])."""
    for norm, (mean, var) in zip(norms, norms.split(statistics.mean(0, keepdim=True)), strict=True):
        norm.module.running_mean.lerp_(mean[0], norm.module.momentum)
        norm.module.running_var.lerp_(var[0], norm.module.momentum)


def pool(old: Pair, new: Pair, share: float) -> Pair:
    """The mean and variance of two sets together, of which `new` is this share (Chan's update)."""
    between = share * (1 - share) * (new[0] - old[0]).square()
    return old[0].lerp(new[0], share), old[1].lerp(new[1], share) + between
