"""Autograd for the CPU's convolution kernels.

<dy, convolve(x, weight)> is linear in each of its three tensors, and each kernel is its gradient in one of
them. So the derivatives of each kernel are the other two, to any order.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.functional import plan
from mabn_fast.functional.arguments import has_channels_last_strides
from mabn_fast.kernels.compiled import Compiled
from mabn_fast.kernels.convolution import Kernels, Stock, faster_than

X, WEIGHT, DY = range(3)


def fast_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...], padding: tuple[int, ...]
) -> Tensor | None:
    """`conv2d` of one group and no dilation, or None where torch should do or refuse it."""
    if not (
        x.dtype in (torch.float32, torch.float64)
        and all(t is None or _is_plain(t, x.dtype) for t in (x, weight, bias))
        and x.shape[1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and len(stride) == len(padding) == 2
        and min(stride) > 0
        and min(padding) >= 0
        and not torch.is_autocast_enabled("cpu")
    ):
        return None
    backend = plan.backend_for(x.device)
    if not isinstance(backend, Compiled) or backend.name != "cpu":
        return None
    channels_last = has_channels_last_strides(x) or has_channels_last_strides(weight)  # as stock decides
    stock = Stock(x.shape, weight.shape, tuple(stride), tuple(padding))
    if (kernels := faster_than(stock, backend.variant, channels_last)) is None:
        return None
    y = _gradient_in(DY, x, weight, None, kernels)
    return y if bias is None else y + bias[:, None, None]  # in place would break selective checkpointing


def _is_plain(t: Tensor, dtype: torch.dtype) -> bool:
    return type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.layout == torch.strided and t.dtype == dtype


def _gradient_in(missing: int, *inputs: Any) -> Tensor:
    """`inputs` are x, weight and dy, with None for the missing one, and then the kernels."""
    if not plan.is_eager():  # a backward pass alone may be transformed or compiled
        x, weight, dy, kernels = inputs
        return _compute(x, weight, dy, kernels.stock, missing)
    run: Any = _Gradient.apply if plan.records_gradient(*inputs[:3]) else _compute
    return run(*inputs, missing)


def _compute(x: Any, weight: Any, dy: Any, kernels: Kernels | Stock, missing: int) -> Tensor:
    if missing == WEIGHT:
        return kernels.correlate(x, dy)
    return kernels.convolve(x, weight) if missing == DY else kernels.transpose(dy, weight)


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.kernels, ctx.missing = inputs
        # A tensor serves only the other's gradient, so a frozen weight keeps no input alive.
        needs = ctx.needs_input_grad[:3]
        ctx.save_for_backward(
            *(t if sum(needs) > need else None for t, need in zip(tensors, needs, strict=True))
        )
        result = _compute(*inputs)
        return result.clone() if result._is_view() else result  # autograd forbids changing a view in place

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        tensors = list(ctx.saved_tensors)
        tensors[ctx.missing] = cotangent
        return tuple(
            _gradient_in(i, *tensors[:i], None, *tensors[i + 1 :], ctx.kernels) if need else None
            for i, need in enumerate(ctx.needs_input_grad)
        )
