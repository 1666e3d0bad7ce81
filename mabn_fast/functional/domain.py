"""Batch norm with each domain's own batch statistics."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mabn_fast.functional import arguments, operators
from mabn_fast.functional.plan import Plan, is_transformed, needs_plain_ops, quick_apply, records_gradient
from mabn_fast.kernels.interface import MaybeTensor, Normaliser
from mabn_fast.kernels.reference import REFERENCE, counts


def domain_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    domain: MaybeTensor,
    num_domains: int,
    residual: MaybeTensor = None,
    activation: str | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """`frozen_batch_norm` with the statistics of each domain's own images.

    Returns y, and the mean and biased variance as [D, C], in fp32 or for fp64 input in fp64. Both are
    0 for a domain with no image. `domain` may be None if there is one domain. All three results are
    differentiable to any order; the first order is fused.
    """
    inputs = x, weight, bias, domain, num_domains, residual, activation, eps
    if torch.compiler.is_compiling():
        return torch.ops.mabn_fast.domain_batch_norm(operators.backend_key(x.device), *inputs)
    return _run(*inputs)


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    domain: MaybeTensor,
    num_domains: int,
    residual: MaybeTensor,
    activation: str | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    arguments.check_call(x, activation, eps)
    if not arguments.can_fuse(residual, x):
        y, mean, var = _run(x, weight, bias, domain, num_domains, None, None, eps)
        return arguments.add_and_activate(y, residual, activation), mean, var

    domain = arguments.as_domain(domain, x, num_domains)
    weight, bias = arguments.as_tables(x, num_domains, weight=weight, bias=bias)
    plan = Plan.of(x, num_domains, activation, eps)
    inputs = x, residual, weight, bias, domain
    if needs_plain_ops():
        y, mean, var, _ = DomainBatchNorm.forward(*inputs, replace(plan, backend=REFERENCE), False)
    else:
        y, mean, var, _ = run_checked(*inputs, plan)
    return (y, mean[None], var[None]) if domain is None else (y, mean, var)


def run_checked(*inputs: Any) -> tuple[Tensor, Tensor, Tensor, MaybeTensor]:
    """For a caller that has checked (x, residual, weight, bias, domain, plan) itself. Adds the ReLU mask."""
    if records_gradient(*inputs[:4]):
        return _apply(*inputs, inputs[-1].relu)
    return DomainBatchNorm.forward(*inputs, False)


class DomainBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor, Tensor, MaybeTensor]:
        x, residual, weight, bias, domain, plan, want_mask = inputs
        problem = plan.problem(domain)
        mean, var = plan.backend.statistics(problem, x)
        norm = Normaliser(mean, var, weight, plan.eps)
        y, mask = plan.backend.forward(problem, norm, x, bias, residual, plan.relu, want_mask)
        return y, mean, var, mask

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[MaybeTensor, ...]) -> None:
        x, _, weight, _, domain, ctx.plan, _ = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, domain, *output[1:])

    @staticmethod
    def backward(
        ctx: Any, dy: MaybeTensor, dmean: MaybeTensor, dvar: MaybeTensor, _: None
    ) -> tuple[MaybeTensor, ...]:
        x, weight, domain, mean, var, mask = ctx.saved_tensors
        need_x, need_residual, need_weight, need_bias = ctx.needs_input_grad[:4]
        plan = ctx.plan
        if torch.is_grad_enabled() or is_transformed():  # a second order, through the statistics too
            plan, mask = plan.in_plain_ops(mask, x)
        backend, problem, norm = plan.backend, plan.problem(domain), Normaliser(mean, var, weight, plan.eps)
        dy = torch.zeros_like(x) if dy is None else dy

        _, _, dweight, dbias = backend.backward(problem, norm, dy, x, mask, (False, False, True))
        dx = dresidual = None
        if need_x or (need_residual and plan.relu):
            # Through the statistics, x also gets p * h + q.
            count = max(x.shape[0] * math.prod(x.shape[2:]), 1) if domain is None else counts(problem, x)
            inverse_deviation = (var + plan.eps).rsqrt()
            factor = weight * inverse_deviation / -count
            p, q = factor * dweight, factor * dbias
            p = p if dvar is None else p + 2 * dvar / (inverse_deviation * count)
            q = q if dmean is None else q + dmean / count
            want = need_x, need_residual and plan.relu, False
            dx, dresidual, _, _ = backend.backward(problem, norm, dy, x, mask, want, p, q)
        if need_residual and not plan.relu:
            dresidual = dy
        return dx, dresidual, dweight if need_weight else None, dbias if need_bias else None, *(None,) * 3


_apply = quick_apply(DomainBatchNorm)

operators.define(
    "domain_batch_norm",
    "Tensor x, Tensor weight, Tensor bias, Tensor? domain, int num_domains, Tensor? residual, "
    "str? activation, float eps",
    "(Tensor, Tensor, Tensor)",
    _run,
)
