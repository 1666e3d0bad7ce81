"""Convolutions on a CPU that multiply less than torch's do, and the choice between them.

The kernels are those of csrc/cpu/convolution.h. They work channels-last.
"""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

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
    """A 2D convolution of one group and no dilation, and its two gradients, by torch."""

    x_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.conv2d(x, weight, None, self.stride, self.padding)

    def transpose(self, dy: Tensor, weight: Tensor) -> Tensor:
        """The input's gradient."""
        unread = [self._travel(axis) % self.stride[axis] for axis in (0, 1)]
        return torch.conv_transpose2d(dy, weight, None, self.stride, self.padding, unread)

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        """The weight's gradient."""
        return conv2d_weight(x, self.weight_shape, dy, self.stride, self.padding)

    def output_size(self) -> tuple[int, int]:
        return self._travel(0) // self.stride[0] + 1, self._travel(1) // self.stride[1] + 1

    def _travel(self, axis: int) -> int:
        """How far a filter can move."""
        return self.x_shape[2 + axis] + 2 * self.padding[axis] - self.weight_shape[2 + axis]


class Kernels(ABC):
    """The same, on the library for one instruction set. Results are in the layout asked for."""

    def __init__(self, stock: Stock, variant: str, channels_last: bool) -> None:
        self.stock, self._channels_last = stock, channels_last
        self._operators: Any = getattr(torch.ops, f"mabn_fast_{variant}")

    @abstractmethod
    def convolve(self, x: Tensor, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def transpose(self, dy: Tensor, weight: Tensor) -> Tensor: ...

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
    """For 3x3 taps, stride 1 and padding 1: as little as a quarter of the multiplications."""

    def __init__(self, stock: Stock, variant: str, channels_last: bool, tile: int) -> None:
        super().__init__(stock, variant, channels_last)
        self._tile = tile

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._run(x, weight, False)

    def transpose(self, dy: Tensor, weight: Tensor) -> Tensor:
        return self._run(dy, weight.transpose(0, 1), True)

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        shares = self._operators.correlate.default(self._pixels(x), self._pixels(dy), self._tile)
        return self._laid_out((shares[0] if len(shares) == 1 else shares.sum(0)).permute(0, 3, 1, 2))

    def _run(self, images: Tensor, weight: Tensor, flipped: bool) -> Tensor:
        return self._laid_out(
            self._operators.convolve.default(self._pixels(images), weight, flipped, self._tile)
        )


class Sparse(Kernels):
    """Skips the zeros that a ReLU leaves in activations and their gradients."""

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._run(x, weight, False, self.stock.output_size())

    def transpose(self, dy: Tensor, weight: Tensor) -> Tensor:
        return self._run(dy, weight.transpose(0, 1), True, self.stock.x_shape[2:])

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        return self.stock.correlate(x, dy).contiguous(memory_format=layout)

    def _run(self, images: Tensor, weight: Tensor, transposed: bool, size: tuple[int, ...]) -> Tensor:
        options = transposed, size, self.stock.stride, self.stock.padding
        return self._laid_out(self._operators.convolve_sparse.default(self._pixels(images), weight, *options))


@lru_cache(maxsize=4096)
def faster_than(stock: Stock, variant: str, channels_last: bool) -> Kernels | None:
    outputs, inputs, *taps = stock.weight_shape
    images, (height, width) = stock.x_shape[0], stock.output_size()
    pixels = images * height * width
    if (
        min(*stock.x_shape, outputs, *taps, height, width) < 1
        or inputs % _CHANNEL_STEP
        or outputs % _CHANNEL_STEP
    ):
        return None
    if (taps, stock.stride, stock.padding) == ([3, 3], (1, 1), (1, 1)):
        products, tile = min((images * -(-height // m) * -(-width // m) * (m + 2) ** 2, m) for m in (3, 4))
        if products * (1 + _TRANSFORM_COST / inputs + _TRANSFORM_COST / outputs) + _FILTER_COST < 9 * pixels:
            return Winograd(stock, variant, channels_last, tile)
    is_large = pixels >= _FEWEST_PIXELS and pixels * math.prod(stock.weight_shape) >= _FEWEST_PRODUCTS
    if variant in _SPARSE_VARIANTS and is_large and min(inputs, outputs) >= _FEWEST_CHANNELS:
        return Sparse(stock, variant, channels_last)
    return None


def declare(variant: str) -> None:
    for name, arguments in _SCHEMAS.items():
        torch.library.define(f"mabn_fast_{variant}::{name}", f"({arguments}) -> Tensor")
