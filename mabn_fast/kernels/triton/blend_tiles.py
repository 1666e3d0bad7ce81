# mypy: allow-untyped-defs
"""The blend's loads, stores and sums.

A tile is [rows, WIDTH channels]. Its rows are images, ranks or findings, and a channel's own value has one.
Past the last channel, values are finite and cotangents zero, so nothing there reaches a sum.
"""

import triton
import triton.language as tl

from mabn_fast.kernels import blend

WIDTH, IMAGES = tl.constexpr(128), tl.constexpr(8)
FINDINGS, RANK, TINY = tl.constexpr(blend.FINDINGS), tl.constexpr(blend.RANK), tl.constexpr(blend.TINY)


@triton.jit
def rows(COUNT: tl.constexpr):
    return tl.arange(0, COUNT)[:, None]


@triton.jit
def columns(start):
    return start + tl.arange(0, WIDTH)[None, :]


@triton.jit
def total(tile):
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def over_rows(tile):
    return tl.sum(tile, 0, keep_dims=True)


@triton.jit
def read(table, job, c, ABSENT: tl.constexpr):
    if table is None:
        return tl.full((1, WIDTH), ABSENT, job.eps.dtype)
    else:
        return tl.load(table + c, c < job.channels, ABSENT)


@triton.jit
def place(part, job, c):
    """The domain's, in [parts, domains, channels]."""
    return (part * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * job.channels + c


@triton.jit
def read_own(table, part, job, c, ABSENT: tl.constexpr):
    return read(table if table is None else table + place(part, job, 0), job, c, ABSENT)


@triton.jit
def stored(table, job, c, ABSENT: tl.constexpr):
    """Four moments, or their cotangents."""
    means = read_own(table, 0, job, c, ABSENT), read_own(table, 1, job, c, ABSENT)
    return means[0], means[1], read_own(table, 2, job, c, ABSENT), read_own(table, 3, job, c, ABSENT)


@triton.jit
def store(table, job, c, parts):
    for part in tl.static_range(4):
        tl.store(table + place(part, job, c), parts[part].to(job.eps.dtype), c < job.channels)


@triton.jit
def images_from(given, job, start, c, COUNT: tl.constexpr):
    """Of the domain's images: their offsets, which of those exist, and their means and variances."""
    image = start + rows(COUNT)
    at, inside = (job.first + image) * job.channels + c, (image < job.images) & (c < job.channels)
    return at, inside, tl.load(given.mean + at, inside, 0.0), tl.load(given.var + at, inside, 1.0)


@triton.jit
def in_down(job, j, c):
    """Offsets in [2, channels, rank], and which of them exist."""
    return (j * job.channels + c) * job.rank + rows(RANK), (rows(RANK) < job.rank) & (c < job.channels)


@triton.jit
def in_up(job, j, c):
    """Likewise in [rank, 2, channels]."""
    return (2 * rows(RANK) + j) * job.channels + c, (rows(RANK) < job.rank) & (c < job.channels)


@triton.jit
def read_down(given, job, j, c):
    at, inside = in_down(job, j, c)
    return tl.load(given.down + at, inside, 0.0)


@triton.jit
def read_up(given, job, j, c):
    at, inside = in_up(job, j, c)
    return tl.load(given.up + at, inside, 0.0)


@triton.jit
def root_of(var):
    return tl.sqrt(var + TINY * TINY)


@triton.jit
def asinh(x):
    size = tl.log(tl.abs(x) + tl.sqrt(1 + x * x))
    return tl.where(x < 0, -size, size)
