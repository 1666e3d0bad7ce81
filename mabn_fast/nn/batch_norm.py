"""torch's batch norm layers on the fused kernels, with an optional residual and ReLU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mabn_fast.functional import domain_batch_norm, frozen_batch_norm

# Stands in for a layer's own arithmetic: (x, residual, activation) -> y.
Override = Callable[[Tensor, Tensor | None, str | None], Tensor]


class Fusable(nn.Module):
    """A layer whose `forward` is `(x, residual=None, activation=None)`."""

    _takes_residual = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A user's subclass with a forward of its own is called as its author expects.
        cls._takes_residual = cls.forward.__module__.startswith("mabn_fast.nn.")


class FusedBatchNorm(Fusable, _BatchNorm):
    """What the fused layers share. `forward(x)` is torch's; the other two arguments are extra."""

    _override: Override | None = None

    def forward(self, input: Tensor, residual: Tensor | None = None, activation: str | None = None) -> Tensor:
        self._check_input_dim(input)
        if self._override is not None:
            return self._override(input, residual, activation)
        weight, bias = self._affine(input)
        if (frozen := self._frozen_statistics()) is not None:
            return frozen_batch_norm(input, *frozen, weight, bias, None, residual, activation, self.eps)

        count = input.numel() // max(input.shape[1], 1)
        if count == 1:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {input.size()}"
            )
        y, mean, var = domain_batch_norm(input, weight, bias, None, 1, residual, activation, self.eps)
        if self.training and self.track_running_stats:
            self._track(mean[0].detach(), var[0].detach(), count)
        return y

    def _affine(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = self.weight, self.bias
        return (
            x.new_ones(x.shape[1]) if weight is None else weight,
            x.new_zeros(x.shape[1]) if bias is None else bias,
        )

    def _frozen_statistics(self) -> tuple[Tensor, Tensor] | None:
        """The stored mean and variance, or None where torch would use the batch's."""
        mean, var = self.running_mean, self.running_var
        return None if self.training or mean is None or var is None else (mean, var)

    def _track(self, mean: Tensor, biased_var: Tensor, count: int) -> None:
        rate: float | Tensor = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                rate = 1 / self.num_batches_tracked.to(mean.dtype)
        if count > 0:
            for running, batch in (
                (self.running_mean, mean),
                (self.running_var, biased_var * (count / (count - 1))),
            ):
                if running is not None:
                    running.copy_(torch.lerp(running.to(batch.dtype), batch, rate))


class FusedBatchNorm1d(FusedBatchNorm, nn.BatchNorm1d):
    """`nn.BatchNorm1d`, whose `forward` also takes `residual` and `activation`."""


class FusedBatchNorm2d(FusedBatchNorm, nn.BatchNorm2d):
    """`nn.BatchNorm2d`, whose `forward` also takes `residual` and `activation`."""


class FusedBatchNorm3d(FusedBatchNorm, nn.BatchNorm3d):
    """`nn.BatchNorm3d`, whose `forward` also takes `residual` and `activation`."""
