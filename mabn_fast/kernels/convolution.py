"""A convolution and its two gradients: torch's, and two kinds on a CPU that multiply less.

Those are the kernels of csrc/cpu/convolution.h. They work channels-last.
"""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SCHEMAS = {
    "convolve": "Tensor x, Tensor weight, bool flipped, int tile",
    "correlate": "Tensor x, Tensor dy, int tile",
    "convolve_sparse": "Tensor x, Tensor weight, bool transposed, int[] size, int[] stride, int[] padding",
    "move_channels": "Tensor x, bool to_last",
}
_CHANNEL_STEP, _FEWEST_CHANNELS = 32, 64
# Measured on an AVX2 EPYC. The costs are in multiplications for each pair of channels.
_FILTER_COST, _TRANSFORM_COST = 300, 16
_FEWEST_PIXELS, _FEWEST_PRODUCTS = 4, 1 << 23
_SPARSE_VARIANTS = ("avx2", "avx512")  # it has been neither tuned nor timed on the baseline


class Stock(NamedTuple):
    """One call's geometry, with torch's kernels for it. Each option has a number for each axis."""

    x_shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    weight_shape: tuple[int, ...]
    weight_strides: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def stock(self) -> "Stock":
        return self

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        run = getattr(torch, f"conv{len(self.weight_shape) - 2}d")
        return run(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def transpose(self, dy: Tensor, weight: Tensor) -> Tensor:
        """The input's gradient."""
        return self._backward(dy, dy.new_empty_strided(self.x_shape, self.x_strides), weight, 0)

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        """The weight's gradient."""
        return self._backward(dy, x, dy.new_empty_strided(self.weight_shape, self.weight_strides), 1)

    def _backward(self, dy: Tensor, x: Tensor, weight: Tensor, wanted: int) -> Tensor:
        """Of the tensor whose gradient is wanted, torch reads only the shape and the layout."""
        options = self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups
        mask = [i == wanted for i in range(3)]
        return torch.ops.aten.convolution_backward.default(dy, x, weight, None, *options, mask)[wanted]

    def output_size(self) -> list[int]:
        """Without dilation."""
        axes = zip(self.x_shape[2:], self.weight_shape[2:], self.stride, self.padding, strict=True)
        return [(size + 2 * padding - taps) // stride + 1 for size, taps, stride, padding in axes]


class Kernels(ABC):
    """The same, on the library for one instruction set. Results are in the layout asked for."""

    def __init__(self, stock: Stock, variant: str, channels_last: bool) -> None:
        self.stock, self._channels_last = stock, channels_last
        self._operators: Any = getattr(torch.ops, f"mabn_fast_{variant}")

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self._laid_out(self._run(self._pixels(x), weight, False))
        return y if bias is None else y + bias[:, None, None]  # in place would break selective checkpointing

    def transpose(self, dy: Tensor, weight: Tensor) -> Tensor:
        return self._laid_out(self._run(self._pixels(dy), weight.transpose(0, 1), True))

    @abstractmethod
    def _run(self, pixels: Tensor, weight: Tensor, transposed: bool) -> Tensor: ...

    @abstractmethod
    def correlate(self, x: Tensor, dy: Tensor) -> Tensor: ...

    def _pixels(self, images: Tensor) -> Tensor:
        """A dense [N, H, W, C]."""
        pixels = images.permute(0, 2, 3, 1)
        if pixels.is_contiguous() or not images.is_contiguous():
            return pixels.contiguous()
        return self._operators.move_channels.default(images, True)

    def _laid_out(self, result: Tensor) -> Tensor:
        if self._channels_last:
            return result
        return self._operators.move_channels.default(result.permute(0, 2, 3, 1), False)


class Winograd(Kernels):
    """For 3x3 taps, stride 1 and padding 1: as little as a quarter of the multiplications.

    Rounding errors spread over a tile, so an output whose own inputs are all zero isn't exactly zero.
    """

    def __init__(self, stock: Stock, variant: str, channels_last: bool, tile: int) -> None:
        super().__init__(stock, variant, channels_last)
        self._tile = tile

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        shares = self._operators.correlate.default(self._pixels(x), self._pixels(dy), self._tile)
        return self._laid_out((shares[0] if len(shares) == 1 else shares.sum(0)).permute(0, 3, 1, 2))

    def _run(self, pixels: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        return self._operators.convolve.default(pixels, weight, transposed, self._tile)


class Sparse(Kernels):
    """Skips the zeros that a ReLU leaves in activations and their gradients."""

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        return self.stock.correlate(x, dy).contiguous(memory_format=layout)

    def _run(self, pixels: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        stock = self.stock
        size = stock.x_shape[2:] if transposed else stock.output_size()
        return self._operators.convolve_sparse.default(
            pixels, weight, transposed, size, stock.stride, stock.padding
        )


@lru_cache(maxsize=4096)
def fastest(
    variant: str, stock: Stock, dtype: torch.dtype, channels_last: bool, exact_zeros: bool
) -> Kernels | Stock:
    """torch gets whatever our kernels don't cover, and so also refuses whatever is wrong."""
    if not (
        dtype in (torch.float32, torch.float64)
        and (stock.dilation, stock.groups, stock.x_shape[1]) == ((1, 1), 1, stock.weight_shape[1])
        and len(stock.weight_shape) - 2 == len(stock.stride) == len(stock.padding) == 2
        and min(*stock.x_shape, *stock.weight_shape, *stock.stride) > 0
        and min(stock.padding) >= 0
    ):
        return stock
    outputs, inputs, *taps = stock.weight_shape
    images, (height, width) = stock.x_shape[0], stock.output_size()
    pixels = images * height * width
    if min(height, width) < 1 or inputs % _CHANNEL_STEP or outputs % _CHANNEL_STEP:
        return stock
    if not exact_zeros and (taps, stock.stride, stock.padding) == ([3, 3], (1, 1), (1, 1)):
        products, tile = min((images * -(-height // m) * -(-width // m) * (m + 2) ** 2, m) for m in (3, 4))
        if products * (1 + _TRANSFORM_COST / inputs + _TRANSFORM_COST / outputs) + _FILTER_COST < 9 * pixels:
            return Winograd(stock, variant, channels_last, tile)
    is_large = pixels >= _FEWEST_PIXELS and pixels * math.prod(stock.weight_shape) >= _FEWEST_PRODUCTS
    if variant in _SPARSE_VARIANTS and is_large and min(inputs, outputs) >= _FEWEST_CHANNELS:
        return Sparse(stock, variant, channels_last)
    return stock


def declare(variant: str) -> None:
    for name, arguments in _SCHEMAS.items():
        torch.library.define(f"mabn_fast_{variant}::{name}", f"({arguments}) -> Tensor")
