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
    options = options[0], options[1] or options[0], *options[2:]
    if is_plain(x) and x.requires_grad and torch.is_grad_enabled():
        return _MaxPool.apply(x, options)
    return _pooled(x, options, with_indices=False)[0]


def _pooled(x: Tensor, options: tuple[Any, ...], with_indices: bool) -> tuple[Tensor, Any]:
    if _suits_our_kernel(x) and (pool := plan.backend_now(x.device).max_pool):
        taps, stride, padding, dilation = (each_axis(option, 2) for option in options[:4])
        if dilation == (1, 1):
            size = _pooled_size(x.shape[2:], taps, stride, padding, dilation, options[4])
            return pool(x, (*taps, *stride, *padding), size, with_indices)
    if with_indices:
        return nn.functional.max_pool2d(x, *options, return_indices=True)
    return nn.functional.max_pool2d(x, *options), None


def _suits_our_kernel(x: Tensor) -> bool:
    return (
        (is_plain(x) and x.is_cpu and x.dim() == 4 and x.dtype in (torch.float32, torch.float64))
        and (x.is_contiguous() != x.is_contiguous(memory_format=torch.channels_last))
        and (x.shape[1] >= _FEWEST_CHANNELS and _FEWEST_VALUES <= x.numel() < 2**31 * _FEWEST_CHANNELS)
    )


@lru_cache(maxsize=256)
def _pooled_size(size: torch.Size, *options: Any) -> torch.Size:
    """From torch, which so refuses whatever is wrong."""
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
