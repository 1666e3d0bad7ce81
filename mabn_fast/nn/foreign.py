"""Fused forms of other libraries' batch norms. Each only adopts, as `fusable.py` describes."""

import torch
from torch import Tensor, nn

from mabn_fast.functional import frozen_batch_norm
from mabn_fast.functional.arguments import DTYPES, ActivationLike, add_and_activate, as_activation
from mabn_fast.functional.convolution_norm import FrozenNorm, HandedOver
from mabn_fast.functional.modes import is_leaving_python
from mabn_fast.functional.plan import snapshots
from mabn_fast.kernels.activations import GATED, Activation
from mabn_fast.nn.batch_norm import FusedBatchNorm2d
from mabn_fast.nn.fusable import Fusable
from mabn_fast.nn.fusion.activations import fusable_kind
from mabn_fast.nn.fusion.layers import is_transparent


class FusedNormAct(FusedBatchNorm2d):
    """timm's `BatchNormAct2d`: act(drop(batch_norm(x)))."""

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor, residual: Tensor | None = None, activation: ActivationLike = None) -> Tensor:
        normalise = FusedBatchNorm2d.forward
        if is_transparent(self.drop) and is_transparent(self.act):
            return normalise(self, x, residual, activation)
        own = FusedNormAct.own_activation(self)
        y = normalise(self, x, None, own) if own else self.act(self.drop(normalise(self, x)))
        return add_and_activate(y, residual, activation)

    def as_frozen(self) -> HandedOver | None:
        is_plain = is_transparent(self.drop) and (is_transparent(self.act) or fusable_kind(self.act))
        return FusedBatchNorm2d.as_frozen(self) if is_plain else None

    def own_activation(self) -> Activation | None:
        return fusable_kind(self.act) if is_transparent(self.drop) else None


class FusedFrozenNorm(Fusable):
    """torchvision's `FrozenBatchNorm2d`, whose gamma and beta are buffers.

    Its backward pass reads neither those nor its input, so a program may change any of them beforehand.
    """

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor
    bias: Tensor
    eps: float

    def forward(self, x: Tensor, residual: Tensor | None = None, activation: ActivationLike = None) -> Tensor:
        if self._loan is not None:
            return self._loan.fused(x, residual, activation)
        tables, activation = _tables(self), as_activation(activation)
        if (
            is_leaving_python()
            or not (isinstance(x, Tensor) and x.dim() == 4 and x.dtype in DTYPES)
            or any(table.dtype != x.dtype or table.shape != x.shape[1:2] for table in tables)
        ):
            return add_and_activate(type(self).forward(self, x), residual, activation)  # the stock class's
        if activation and activation.kind in GATED and torch.is_grad_enabled():  # its kernel would keep x
            return activation(frozen_batch_norm(x, *tables, None, residual, None, self.eps))
        return frozen_batch_norm(x, *tables, None, residual, activation, self.eps)

    def as_frozen(self) -> HandedOver | None:
        if self._loan is not None:
            return self._loan.as_frozen()
        return FrozenNorm(*_tables(self), None, self.eps)


def _tables(norm: FusedFrozenNorm) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    mean, var, weight = norm.running_mean, norm.running_var, norm.weight
    if torch.is_grad_enabled():
        mean, var, weight = snapshots(mean, var, weight)
    return mean, var, weight, norm.bias
