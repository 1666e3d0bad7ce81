"""Measuring a layer's input and blending it, as two kernels, with a backward pass of two more."""

from typing import Any

import torch

from mabn_fast.functional import plan
from mabn_fast.functional.arguments import prefers_channels_last
from mabn_fast.functional.statistics import ImageMoments, Measurable, domain_statistics, through_statistics
from mabn_fast.kernels import blend
from mabn_fast.kernels.blend import Blended, Learned, Rule, Site
from mabn_fast.kernels.interface import MaybeTensor, Problem, table_dtype


def blended(x: Measurable, site: Site, rule: Rule | None) -> Blended:
    """The result is once differentiable."""
    like = x.mean if isinstance(x, ImageMoments) else x
    backend, dtype = plan.backend_now(like.device), table_dtype(like.dtype)
    learned = rule.learned[:4] if rule and rule.learned else ()
    fixed = *site[:5], *(rule.affine if rule else ())
    is_recorded = plan.records_gradient(like, *learned)
    kernel = backend.blend
    if (
        plan.records_gradient(*fixed)
        or (is_recorded and (rule is None or site.before is not None or site.ends is not None))
        or any(t is not None and t.dtype != dtype for t in (*fixed, *learned))
    ):
        kernel = None
    if isinstance(x, ImageMoments):  # which no gradient needs
        measured = x.mean, x.var, site, rule
        return blend.in_plain_ops(*measured) if kernel is None else blend.run(kernel, *measured)
    each = torch.arange(len(x), device=x.device)
    if kernel is None:
        return blend.in_plain_ops(*domain_statistics(x, each, len(x)), site, rule)
    problem = Problem(each, len(x), prefers_channels_last(x))
    if is_recorded:
        return Blended(*_Blend.apply(backend, problem, site, rule, x, *learned))
    return blend.run(kernel, *backend.statistics(problem, x)[:2], site, rule)


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[MaybeTensor, ...]:
        backend, problem, site, rule, x, *learned = inputs
        mean, var, _ = backend.statistics(problem, x)
        result = blend.run(backend.blend, mean, var, site, rule)
        ctx.facts = inputs[:4]
        ctx.save_for_backward(x, mean, var, *learned)
        ctx.mark_non_differentiable(result.summary)
        ctx.set_materialize_grads(False)
        return tuple(result)

    @staticmethod
    def backward(
        ctx: Any, d_moments: MaybeTensor, _: None, *d_affine: MaybeTensor
    ) -> tuple[MaybeTensor, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("the blend has no second derivative")
        (backend, problem, site, rule), (x, mean, var, *learned) = ctx.facts, ctx.saved_tensors
        if learned:
            rule = rule._replace(learned=Learned(*learned, *rule.learned[4:]))
        positions = x.shape[2:].numel()
        p, q, *others = blend.run_backward(
            backend.blend, mean, var, site, rule, positions, d_moments, *d_affine
        )
        dx = through_statistics(problem, x, mean, p, q) if ctx.needs_input_grad[4] else None
        return None, None, None, None, dx, *others
