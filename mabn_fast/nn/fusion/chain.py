"""activation(norm(convolution(x)) + residual), gathered layer by layer and then run as one."""

from typing import Any

from torch import Tensor

from mabn_fast.functional.arguments import can_fuse
from mabn_fast.functional.convolution import convolution
from mabn_fast.kernels.activations import Activation
from mabn_fast.nn.fusable import fused_class


class Chain:
    """Layers that have yet to run on `x`. It stands in for their result until its one reader takes it."""

    def __init__(self, x: Tensor, conv: Any = None, norm: Any = None) -> None:
        self.x, self.conv, self.norm = x, conv, norm
        self.residual: Tensor | None = None
        self.meets_norm = False  # the convolution's result goes straight into a norm, even one not held here

    def run(self, activation: Activation | None = None) -> Tensor:
        x, norm = self._convolved(), self.norm
        return x if norm is None else fused_class(norm).forward(norm, x, self.residual, activation)

    def add(self, residual: Any, keeps_its_layout: bool) -> bool:
        """Takes on an addition, if the norm's kernel gives what torch would."""
        if self.norm is None or not isinstance(residual, Tensor):
            return False
        x = self._convolved()
        if can_fuse(residual, x) and not (keeps_its_layout and residual.stride() != x.stride()):
            self.residual = residual
        return self.residual is not None

    def _convolved(self) -> Tensor:
        if (conv := self.conv) is not None:
            options = conv.stride, conv.padding, conv.dilation, conv.groups
            # A trained norm shifts its input, so nothing behind it relies on a zero being exact.
            self.x = convolution(self.x, conv.weight, conv.bias, *options, exact_zeros=not self.meets_norm)
            self.conv = None
        return self.x


def settled(value: Any) -> Any:
    return value.run() if isinstance(value, Chain) else value
