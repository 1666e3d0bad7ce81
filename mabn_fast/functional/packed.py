"""A frozen norm and its ReLU on the way to a meta-gradient, on a CPU, in about half the memory.

Such a graph is differentiated twice: once with `create_graph`, and then through that result. Knowing that,
the first pass trades x for the values of x and g that the mask lets through. And the double backward
returns no d_x = p * s * g. It returns p, as the gradient of a small `link` between the two functions, and the
layer's second backward pass adds the product to its dx.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mabn_fast.functional.modes import current_checkpoint, is_plain_eager
from mabn_fast.functional.plan import Plan, eager_apply
from mabn_fast.kernels.interface import Derivative, MaybeTensor, Normaliser
from mabn_fast.kernels.packed import WORD_BYTES, Packed

_IS_WANTED = ContextVar("for_meta_gradient", default=False)
_TOO_HIGH = "a graph made for a meta-gradient allows one backward pass with create_graph"


@contextmanager
def for_meta_gradient(is_wanted: bool = True) -> Iterator[None]:
    """Around a forward pass that will have one backward pass with `create_graph`, at most."""
    token = _IS_WANTED.set(is_wanted)
    try:
        yield
    finally:
        _IS_WANTED.reset(token)


def suits(plan: Plan, mask: MaybeTensor) -> bool:
    """For a layer whose result and mask a convolution's kernel has written."""
    return (
        _IS_WANTED.get()
        and is_plain_eager()  # the packed sizes depend on the data, so no recording could be replayed
        and (plan.channels_last and plan.activation is not None and plan.activation.kind in ("relu", "relu6"))
        and (mask is not None and mask.numel() % WORD_BYTES == 0)
        and current_checkpoint() is None  # whose second pass must save the same tensors
    )


def run_checked(*inputs: Any, known: tuple[Tensor, MaybeTensor]) -> Tensor:
    """As that of frozen.py. Nothing else may hold x."""
    return _apply(*inputs, known)[0]


@dataclass
class _Kept:
    """Outside autograd's saved tensors, which can't be swapped for smaller ones."""

    plan: Any
    mask: Tensor
    x: MaybeTensor
    packed: Packed | None = None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        x, _, weight, _, mean, var, domain, plan, (y, mask) = inputs
        ctx.kept, link = _Kept(plan, mask, x.detach()), torch.zeros_like(weight)
        ctx.save_for_backward(weight, link, mean, var, domain)
        return y, link

    @staticmethod
    def backward(ctx: Any, dy: Tensor, p: Tensor) -> tuple[MaybeTensor, ...]:
        weight, _, mean, var, domain = saved = ctx.saved_tensors
        kept, want = ctx.kept, ctx.needs_input_grad[:2]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.kept  # as autograd frees what it saved
        backend, problem = kept.plan.backend, kept.plan.problem(domain)
        norm = Normaliser(mean, var, weight, kept.plan.eps)
        if torch.is_grad_enabled():
            if kept.packed:
                raise NotImplementedError(_TOO_HIGH)
            gradients = _apply_grad(dy, *saved, kept, want)
        elif kept.packed:
            gradients = backend.packing.backward(problem, norm, kept.packed, dy, want, p=p)
        else:
            derivative = Derivative(kept.plan.activation, kept.mask)
            gradients = backend.backward(problem, norm, dy, kept.x, derivative, (*want, True))
        return *gradients, *(None,) * 5


class _NormGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[MaybeTensor, ...]:
        dy, weight, _, mean, var, domain, kept, want = inputs
        plan, x = kept.plan, kept.x
        kept.x, kept.packed = None, plan.backend.packing.room_for(x, kept.mask)
        ctx.plan, ctx.shape = plan, dy.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight, mean, var, domain, *kept.packed)
        norm = Normaliser(mean, var, weight, plan.eps)
        return plan.backend.packing.backward(plan.problem(domain), norm, kept.packed, dy, want, x=x)

    @staticmethod
    def backward(ctx: Any, *cotangents: MaybeTensor) -> tuple[MaybeTensor, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(_TOO_HIGH)
        plan, (weight, mean, var, domain, *packed) = ctx.plan, ctx.saved_tensors
        problem, norm = plan.problem(domain), Normaliser(mean, var, weight, plan.eps)
        gradients = plan.backend.packing.double_backward(
            problem, norm, Packed(*packed), ctx.shape, cotangents
        )
        return *gradients, cotangents[2], *(None,) * 5


_apply, _apply_grad = eager_apply(_Norm), eager_apply(_NormGrad)
