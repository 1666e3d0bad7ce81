"""3x3 convolutions of stride 1 and padding 1 on a CPU, with as little as a quarter of the multiplications.

The kernels are in csrc/cpu/winograd.cpp. They work channels-last, and so are their results.
"""

import torch
from torch import Tensor

CHANNEL_STEP = 32
# Costs in multiplications for each pair of channels, measured on an AVX2 EPYC.
_FILTER_COST, _TRANSFORM_COST = 300, 16


def best_tile(images: int, height: int, width: int, inputs: int, outputs: int) -> int | None:
    """The side of the cheapest tile of outputs, or None if a plain convolution is as cheap."""
    if not (inputs and outputs) or inputs % CHANNEL_STEP or outputs % CHANNEL_STEP:
        return None
    products, tile = min((images * -(-height // m) * -(-width // m) * (m + 2) ** 2, m) for m in (3, 4))
    cost = products * (1 + _TRANSFORM_COST / inputs + _TRANSFORM_COST / outputs) + _FILTER_COST
    return tile if cost < 9 * images * height * width else None


class Winograd:
    """A convolution and its two transposes, from the library for one instruction set."""

    def __init__(self, variant: str, tile: int) -> None:
        self._operators, self._tile = getattr(torch.ops, f"mabn_fast_{variant}"), tile

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._operators.convolve.default(_pixels(x), weight, False, self._tile)

    def transpose(self, dy: Tensor, weight: Tensor) -> Tensor:
        """The input's gradient."""
        return self._operators.convolve.default(_pixels(dy), weight.transpose(0, 1), True, self._tile)

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        """The weight's gradient."""
        shares = self._operators.correlate.default(_pixels(x), _pixels(dy), self._tile)
        return (shares[0] if len(shares) == 1 else shares.sum(0)).permute(0, 3, 1, 2)


def declare(variant: str) -> None:
    namespace = f"mabn_fast_{variant}"
    torch.library.define(
        f"{namespace}::convolve", "(Tensor x, Tensor weight, bool flipped, int tile) -> Tensor"
    )
    torch.library.define(f"{namespace}::correlate", "(Tensor x, Tensor dy, int tile) -> Tensor")


def _pixels(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).contiguous()
