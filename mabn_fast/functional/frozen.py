"""Batch norm with given statistics. Its backward is a function too, so the second order is fused."""

from typing import Any

import torch
from torch import Tensor

from mabn_fast.functional import arguments
from mabn_fast.functional.plan import Plan, is_transformed, records_gradient
from mabn_fast.kernels.interface import MaybeTensor, Normaliser
from mabn_fast.kernels.reference import REFERENCE


def frozen_batch_norm(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor,
    bias: Tensor,
    domain: MaybeTensor = None,
    residual: MaybeTensor = None,
    activation: str | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """activation(weight[d] * (x - mean) / sqrt(var + eps) + bias[d] + residual), with d = domain[n].

    `x` is [N, C, ...]. Each of `mean`, `var`, `weight` and `bias` is [C], or [D, C] with a row for
    each domain. `domain` is an integer [N] in any order, and `activation` is None or "relu".
    The result is differentiable in every float tensor, to any order, in reverse mode.
    """
    run = torch.ops.mabn_fast.frozen_batch_norm if torch.compiler.is_compiling() else _run
    return run(x, mean, var, weight, bias, domain, residual, activation, eps)


def _run(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor,
    bias: Tensor,
    domain: MaybeTensor,
    residual: MaybeTensor,
    activation: str | None,
    eps: float,
) -> Tensor:
    arguments.check_call(x, activation, eps)
    if not arguments.can_fuse(residual, x):
        y = _run(x, mean, var, weight, bias, domain, None, None, eps)
        return arguments.add_and_activate(y, residual, activation)

    tables = {"mean": mean, "var": var, "weight": weight, "bias": bias}
    rows = [table.shape[0] for table in tables.values() if table.dim() == 2]
    num_domains = rows[0] if rows else 1
    mean, var, weight, bias = (arguments.as_table(*item, x, num_domains) for item in tables.items())
    domain = arguments.as_domain(domain, x, num_domains)
    if mean.requires_grad or var.requires_grad:
        mean, var, weight, bias = _fold_statistics(mean, var, weight, bias, eps)

    plan = Plan.of(x, num_domains, activation, eps)
    recorded = records_gradient(x, residual, weight, bias)
    run = _Forward.apply if recorded else _Forward.forward
    return run(x, residual, weight, bias, mean, var, domain if rows else None, plan, recorded and plan.relu)[
        0
    ]


def _fold_statistics(mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, eps: float) -> list[Tensor]:
    """The same function with constant statistics: their gradients then flow through the affine's."""
    fixed_mean, fixed_var = mean.detach(), var.detach()
    ratio = ((fixed_var + eps) / (var + eps)).sqrt()
    return [fixed_mean, fixed_var, weight * ratio, bias + weight * (fixed_mean - mean) * (var + eps).rsqrt()]


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, MaybeTensor]:
        x, residual, weight, bias, mean, var, domain, plan, want_mask = inputs
        norm = Normaliser(mean, var, weight, plan.eps)
        return plan.backend.forward(plan.problem(domain), norm, x, bias, residual, plan.relu, want_mask)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, MaybeTensor]) -> None:
        x, _, weight, _, mean, var, domain, ctx.plan, _ = inputs
        ctx.set_materialize_grads(False)
        # Only the weight's gradient reads x.
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight, mean, var, domain, output[1])

    @staticmethod
    def backward(ctx: Any, dy: MaybeTensor, _: None) -> tuple[MaybeTensor, ...]:
        if dy is None:
            return (None,) * 9
        need_x, need_residual, need_weight, need_bias = ctx.needs_input_grad[:4]
        want = need_x, need_residual and ctx.plan.relu, need_weight or need_bias
        run = _Backward.apply if torch.is_grad_enabled() or is_transformed() else _Backward.forward
        dx, dresidual, dweight, dbias = run(dy, *ctx.saved_tensors, ctx.plan, want)
        if need_residual and not ctx.plan.relu:
            dresidual = dy
        # Autograd itself adds up the rows of a gradient whose table is shared.
        return dx, dresidual, dweight if need_weight else None, dbias if need_bias else None, *(None,) * 5


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[MaybeTensor, ...]:
        dy, x, weight, mean, var, domain, mask, plan, want = inputs
        norm = Normaliser(mean, var, weight, plan.eps)
        return plan.backend.backward(plan.problem(domain), norm, dy, x, mask, want)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[MaybeTensor, ...]) -> None:
        *tensors, ctx.plan, _ = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: MaybeTensor) -> tuple[MaybeTensor, ...]:
        dy, x, weight, mean, var, domain, mask = ctx.saved_tensors
        u, _, p, _ = cotangents
        need_dy, need_x, need_weight = ctx.needs_input_grad[:3]
        want = need_dy, need_x and p is not None, need_weight and u is not None
        backend, problem = ctx.plan.backend, ctx.plan.problem(domain)
        if torch.is_grad_enabled():  # a third order will follow
            backend, mask = REFERENCE, backend.unpack_mask(problem, mask, dy)
        norm = Normaliser(mean, var, weight, ctx.plan.eps)
        return *backend.double_backward(problem, norm, dy, x, mask, cotangents, want), *(None,) * 6


# The compiler gets the whole call as one operator: tracing into the functions above would silently
# drop their second order.
torch.library.define(
    "mabn_fast::frozen_batch_norm",
    "(Tensor x, Tensor mean, Tensor var, Tensor weight, Tensor bias, Tensor? domain, Tensor? residual, "
    "str? activation, float eps) -> Tensor",
)
torch.library.impl("mabn_fast::frozen_batch_norm", "CompositeImplicitAutograd", _run)
