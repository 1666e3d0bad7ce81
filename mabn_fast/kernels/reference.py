"""The primitives in plain PyTorch: the oracle for the others, and the back end of any other device.

Every operation here is differentiable, so this back end also serves orders that have no kernel.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mabn_fast.kernels.convolution import Stock
from mabn_fast.kernels.interface import MaybeTensor, Normaliser, Problem, Running, table_dtype


def _counts(problem: Problem, x: Tensor) -> Tensor:
    """How many values each sum has, at least 1."""
    positions = x.new_full(x.shape[:2], math.prod(x.shape[2:]), dtype=torch.int64)
    return _sum(problem, positions).clamp(min=1).to(table_dtype(x.dtype))


def _sum(problem: Problem, values: Tensor) -> Tensor:
    per_image = values.reshape(*values.shape[:2], math.prod(values.shape[2:])).sum(2)
    if problem.domain is None:
        return per_image.sum(0)
    return per_image.new_zeros(problem.num_domains, values.shape[1]).index_add(0, problem.domain, per_image)


def _spread(problem: Problem, table: Tensor, like: Tensor) -> Tensor:
    """Each image's row of a table, shaped to broadcast over `like`."""
    if table.dim() == 2 and problem.domain is not None:
        table = table.index_select(0, problem.domain)
    return table.reshape(*table.shape, *[1] * (like.dim() - 2))


def _widen(values: Tensor) -> Tensor:
    return values.to(table_dtype(values.dtype))


def _masked(mask: MaybeTensor, values: Tensor) -> Tensor:
    return values if mask is None else torch.where(mask, values, 0)


def _inverse_deviation(norm: Normaliser) -> Tensor:
    return (norm.var + norm.eps).rsqrt()


def _standardise(problem: Problem, norm: Normaliser, x: MaybeTensor, like: Tensor) -> Tensor:
    values = _widen(torch.zeros_like(like) if x is None else x)
    return (values - _spread(problem, norm.mean, like)) * _spread(problem, _inverse_deviation(norm), like)


def _pull_back(
    problem: Problem, norm: Normaliser, t: Tensor, x: MaybeTensor, p: MaybeTensor, q: MaybeTensor
) -> Tensor:
    """weight * s * t + p * h + q"""
    result = t * _spread(problem, norm.weight * _inverse_deviation(norm), t)
    if p is not None:
        result = result + _standardise(problem, norm, x, t) * _spread(problem, p, t)
    return result if q is None else result + _spread(problem, q, t)


class Reference:
    name = "reference"

    def forward(
        self,
        problem: Problem,
        norm: Normaliser,
        x: Tensor,
        bias: Tensor,
        residual: MaybeTensor,
        relu: bool,
        want_mask: bool,
    ) -> tuple[Tensor, MaybeTensor]:
        z = _standardise(problem, norm, x, x) * _spread(problem, norm.weight, x) + _spread(problem, bias, x)
        if residual is not None:
            z = z + residual
        return (z.relu() if relu else z).to(x.dtype), ~(z <= 0) if want_mask else None

    def backward(
        self,
        problem: Problem,
        norm: Normaliser,
        dy: Tensor,
        x: MaybeTensor,
        mask: MaybeTensor,
        want: tuple[bool, bool, bool],
        p: MaybeTensor = None,
        q: MaybeTensor = None,
        share: MaybeTensor = None,
    ) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:
        want_dx, want_dresidual, want_sums = want
        g = _masked(mask, _widen(dy))
        if share is not None:
            factor = -norm.weight * _inverse_deviation(norm) * share
            p, q = (None if t is None else t * factor for t in (p, q))
        return (
            _pull_back(problem, norm, g, x, p, q).to(dy.dtype) if want_dx else None,
            g.to(dy.dtype) if want_dresidual else None,
            _sum(problem, g * _standardise(problem, norm, x, dy)) if want_sums else None,
            _sum(problem, g) if want_sums else None,
        )

    def double_backward(
        self,
        problem: Problem,
        norm: Normaliser,
        dy: Tensor,
        x: MaybeTensor,
        mask: MaybeTensor,
        cotangents: tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor],
        want: tuple[bool, bool, bool],
    ) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor]:
        u, v, p, q = cotangents
        u = _widen(torch.zeros_like(dy) if u is None else u)
        g, s = _masked(mask, _widen(dy)), _inverse_deviation(norm)
        d_dy = d_x = None
        if want[0]:
            pulled = _pull_back(problem, norm, u, x, p, q)
            d_dy = _masked(mask, pulled if v is None else pulled + v).to(dy.dtype)
        if want[1]:
            d_x = (g * _spread(problem, s * (0 if p is None else p), dy)).to(dy.dtype)
        return d_dy, d_x, s * _sum(problem, g * u) if want[2] else None

    def statistics(
        self, problem: Problem, x: Tensor, running: Running | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        values, count = _widen(x), _counts(problem, x)
        mean = _sum(problem, values) / count
        squares = _sum(problem, (values - _spread(problem, mean, x)).square())
        if running is not None:
            for old, new in (running.mean, mean), (running.var, squares / (count - 1)):
                old.data.mul_(1 - running.momentum).add_(new.data, alpha=running.momentum)
            running.batches.data.add_(1)
        return mean, squares / count, 1 / count

    def distance(self, seen: Sequence[Tensor], stored: Sequence[Tensor], eps: float) -> Tensor:
        gap = (seen[0] - stored[0]).square() + (seen[1].sqrt() - stored[1].sqrt()).square()
        return (gap / (gap + stored[1] + eps)).mean(1)

    def unpack_mask(self, problem: Problem, mask: MaybeTensor, like: Tensor) -> MaybeTensor:
        return mask

    def convolution(self, stock: Stock, dtype: torch.dtype, channels_last: bool, exact_zeros: bool) -> Stock:
        return stock


REFERENCE = Reference()
