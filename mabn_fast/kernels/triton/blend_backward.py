# mypy: allow-untyped-defs
"""The blend's backward pass for a first batch, in two sweeps as in csrc/common/blend.h."""

import triton
import triton.language as tl

from mabn_fast.kernels.triton.blend import channel, deviation, is_wary, job_of, kernel, measure, moved
from mabn_fast.kernels.triton.blend_tiles import (
    FINDINGS,
    IMAGES,
    RANK,
    TINY,
    WIDTH,
    asinh,
    columns,
    images_from,
    in_down,
    in_up,
    over_rows,
    read,
    read_down,
    read_own,
    read_up,
    root_of,
    rows,
    store,
    stored,
    total,
)


@kernel
def blend_backward(given, moments, summary, d_moments, d_gamma, d_beta, scratch, pulls, d_learned,
                   images, channels, rank, seen,
                   eps: tl.float64, depth: tl.float64, pace: tl.float64, heed: tl.float64,
                   positions):  # fmt: skip
    """`scratch` holds each channel's cotangents between the sweeps."""
    job = job_of(given, images, channels, rank, seen, (eps, depth, pace, heed))
    layer = measure(given, job, moments, summary)
    d_weight, d_evidence, d_hidden = _pull_moves(
        given, job, layer, moments, d_gamma, d_beta, scratch, d_learned
    )
    tl.debug_barrier()
    against = layer.caution * layer.spread + TINY
    d_share = tl.where(job.count > 1.5, d_weight / (layer.gap + against), 0.0)
    d_gap = tl.where(layer.gap > 0, d_share * against / (layer.gap + against), 0.0)
    d_spread, d_far = -d_share * layer.weight * layer.caution, d_gap
    if given.down is not None:
        d_odds = d_evidence * (1 - layer.evidence)
        d_far += d_odds * job.count / (job.count * layer.far + layer.threshold)
        tl.store(_learned(d_learned, 2, job) + 2 * FINDINGS + rows(1), -d_odds * layer.evidence)

    start = 0
    while start < channels:
        c = columns(start)
        k = channel(given, job, moments, c)
        d_mean, d_variance, d_mean_scatter, d_deviation_scatter = stored(scratch, job, c, 0.0)
        share = k.live / layer.lives
        d_mean += share * d_far * 2 * k.mean
        d_variance += share * (d_far * (1 - 1 / k.root) - d_spread * k.scatter / k.variance / k.variance)
        if given.down is not None:
            d_mean += _pull_down(given, job, d_hidden, k.mean, 0, c, d_learned)
            d_variance += _pull_down(given, job, d_hidden, tl.log(k.root), 1, c, d_learned) / (2 * k.variance)
        d_scatter = d_variance + share * (d_spread / k.variance - d_gap / tl.maximum(job.count - 1, 1.0))
        own = stored(d_moments, job, c, 0.0)
        d_averages = own[0] + d_mean, own[1] + 2 * k.deviation * d_variance
        d_scatters = own[2] + d_mean_scatter + d_scatter, own[3] + d_deviation_scatter + d_scatter
        _pull_images(given, job, k, d_averages, d_scatters, c, pulls, positions)
        start += WIDTH


