"""From each image's moments at one layer to each domain's gamma and beta.

In plain PyTorch, it is the oracle for csrc/common/blend.h and triton/blend.py, and serves the reference.
docs/adaptation.md gives the reasons for the blend, and docs/meta-training.md the correction.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mabn_fast.kernels.interface import MaybeTensor

TINY = 1e-12  # in place of a zero that would make a gradient NaN
FINDINGS, RANK = 8, 16  # the kernel takes no higher rank

Operator = Callable[..., None]  # compiled.py declares it


class Site(NamedTuple):
    """What a layer is measured against, and what it has seen. The units are those of the reference, so its
    own images have mean 0 and variance 1."""

    origin: Tensor  # [C]: the reference's mean,
    variance: Tensor  # its variance,
    between: MaybeTensor  # and the part of that between images, if that is to be the yardstick
    distinct: MaybeTensor  # [D]: the share of each domain's images that aren't repeats. None for one domain
    before: MaybeTensor  # the `moments` of earlier batches
    seen: int  # images of each domain, with this batch's
    eps: float
    ends: MaybeTensor = (
        None  # int64 [D]: of each domain's images, for one batch in which their numbers differ
    )


class Affine(NamedTuple):
    """What a layer does to its input x: gamma * (x - mean) / sqrt(var + eps) + beta. Each part is [C], and
    does nothing if it is None."""

    gamma: MaybeTensor = None
    beta: MaybeTensor = None
    mean: MaybeTensor = None
    var: MaybeTensor = None


class Learned(NamedTuple):
    down: Tensor  # [2C, rank]
    up: Tensor  # [rank, 2C]
    coefficients: Tensor  # [FINDINGS, 2, 1]
    log_threshold: Tensor
    pace: float  # weighs `up @ down`,
    heed: float  # and this the findings


class Rule(NamedTuple):
    affine: Affine
    depth: float  # from 0 at the first layer to 1 at the last
    learned: Learned | None = None


class Blended(NamedTuple):
    """With one domain, there is no axis for them."""

    moments: Tensor  # [4, D, C]: the images' average mean and deviation, and the variance of each
    summary: Tensor  # [D, 2]: the gap, and the yardstick, which without `between` is the spread
    gamma: MaybeTensor  # [D, C], given a rule
    beta: MaybeTensor


def in_plain_ops(mean: Tensor, var: Tensor, site: Site, rule: Rule | None) -> Blended:
    """`mean` and `var` are [images, C], with each domain's images in turn."""
    if site.ends is not None:
        return _one_by_one(mean, var, site, rule, site.ends.tolist())
    unit = (site.variance + site.eps).sqrt()
    moments = _pooled(torch.stack([mean - site.origin, var.clamp(min=TINY**2).sqrt()]) / unit, site)
    mean, scatter = moments[0], moments[2] + moments[3]
    variance = moments[1].square() + scatter + site.eps / unit.square()  # so 1 if it stays dead
    # A channel that was constant in training has no deviation to measure by: any stir would look huge.
    live = (site.variance > site.eps).to(unit.dtype)

    def average(values: Tensor) -> Tensor:
        return (values * live / live.sum().clamp(min=1)).sum(-1, keepdim=True)

    count = site.seen * (unit.new_ones(1) if site.distinct is None else site.distinct[:, None])
    far = average(mean.square() + (variance.sqrt() - 1).square())  # a squared Wasserstein distance
    gap = (far - average(scatter) / (count - 1).clamp(min=1)).clamp(min=0)  # less what sampling adds
    spread = average((scatter / variance).nan_to_num())
    yardstick = spread if site.between is None else average(site.between / unit.square()).expand_as(gap)
    summary = torch.cat([gap, yardstick], -1).detach()
    if rule is None:
        return Blended(moments, summary, None, None)

    caution = (1 - rule.depth) ** 2 + 1 / count
    weight = gap / (gap + caution * spread + TINY) * (count > 1.5)  # one image has no spread
    if (
        rule.depth > 0
    ):  # lost variance may be lost signal, as under blur. Only the input's gain is safe to undo
        weight = torch.where(variance < 1, weight.square(), weight)
    root, blended = variance.sqrt(), (1 - weight + weight * variance).sqrt()
    # The share of the way to 1 that the output's deviation goes: (root / blended - root) / (1 - root).
    # The mean goes the same share, since a channel that is centred but still faint would seldom fire.
    progress = (weight * root * (1 + root) / (blended * (1 + blended))).nan_to_num(1)
    scale, mean_left = 1 / blended, (1 - progress) * mean
    if rule.learned:
        distance = count * far
        evidence = distance / (distance + rule.learned.log_threshold.exp())
        to_log_scale, to_mean = _pushes(rule.learned, moments, variance, scale.log(), mean_left)
        scale, mean_left = scale * (evidence * to_log_scale).exp(), mean_left + evidence * to_mean

    absent = unit.new_ones(()), *[unit.new_zeros(())] * 2
    gamma, beta, centre = (
        other if own is None else own for own, other in zip(rule.affine, absent, strict=False)
    )
    shift = (scale - 1) * (centre - site.origin) + unit * (mean_left - scale * mean)
    shift = shift if rule.affine.var is None else shift * (rule.affine.var + site.eps).rsqrt()
    return Blended(moments, summary, gamma * scale, beta + gamma * shift)


