# mypy: allow-untyped-defs
"""Adds rows of partial sums by domain, in a fixed order. A program takes one domain and WIDTH channels."""

import triton
import triton.language as tl

kernel = triton.jit(do_not_specialize=["domains", "rows", "chunks"])


@triton.jit
def _locate(domains, channels, rows, chunks, SLAB: tl.constexpr, WIDTH: tl.constexpr):
    """The program's domain and channels, and the range of rows that can hold its sums."""
    index = tl.program_id(0) % domains
    channel = (tl.program_id(0) // domains).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    begin, end = index * 0, rows
    if SLAB == "domain":
        begin, end = index * chunks, (index + 1) * chunks
    return index, channel, index.to(tl.int64) * channels + channel, begin, end


@triton.jit
def _site(domain, index, channel, channels, first, end, chunks, SLAB: tl.constexpr, HEIGHT: tl.constexpr):
    row = first + tl.arange(0, HEIGHT)[:, None]
    ours = row < end
    if SLAB == "image" and domain is not None:
        ours = tl.load(domain + row // chunks, ours, -1) == index
    return row.to(tl.int64) * channels + channel, ours & (channel < channels)


@triton.jit
def _follow(running, new, momentum, live):
    """Several threads may hold one entry, so all must read it before any writes."""
    moved = tl.load(running, live, 0.0).to(tl.float64) * (1 - momentum) + new * momentum
    tl.debug_barrier()
    tl.store(running, moved.to(running.dtype.element_ty), live)


@triton.jit
def _count(batches):
    counted = tl.load(batches) + 1
    tl.debug_barrier()
    tl.store(batches, counted)


# fmt: off
@kernel
def sums(first_partial, second_partial, first_total, second_total,
         domain, domains, channels, rows, chunks,
         SLAB: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """The second pair may be None."""
    index, channel, entry, row, end = _locate(domains, channels, rows, chunks, SLAB, WIDTH)
    first = tl.zeros((HEIGHT, WIDTH), first_total.dtype.element_ty)
    second = first
    while row < end:
        at, live = _site(domain, index, channel, channels, row, end, chunks, SLAB, HEIGHT)
        first += tl.load(first_partial + at, live, 0.0)
        if second_total is not None:
            second += tl.load(second_partial + at, live, 0.0)
        row += HEIGHT
    tl.store(first_total + entry, tl.sum(first, 0, keep_dims=True), channel < channels)
    if second_total is not None:
        tl.store(second_total + entry, tl.sum(second, 0, keep_dims=True), channel < channels)


@kernel
def moments(counts, pivots, offsets, squares, mean, var, share,
            running_mean, running_var, batches, momentum: tl.float64,
            domain, domains, channels, rows, chunks,
            SLAB: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """The mean first, then each chunk's squares moved from its pivot to that mean. In fp64."""
    index, channel, entry, begin, end = _locate(domains, channels, rows, chunks, SLAB, WIDTH)
    zeros = tl.zeros((HEIGHT, WIDTH), tl.float64)
    count, total, row = zeros, zeros, begin
    while row < end:
        at, live = _site(domain, index, channel, channels, row, end, chunks, SLAB, HEIGHT)
        n = tl.load(counts + at, live, 0.0).to(tl.float64)
        count += n
        total += n * tl.load(pivots + at, live, 0.0) + tl.load(offsets + at, live, 0.0)
        row += HEIGHT
    size = tl.maximum(tl.sum(count, 0, keep_dims=True), 1.0)
    centre = tl.sum(total, 0, keep_dims=True) / size

    total, row = zeros, begin
    while row < end:
        at, live = _site(domain, index, channel, channels, row, end, chunks, SLAB, HEIGHT)
        gap = tl.load(pivots + at, live, 0.0) - centre
        moved = gap * (gap * tl.load(counts + at, live, 0.0) + 2 * tl.load(offsets + at, live, 0.0))
        total += tl.load(squares + at, live, 0.0) + moved
        row += HEIGHT
    spread = tl.sum(total, 0, keep_dims=True) / size
    spread, live = tl.where(spread < 0, 0.0, spread), channel < channels
    tl.store(mean + entry, centre.to(mean.dtype.element_ty), live)
    tl.store(var + entry, spread.to(var.dtype.element_ty), live)
    tl.store(share + entry, (1 / size).to(share.dtype.element_ty), live)
    if batches is not None:
        _follow(running_mean + entry, centre, momentum, live)
        _follow(running_var + entry, spread * (size / (size - 1)), momentum, live)
        if tl.program_id(0) == 0:
            _count(batches)
# fmt: on
