"""Fused forms of other libraries' batch norms. Each is mixed into its class, which is never imported."""

import torch
from torch import Tensor, nn

from mabn_fast.functional import frozen_batch_norm
from mabn_fast.functional.arguments import DTYPES, add_and_activate
from mabn_fast.nn.batch_norm import Fusable, FusedBatchNorm2d
from mabn_fast.nn.fusion import is_relu, is_transparent


class FusedNormAct(FusedBatchNorm2d):
    """timm's `BatchNormAct2d`: act(drop(batch_norm(x)))."""

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor, residual: Tensor | None = None, activation: str | None = None) -> Tensor:
        if is_transparent(self.drop) and is_transparent(self.act):
            return super().forward(x, residual, activation)
        y = super().forward(x, None, "relu") if self._fuses_act() else self.act(self.drop(super().forward(x)))
        return add_and_activate(y, residual, activation)

    def _fuses_act(self) -> bool:
        return is_transparent(self.drop) and is_relu(self.act)


class FusedFrozenNorm(Fusable):
    """torchvision's `FrozenBatchNorm2d`, whose gamma and beta are buffers."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor
    bias: Tensor
    eps: float

    def forward(self, x: Tensor, residual: Tensor | None = None, activation: str | None = None) -> Tensor:
        if self._loan is not None:
            return self._loan.fused(x, residual, activation)
        tables = self.running_mean, self.running_var, self.weight, self.bias
        if (
            torch.jit.is_tracing()
            or not (isinstance(x, Tensor) and x.dim() == 4 and x.dtype in DTYPES)
            or any(table.dtype != x.dtype or table.shape != x.shape[1:2] for table in tables)
        ):
            return add_and_activate(super().forward(x), residual, activation)  # it promotes and broadcasts
        return frozen_batch_norm(x, *tables, None, residual, activation, self.eps)


MIXINS: dict[tuple[str, str], type[Fusable]] = {
    ("timm.layers.norm_act", "BatchNormAct2d"): FusedNormAct,
    ("torchvision.ops.misc", "FrozenBatchNorm2d"): FusedFrozenNorm,
}
