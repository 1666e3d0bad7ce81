"""A max-pool that keeps only narrow indices for the backward pass.

torch's keeps 64-bit indices and its whole input, which the fused layer before it has just avoided keeping.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.functional.plan import is_eager


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, options: tuple[Any, ...]) -> Tensor:
        y, indices = torch.ops.aten.max_pool2d_with_indices(x, *options)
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


class LeanMaxPool2d(nn.MaxPool2d):
    def forward(self, input: Tensor) -> Tensor:
        if not is_eager() or self.return_indices or not (torch.is_grad_enabled() and input.requires_grad):
            return super().forward(input)
        options = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return _MaxPool.apply(input, options)
