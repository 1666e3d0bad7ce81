"""The decisions that a layer's forward call makes and its backward calls reuse."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mabn_fast.functional.arguments import prefers_channels_last
from mabn_fast.kernels.interface import Backend, MaybeTensor, Problem
from mabn_fast.kernels.selection import backend_for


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


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work. Calling a kernel directly would bypass them."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def records_gradient(*tensors: MaybeTensor) -> bool:
    """Whether a call must go through autograd, which costs more than a small layer's kernel."""
    return is_transformed() or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    )
