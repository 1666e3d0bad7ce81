"""The decisions that a layer's forward call makes and its backward calls reuse."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from mabn_fast.functional.arguments import prefers_channels_last
from mabn_fast.kernels.interface import Backend, MaybeTensor, Problem
from mabn_fast.kernels.reference import REFERENCE
from mabn_fast.kernels.selection import backend_for

_OLD_VMAP: Any = torch._C._parse_dispatch_key("VmapMode")  # behind `is_grads_batched` and `vectorize=True`


@dataclass(slots=True)
class Plan:
    backend: Backend
    num_domains: int
    channels_last: bool
    relu: bool
    eps: float

    @classmethod
    def of(cls, x: Tensor, num_domains: int, activation: str | None, eps: float) -> Self:
        return cls(backend_for(x.device), num_domains, prefers_channels_last(x), activation == "relu", eps)

    def problem(self, domain: MaybeTensor) -> Problem:
        return Problem(domain, self.num_domains, self.channels_last)

    def in_plain_ops(self, mask: MaybeTensor, like: Tensor) -> tuple[Self, MaybeTensor]:
        """This plan and its ReLU mask for the reference back end, which torch can differentiate."""
        return replace(self, backend=REFERENCE), self.backend.unpack_mask(self.problem(None), mask, like)


def is_transformed() -> bool:
    """Whether any transform is at work. Calling a kernel directly would bypass it."""
    return torch._C._are_functorch_transforms_active() or _is_transformed_by_autograd()


def _is_transformed_by_autograd() -> bool:
    return forward_ad._current_level >= 0 or torch._C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)


def is_eager() -> bool:
    """Whether operators simply run: no compiler, tracer, transform or fake mode needs to understand them."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or is_transformed()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def needs_plain_ops() -> bool:
    """Whether a transform is at work that can't see into the kernels: any but `torch.func.grad`'s kind."""
    if _is_transformed_by_autograd() or torch.jit.is_tracing():
        return True
    return torch._C._are_functorch_transforms_active() and any(
        level.key() != _functorch.TransformType.Grad for level in _functorch.get_interpreter_stack()
    )


def quick_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the signature binding that `setup_context` costs outside `torch.func`."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = function.forward(*inputs)
        function.setup_context(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    quick: Any = type(function.__name__, (torch.autograd.Function,), methods)
    return lambda *inputs: (function if is_transformed() else quick).apply(*inputs)


def records_gradient(*tensors: MaybeTensor) -> bool:
    """Whether a call must go through autograd, which costs more than a small layer's kernel."""
    return is_transformed() or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    )
