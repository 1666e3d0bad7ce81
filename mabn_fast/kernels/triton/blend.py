# mypy: allow-untyped-defs
"""The blend, step for step as in csrc/common/blend.h. A program serves one domain."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mabn_fast.kernels.triton.blend_tiles import (
    FINDINGS,
    IMAGES,
    RANK,
    TINY,
    WIDTH,
    asinh,
    columns,
    images_from,
    over_rows,
    place,
    read,
    read_down,
    read_up,
    root_of,
    rows,
    store,
    stored,
    total,
)

# Every layer shares one compilation.
kernel = triton.jit(do_not_specialize=["images", "channels", "rank", "seen", "positions"])


class Given(NamedTuple):
    """The operator's first tensors. Those that are None are compiled out."""

    mean: Any
    var: Any
    origin: Any
    variance: Any
    between: Any
    distinct: Any
    before: Any
    ends: Any
    gamma: Any
    beta: Any
    centre: Any
    centre_var: Any
    down: Any
    up: Any
    coefficients: Any
    log_threshold: Any


class Job(NamedTuple):
    first: Any  # of the domain's images,
    images: Any  # and their number
    channels: Any
    rank: Any
    share: Any  # theirs among all that were seen
    count: Any  # of those, the distinct
    eps: Any
    depth: Any
    pace: Any
    heed: Any


class Channel(NamedTuple):
    """The first four are its moments."""

    mean: Any
    deviation: Any
    mean_scatter: Any
    deviation_scatter: Any
    origin: Any
    unit: Any
    live: Any
    scatter: Any
    variance: Any
    root: Any


class Layer(NamedTuple):
    lives: Any
    far: Any
    gap: Any
    spread: Any
    caution: Any
    weight: Any
    threshold: Any
    evidence: Any
    hidden: Any


class Move(NamedTuple):
    """What the blend does to a channel, and then the correction."""

    weight: Any
    unit: Any
    progress: Any
    findings: Any
    pushes: Any
    scale: Any
    shift: Any


@kernel
def blend_forward(given, moments, summary, new_gamma, new_beta, images, channels, rank, seen,
                  eps: tl.float64, depth: tl.float64, pace: tl.float64, heed: tl.float64):  # fmt: skip
    job = job_of(given, images, channels, rank, seen, (eps, depth, pace, heed))
    layer = measure(given, job, moments, summary)
    if new_gamma is not None:
        start = 0
        while start < channels:
            c = columns(start)
            k = channel(given, job, moments, c)
            move, gamma = moved(given, job, layer, k, c), read(given.gamma, job, c, 1.0)
            moves_centre = (move.scale - 1) * (read(given.centre, job, c, 0.0) - k.origin)
            shift = (moves_centre + k.unit * move.shift) / deviation(given, job, c)
            tl.store(new_gamma + place(0, job, c), gamma * move.scale, c < channels)
            tl.store(new_beta + place(0, job, c), read(given.beta, job, c, 0.0) + gamma * shift, c < channels)
            start += WIDTH


@triton.jit
def job_of(given, images, channels, rank, seen, numbers):
    domain, one = tl.program_id(0).to(tl.int64), tl.full((1, 1), 1, tl.float64)
    first, own = domain * images, tl.cast(images, tl.int64)
    count = one * seen
    if given.distinct is not None:
        count *= tl.load(given.distinct + domain)
    if given.ends is not None:  # the host can't check them, so wrong ones must at least read nothing stray
        first = tl.minimum(tl.maximum(tl.load(given.ends + domain - 1, domain > 0, 0), 0), own - 1)
        own = tl.minimum(tl.maximum(tl.load(given.ends + domain), first + 1), own) - first
        count = one * own
    dtype = given.mean.dtype.element_ty
    eps, depth = (one * numbers[0]).to(dtype), (one * numbers[1]).to(dtype)
    pace, heed = (one * numbers[2]).to(dtype), (one * numbers[3]).to(dtype)
    return Job(
        first, own, channels, rank, (one * own / seen).to(dtype), count.to(dtype), eps, depth, pace, heed
    )


@triton.jit
def measure(given, job, moments, summary):
    start = 0
    while start < job.channels:
        _pool(given, job, moments, columns(start))
        start += WIDTH
    tl.debug_barrier()

    zero = tl.zeros((1, 1), job.eps.dtype)
    lives, far, scatter, spread, between = zero, zero, zero, zero, zero
    hidden, start = tl.zeros((RANK, 1), zero.dtype), 0
    while start < job.channels:
        c = columns(start)
        k = channel(given, job, moments, c)
        share = k.scatter / k.variance
        lives, scatter = lives + total(k.live), scatter + total(k.live * k.scatter)
        far += total(k.live * (k.mean * k.mean + (k.root - 1) * (k.root - 1)))
        spread += total(tl.where(share == share, k.live * share, 0.0))
        between += total(k.live * read(given.between, job, c, 0.0) / (k.unit * k.unit))
        if given.down is not None:
            of_mean, of_root = read_down(given, job, 0, c), read_down(given, job, 1, c)
            hidden += total(asinh(k.mean) * of_mean + asinh(tl.log(k.root)) * of_root)
        start += WIDTH

    lives, count = tl.maximum(lives, 1.0), job.count
    far, spread = far / lives, spread / lives
    gap = far - scatter / lives / tl.maximum(count - 1, 1.0)
    gap = tl.where(gap < 0, 0.0, gap)  # a NaN stays, for the guard to find
    caution = (1 - job.depth) * (1 - job.depth) + 1 / count
    weight = gap / (gap + caution * spread + TINY) * (count > 1.5).to(zero.dtype)
    threshold = zero + 1
    if given.down is not None:
        threshold *= tl.exp(tl.load(given.log_threshold))
    yardstick = spread if given.between is None else between / lives
    tl.store(summary + 2 * tl.program_id(0) + rows(2), tl.where(rows(2) == 0, gap, yardstick))
    evidence = count * far / (count * far + threshold)
    return Layer(lives, far, gap, spread, caution, weight, threshold, evidence, hidden)


