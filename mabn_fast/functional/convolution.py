"""Autograd for convolutions, on any back end.

<dy, convolve(x, weight)> is linear in each of its three tensors, and each kernel is its gradient in one of
them. So the derivatives of each kernel are the other two, to any order. Unlike torch's, these keep no input
for a frozen weight, and compute no gradient for it at the second order.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mabn_fast.functional import plan
from mabn_fast.functional.arguments import is_channels_last, is_plain
from mabn_fast.functional.modes import is_eager
from mabn_fast.kernels.convolution import Kernels, Stock
from mabn_fast.kernels.interface import MaybeTensor

X, WEIGHT, DY = range(3)


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: MaybeTensor = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    exact_zeros: bool = True,
) -> Tensor:
    """`conv1d` to `conv3d`, in eager calls only. Without `exact_zeros`, a sum of zeros may not be 0."""
    axes = len(weight.shape) - 2  # the weight may be a stand-in without `dim`, as for per-sample gradients
    options = _each_axis(stride, axes), _each_axis(padding, axes), _each_axis(dilation, axes), groups
    is_ours = is_plain(x) and is_plain(weight) and (bias is None or is_plain(bias))
    if not (is_ours and x.dim() == axes + 2):
        return getattr(torch, f"conv{axes}d")(x, weight, bias, *options)

    device, dtype = x.device, x.dtype
    stock, channels_last = _geometry(x.shape, x.stride(), weight.shape, weight.stride(), *options)
    kernels: Kernels | Stock = stock
    is_cast = dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(device.type)
    is_alike = (weight.dtype, weight.device) == (dtype, device) and (
        bias is None or (bias.dtype, bias.device, bias.shape) == (dtype, device, weight.shape[:1])
    )
    if is_alike and not (is_cast or x.is_meta):
        kernels = plan.backend_now(device).convolution(stock, dtype, channels_last, exact_zeros)
    if isinstance(kernels, Stock) and (weight.requires_grad or not plan.records_gradient(x)):
        return stock.convolve(x, weight, bias)  # our autograd would save nothing
    if is_cast:  # here, so that the backward pass has the same weight
        dtype = torch.get_autocast_dtype(device.type)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _gradient_in(DY, x, weight, None, bias, kernels)


def _each_axis(option: Any, axes: int) -> tuple[int, ...]:
    values = tuple(option) if isinstance(option, (tuple, list)) else (option,)
    return values * axes if len(values) == 1 else values


@lru_cache(maxsize=4096)
def _geometry(*fields: Any) -> tuple[Stock, bool]:
    """With whether torch's result would be channels-last. Cached, as a small layer is bound by Python."""
    return Stock(*fields), is_channels_last(*fields[:2]) or is_channels_last(*fields[2:4])


def _gradient_in(missing: int, *inputs: Any) -> Tensor:
    """`inputs` are x, weight and dy, with None for the missing one, then a bias or None, and the kernels."""
    if not is_eager():  # a backward pass alone may be transformed or compiled
        return _compute(missing, *inputs[:4], inputs[4].stock)
    return (_Gradient.apply if plan.records_gradient(*inputs[:4]) else _compute)(missing, *inputs)


def _compute(missing: int, *inputs: Any) -> Tensor:
    x, weight, dy, bias, kernels = inputs
    if missing == WEIGHT:
        return kernels.correlate(x, dy)
    return kernels.convolve(x, weight, bias) if missing == DY else kernels.transpose(dy, weight)


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, missing: int, *inputs: Any) -> Tensor:
        ctx.missing, ctx.kernels = missing, inputs[4]
        # A tensor serves only the other's gradient, so a frozen weight keeps no input alive.
        needs = ctx.needs_input_grad[1:4]
        ctx.save_for_backward(*(inputs[i] if sum(needs) > need else None for i, need in enumerate(needs)))
        result = _compute(missing, *inputs)
        return result.clone() if result._is_view() else result  # autograd forbids changing a view in place

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[MaybeTensor, ...]:
        tensors = list(ctx.saved_tensors)
        tensors[ctx.missing] = cotangent
        gradients = [
            _gradient_in(i, *tensors[:i], None, *tensors[i + 1 :], None, ctx.kernels) if need else None
            for i, need in enumerate(ctx.needs_input_grad[1:4])
        ]
        dbias = cotangent.sum([0, *range(2, cotangent.dim())]) if ctx.needs_input_grad[4] else None
        return None, *gradients, dbias, None
