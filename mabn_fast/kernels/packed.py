"""The host side of csrc/cpu/packed.cpp. Symbols are as in interface.py, f is ReLU, and channels are last."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mabn_fast.kernels.compiled import all_dense, dense_rows, new_activation, new_sums
from mabn_fast.kernels.convolution import Pending
from mabn_fast.kernels.interface import MaybeTensor, Normaliser, Problem

WORD_BYTES = 8  # a mask must be whole words
_LAYER = "Tensor mask, Tensor mean, Tensor var, Tensor weight, float eps, Tensor? domain, int num_domains"
_PENDING = "Tensor? images=None, Tensor? filters=None, int algorithm=0, int[] geometry=[]"
_SCHEMAS = {
    "packed_size": "(Tensor mask) -> int",
    "packed_backward": f"(Tensor like, Tensor(a!)? centred, Tensor(b!)? g, {_LAYER}, Tensor? dy, Tensor? x, "
    "Tensor? p, Tensor(c!)? dx, Tensor(d!)? dresidual, Tensor(e!) dweight, Tensor(f!) dbias, "
    f"{_PENDING}) -> ()",
    "packed_double_backward": f"(Tensor centred, Tensor g, {_LAYER}, Tensor? u, Tensor? v, Tensor? p, "
    f"Tensor? q, Tensor(a!) d_dy, Tensor(b!) d_weight, {_PENDING}) -> ()",
}


class Packed(NamedTuple):
    """x - mean and g, where the mask is on. Both are None in a layer that packs nothing."""

    centred: MaybeTensor
    g: MaybeTensor
    mask: Tensor


class Layer(NamedTuple):
    problem: Problem
    norm: Normaliser
    like: Tensor  # has the activations' shape and dtype, but no values
    strides: tuple[int, ...]  # theirs

    def operands(self) -> tuple[Any, ...]:
        problem, norm = self[:2]
        return *dense_rows(norm.mean, norm.var, norm.weight), norm.eps, problem.domain, problem.num_domains

    def new_activation(self, is_second: bool = False) -> Tensor:
        return new_activation(self.like, is_second, self.strides)


class Packing:
    """The result of a `pending` convolution counts as added to the first incoming gradient."""

    def __init__(self, variant: str) -> None:
        for name, schema in _SCHEMAS.items():
            torch.library.define(f"mabn_fast_{variant}::{name}", schema)
        self._operators = getattr(torch.ops, f"mabn_fast_{variant}")

    def room_for(self, x: Tensor, mask: Tensor) -> Packed:
        size = self._operators.packed_size.default(mask)
        return Packed(x.new_empty(size), x.new_empty(size), mask)  # apart, they fit the holes that x leaves

    def backward(
        self,
        layer: Layer,
        packed: Packed,
        dy: MaybeTensor,
        pending: Pending | None,
        want: tuple[bool, bool],
        x: MaybeTensor,
        p: MaybeTensor = None,
    ) -> tuple[MaybeTensor, ...]:
        """dx and dresidual if wanted, and the sums. Given x, it fills any room in `packed`. Otherwise it
        reads that, and dx includes the d_x which `double_backward` leaves out."""
        results = (
            layer.new_activation() if want[0] else None,
            layer.new_activation(is_second=True) if want[1] else None,
            new_sums(layer.problem, layer.like),
            new_sums(layer.problem, layer.like),
        )
        inputs = layer.like, *packed, *layer.operands(), *all_dense(layer.problem, dy, x), *dense_rows(p)
        self._operators.packed_backward.default(*inputs, *results, *(pending.operands() if pending else ()))
        return results

    def double_backward(
        self, layer: Layer, packed: Packed, cotangents: tuple[MaybeTensor, ...], pending: Pending | None
    ) -> tuple[Tensor, Tensor]:
        """d_dy and d_weight."""
        results = layer.new_activation(), new_sums(layer.problem, layer.like)
        inputs = *all_dense(layer.problem, *cotangents[:2]), *dense_rows(*cotangents[2:])
        self._operators.packed_double_backward.default(
            *packed, *layer.operands(), *inputs, *results, *(pending.operands() if pending else ())
        )
        return results
