"""Autograd for the Winograd kernels.

<dy, convolve(x, weight)> is linear in each of its three tensors, and each kernel is its gradient in one of
them. So the derivatives of each kernel are the other two, to any order.
"""

from typing import Any

import torch
from torch import Tensor

from mabn_fast.functional import plan
from mabn_fast.functional.arguments import prefers_channels_last
from mabn_fast.kernels.compiled import Compiled
from mabn_fast.kernels.winograd import Winograd, best_tile

X, WEIGHT, DY = range(3)


def winograd_convolution(x: Tensor, weight: Tensor) -> Tensor | None:
    """`conv2d(x, weight, padding=1)` for a 3x3 weight, or None where stock PyTorch should do it."""
    if not (
        x.is_cpu
        and weight.is_cpu
        and type(x) is Tensor
        and type(weight) in (Tensor, torch.nn.Parameter)
        and x.layout == weight.layout == torch.strided
        and x.dtype == weight.dtype
        and x.dtype in (torch.float32, torch.float64)
        and x.shape[1] == weight.shape[1]
        and not torch.is_autocast_enabled("cpu")
    ):
        return None
    images, channels, height, width = x.shape
    tile, backend = best_tile(images, height, width, channels, len(weight)), plan.backend_for(x.device)
    if tile is None or not isinstance(backend, Compiled) or backend.name != "cpu":
        return None
    channels_last = prefers_channels_last(x) or prefers_channels_last(weight)  # as stock decides
    return _gradient_in(DY, x, weight, None, (Winograd(backend.variant, tile), channels_last))


def _gradient_in(missing: int, *inputs: Any) -> Tensor:
    """`inputs` are x, weight and dy, with None for the missing one, and then the kernels and the layout."""
    if plan.is_transformed():  # over a backward pass alone; such transforms can't see into the kernels
        return _stock(missing, *inputs[:3])
    return (_Gradient.apply if plan.records_gradient(*inputs[:3]) else _compute)(*inputs, missing)


def _compute(x: Any, weight: Any, dy: Any, setting: tuple[Winograd, bool], missing: int) -> Tensor:
    kernels, channels_last = setting
    if missing == WEIGHT:
        return kernels.correlate(x, dy)
    images = kernels.convolve(x, weight) if missing == DY else kernels.transpose(dy, weight)
    return images if channels_last else images.contiguous()


def _stock(missing: int, *tensors: Any) -> Tensor:
    x, weight, dy = tensors
    if missing == WEIGHT:
        return torch.nn.grad.conv2d_weight(x, (dy.shape[1], x.shape[1], 3, 3), dy, padding=1)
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
        return _compute(*inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        tensors = list(ctx.saved_tensors)
        tensors[ctx.missing] = cotangent
        return tuple(
            _gradient_in(i, *tensors[:i], None, *tensors[i + 1 :], ctx.setting) if need else None
            for i, need in enumerate(ctx.needs_input_grad)
        )
