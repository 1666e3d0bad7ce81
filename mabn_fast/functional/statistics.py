"""Each domain's batch statistics alone, for methods that mix or compare them before normalising."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mabn_fast.functional import plan
from mabn_fast.functional.arguments import prefers_channels_last
from mabn_fast.kernels.interface import Derivative, Normaliser, Problem


@dataclass(slots=True)
class ImageMoments:
    """Each image's mean and biased variance, which a convolution's kernel gathers as it writes."""

    mean: Tensor  # [images, C]
    var: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.mean.shape

    def __len__(self) -> int:
        return len(self.mean)


Measurable = Tensor | ImageMoments  # a batch [images, C, ...], or all that will be asked of it


def domain_statistics(x: Tensor, domain: Tensor, num_domains: int) -> tuple[Tensor, Tensor]:
    """The mean and biased variance as [D, C], once differentiable. `domain` is a contiguous int64 [N]."""
    return _Statistics.apply(x, Problem(domain, num_domains, prefers_channels_last(x)))


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
        mean, var, share = plan.backend_for(x.device).statistics(problem, x)
        ctx.problem = problem
        ctx.save_for_backward(x, mean, share)
        return mean, var

    @staticmethod
    def backward(ctx: Any, dmean: Tensor, dvar: Tensor) -> tuple[Tensor | None, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError("domain_statistics has no second derivative")
        x, mean, share = ctx.saved_tensors
        return through_statistics(ctx.problem, x, mean, 2 * dvar * share, dmean * share), None


def through_statistics(problem: Problem, x: Tensor, mean: Tensor, p: Tensor, q: Tensor) -> Tensor | None:
    """p * (x - mean) + q, which the backward kernel gives with unit variance and no weight."""
    norm = Normaliser(mean, mean.new_ones(x.shape[1]), mean.new_zeros(x.shape[1]), 0.0)
    return plan.backend_for(x.device).backward(problem, norm, x, x, Derivative(), (True, False, False), p, q)[
        0
    ]
