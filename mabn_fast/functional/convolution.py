"""Autograd for convolutions, on any back end.

<dy, convolve(x, weight)> is linear in each of its three tensors, and each kernel is its gradient in one of
them. So the derivatives of each kernel are the other two, to any order. Unlike torch's, these keep no input
for a frozen weight, and compute no gradient for it at the second order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mabn_fast.functional import plan
from mabn_fast.functional.arguments import has_channels_last_strides, is_plain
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
    """`conv1d`, `conv2d` or `conv3d`. Without `exact_zeros`, a sum of zeros may hold rounding error."""
    axes = len(weight.shape) - 2  # the weight may be a stand-in without `dim`, as for per-sample gradients
    options: Any = *(_each_axis(option, axes) for option in (stride, padding, dilation)), groups
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if not (is_eager() and all(map(is_plain, tensors)) and x.dim() == weight.dim()):
        return getattr(torch, f"conv{axes}d")(x, weight, bias, *options)

    stock = Stock(x.shape, x.stride(), weight.shape, weight.stride(), *options)
    kernels: Kernels | Stock = stock
    is_cast = x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    is_alike = all((t.dtype, t.device) == (x.dtype, x.device) for t in tensors)
    if is_alike and not (is_cast or x.is_meta) and (bias is None or bias.shape == weight.shape[:1]):
        channels_last = has_channels_last_strides(x) or has_channels_last_strides(weight)  # as torch decides
        kernels = plan.backend_for(x.device).convolution(stock, x.dtype, channels_last, exact_zeros)
    if isinstance(kernels, Stock) and (weight.requires_grad or not plan.records_gradient(x)):
        return stock.convolve(x, weight, bias)  # our autograd would save nothing
    if is_cast:  # here, so that the backward pass has the same weight
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _gradient_in(DY, x, weight, None, bias, kernels)


def _each_axis(option: Any, axes: int) -> tuple[int, ...]:
    values = tuple(option) if isinstance(option, tuple | list) else (option,)
    return values * axes if len(values) == 1 else values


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
