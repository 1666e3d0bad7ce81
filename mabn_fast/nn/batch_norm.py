"""torch's batch norm layers on the fused kernels, with an optional residual and activation."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mabn_fast.functional import domain, domain_batch_norm, frozen, frozen_batch_norm
from mabn_fast.functional.arguments import (
    DTYPES,
    ActivationLike,
    add_and_activate,
    as_activation,
    can_fuse,
    is_channels_last,
)
from mabn_fast.functional.convolution_norm import FrozenNorm, HandedOver
from mabn_fast.functional.layer import usual_batch_norm
from mabn_fast.functional.modes import current_checkpoint, is_eager, is_leaving_python, is_transformed
from mabn_fast.functional.plan import Plan
from mabn_fast.kernels.interface import Running, table_dtype
from mabn_fast.nn.fusable import Fusable


class FusedBatchNorm(Fusable, _BatchNorm):
    """What the fused layers share. `forward(x)` is torch's; the other two arguments are extra."""

    def forward(
        self, input: Tensor, residual: Tensor | None = None, activation: ActivationLike = None
    ) -> Tensor:
        self._check_input_dim(input)
        if self._loan is not None:
            return self._loan.fused(_in_output_layout(input), residual, activation)
        weight, bias, mean, var = self.weight, self.bias, self.running_mean, self.running_var
        batches = self.num_batches_tracked if self.training else None
        if not self.training or _tracks_as_usual(self, batches):
            tables, momentum = (weight, bias, mean, var, batches), self.momentum or 0.0
            y = usual_batch_norm(input, residual, tables, momentum, self.eps, as_activation(activation))
            if y is not None:
                return y
        if not _is_ordinary(self, input, weight, bias, mean, var):
            return add_and_activate(_BatchNorm.forward(self, input), residual, activation)

        x = _in_output_layout(input)
        if weight is None or bias is None:
            (weight, bias), plan = _affine(self, x), None
        else:  # at batch 1, checking the arguments twice would cost as much as the kernel
            plan = _direct_plan(x, residual, weight, activation, self.eps)
        if not self.training and mean is not None and var is not None:
            if plan is None or mean.requires_grad or var.requires_grad:
                return frozen_batch_norm(x, mean, var, weight, bias, None, residual, activation, self.eps)
            return frozen.run_checked(x, residual, weight, bias, mean, var, None, plan)

        if plan is not None and (running := _running_for_kernel(self, mean, var, weight)):
            return domain.run_checked(x, residual, weight, bias, None, plan, running=running)[0]
        tracks = self.training and self.track_running_stats
        if tracks and is_eager() and current_checkpoint() is not None:
            # A recomputation may stop once the kernel has run. torch's layer has tracked the batch by then.
            return add_and_activate(_BatchNorm.forward(self, input), residual, activation)
        y, means, variances = domain_batch_norm(x, weight, bias, None, 1, residual, activation, self.eps)
        if tracks:
            _track(self, (mean, var), (means[0], variances[0]), x.numel() // x.shape[1])
        return y

    def as_frozen(self) -> HandedOver | None:
        if not isinstance(self, nn.BatchNorm2d):  # any other refuses images
            return None
        if self._loan is not None:
            return self._loan.as_frozen()
        if self.training:
            return None
        return FrozenNorm(self.running_mean, self.running_var, self.weight, self.bias, None, self.eps)  # type: ignore[arg-type]


def _tracks_as_usual(layer: _BatchNorm, batches: Tensor | None) -> bool:
    return type(batches) is Tensor and layer.track_running_stats and type(layer.momentum) is float


def _is_ordinary(layer: _BatchNorm, x: Tensor, *tensors: Tensor | None) -> bool:
    """False for the calls that torch refuses or treats specially. Those go to torch, and so match it."""
    if is_leaving_python() or x.layout != torch.strided or x.dtype not in DTYPES:
        return False
    mean, var = tensors[2:]
    fewest = 2 if layer.training or mean is None else 1
    channels, device = x.shape[1], x.device
    if not (layer.eps > 0 and channels > 0 and x.numel() >= fewest * channels):
        return False
    dtypes = set()
    for tensor in tensors:
        if tensor is not None:
            if tensor.shape != (channels,) or tensor.device != device:
                return False
            dtypes.add(tensor.dtype)
    dtype = dtypes.pop() if dtypes else x.dtype
    return not dtypes and dtype in (x.dtype, table_dtype(x.dtype)) and (mean is None) == (var is None)


def _affine(layer: _BatchNorm, x: Tensor) -> tuple[Tensor, Tensor]:
    weight, bias = layer.weight, layer.bias
    return (
        x.new_ones(x.shape[1]) if weight is None else weight,
        x.new_zeros(x.shape[1]) if bias is None else bias,
    )


def _running_for_kernel(
    layer: _BatchNorm, mean: Tensor | None, var: Tensor | None, weight: Tensor
) -> Running | None:
    """The usual running statistics, which the kernel updates in passing. `_track` takes any others."""
    batches, momentum = layer.num_batches_tracked, layer.momentum
    if mean is None or var is None or batches is None or not isinstance(momentum, int | float):
        return None
    is_usual = (
        layer.track_running_stats
        and (batches.dtype, batches.device, batches.dim()) == (torch.int64, weight.device, 0)
        and mean.stride() == var.stride() == (1,)
        and not (mean.requires_grad or var.requires_grad)
    )
    return Running(mean, var, batches, momentum) if is_usual else None


def _track(
    layer: _BatchNorm, running: tuple[Tensor | None, ...], batch: tuple[Tensor, Tensor], count: int
) -> None:
    rate: float | Tensor = layer.momentum or 0.0
    if (batches := layer.num_batches_tracked) is not None:
        batches.add_(1)
        if layer.momentum is None:
            rate = 1 / batches.to(batch[0].dtype)  # a tensor: reading it would stall a GPU
    is_traced = torch.compiler.is_compiling() or is_transformed()
    for old, new, take in zip(running, batch, (rate, rate * (count / (count - 1))), strict=True):
        if old is None:
            continue
        # Like torch's update, `.data` leaves the version alone: an eval-mode call may have saved `old`.
        old, new = (old, new.detach()) if is_traced else (old.data, new.data)
        # Not `lerp`, which would turn an overflowed variance into NaN.
        if isinstance(take, Tensor) or old.dtype != new.dtype:
            old.copy_(old.to(new.dtype) * (1 - rate) + new * take)
        else:
            old.mul_(1 - rate).add_(new, alpha=take)


def _direct_plan(
    x: Tensor, residual: Tensor | None, weight: Tensor, activation: ActivationLike, eps: float
) -> Plan | None:
    """The plan of an ordinary call, or None if it needs the public functions' casts or dispatch."""
    if torch.compiler.is_compiling() or is_transformed():
        return None
    is_direct = weight.dtype == table_dtype(x.dtype) and can_fuse(residual, x)
    return Plan.of(x, 1, as_activation(activation), eps) if is_direct else None


def _in_output_layout(x: Tensor) -> Tensor:
    """The kernels keep their input's layout. This gives torch's, on which a later `view` may rely."""
    return x if x.is_contiguous() or is_channels_last(x.shape, x.stride()) else x.contiguous()


class FusedBatchNorm1d(FusedBatchNorm, nn.BatchNorm1d):
    """`nn.BatchNorm1d`, whose `forward` also takes `residual` and `activation`."""


class FusedBatchNorm2d(FusedBatchNorm, nn.BatchNorm2d):
    """`nn.BatchNorm2d`, whose `forward` also takes `residual` and `activation`."""


class FusedBatchNorm3d(FusedBatchNorm, nn.BatchNorm3d):
    """`nn.BatchNorm3d`, whose `forward` also takes `residual` and `activation`."""
