"""A max-pool that keeps only narrow indices for the backward pass, and on a CPU works channels last.

torch's keeps 64-bit indices and its whole input, which the fused layer before it has just avoided keeping.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.functional import plan
from mabn_fast.functional.arguments import is_plain

_FEWEST_CHANNELS, _FEWEST_VALUES = 8, 1 << 14  # that repay two changes of layout


def max_pool2d(x: Tensor, *options: Any) -> Tensor:
    """The options are the kernel's size, stride, padding, dilation and `ceil_mode`. For eager calls only."""
    if is_plain(x) and x.requires_grad and torch.is_grad_enabled():
        return _MaxPool.apply(x, (options[0], options[1] or options[0], *options[2:]))
    if move := _channel_mover(x):
        return move(nn.functional.max_pool2d(move(x), *options))
    return nn.functional.max_pool2d(x, *options)


def _channel_mover(x: Tensor) -> Callable[[Tensor], Tensor] | None:
    """For NCHW, where torch's kernel isn't vectorised and takes about ten times as long."""
    is_planes = is_plain(x) and x.is_cpu and x.dim() == 4 and x.is_contiguous() and min(x.shape[2:]) > 1
    if is_planes and x.shape[1] >= _FEWEST_CHANNELS and x.numel() >= _FEWEST_VALUES:
        return plan.backend_now(x.device).move_channels if x.dtype in (torch.float32, torch.float64) else None
    return None


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, options: tuple[Any, ...]) -> Tensor:
        move = _channel_mover(x)
        y, indices = nn.functional.max_pool2d(move(x) if move else x, *options, return_indices=True)
        if move:  # it only copies bits, so the indices can pass as floats
            y, indices = move(y), move(indices.view(torch.float64)).view(torch.int64)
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
