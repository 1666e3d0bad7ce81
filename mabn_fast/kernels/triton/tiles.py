# mypy: allow-untyped-defs
"""What the kernels share: where a program is, and its loads, stores, masks and sums.

A tile is [T.height lines, T.width columns]. A pointer that is None marks an absent input or an
unwanted output, and its code is not compiled.
"""

import triton
import triton.language as tl


@triton.jit
def check_indices(domain, images, domains):
    """The whole grid shares this check. Until it fails, a bad index reads row 0 or matches no domain."""
    if domain is not None:
        first = tl.program_id(0).to(tl.int64) * 128
        while first < images:
            image = first + tl.arange(0, 128)
            index = tl.load(domain + image, image < images, 0)
            assert tl.max(((index < 0) | (index >= domains)).to(tl.int32)) == 0, (
                "domain index is out of range"
            )
            first += tl.num_programs(0).to(tl.int64) * 128


@triton.jit
def locate(domain, domains, lines, packs, steps, T: tl.constexpr):
    """Returns the program's `walk`, for `site`, and its `owner`: whose coefficients and sums it has."""
    lines, length = tl.cast(lines, tl.int64), tl.cast(packs, tl.int64) * T.pack
    down, along = (lines + T.height - 1) // T.height, (length + T.width - 1) // T.width
    groups = (along if T.channels_last else down).to(tl.int32)
    chunks = ((down if T.channels_last else along).to(tl.int32) + steps - 1) // steps
    row, group = tl.program_id(0) // groups, (tl.program_id(0) % groups).to(tl.int64)
    slab, start = (row // chunks).to(tl.int64), (row % chunks).to(tl.int64) * steps

    index = slab
    if T.slab == "image":
        index = slab * 0
        if domain is not None:
            index = tl.load(domain + slab)
            index = tl.where((index >= 0) & (index < domains), index, 0)
    if T.channels_last:
        channel, channels = group * T.width + tl.arange(0, T.width)[None, :], length
    else:
        channel, channels = group * T.height + tl.arange(0, T.height)[:, None], lines
    return (slab, group, start, lines, length), (index, channel, channels, row.to(tl.int64))


@triton.jit
def _window(first_line, first_column, length, live_lines, WIDTH: tl.constexpr, T: tl.constexpr):
    """In lines of `length`: a 64-bit base, 32-bit offsets from it, and which of them are live."""
    line, column = tl.arange(0, T.height)[:, None], tl.arange(0, WIDTH)[None, :]
    live = live_lines & (column < tl.minimum(length - first_column, WIDTH).to(tl.int32))
    return first_line * length + first_column, line * length.to(tl.int32) + column, live


@triton.jit
def site(domain, walk, step, T: tl.constexpr):
    """One tile's window on the activations, and its window on the mask's bytes."""
    slab, group, start, lines, length = walk
    top = (start + step if T.channels_last else group) * T.height
    left = (group if T.channels_last else start + step) * T.width
    line = tl.arange(0, T.height)[:, None]
    live = line < tl.minimum(lines - top, T.height).to(tl.int32)
    if T.slab == "domain":
        live = tl.load(domain + top + line, live, -1) == slab
    if T.slab == "image":
        top += slab * lines
    in_mask = _window(top, left // 8, (length + 7) // 8, live, T.width // 8, T)
    return _window(top, left, length, live, T.width, T), in_mask


@triton.jit
def coefficient(table, stride, owner):
    index, channel, channels, _ = owner
    return tl.load(table + index * stride + channel, channel < channels, 1.0)


@triton.jit
def inverse_deviation(var, EPS: tl.constexpr):
    return tl.rsqrt(var + tl.full(var.shape, EPS, var.dtype))


@triton.jit
def read(pointer, at):
    """In fp32, or fp64 for fp64. Zero where not live."""
    values = tl.load(pointer + at[0] + at[1], at[2], 0.0)
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def write(pointer, at, values):
    tl.store(pointer + at[0] + at[1], values.to(pointer.dtype.element_ty), at[2])


@triton.jit
def read_mask(mask, at, T: tl.constexpr):
    bits = tl.load(mask + at[0] + at[1], at[2], 0).to(tl.int32)[:, :, None] >> tl.arange(0, 8)[None, None, :]
    return (bits & 1).reshape(T.height, T.width) != 0


@triton.jit
def write_mask(mask, at, keep, T: tl.constexpr):
    bits = keep.to(tl.int32).reshape(T.height, T.width // 8, 8) << tl.arange(0, 8)[None, None, :]
    tl.store(mask + at[0] + at[1], tl.sum(bits, 2).to(tl.uint8), at[2])


@triton.jit
def zero_tile(dtype: tl.constexpr, T: tl.constexpr):
    return tl.zeros((tl.constexpr(T.height), tl.constexpr(T.width)), dtype)


@triton.jit
def by_channel(terms, T: tl.constexpr):
    return tl.sum(terms, 0 if T.channels_last else 1, keep_dims=True)


@triton.jit
def write_sums(partial, owner, sums):
    """Into the program's row of [rows, channels]."""
    _, channel, channels, row = owner
    tl.store(partial + row * channels + channel, sums, channel < channels)
