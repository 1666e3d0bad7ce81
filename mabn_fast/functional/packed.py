"""A frozen norm and its ReLU on a CPU, in a graph that only this package differentiates.

Its backward kernels take over the neighbouring convolution (handover.py). And on the way to a meta-gradient
it needs about half the memory. Such a graph is differentiated twice: once with `create_graph`, and then
through that result. Knowing that, the first pass trades x for the values of x and g that the mask lets
through. And the double backward returns no d_x = p * s * g. It returns p, as the gradient of a small `link`
between the two functions, and the layer's second backward pass adds the product to its dx.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mabn_fast.functional import handover
from mabn_fast.functional.modes import current_checkpoint, is_plain_eager
from mabn_fast.functional.plan import Plan, eager_apply
from mabn_fast.kernels.convolution import Pending
from mabn_fast.kernels.interface import MaybeTensor, Normaliser
from mabn_fast.kernels.packed import WORD_BYTES, Layer, Packed

_IS_PRIVATE = ContextVar("private_graph", default=False)
_TOO_HIGH = "a graph made for a meta-gradient allows one backward pass with create_graph"


@contextmanager
def private_graph() -> Iterator[None]:
    """Around a forward pass that will have one backward pass with `create_graph` at most, and whose nodes
    nobody will hook or ask for a gradient."""
    token = _IS_PRIVATE.set(True)
    try:
        yield
    finally:
        _IS_PRIVATE.reset(token)


def suits(plan: Plan, mask: MaybeTensor) -> bool:
    """For a layer whose result and mask a convolution's kernel has written."""
    return (
        _IS_PRIVATE.get()
        and is_plain_eager()  # the packed sizes depend on the data, so no recording could be replayed
        and (plan.channels_last and plan.activation is not None and plan.activation.kind in ("relu", "relu6"))
        and (mask is not None and mask.numel() % WORD_BYTES == 0)
        and current_checkpoint() is None  # whose second pass must save the same tensors
    )


def run_checked(*inputs: Any, known: tuple[Tensor, MaybeTensor]) -> Tensor:
    """As that of frozen.py. Nothing else may hold x."""
    handover.invite(y := _apply(*inputs, known)[0], transposes=True)
    return y


@dataclass
class _Kept:
    """Outside autograd's saved tensors, which can't be swapped for smaller ones."""

    x: MaybeTensor
    packed: Packed


@lru_cache(maxsize=1024)
def _valueless(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty((), dtype=dtype, device="cpu").expand(shape)


def _layer(ctx: Any, weight: Tensor, mean: Tensor, var: Tensor, domain: MaybeTensor) -> Layer:
    plan, like, strides = ctx.facts
    return Layer(plan.problem(domain), Normaliser(mean, var, weight, plan.eps), like, strides)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        x, _, weight, _, mean, var, domain, plan, (y, mask) = inputs
        ctx.facts, ctx.packing = (plan, _valueless(x.shape, x.dtype), x.stride()), plan.backend.packing
        ctx.kept, link = _Kept(x.detach(), Packed(None, None, mask)), torch.zeros_like(weight)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(link, weight, mean, var, domain)
        return y, link

    @staticmethod
    def backward(ctx: Any, dy: MaybeTensor, p: MaybeTensor) -> tuple[MaybeTensor, ...]:
        (link, *tables), pending = ctx.saved_tensors, handover.received(ctx)
        kept, want = ctx.kept, ctx.needs_input_grad[:2]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.kept  # as autograd frees what it saved
        if not torch.is_grad_enabled():
            gradients = ctx.packing.backward(_layer(ctx, *tables), kept.packed, dy, pending, want, kept.x, p)
        elif kept.x is None:
            raise NotImplementedError(_TOO_HIGH)
        else:
            gradients = _apply_grad(dy, pending and pending.images, link, *tables, pending, ctx, kept, want)
            handover.invite(gradients[0], transposes=False)
        return *gradients, *(None,) * 5


class _NormGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[MaybeTensor, ...]:
        dy, images, _, *tables, pending, norm, kept, want = inputs
        ctx.facts, ctx.packing, x = norm.facts, norm.packing, kept.x
        kept.x, kept.packed = None, ctx.packing.room_for(x, kept.packed.mask)
        ctx.kernels = pending and pending.kernels
        ctx.input_inbox = pending and handover.inbox_of(images, transposes=False)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tables, *kept.packed, pending and pending.weight)
        return ctx.packing.backward(_layer(ctx, *tables), kept.packed, dy, pending, want, x)

    @staticmethod
    def backward(ctx: Any, *cotangents: MaybeTensor) -> tuple[MaybeTensor, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(_TOO_HIGH)
        *tables, centred, g, mask, filters = ctx.saved_tensors
        d_dy, d_weight = ctx.packing.double_backward(
            _layer(ctx, *tables), Packed(centred, g, mask), cotangents, handover.received(ctx)
        )
        need_dy, need_images = ctx.needs_input_grad[:2]
        if need_images and ctx.input_inbox and ctx.input_inbox.accepts(Pending(ctx.kernels, d_dy, filters)):
            need_images = False
        d_images = ctx.kernels.convolve(d_dy, filters) if need_images else None
        return d_dy if need_dy else None, d_images, cotangents[2], d_weight, *(None,) * 7


_apply, _apply_grad = eager_apply(_Norm), eager_apply(_NormGrad)
