"""The host side of csrc/cpu/packed.cpp. Symbols are as in interface.py, f is ReLU, and channels are last."""

from typing import NamedTuple

import torch
from torch import Tensor

from mabn_fast.kernels.compiled import all_dense, dense_rows, new_activation, new_sums
from mabn_fast.kernels.interface import MaybeTensor, Normaliser, Problem

WORD_BYTES = 8  # a mask must be whole words
_LAYER = "Tensor mask, Tensor mean, Tensor var, Tensor weight, float eps, Tensor? domain, int num_domains"
_SCHEMAS = {
    "packed_size": "(Tensor mask) -> int",
    "packed_backward": f"(Tensor(a!) centred, Tensor(b!) g, {_LAYER}, Tensor dy, Tensor? x, Tensor? p, "
    "Tensor(c!)? dx, Tensor(d!)? dresidual, Tensor(e!) dweight, Tensor(f!) dbias) -> ()",
    "packed_double_backward": f"(Tensor centred, Tensor g, {_LAYER}, Tensor? u, Tensor? v, Tensor? p, "
    "Tensor? q, Tensor(a!) d_dy, Tensor(b!) d_weight) -> ()",
}


class Packed(NamedTuple):
    """x - mean and g, where the mask is on."""

    centred: Tensor
    g: Tensor
    mask: Tensor


class Packing:
    def __init__(self, variant: str) -> None:
        for name, schema in _SCHEMAS.items():
            torch.library.define(f"mabn_fast_{variant}::{name}", schema)
        self._operators = getattr(torch.ops, f"mabn_fast_{variant}")

    def room_for(self, x: Tensor, mask: Tensor) -> Packed:
        size = self._operators.packed_size.default(mask)
        return Packed(x.new_empty(size), x.new_empty(size), mask)  # apart, they fit the holes that x leaves

    def backward(
        self,
        problem: Problem,
        norm: Normaliser,
        packed: Packed,
        dy: Tensor,
        want: tuple[bool, bool],
        x: MaybeTensor = None,
        p: MaybeTensor = None,
    ) -> tuple[MaybeTensor, ...]:
        """dx and dresidual if wanted, and the sums. Given x, it fills `packed`. Given p, it reads that, and
        dx includes the d_x which `double_backward` leaves out."""
        dy, x = all_dense(problem, dy, x)
        results = (
            new_activation(dy) if want[0] else None,
            new_activation(dy, is_second=True) if want[1] else None,
            new_sums(problem, dy),
            new_sums(problem, dy),
        )
        inputs = *packed, *_layer(problem, norm), dy, x, *dense_rows(p)
        self._operators.packed_backward.default(*inputs, *results)
        return results

    def double_backward(
        self,
        problem: Problem,
        norm: Normaliser,
        packed: Packed,
        shape: torch.Size,
        cotangents: tuple[MaybeTensor, ...],
    ) -> tuple[Tensor, Tensor]:
        """d_dy, which has this shape, and d_weight."""
        u, v = all_dense(problem, *cotangents[:2])
        if u is None:
            d_dy = torch.empty(shape, dtype=packed.g.dtype, device="cpu", memory_format=torch.channels_last)
        else:
            d_dy = new_activation(u)
        results = d_dy, new_sums(problem, d_dy)
        inputs = *packed, *_layer(problem, norm), u, v, *dense_rows(*cotangents[2:])
        self._operators.packed_double_backward.default(*inputs, *results)
        return results


def _layer(problem: Problem, norm: Normaliser) -> tuple[object, ...]:
    return *dense_rows(norm.mean, norm.var, norm.weight), norm.eps, problem.domain, problem.num_domains
