"""A max-pool that keeps only narrow indices for the backward pass, and on a CPU has a kernel of its own.

torch's keeps 64-bit indices and its whole input, which the fused layer before it has just avoided keeping.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.functional import plan
from mabn_fast.functional.arguments import is_plain
from mabn_fast.functional.convolution import each_axis

_FEWEST_CHANNELS, _FEWEST_VALUES = 8, 1 << 14  # that repay the call, and two changes of layout


def max_pool2d(x: Tensor, *options: Any) -> Tensor:
    """The options are the kernel's size, stride, padding, dilation and `ceil_mode`. For eager calls only."""
    taps, stride, padding, dilation = (each_axis(option, 2) for option in options[:4])
    are_plain = {*map(type, taps + stride + padding + dilation)} == {int} and type(options[4]) is bool
    if not (are_plain and is_plain(x)):
        return nn.functional.max_pool2d(x, *options)
    options = taps, stride or taps, padding, dilation, options[4]
    if x.requires_grad and torch.is_grad_enabled():
        return _MaxPool.apply(x, options)
    return _pooled(x, options, with_indices=False)[0]


def _pooled(x: Tensor, options: tuple[Any, ...], with_indices: bool) -> tuple[Tensor, Any]:
    taps, stride, padding, dilation, _ = options
    if dilation == (1, 1) and _suits_our_kernel(x) and (pool := plan.backend_now(x.device).max_pool):
        return pool(x, (*taps, *stride, *padding), _pooled_size(x.shape[2:], *options), with_indices)
    if with_indices:
        return nn.functional.max_pool2d(x, *options, return_indices=True)
    return nn.functional.max_pool2d(x, *options), None


def _suits_our_kernel(x: Tensor) -> bool:
    if not (x.is_cpu and x.dim() == 4 and x.dtype in (torch.float32, torch.float64)):
        return False
    _, channels, height, width = x.shape
    if channels < _FEWEST_CHANNELS or x.numel() < _FEWEST_VALUES or not 1 < height * width <= 2**31:
        return False
    # torch's choice of layout also heeds the strides of axes of size 1.
    return x.is_contiguous() or x.stride() == (height * width * channels, 1, width * channels, channels)


@lru_cache(maxsize=256)
def _pooled_size(size: torch.Size, *options: Any) -> torch.Size:
    """Asks torch, so that bad options raise its errors."""
    return nn.functional.max_pool2d(torch.empty(0, 1, *size, device="cpu"), *options).shape[2:]


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, options: tuple[Any, ...]) -> Tensor:
        y, indices = _pooled(x, options, with_indices=True)
        plane = x.shape[-2] * x.shape[-1]
        narrowest = torch.int16 if plane <= 2**15 else torch.int32 if plane <= 2**31 else torch.int64
        ctx.save_for_backward(indices.to(narrowest))
        ctx.options, ctx.layout = options, (x.shape, x.stride())
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        """torch differentiates this op again by itself."""
        stand_in = torch.empty_strided(*ctx.layout, dtype=dy.dtype, device=dy.device)  # never read
        indices = ctx.saved_tensors[0].long()
        return torch.ops.aten.max_pool2d_with_indices_backward(dy, stand_in, *ctx.options, indices), None
