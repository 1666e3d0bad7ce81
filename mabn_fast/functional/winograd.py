"""Autograd for the Winograd kernels.

<dy, convolve(x, weight)> is linear in each of its three tensors, and each kernel is its gradient in one of
them. So the derivatives of each kernel are the other two, to any order.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from mabn_fast.functional import plan
from mabn_fast.functional.arguments import has_channels_last_strides
from mabn_fast.kernels.compiled import Compiled
from mabn_fast.kernels.winograd import Winograd, best_tile

X, WEIGHT, DY = range(3)


def winograd_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`conv2d(x, weight, bias, padding=1)` for a 3x3 weight, or None where torch should do or refuse it."""
    if not (
        x.dtype in (torch.float32, torch.float64)
        and all(t is None or _is_plain(t, x.dtype) for t in (x, weight, bias))
        and x.shape[1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and not torch.is_autocast_enabled("cpu")
    ):
        return None
    images, channels, height, width = x.shape
    tile, backend = best_tile(images, height, width, channels, len(weight)), plan.backend_for(x.device)
    if tile is None or not isinstance(backend, Compiled) or backend.name != "cpu":
        return None
    channels_last = has_channels_last_strides(x) or has_channels_last_strides(weight)  # as stock decides
    y = _gradient_in(DY, x, weight, None, (Winograd(backend.variant, tile), channels_last))
    return y if bias is None else y.add_(bias[:, None, None])


def _is_plain(t: Tensor, dtype: torch.dtype) -> bool:
    return type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.layout == torch.strided and t.dtype == dtype


def _gradient_in(missing: int, *inputs: Any) -> Tensor:
    """`inputs` are x, weight and dy, with None for the missing one, and then the kernels and the layout."""
    if not plan.is_eager():  # a backward pass alone may be transformed or compiled
        return _stock(missing, *inputs[:3])
    run: Any = _Gradient.apply if plan.records_gradient(*inputs[:3]) else _compute
    return run(*inputs, missing)


def _compute(x: Any, weight: Any, dy: Any, setting: tuple[Winograd, bool], missing: int) -> Tensor:
    kernels, channels_last = setting
    if missing == WEIGHT:
        result = kernels.correlate(x, dy)
    else:
        result = kernels.convolve(x, weight) if missing == DY else kernels.transpose(dy, weight)
    return result if channels_last else result.contiguous()


def _stock(missing: int, *tensors: Any) -> Tensor:
    x, weight, dy = tensors
    if missing == WEIGHT:
        return conv2d_weight(x, (dy.shape[1], x.shape[1], 3, 3), dy, padding=1)
    return (
        torch.conv2d(x, weight, padding=1) if missing == DY else torch.conv_transpose2d(dy, weight, padding=1)
    )


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.setting, ctx.missing = inputs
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
            _gradient_in(i, *tensors[:i], None, *tensors[i + 1 :], ctx.setting) if need else None
            for i, need in enumerate(ctx.needs_input_grad)
        )
