"""Checks the public functions' arguments, and brings them into the form that the kernels take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mabn_fast.kernels.activations import KINDS, Activation
from mabn_fast.kernels.interface import MaybeTensor, table_dtype

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
ActivationLike = Activation | str | None
NAMED = {kind: Activation(kind) for kind in KINDS}
PLAIN_TYPES = {Tensor, nn.Parameter}  # any other subclass may give torch's operators a meaning of its own


def check_call(x: Tensor, eps: float) -> None:
    if x.dim() < 2:
        raise ValueError(f"x must be [N, C, ...], not {list(x.shape)}")
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be float32, float64, bfloat16 or float16, not {x.dtype}")
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")


def as_activation(activation: ActivationLike) -> Activation | None:
    if activation is None or (isinstance(activation, Activation) and activation.kind in KINDS):
        return activation
    if isinstance(activation, str) and activation in KINDS:
        return NAMED[activation]
    raise ValueError(f"activation must be None or one of {list(KINDS)}, not {activation!r}")


def as_tables(x: Tensor, domain: MaybeTensor, num_domains: int, **tables: Tensor) -> list[Tensor]:
    channels, device, dtype = x.shape[1], x.device, table_dtype(x.dtype)
    for name, table in tables.items():
        if table.shape != ((channels,) if table.dim() == 1 else (num_domains, channels)):
            raise ValueError(
                f"{name} must be [{channels}] or [{num_domains}, {channels}], not {list(table.shape)}"
            )
        if table.device != device:
            raise ValueError(f"{name} is on {table.device}, but x is on {device}")
        if not table.is_floating_point():
            raise TypeError(f"{name} must hold floating-point numbers, not {table.dtype}")
    # In the shape of the kernels' sums, [C] with no `domain`, or autograd would reduce each gradient again.
    rows = [table.squeeze(0) if table.dim() == 2 and domain is None else table for table in tables.values()]
    return [table if table.dtype == dtype else table.to(dtype) for table in rows]


def as_domain(domain: MaybeTensor, x: Tensor, num_domains: int) -> MaybeTensor:
    """The kernels check the indices' range: reading them here would stall a GPU."""
    if num_domains < 1:
        raise ValueError(f"there must be at least one domain, not {num_domains}")
    if domain is None:
        if num_domains > 1:
            raise ValueError(f"with {num_domains} domains, `domain` must give each image's")
        return None
    if domain.is_floating_point() or domain.is_complex() or domain.dtype == torch.bool:
        raise TypeError(f"domain must hold integers, not {domain.dtype}")
    if domain.shape != x.shape[:1]:
        raise ValueError(f"domain must be [{x.shape[0]}], one index an image, not {list(domain.shape)}")
    return domain.to(x.device, torch.int64).contiguous()


def is_plain(t: Tensor) -> bool:
    return type(t) in PLAIN_TYPES and t.layout == torch.strided and t.is_floating_point()


def can_fuse(residual: MaybeTensor, x: Tensor) -> bool:
    """A residual that broadcasts or promotes is added by torch, which gives torch's result."""
    return residual is None or (
        residual.shape == x.shape and residual.dtype == x.dtype and residual.device == x.device
    )


def add_and_activate(y: Tensor, residual: MaybeTensor, activation: ActivationLike) -> Tensor:
    activation = as_activation(activation)
    y = y if residual is None else y + residual
    return activation(y) if activation else y


def prefers_channels_last(x: Tensor) -> bool:
    """Whether lines should run along the channels: the layout that x has, or is nearest to."""
    return bool(math.prod(x.shape[2:]) == 1 or (x.stride(1) == 1 and x.shape[1] > 1))


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether torch's own layers would give channels-last results for such a tensor."""
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    span = 0  # of the axes further in
    for axis in 1, *range(len(shape) - 1, 1, -1):
        if strides[axis] < span:
            return False
        span = strides[axis] * shape[axis]
    return strides[0] >= span > strides[1]
