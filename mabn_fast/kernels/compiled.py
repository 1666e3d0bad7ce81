"""The host side that all compiled back ends share: schemas, layouts and allocation.

A compiled back end is five operators that fill the outputs they are given; csrc/common/problem.h
states their conventions. Being operators, they are seen by torch.compile and by graph recorders.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.dlpack import to_dlpack

from mabn_fast.kernels.activations import GATED, Activation, operands
from mabn_fast.kernels.convolution import Kernels, Stock, Use
from mabn_fast.kernels.interface import Derivative, MaybeTensor, Normaliser, Problem, Running, table_dtype
from mabn_fast.kernels.pooling import MaxPool

_PROBLEM = "Tensor? domain, int num_domains, bool channels_last"
_OPTIONS = f"{_PROBLEM}, float eps, int activation, float slope"
_SCHEMAS = {
    "forward": "Tensor x, Tensor? residual, Tensor mean, Tensor var, Tensor weight, Tensor bias, "
    f"{_OPTIONS}, Tensor(a!) y, Tensor(b!)? mask",
    "backward": "Tensor dy, Tensor? x, Tensor? residual, Tensor? mask, Tensor? p, Tensor? q, Tensor? share, "
    f"Tensor mean, Tensor var, Tensor weight, Tensor? bias, {_OPTIONS}, "
    "Tensor(a!)? dx, Tensor(b!)? dresidual, Tensor(c!)? dweight, Tensor(d!)? dbias",
    "double_backward": "Tensor dy, Tensor? x, Tensor? residual, Tensor? mask, Tensor? u, Tensor? v, "
    f"Tensor? p, Tensor? q, Tensor mean, Tensor var, Tensor weight, Tensor? bias, {_OPTIONS}, "
    "Tensor(a!)? d_dy, Tensor(b!)? d_x, Tensor(c!)? d_residual, Tensor(d!)? d_weight, Tensor(e!)? d_bias",
    "statistics": f"Tensor x, {_PROBLEM}, float momentum, Tensor(a!) mean, Tensor(b!) var, "
    "Tensor(c!) share, Tensor(d!)? running_mean, Tensor(e!)? running_var, Tensor(f!)? batches",
    # blend.py says what its tensors are. With `pulls`, it is the backward pass.
    "blend": "Tensor mean, Tensor var, Tensor origin, Tensor variance, Tensor? between, Tensor? distinct, "
    "Tensor? before, Tensor? ends, Tensor? gamma, Tensor? beta, Tensor? centre, Tensor? centre_var, "
    "Tensor? down, Tensor? up, Tensor? coefficients, Tensor? log_threshold, "
    "int seen, float eps, float depth, float pace, float heed, "
    "Tensor(a!) moments, Tensor(b!) summary, Tensor(c!)? new_gamma, Tensor(d!)? new_beta, "
    "int positions=1, Tensor? d_moments=None, Tensor? d_gamma=None, Tensor? d_beta=None, "
    "Tensor(e!)? scratch=None, Tensor(f!)? pulls=None, Tensor(g!)? d_learned=None",
}
_LARGE_BYTES, _PAGE_BYTES = 1 << 20, 4096


def _dense(problem: Problem, t: Tensor) -> Tensor:
    """`t` in the problem's layout, copied only if it is in another."""
    if not problem.channels_last:
        return t.contiguous()
    if t.dim() == 4:
        return t.contiguous(memory_format=torch.channels_last)
    return t.movedim(1, -1).contiguous().movedim(-1, 1)


def all_dense(problem: Problem, *tensors: MaybeTensor) -> list[Any]:
    return [t if t is None else _dense(problem, t) for t in tensors]


def dense_rows(*tables: MaybeTensor) -> list[MaybeTensor]:
    """Tables with dense rows. A slice of a wider table needs no copy."""
    return [t if t is None or t.stride(-1) == 1 else t.contiguous() for t in tables]


def _lines(problem: Problem, like: Tensor) -> tuple[int, int]:
    images, channels, positions = like.shape[0], like.shape[1], math.prod(like.shape[2:])
    return (images * positions, channels) if problem.channels_last else (images * channels, positions)


