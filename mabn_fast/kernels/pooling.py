"""The host side of csrc/cpu/pooling.cpp."""

from collections.abc import Sequence

import torch
from torch import Tensor


class MaxPool:
    def __init__(self, variant: str) -> None:
        schema = "(Tensor x, Tensor(a!) y, Tensor(b!)? indices, int[] geometry) -> ()"
        torch.library.define(f"mabn_fast_{variant}::max_pool", schema)
        operators = getattr(torch.ops, f"mabn_fast_{variant}")
        self._pool, self._move = operators.max_pool.default, operators.move_channels.default

    def __call__(
        self, x: Tensor, geometry: Sequence[int], size: Sequence[int], with_indices: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Of a dense batch, in its layout. `geometry` has taps, strides and padding. `size` is y's."""
        has_planes = x.is_contiguous()
        y = torch.empty(*x.shape[:2], *size, dtype=x.dtype, device="cpu", memory_format=torch.channels_last)
        bits = torch.empty_like(y) if with_indices else None  # integers, but moving them only copies bits
        self._pool(self._move(x) if has_planes else x, y, bits, (*geometry, 0))
        if has_planes:
            y, bits = self._move(y), None if bits is None else self._move(bits)
        return y, None if bits is None else bits.view(torch.int32 if x.itemsize == 4 else torch.int64)
