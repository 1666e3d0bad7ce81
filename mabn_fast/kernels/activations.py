"""The activations that the kernels apply. csrc/common/activations.h has their formulas."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# Each with torch's own form of it, in the order of the C++ enum, where 0 is no activation.
KINDS: dict[str, Callable[..., Tensor]] = {
    "relu": torch.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
CODES = {kind: code for code, kind in enumerate(KINDS, 1)}
# The others are piecewise linear, and one bit holds their derivative.
GATED = frozenset({"silu", "hardswish", "gelu", "gelu_tanh"})


class Activation(NamedTuple):
    """One of `KINDS`. Where there is no activation, None stands in its place."""

    kind: str
    slope: float = 0.01  # of "leaky_relu" below zero

    def __call__(self, z: Tensor) -> Tensor:
        """By torch's own operator."""
        return F.leaky_relu(z, self.slope) if self.kind == "leaky_relu" else KINDS[self.kind](z)


def operands(activation: Activation | None) -> tuple[int, float]:
    """For an operator's `int activation, float slope`."""
    return (CODES[activation.kind], activation.slope) if activation else (0, 0.0)