def _one_by_one(mean: Tensor, var: Tensor, site: Site, rule: Rule | None, ends: list[int]) -> Blended:
    parts = zip(mean.tensor_split(ends[:-1]), var.tensor_split(ends[:-1]), strict=True)
    each = [in_plain_ops(m, v, site._replace(ends=None, seen=len(m)), rule) for m, v in parts]
    moments, summary, *affine = zip(*each, strict=True)
    gamma, beta = (torch.stack(own) if rule else None for own in affine)
    return Blended(torch.stack(moments, 1), torch.stack(summary), gamma, beta)


def _pooled(images: Tensor, site: Site) -> Tensor:
    """By Chan's update. Every image weighs the same."""
    images = images.unflatten(1, (-1,) if site.distinct is None else (len(site.distinct), -1))
    scatter, average = torch.var_mean(images, -2, correction=0)
    if site.before is not None:
        share, (old_average, old_scatter) = images.shape[-2] / site.seen, site.before.chunk(2)
        scatter = old_scatter.lerp(scatter, share) + share * (1 - share) * (average - old_average).square()
        average = old_average.lerp(average, share)
    return torch.cat([average, scatter])


def _pushes(
    learned: Learned, moments: Tensor, variance: Tensor, log_scale: Tensor, mean_left: Tensor
) -> tuple[Tensor, ...]:
    mean, log_deviation = moments[0], variance.log() / 2
    log_left = log_deviation + log_scale
    moved = log_left.relu(), -(-log_left).relu(), log_scale, mean_left, mean - mean_left
    findings = *moved, *(moments[2:] / variance), torch.ones_like(mean)
    # asinh is linear near 0, and tames a channel that is far out.
    own = (torch.stack(findings, -2).asinh().unsqueeze(-2) * learned.coefficients).sum(-3)
    with torch.autocast(mean.device.type, enabled=False):
        mixed = torch.cat([mean, log_deviation], -1).asinh() @ learned.down @ learned.up * learned.pace
    return mixed.view_as(own).add(own, alpha=learned.heed).tanh().unbind(-2)


def run(operator: Operator, mean: Tensor, var: Tensor, site: Site, rule: Rule | None) -> Blended:
    """The same, by a back end's kernel."""
    moments, summary = _outputs(mean, site)
    gamma, beta = (mean.new_empty(moments.shape[1:]) if rule else None for _ in range(2))
    operator(*_operands(mean, var, site, rule), moments, summary, gamma, beta)
    return Blended(moments, summary, gamma, beta)


def run_backward(
    operator: Operator,
    mean: Tensor,
    var: Tensor,
    site: Site,
    rule: Rule,
    positions: int,
    *cotangents: MaybeTensor,
) -> tuple[Tensor, ...]:
    """For a first batch: p and q, with which the layer's input x has the gradient p * (x - mean) + q, and
    then the gradient of each learned tensor. `cotangents` are those of the moments, gamma and beta."""
    (moments, summary), learned = _outputs(mean, site), rule.learned[:4] if rule.learned else ()
    sizes, pulls = [each.numel() for each in learned], mean.new_empty(2, *mean.shape)
    by_domain = mean.new_empty(summary.numel() // 2, sum(sizes)) if learned else None
    rest = positions, *_dense(*cotangents), torch.empty_like(moments), pulls, by_domain
    operator(*_operands(mean, var, site, rule), moments, summary, None, None, *rest)
    totals = () if by_domain is None else by_domain.sum(0).split(sizes)
    return *pulls, *(total.view_as(each) for total, each in zip(totals, learned, strict=True))


def _outputs(mean: Tensor, site: Site) -> tuple[Tensor, Tensor]:
    by_domain = site.ends if site.distinct is None else site.distinct
    domains = () if by_domain is None else by_domain.shape
    return mean.new_empty(4, *domains, mean.shape[1]), mean.new_empty(*domains, 2)


def _operands(mean: Tensor, var: Tensor, site: Site, rule: Rule | None) -> tuple[object, ...]:
    affine, depth, learned = rule or (Affine(), 0.0, None)
    *parts, pace, heed = learned or (None, None, None, None, 0.0, 0.0)
    return *_dense(mean, var, *site[:5], site.ends, *affine, *parts), site.seen, site.eps, depth, pace, heed


def _dense(*tensors: Any) -> list[MaybeTensor]:
    return [t if t is None else t.contiguous() for t in tensors]