@triton.jit
def _pool(given, job, moments, c):
    """In fp64, and about the first image. A norm over tokens has thousands, which may be all but alike."""
    first_mean, first_var = images_from(given, job, 0, c, 1)[2:]
    first_mean, first_root = first_mean.to(tl.float64), root_of(first_var).to(tl.float64)
    zeros = tl.zeros((1, WIDTH), tl.float64)
    means, roots, mean_squares, root_squares = zeros, zeros, zeros, zeros
    start = 0
    while start < job.images:
        _, inside, mean, var = images_from(given, job, start, c, IMAGES)
        a, b = tl.where(inside, mean - first_mean, 0.0), tl.where(inside, root_of(var) - first_root, 0.0)
        means, roots = means + over_rows(a), roots + over_rows(b)
        mean_squares, root_squares = mean_squares + over_rows(a * a), root_squares + over_rows(b * b)
        start += IMAGES

    square, images = (read(given.variance, job, c, 1.0) + job.eps).to(tl.float64), job.images
    mean = (first_mean - read(given.origin, job, c, 0.0) + means / images) / tl.sqrt(square)
    root = (first_root + roots / images) / tl.sqrt(square)
    mean_scatter = (mean_squares - means * means / images) / (square * images)
    root_scatter = (root_squares - roots * roots / images) / (square * images)
    if given.before is not None:
        old, share = stored(given.before, job, c, 1.0), job.share
        to_mean, to_root = mean - old[0], root - old[1]
        mean, root = old[0] + share * to_mean, old[1] + share * to_root
        mean_scatter = (1 - share) * (old[2] + share * to_mean * to_mean) + share * mean_scatter
        root_scatter = (1 - share) * (old[3] + share * to_root * to_root) + share * root_scatter
    store(moments, job, c, (mean, root, mean_scatter, root_scatter))


@triton.jit
def channel(given, job, moments, c):
    m, known = stored(moments, job, c, 1.0), read(given.variance, job, c, 1.0)
    square, scatter = known + job.eps, m[2] + m[3]
    variance = m[1] * m[1] + scatter + job.eps / square
    origin, live = read(given.origin, job, c, 0.0), ((known > job.eps) & (c < job.channels)).to(known.dtype)
    return Channel(
        m[0], m[1], m[2], m[3], origin, tl.sqrt(square), live, scatter, variance, tl.sqrt(variance)
    )


@triton.jit
def moved(given, job, layer, k, c):
    weight = tl.where(is_wary(job, k), layer.weight * layer.weight, layer.weight)
    unit = tl.sqrt(1 - weight + weight * k.variance)
    progress = weight * k.root * (1 + k.root) / (unit * (1 + unit))
    progress = tl.where(progress == progress, progress, 1.0)
    shift, scale = (1 - progress) * k.mean, 1 / unit
    findings, pushes = tl.full((FINDINGS, WIDTH), 1, unit.dtype), (unit, unit)
    if given.down is not None:
        left = tl.log(k.root) - tl.log(unit)
        parts = tl.where(left < 0, 0.0, left), tl.where(left > 0, 0.0, left), -tl.log(unit), shift
        others = k.mean - shift, k.mean_scatter / k.variance, k.deviation_scatter / k.variance
        for f in tl.static_range(FINDINGS - 1):
            findings = tl.where(rows(FINDINGS) == f, (parts + others)[f], findings)
        tamed = asinh(findings)
        pushes = _push(given, job, layer, tamed, 0, c), _push(given, job, layer, tamed, 1, c)
        scale, shift = scale * tl.exp(layer.evidence * pushes[0]), shift + layer.evidence * pushes[1]
    return Move(weight, unit, progress, findings, pushes, scale, shift - scale * k.mean)


@triton.jit
def _push(given, job, layer, tamed, j, c):
    own = over_rows(tamed * tl.load(given.coefficients + 2 * rows(FINDINGS) + j))
    x = job.heed * own + job.pace * over_rows(layer.hidden * read_up(given, job, j, c))
    e = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, e - 1, 1 - e) / (1 + e)  # tanh, which only a vendor's library has


@triton.jit
def is_wary(job, k):
    return (job.depth > 0) & (k.variance < 1)


@triton.jit
def deviation(given, job, c):
    var = read(given.centre_var, job, c, 1.0)
    return var if given.centre_var is None else tl.sqrt(var + job.eps)
