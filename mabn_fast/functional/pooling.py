"""A max-pool that keeps only narrow indices for the backward pass.

torch's keeps 64-bit indices and its whole input, which the fused layer before it has just avoided keeping.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.functional.arguments import is_plain


def max_pool2d(x: Tensor, *options: Any) -> Tensor:
    """The options are the kernel's size, stride, padding, dilation and `ceil_mode`. For eager calls only."""
    if is_plain(x) and x.requires_grad and torch.is_grad_enabled():
        return _MaxPool.apply(x, (options[0], options[1] or options[0], *options[2:]))
    return nn.functional.max_pool2d(x, *options)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, options: tuple[Any, ...]) -> Tensor:
        y, indices = nn.functional.max_pool2d(x, *options, return_indices=True)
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
