# mypy: allow-untyped-defs
"""The formulas of csrc/common/activations.h.

A number must meet a tile in one operation: alone, or in a variable, it is rounded to fp32.
"""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from mabn_fast.kernels.activations import GATED, KINDS


@dataclass(frozen=True)
class Formula:
    """The activation that a kernel is compiled for, as its `F`."""

    kind: str
    slope: float
    is_gated: bool


@cache
def formula(code: int, slope: float) -> Formula:
    kind = ("none", *KINDS)[code]
    return Formula(kind, slope, kind in GATED)


@triton.jit
def passes(z, F: tl.constexpr):
    """The mask of a piecewise-linear activation: where its derivative is 1."""
    if F.kind == "relu":
        return ~(z <= 0)  # NaN passes, as it does in torch
    elif F.kind == "relu6":
        return (z > 0) & (z < 6)
    else:
        return z > 0


@triton.jit
def masked(keep, t, F: tl.constexpr):
    if F.kind == "leaky_relu":
        return tl.where(keep, t, t * tl.full(t.shape, F.slope, t.dtype))
    else:
        return tl.where(keep, t, 0.0)


@triton.jit
def rectified(z, F: tl.constexpr):
    if F.kind == "relu6":
        z = tl.where(z > 6, 6.0, z)
    return masked(~(z <= 0), z, F)


@triton.jit
def gated(z, F: tl.constexpr):
    """The value of z * gate(z), and its first two derivatives."""
    if F.kind == "hardswish":
        gate = tl.where(z <= -3, 0.0, tl.where(z >= 3, 1.0, (z + 3) * (1 / 6)))
        return z * gate, tl.where(z >= 3, 1.0, z * (1 / 3) + 0.5), (tl.abs(z) < 3).to(z.dtype) * (1 / 3)
    else:
        if F.kind == "gelu":
            gate = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
            first = tl.exp(-0.5 * z * z) * 0.3989422804014327
            second = -z * first
        elif F.kind == "silu":
            gate, first, second = _sigmoid_of(z, 1.0, 0.0)
        else:  # (1 + tanh(u / 2)) / 2 = sigmoid(u)
            bend = z * 0.07135481627260025
            u = z * (bend * z + 1.5957691216057308)
            gate, first, second = _sigmoid_of(u, 3 * bend * z + 1.5957691216057308, 6 * bend)
        return z * gate, gate + z * first, 2 * first + z * second


@triton.jit
def _sigmoid_of(u, rate, bend):
    """sigmoid(u(z)) and its derivatives, given those of u."""
    e = tl.exp(-tl.abs(u))
    larger = 1 / (1 + e)
    gate, slope = tl.where(u < 0, e * larger, larger), e * larger * larger
    return gate, slope * rate, slope * (1 - 2 * gate) * rate * rate + slope * bend


@triton.jit
def chained(z, t, derivative, F: tl.constexpr):
    """t times a derivative at z. Like a mask, Hardswish's flat part stops even a NaN."""
    if F.kind == "hardswish":
        return tl.where(z <= -3, 0.0, t * derivative)
    else:
        return t * derivative
