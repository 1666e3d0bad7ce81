"""A convolution whose kernel also applies a frozen norm, a residual and an activation, as it writes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mabn_fast.functional import convolution, frozen, packed
from mabn_fast.functional.arguments import PLAIN_TYPES
from mabn_fast.functional.plan import Plan, records_gradient
from mabn_fast.functional.statistics import ImageMoments
from mabn_fast.kernels.activations import Activation, operands
from mabn_fast.kernels.compiled import new_activation
from mabn_fast.kernels.convolution import Finish, Kernels
from mabn_fast.kernels.interface import MaybeTensor


class FrozenNorm(NamedTuple):
    """What a norm hands over: the arguments of `frozen_batch_norm`."""

    mean: Tensor
    var: Tensor
    gamma: Tensor
    beta: Tensor
    domain: MaybeTensor
    eps: float


class MeasuringNorm(NamedTuple):
    """What one hands over that is first to be told each image's moments. No gradient is recorded."""

    given: Callable[[ImageMoments], FrozenNorm]
    known: FrozenNorm | None  # if what it is told changes nothing


HandedOver = FrozenNorm | MeasuringNorm


def convolution_measuring_norm(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: MaybeTensor,
    norm: MeasuringNorm,
    residual: MaybeTensor,
    activation: Activation | None,
) -> MaybeTensor:
    """As `convolution_norm`. Unless the norm is known, it takes a pass of its own, in place."""
    moments = x.new_empty(2, *kernels.y_shape[:2])
    if norm.known:
        y = convolution_norm(kernels, x, weight, bias, norm.known, residual, activation, moments)
        if y is not None:
            norm.given(ImageMoments(*moments))
        return y
    y = kernels.fill(kernels.new_result(x), x, weight, bias, None, moments)
    mean, var, gamma, beta, domain, eps = norm.given(ImageMoments(*moments))
    rows = len(gamma) if gamma.dim() == 2 else 1
    try:
        return kernels.finish(
            y, Finish(mean, var, gamma, beta, domain, rows, eps, residual, *operands(activation))
        )
    except RuntimeError:  # an unusual dtype or layout, which it refuses before it writes
        return frozen.frozen_batch_norm(y, mean, var, gamma, beta, domain, residual, activation, eps)


def convolution_norm(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: MaybeTensor,
    norm: FrozenNorm,
    residual: MaybeTensor,
    activation: Activation | None,
    moments: MaybeTensor = None,
) -> MaybeTensor:
    """activation(norm(convolution(x)) + residual), for a residual of the result's shape and dtype.

    None if the norm is unusual in any way. Its own call then deals with that, or refuses it.
    """
    mean, var, gamma, beta, domain, eps = norm
    if not (PLAIN_TYPES.issuperset(map(type, norm[:4])) and eps > 0):
        return None
    has_rows = gamma.dim() == 2
    rows = len(gamma) if has_rows else 1
    if not (rows == 1 if domain is None else has_rows):
        return None
    added = residual if residual is None else residual.contiguous(memory_format=kernels.layout)
    finish = Finish(mean, var, gamma, beta, domain, rows, eps, added, *operands(activation))
    try:
        if not (
            torch.is_grad_enabled() and records_gradient(x, weight, bias, residual, mean, var, gamma, beta)
        ):
            return kernels.fill(kernels.new_result(x), x, weight, bias, finish, moments)
        if not kernels.writes_masks or mean.requires_grad or var.requires_grad:
            return None
        # The kernel also writes what the two layers' backward passes need, and each then enters the graph.
        images, channels, height, width = kernels.y_shape
        sums = kernels.new_result(x)
        plan, lines = Plan.of(sums, rows, activation, eps), images * height * width
        mask = x.new_empty(lines, (channels + 7) // 8, dtype=torch.uint8) if plan.keeps_mask else None
        with torch.no_grad():
            y = kernels.fill(new_activation(sums), x, weight, bias, finish._replace(sums=sums, mask=mask))
    except RuntimeError:  # the operator checks each table's shape, dtype and device, and sooner than we could
        return None
    if domain is None:  # in the shape of their gradients
        gamma, beta = gamma.flatten(), beta.flatten()
    run = packed.run_checked if packed.suits(plan, mask) else frozen.run_checked
    sums = convolution.recorded(kernels, x, weight, bias, sums)
    return run(sums, residual, gamma, beta, mean, var, domain, plan, known=(y, mask))