def new_activation(like: Tensor, is_second: bool = False, strides: tuple[int, ...] | None = None) -> Tensor:
    """A large one on a CPU lies in a slightly larger allocation, for two reasons.

    It is soon freed, between tensors of its size that are kept, and glibc can't fit an aligned block into
    a hole of just that size: a meta-step's peak would be a tenth higher. And a kernel's two outputs stream
    faster to different places in their pages.
    """
    is_traced = type(like) is not Tensor or torch.compiler.is_compiling() or is_in_torch_dispatch_mode()
    if is_traced or not like.is_cpu or like.nbytes < _LARGE_BYTES:  # a tracer can't follow DLPack
        return like.new_empty_strided(like.shape, strides) if strides else torch.empty_like(like)
    page = _PAGE_BYTES // like.element_size()
    roomy = like.new_empty(like.numel() + 2 * page)
    # DLPack wraps the part in a storage of its own size, so that nothing which saves it sees the rest.
    part = torch.from_dlpack(to_dlpack(roomy.narrow(0, page // 2 if is_second else 0, like.numel())))
    view = part.as_strided(like.shape, strides or like.stride())
    return view.detach()  # autograd forbids changing a view in place


def new_sums(problem: Problem, like: Tensor) -> Tensor:
    shape = (like.shape[1],) if problem.domain is None else (problem.num_domains, like.shape[1])
    return like.new_empty(shape, dtype=table_dtype(like.dtype))


class Compiled:
    """Declares the operators `mabn_fast_<variant>::*`. Its creator registers their kernels."""

    layer_operators: tuple[Callable[..., Any], ...] = ()
    max_pool: MaxPool | None = None

    def __init__(self, name: str, variant: str) -> None:
        self.name, self.variant = name, variant
        namespace = f"mabn_fast_{variant}"
        self.library = torch.library.Library(namespace, "FRAGMENT")
        for operator, arguments in _SCHEMAS.items():
            self.library.define(f"{operator}({arguments}) -> ()", tags=[torch.Tag.needs_exact_strides])
            self.library.impl(operator, lambda *_: None, "Meta")
        self.operators = {name: getattr(getattr(torch.ops, namespace), name).default for name in _SCHEMAS}
        self.blend: Callable[..., None] | None = self.operators["blend"]

    def forward(
        self,
        problem: Problem,
        norm: Normaliser,
        x: Tensor,
        bias: Tensor,
        residual: MaybeTensor,
        activation: Activation | None,
        want_mask: bool,
    ) -> tuple[Tensor, MaybeTensor]:
        x = _dense(problem, x)
        # Only a result outside autograd may be resized, which one with spare room couldn't be.
        y, mask = new_activation(x) if want_mask or x.requires_grad else torch.empty_like(x), None
        if want_mask:
            lines, length = _lines(problem, x)
            mask = x.new_empty((lines, (length + 7) // 8), dtype=torch.uint8)
        inputs = x, *all_dense(problem, residual), *dense_rows(norm.mean, norm.var, norm.weight, bias)
        self._launch("forward", inputs, problem, norm.eps, *operands(activation), y, mask)
        return y, mask

    def backward(
        self,
        problem: Problem,
        norm: Normaliser,
        dy: Tensor,
        x: MaybeTensor,
        derivative: Derivative,
        want: tuple[bool, bool, bool],
        p: MaybeTensor = None,
        q: MaybeTensor = None,
        share: MaybeTensor = None,
    ) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:
        dy = _dense(problem, dy)
        results = (
            new_activation(dy) if want[0] else None,
            new_activation(dy, is_second=True) if want[1] else None,
            new_sums(problem, dy) if want[2] else None,
            new_sums(problem, dy) if want[2] else None,
        )
        activation, mask, bias, residual = derivative
        tables = dense_rows(p, q, share, norm.mean, norm.var, norm.weight, bias)
        inputs = dy, *all_dense(problem, x, residual), mask, *tables
        self._launch("backward", inputs, problem, norm.eps, *operands(activation), *results)
        return results

    def double_backward(
        self,
        problem: Problem,
        norm: Normaliser,
        dy: Tensor,
        x: MaybeTensor,
        derivative: Derivative,
        cotangents: tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor],
        want: tuple[bool, bool, bool, bool],
    ) -> tuple[MaybeTensor, ...]:
        dy, (activation, mask, bias, residual) = _dense(problem, dy), derivative
        is_gated = activation is not None and activation.kind in GATED
        results = (
            new_activation(dy) if want[0] else None,
            new_activation(dy, is_second=True) if want[1] else None,
            new_activation(dy) if want[2] and is_gated else None,
            new_sums(problem, dy) if want[3] else None,
            new_sums(problem, dy) if want[3] and is_gated else None,
        )
        x, residual, u, v = all_dense(problem, x, residual, *cotangents[:2])
        inputs = (
            dy,
            x,
            residual,
            mask,
            u,
            v,
            *dense_rows(*cotangents[2:], norm.mean, norm.var, norm.weight, bias),
        )
        self._launch("double_backward", inputs, problem, norm.eps, *operands(activation), *results)
        return results

    def statistics(
        self, problem: Problem, x: Tensor, running: Running | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        results = new_sums(problem, x), new_sums(problem, x), new_sums(problem, x)
        tracked = (running.mean, running.var, running.batches) if running else (None, None, None)
        momentum = running.momentum if running else 0.0
        self._launch("statistics", (_dense(problem, x),), problem, momentum, *results, *tracked)
        return results

    def unpack_mask(self, problem: Problem, mask: MaybeTensor, like: Tensor) -> MaybeTensor:
        if mask is None:
            return None
        bits = mask[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1
        lines = bits.flatten(1)[:, : _lines(problem, like)[1]].bool()
        if problem.channels_last:
            return lines.reshape(like.movedim(1, -1).shape).movedim(-1, 1)
        return lines.reshape(like.shape)

    def convolution(self, stock: Stock, dtype: torch.dtype, channels_last: bool, use: Use) -> Kernels | Stock:
        return stock

    def _launch(
        self, operator: str, inputs: tuple[MaybeTensor, ...], problem: Problem, *rest: object
    ) -> None:
        self.operators[operator](*inputs, problem.domain, problem.num_domains, problem.channels_last, *rest)
