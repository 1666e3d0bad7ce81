"""activation(norm(convolution(x)) + residual), gathered layer by layer and then run as one."""

from typing import Any

import torch
from torch import Tensor

from mabn_fast.functional import convolution
from mabn_fast.functional.arguments import can_fuse, is_plain
from mabn_fast.functional.convolution_norm import (
    HandedOver,
    MeasuringNorm,
    convolution_measuring_norm,
    convolution_norm,
)
from mabn_fast.kernels.activations import Activation
from mabn_fast.kernels.convolution import Kernels, Use
from mabn_fast.nn.fusable import fused_class


class Chain:
    """Layers that have yet to run on `x`. It stands in for their result until its one reader takes it."""

    def __init__(self, x: Tensor, conv: Any = None, norm: Any = None) -> None:
        self.x, self.conv, self.norm = x, conv, norm
        self.residual: Tensor | None = None
        self.meets_norm = False  # the convolution's result goes straight into a norm, even one not held here
        self._call: tuple[Any, ...] = ()  # the convolution's kernels and tensors, once chosen
        self._frozen: HandedOver | None = None

    def run(self, activation: Activation | None = None) -> Tensor:
        if (norm := self.norm) is None:
            return self._convolved()
        kind = fused_class(norm)
        if frozen := self._finish():
            own = kind.own_activation(norm)
            if not own or (activation is None and self.residual is None):
                kernels, x, weight, bias = self._call
                run: Any = convolution_measuring_norm if type(frozen) is MeasuringNorm else convolution_norm
                y = run(kernels, x, weight, bias, frozen, self.residual, own or activation)
                if y is not None:
                    return y
        return kind.forward(norm, self._convolved(), self.residual, activation)

    def add(self, residual: Any, keeps_its_layout: bool) -> bool:
        """Takes on an addition, if the kernels give what torch would."""
        if self.norm is None or not isinstance(residual, Tensor):
            return False
        if self._finish() and is_plain(residual):
            kernels, x = self._call[:2]
            strides = kernels.y_strides
            fits = (residual.shape, residual.dtype, residual.device) == (kernels.y_shape, x.dtype, x.device)
        else:
            x = self._convolved()
            fits, strides = can_fuse(residual, x), x.stride()
        if fits and not (keeps_its_layout and residual.stride() != strides):
            self.residual = residual
        return self.residual is not None

    def _finish(self) -> HandedOver | None:
        """The norm, if a convolution has yet to run, and on kernels that can apply it."""
        if (conv := self.conv) is not None and not self._call:
            frozen = None if self.norm is None else fused_class(self.norm).as_frozen(self.norm)
            use = Use(self.meets_norm, frozen is not None, torch.is_grad_enabled())
            tensors, options = (self.x, conv.weight, conv.bias), (conv.stride, conv.padding, conv.dilation)
            kernels = convolution.kernels_for(*tensors, *options, conv.groups, use)
            self._call, self._frozen = (kernels, *tensors), frozen if isinstance(kernels, Kernels) else None
        return self._frozen

    def _convolved(self) -> Tensor:
        if self.conv is not None:
            self._finish()
            self.x, self.conv, self._call, self._frozen = convolution.run(*self._call), None, (), None
        return self.x


def settled(value: Any) -> Any:
    return value.run() if isinstance(value, Chain) else value
