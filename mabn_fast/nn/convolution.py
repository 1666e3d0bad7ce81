"""Convolutions that, while their weights are frozen, are treated as the linear maps they are.

A stock convolution keeps its input for the backward pass, and its double backward computes a weight
gradient, even when the weight is frozen. These do neither. `nn.Linear` needs no such help.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from mabn_fast.functional.convolution import fast_convolution
from mabn_fast.functional.plan import is_eager

_STOCK: dict[int, Any] = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}


@dataclass(slots=True)
class _Geometry:
    options: tuple[Any, ...]  # stride, padding, dilation, groups
    input_shape: torch.Size
    input_strides: tuple[int, ...]


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return _STOCK[weight.dim() - 2](x, weight, bias, *options)


def _transposed(dy: Tensor, weight: Tensor, geometry: _Geometry) -> Tensor:
    stand_in = dy.new_empty_strided(geometry.input_shape, geometry.input_strides)  # its values aren't read
    stride, padding, dilation, groups = geometry.options
    options = stride, padding, dilation, False, [0] * (weight.dim() - 2), groups
    return torch.ops.aten.convolution_backward.default(
        dy, stand_in, weight, None, *options, [True, False, False]
    )[0]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry) -> Tensor:
        ctx.geometry = geometry
        ctx.save_for_backward(weight)
        return _convolved(x, weight, bias, *geometry.options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        run = _Transpose.apply if torch.is_grad_enabled() and is_eager() else _transposed
        return run(dy, ctx.saved_tensors[0], ctx.geometry), None, None, None


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, weight: Tensor, geometry: _Geometry) -> Tensor:
        ctx.geometry = geometry
        ctx.save_for_backward(weight)
        return _transposed(dy, weight, geometry)

    @staticmethod
    def backward(ctx: Any, u: Tensor) -> tuple[Tensor | None, ...]:
        (weight,), geometry = ctx.saved_tensors, ctx.geometry
        if is_eager():
            return _Convolve.apply(u, weight, None, geometry), None, None
        return _STOCK[weight.dim() - 2](u, weight, None, *geometry.options), None, None


class FreezableConv(_ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (
            not is_eager()
            or isinstance(self.padding, str)
            or self.padding_mode != "zeros"
            or input.dim() != weight.dim()
        ):
            return super()._conv_forward(input, weight, bias)

        if input.is_cpu and (weight.dim(), self.dilation, self.groups) == (4, (1, 1), 1):
            y = fast_convolution(input, weight, bias, self.stride, self.padding)
            if y is not None:
                return y
        options = self.stride, self.padding, self.dilation, self.groups
        frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
        if not (frozen and input.requires_grad and torch.is_grad_enabled()):
            return _convolved(input, weight, bias, *options)
        device = input.device.type
        if input.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
            # Cast here, so that the backward pass has the same weight.
            dtype = torch.get_autocast_dtype(device)
            input, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        return _Convolve.apply(input, weight, bias, _Geometry(options, input.shape, input.stride()))


class FreezableConv1d(FreezableConv, nn.Conv1d):
    pass


class FreezableConv2d(FreezableConv, nn.Conv2d):
    pass


class FreezableConv3d(FreezableConv, nn.Conv3d):
    pass
