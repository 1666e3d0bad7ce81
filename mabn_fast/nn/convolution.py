"""Convolutions that, while their weights are frozen, are treated as the linear maps they are.

A stock convolution keeps its input for the backward pass, and its double backward computes a weight
gradient, even when the weight is frozen. These do neither. `nn.Linear` needs no such help.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from mabn_fast.functional.plan import is_transformed


@dataclass(slots=True)
class _Geometry:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    input_shape: torch.Size
    input_strides: tuple[int, ...]

    def options(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups


def _transposed(dy: Tensor, weight: Tensor, geometry: _Geometry) -> Tensor:
    stand_in = dy.new_empty_strided(geometry.input_shape, geometry.input_strides)  # its values aren't read
    backward = torch.ops.aten.convolution_backward.default
    return backward(dy, stand_in, weight, None, *geometry.options(), [True, False, False])[0]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry) -> Tensor:
        ctx.geometry = geometry
        ctx.save_for_backward(weight)
        return torch.convolution(x, weight, bias, *geometry.options())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        run = _Transpose.apply if torch.is_grad_enabled() else _transposed
        return run(dy, ctx.saved_tensors[0], ctx.geometry), None, None, None


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, weight: Tensor, geometry: _Geometry) -> Tensor:
        ctx.geometry = geometry
        ctx.save_for_backward(weight)
        return _transposed(dy, weight, geometry)

    @staticmethod
    def backward(ctx: Any, u: Tensor) -> tuple[Tensor | None, ...]:
        return _Convolve.apply(u, *ctx.saved_tensors, None, ctx.geometry), None, None


class FreezableConv(_ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
        if (
            not (frozen and input.requires_grad and torch.is_grad_enabled())
            or torch.compiler.is_compiling()
            or is_transformed()
            or isinstance(self.padding, str)
            or self.padding_mode != "zeros"
            or input.dim() != weight.dim()
        ):
            return super()._conv_forward(input, weight, bias)

        device = input.device.type
        if input.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(
                device
            )  # cast here, so that the backward pass has the same weight
            input, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        geometry = _Geometry(
            self.stride, self.padding, self.dilation, self.groups, input.shape, input.stride()
        )
        return _Convolve.apply(input, weight, bias, geometry)


class FreezableConv1d(FreezableConv, nn.Conv1d):
    pass


class FreezableConv2d(FreezableConv, nn.Conv2d):
    pass


class FreezableConv3d(FreezableConv, nn.Conv3d):
    pass
