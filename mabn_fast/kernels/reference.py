"""The primitives in plain PyTorch: the oracle for the others, and the back end of any other device.

Every operation here is differentiable, so this back end also serves orders that have no kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mabn_fast.kernels.activations import GATED, Activation
from mabn_fast.kernels.convolution import Stock, Use
from mabn_fast.kernels.interface import Derivative, MaybeTensor, Normaliser, Problem, Running, table_dtype
from mabn_fast.kernels.pooling import MaxPool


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


def _z(problem: Problem, norm: Normaliser, h: Tensor, bias: Tensor, residual: MaybeTensor) -> Tensor:
    z = h * _spread(problem, norm.weight, h) + _spread(problem, bias, h)
    return z if residual is None else z + residual


def _passes(kind: str, z: Tensor) -> Tensor:
    return ~(z <= 0) if kind == "relu" else (z > 0) & (z < 6) if kind == "relu6" else z > 0


def _gated_derivative(kind: str, z: Tensor, order: int) -> Tensor:
    """The first or second derivative of z * gate(z)."""
    if kind == "hardswish":
        return torch.where(z >= 3, 1, z / 3 + 0.5) if order == 1 else (z.abs() < 3).to(z.dtype) / 3
    if kind == "gelu":
        slope = (-z * z / 2).exp() / math.sqrt(2 * math.pi)
        return (1 + (z / math.sqrt(2)).erf()) / 2 + z * slope if order == 1 else 2 * slope - z * (z * slope)
    # The gate is the sigmoid of a cubic.
    linear, cubic = (1, 0) if kind == "silu" else (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)
    bend = cubic * z
    gate, rate = (z * (linear + bend * z)).sigmoid(), linear + 3 * bend * z
    slope = gate * (1 - gate)
    if order == 1:
        return gate + z * slope * rate
    return 2 * slope * rate + z * slope * ((1 - 2 * gate) * rate * rate + 6 * bend)


def _times_derivative(
    problem: Problem, norm: Normaliser, x: MaybeTensor, derivative: Derivative, like: Tensor, order: int = 1
) -> Callable[[Tensor], Tensor]:
    """Multiplies by f'(z), or by a gated activation's f''(z). Where f is flat, not even a NaN passes."""
    activation, mask, bias, residual = derivative
    if activation is None or activation.kind not in GATED:
        leak = activation.slope if activation and activation.kind == "leaky_relu" else None
        return lambda t: t if mask is None else torch.where(mask, t, 0 if leak is None else t * leak)
    assert bias is not None
    z = _z(problem, norm, _standardise(problem, norm, x, like), bias, residual)
    factor = _gated_derivative(activation.kind, z, order)
    if activation.kind == "hardswish":
        return lambda t: torch.where(z <= -3, 0, t * factor)
    return lambda t: t * factor


class Reference:
    name = "reference"
    layer_operators: tuple[Callable[..., Any], ...] = ()
    max_pool: MaxPool | None = None
    blend: Callable[..., None] | None = None

    def forward(
        self,
        problem: Problem,
        norm: Normaliser,
        x: Tensor,
        bias: Tensor,
        residual: MaybeTensor,
        activation: Activation | None,
        want_mask: bool,
    ) -> tuple[Tensor, MaybeTensor]:
        z = _z(problem, norm, _standardise(problem, norm, x, x), bias, residual)
        if activation is None:
            return z.to(x.dtype), None
        return activation(z).to(x.dtype), _passes(activation.kind, z) if want_mask else None

    def backward(
        self,
        problem: Problem,
        norm: Normaliser,
        dy: Tensor,
        x: MaybeTensor,
        derivative: Derivative,
        want: tuple[bool, bool, bool],
        p: MaybeTensor = None,
        q: MaybeTensor = None,
        share: MaybeTensor = None,
    ) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:
        want_dx, want_dresidual, want_sums = want
        g = _times_derivative(problem, norm, x, derivative, dy)(_widen(dy))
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
        derivative: Derivative,
        cotangents: tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor],
        want: tuple[bool, bool, bool, bool],
    ) -> tuple[MaybeTensor, ...]:
        u, v, p, q = cotangents
        u = _widen(torch.zeros_like(dy) if u is None else u)
        times_m, s = _times_derivative(problem, norm, x, derivative, dy), _inverse_deviation(norm)
        g, t = times_m(_widen(dy)), _pull_back(problem, norm, u, x, p, q)
        t = t if v is None else t + v
        d_x, d_weight = g * _spread(problem, s * (0 if p is None else p), dy), s * _sum(problem, g * u)
        c = d_bias = None
        if derivative.activation and derivative.activation.kind in GATED:
            c = _times_derivative(problem, norm, x, derivative, dy, order=2)(dy * t)
            d_x, d_bias = d_x + c * _spread(problem, norm.weight * s, dy), _sum(problem, c)
            d_weight = d_weight + _sum(problem, c * _standardise(problem, norm, x, dy))
        return (
            times_m(t).to(dy.dtype) if want[0] else None,
            d_x.to(dy.dtype) if want[1] else None,
            c.to(dy.dtype) if want[2] and c is not None else None,
            *((d_weight, d_bias) if want[3] else (None, None)),
        )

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

    def unpack_mask(self, problem: Problem, mask: MaybeTensor, like: Tensor) -> MaybeTensor:
        return mask

    def convolution(self, stock: Stock, dtype: torch.dtype, channels_last: bool, use: Use) -> Stock:
        return stock


REFERENCE = Reference()