@triton.jit
def _pull_moves(given, job, layer, moments, d_gamma, d_beta, scratch, d_learned):
    """Back to the layer's values, and to each channel's moments with the variance for the deviation."""
    dtype = job.eps.dtype
    d_weights, d_evidence, d_hidden = (
        tl.zeros((1, 1), dtype),
        tl.zeros((1, 1), dtype),
        tl.zeros((RANK, 1), dtype),
    )
    for_scale, for_mean = tl.zeros((FINDINGS, 1), dtype), tl.zeros((FINDINGS, 1), dtype)  # the coefficients'
    start = 0
    while start < job.channels:
        c = columns(start)
        k = channel(given, job, moments, c)
        move, gamma = moved(given, job, layer, k, c), read(given.gamma, job, c, 1.0)
        d_offset = read_own(d_beta, 0, job, c, 0.0) * gamma / deviation(given, job, c)
        d_shift, to_centre = d_offset * k.unit, read(given.centre, job, c, 0.0) - k.origin
        d_scale = read_own(d_gamma, 0, job, c, 0.0) * gamma + d_offset * to_centre - d_shift * k.mean
        d_log_scale, d_mean_left, d_mean = d_scale * move.scale, d_shift, -d_shift * move.scale
        zeros = tl.zeros((1, WIDTH), dtype)
        d_variance, d_mean_scatter, d_deviation_scatter = zeros, zeros, zeros
        if given.down is not None:
            d_evidence += total(d_log_scale * move.pushes[0] + d_shift * move.pushes[1])
            a = _pull_push(given, job, layer, move, d_log_scale, 0, c, d_learned)
            b = _pull_push(given, job, layer, move, d_shift, 1, c, d_learned)
            for_scale, for_mean, d_hidden = for_scale + a[0], for_mean + b[0], d_hidden + a[1] + b[1]
            found, d = move.findings, (a[2] + b[2]) / tl.sqrt(1 + move.findings * move.findings)
            d_left = over_rows(tl.where((rows(FINDINGS) < 2) & (found != 0), d, 0.0))
            d_log_scale += d_left + _row(d, 2)
            d_mean_left, d_mean = d_mean_left + _row(d, 3) - _row(d, 4), d_mean + _row(d, 4)
            d_variance = (d_left / 2 - _row(d * found, 5) - _row(d * found, 6)) / k.variance
            d_mean_scatter, d_deviation_scatter = _row(d, 5) / k.variance, _row(d, 6) / k.variance
        d_progress = -d_mean_left * k.mean / (move.unit * (1 + move.unit))  # over its denominator
        d_square = (-d_log_scale / move.unit - d_progress * move.progress * (1 + 2 * move.unit)) / (
            2 * move.unit
        )
        d_weight = d_progress * k.root * (1 + k.root) + d_square * (k.variance - 1)
        d_weights += total(tl.where(is_wary(job, k), 2 * layer.weight * d_weight, d_weight))
        d_mean += d_mean_left * (1 - move.progress)
        d_variance += move.weight * (d_progress * (1 + 2 * k.root) / (2 * k.root) + d_square)
        store(scratch, job, c, (d_mean, d_variance, d_mean_scatter, d_deviation_scatter))
        start += WIDTH
    if given.down is not None:
        d_coefficients = _learned(d_learned, 2, job) + 2 * rows(FINDINGS)
        tl.store(d_coefficients, for_scale)
        tl.store(d_coefficients + 1, for_mean)
    return d_weights, d_evidence, d_hidden


@triton.jit
def _pull_push(given, job, layer, move, d_move, J: tl.constexpr, c, d_learned):
    """Stores the gradient of `up`. Gives those of the coefficients, `hidden` and the tamed findings."""
    d_sum = d_move * layer.evidence * (1 - move.pushes[J] * move.pushes[J])
    d_own, d_mixed = job.heed * d_sum, job.pace * d_sum
    at, inside = in_up(job, J, c)
    tl.store(_learned(d_learned, 1, job) + at, d_mixed * layer.hidden, inside)
    d_tamed = d_own * tl.load(given.coefficients + 2 * rows(FINDINGS) + J)
    return total(d_own * asinh(move.findings)), total(d_mixed * read_up(given, job, J, c)), d_tamed


@triton.jit
def _pull_down(given, job, d_hidden, x, j, c, d_learned):
    """Stores the gradient of `down`, and gives that of its input x."""
    at, inside = in_down(job, j, c)
    tl.store(_learned(d_learned, 0, job) + at, d_hidden * asinh(x), inside)
    return over_rows(d_hidden * read_down(given, job, j, c)) / tl.sqrt(1 + x * x)


@triton.jit
def _pull_images(given, job, k, d_averages, d_scatters, c, pulls, positions):
    factor, start = 1 / (k.unit * job.images * positions), 0
    while start < job.images:
        at, inside, mean, var = images_from(given, job, start, c, IMAGES)
        root = root_of(var)
        d_root = d_averages[1] + 2 * d_scatters[1] * (root / k.unit - k.deviation)
        tl.store(pulls + at, tl.where(var - TINY * TINY >= 0, factor * d_root / root, 0.0), inside)
        d_mean = d_averages[0] + 2 * d_scatters[0] * ((mean - k.origin) / k.unit - k.mean)
        tl.store(pulls + tl.num_programs(0) * job.images * job.channels + at, factor * d_mean, inside)
        start += IMAGES


@triton.jit
def _learned(d_learned, part, job):
    """Where the domain's gradients start: of `down`, of `up`, or of the coefficients and the threshold."""
    matrix = 2 * job.channels * job.rank
    return d_learned + tl.program_id(0).to(tl.int64) * (2 * matrix + 2 * FINDINGS + 1) + part * matrix


@triton.jit
def _row(findings, f):
    return over_rows(tl.where(rows(FINDINGS) == f, findings, 0.0))
