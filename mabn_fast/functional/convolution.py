"""Autograd for convolutions, on any back end.

<dy, convolve(x, weight)> is linear in each of its three tensors, and each kernel is its gradient in one of
them. So the derivatives of each kernel are the other two, to any order. Unlike torch's, these keep no input
for a frozen weight, and compute no gradient for it at the second order.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mabn_fast.functional import handover, plan
from mabn_fast.functional.arguments import is_channels_last, is_plain
from mabn_fast.functional.modes import is_eager
from mabn_fast.kernels.convolution import Kernels, Pending, Stock
from mabn_fast.kernels.interface import Backend, MaybeTensor

X, WEIGHT, DY = range(3)


class Foreign(NamedTuple):
    """A call that goes to torch as it is, such as one on a tensor subclass."""

    axes: int
    options: tuple[Any, ...]


def kernels_for(x: Tensor, weight: Tensor, bias: MaybeTensor, *options: Any) -> Kernels | Stock | Foreign:
    """For an eager `conv1d` to `conv3d`. `options` are stride, padding, dilation, groups and a `Use`."""
    if not (is_plain(x) and is_plain(weight) and (bias is None or is_plain(bias))):
        return _foreign(weight.shape, *options)  # the weight may be a stand-in, as for per-sample gradients
    device, dtype = x.device, x.dtype
    is_ours = (weight.dtype, weight.device) == (dtype, device) and not (x.is_meta or _is_cast(x))
    if is_ours and bias is not None:
        is_ours = (bias.dtype, bias.device, bias.shape) == (dtype, device, weight.shape[:1])
    backend: Any = plan.backend_now(device) if is_ours else None
    try:
        return _chosen(backend, dtype, x.shape, x.stride(), weight.shape, weight.stride(), *options)
    except TypeError:  # an option is a list
        return _chosen.__wrapped__(
            backend, dtype, x.shape, x.stride(), weight.shape, weight.stride(), *options
        )


@lru_cache(maxsize=4096)
def _chosen(backend: Backend | None, dtype: torch.dtype, *call: Any) -> Kernels | Stock | Foreign:
    """Cached, as a small layer is bound by Python."""
    x_shape, x_strides, weight_shape, weight_strides, *options = call
    foreign = _foreign(weight_shape, *options)
    if len(x_shape) != len(weight_shape):
        return foreign
    stock = Stock(x_shape, x_strides, weight_shape, weight_strides, *foreign.options)
    channels_last = is_channels_last(x_shape, x_strides) or is_channels_last(weight_shape, weight_strides)
    return backend.convolution(stock, dtype, channels_last, options[-1]) if backend else stock


def _foreign(weight_shape: Sequence[int], *options: Any) -> Foreign:
    axes = len(weight_shape) - 2
    return Foreign(axes, (*(each_axis(option, axes) for option in options[:3]), options[3]))


def run(kernels: Kernels | Stock | Foreign, x: Tensor, weight: Tensor, bias: MaybeTensor) -> Tensor:
    if isinstance(kernels, Foreign):
        return getattr(torch, f"conv{kernels.axes}d")(x, weight, bias, *kernels.options)
    if isinstance(kernels, Stock):
        if weight.requires_grad or not plan.records_gradient(x):
            return kernels.convolve(x, weight, bias)  # our autograd would save nothing
        if _is_cast(x):  # here, so that the backward pass has the same weight
            dtype = torch.get_autocast_dtype(x.device.type)
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return recorded(kernels, x, weight, bias)


def recorded(
    kernels: Kernels | Stock, x: Tensor, weight: Tensor, bias: MaybeTensor, *known: Tensor
) -> Tensor:
    """The result, which may be `known` already, with its place in autograd's graph."""
    if plan.records_gradient(x, weight, bias):
        return _apply(DY, x, weight, None, bias, kernels, known)
    return known[0] if known else kernels.convolve(x, weight, bias)


def _is_cast(x: Tensor) -> bool:
    device_type = "cpu" if x.is_cpu else x.device.type
    return device_type != "meta" and torch.is_autocast_enabled(device_type) and x.dtype != torch.float64


def each_axis(option: Any, axes: int) -> tuple[int, ...]:
    values = tuple(option) if isinstance(option, (tuple, list)) else (option,)
    return values * axes if len(values) == 1 else values


def _gradient_in(missing: int, *inputs: Any) -> Tensor:
    """`inputs` are x, weight and dy, with None for the missing one, then a bias or None, and the kernels."""
    if not is_eager():  # a backward pass alone may be transformed or compiled
        return _compute(missing, *inputs[:4], inputs[4].stock)
    return _apply(missing, *inputs, ()) if plan.records_gradient(*inputs[:4]) else _compute(missing, *inputs)


def _compute(missing: int, *inputs: Any) -> Tensor:
    x, weight, dy, bias, kernels = inputs
    if missing == WEIGHT:
        return kernels.correlate(x, dy)
    return kernels.convolve(x, weight, bias) if missing == DY else kernels.transpose(dy, weight)


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, missing: int, *inputs: Any) -> Tensor:
        ctx.missing, ctx.kernels = missing, inputs[4]
        # A tensor serves only the other's gradient, so a frozen weight keeps no input alive.
        needs = ctx.needs_input_grad[1:4]
        ctx.save_for_backward(*(inputs[i] if sum(needs) > need else None for i, need in enumerate(needs)))
        is_frozen = missing != WEIGHT and not needs[WEIGHT]
        may_hand_over = is_frozen and isinstance(ctx.kernels, Kernels) and ctx.kernels.hands_over
        ctx.input_inbox = handover.inbox_of(inputs[DY - missing], missing == DY) if may_hand_over else None
        result = inputs[5][0] if inputs[5] else _compute(missing, *inputs[:5])
        return result.clone() if result._is_view() else result  # autograd forbids changing a view in place

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[MaybeTensor, ...]:
        tensors, inbox = list(ctx.saved_tensors), ctx.input_inbox
        tensors[ctx.missing] = cotangent
        is_handed_over = inbox and inbox.accepts(Pending(ctx.kernels, cotangent, tensors[WEIGHT]))
        gradient_in = _gradient_in if torch.is_grad_enabled() or not is_eager() else _compute
        gradients = [
            gradient_in(i, *tensors[:i], None, *tensors[i + 1 :], None, ctx.kernels)
            if need and not is_handed_over
            else None
            for i, need in enumerate(ctx.needs_input_grad[1:4])
        ]
        dbias = cotangent.sum([0, *range(2, cotangent.dim())]) if ctx.needs_input_grad[4] else None
        return None, *gradients, dbias, None, None


_apply = plan.eager_apply(_Gradient)
