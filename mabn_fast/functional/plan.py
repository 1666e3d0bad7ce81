"""The decisions that a layer's forward call makes and its backward calls reuse."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from mabn_fast.functional.arguments import prefers_channels_last
from mabn_fast.functional.modes import forbids_filling, is_transformed
from mabn_fast.kernels.activations import GATED, Activation
from mabn_fast.kernels.interface import Backend, MaybeTensor, Problem
from mabn_fast.kernels.reference import REFERENCE
from mabn_fast.kernels.selection import backend_for


@dataclass(slots=True)
class Plan:
    backend: Backend
    num_domains: int
    channels_last: bool
    eps: float
    activation: Activation | None
    keeps_mask: bool  # for a piecewise-linear activation's derivative
    is_gated: bool  # its derivatives need x, the bias and the residual instead

    @classmethod
    def of(
        cls,
        x: Tensor,
        num_domains: int,
        activation: Activation | None,
        eps: float,
        device: torch.device | None = None,
    ) -> Self:
        is_gated = activation is not None and activation.kind in GATED
        tail = activation, activation is not None and not is_gated, is_gated
        return cls(backend_now(device or x.device), num_domains, prefers_channels_last(x), eps, *tail)

    def problem(self, domain: MaybeTensor) -> Problem:
        return Problem(domain, self.num_domains, self.channels_last)

    def in_plain_ops(self, mask: MaybeTensor, like: Tensor) -> tuple[Self, MaybeTensor]:
        """This plan and its mask for the reference back end, which torch can differentiate."""
        return replace(self, backend=REFERENCE), self.backend.unpack_mask(self.problem(None), mask, like)


def backend_now(device: torch.device) -> Backend:
    return REFERENCE if forbids_filling() else backend_for(device)


def eager_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python, which only serves transforms. For calls outside any."""
    return super(torch.autograd.Function, function).apply


def quick_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the signature binding that `setup_context` costs outside `torch.func`."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = function.forward(*inputs)
        function.setup_context(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    quick = eager_apply(type(function.__name__, (torch.autograd.Function,), methods))
    return lambda *inputs: function.apply(*inputs) if is_transformed() else quick(*inputs)


def records_gradient(*tensors: MaybeTensor) -> bool:
    """Whether a call must go through autograd, which costs more than a small layer's kernel."""
    for t in tensors if torch.is_grad_enabled() else ():
        if t is not None and t.requires_grad:
            return True
    return is_transformed()


def snapshots(*tensors: MaybeTensor) -> list[Any]:
    """Of tensors that our backward pass reads and the stock layers' doesn't, so a program may change them.

    A gated activation's works out its input again, where torch's keeps it.
    """
    return [t if t is None else t.clone() for t in tensors]
