# mypy: allow-untyped-defs
"""One pass over the activations for each operator. geometry.py has the mapping.

With s = 1 / sqrt(var + eps), h = (x - mean) * s, z = weight * h + bias + residual, m = f'(z) and g = m * dy.
Each table comes with its row stride.
Loops are `while`, since Triton 3.6 can't interpret `range` with numpy 2.4.
"""

import triton
import triton.language as tl

from mabn_fast.kernels.triton.activations import chained, gated, masked, passes, rectified
from mabn_fast.kernels.triton.tiles import (
    by_channel,
    check_indices,
    coefficient,
    inverse_deviation,
    locate,
    read,
    read_mask,
    site,
    write,
    write_mask,
    write_sums,
    zero_tile,
)

# Otherwise Triton compiles again whenever one of these becomes 1 or a multiple of 16.
kernel = triton.jit(do_not_specialize=["images", "domains", "lines", "packs", "steps"])


@triton.jit
def _z(centred, scale, offset, residual, at):
    z = centred * scale + offset
    if residual is not None:
        z += read(residual, at)
    return z


# fmt: off
@kernel
def forward(x, residual, y, mask,
            mean, mean_stride, var, var_stride, weight, weight_stride, bias, bias_stride,
            domain, images, domains, lines, packs, steps,
            T: tl.constexpr, EPS: tl.constexpr, F: tl.constexpr):
    """y = f(z). Two passes, or three with a residual."""
    walk, owner = locate(domain, domains, lines, packs, steps, T)
    s = inverse_deviation(coefficient(var, var_stride, owner), EPS)
    centre, scale = coefficient(mean, mean_stride, owner), coefficient(weight, weight_stride, owner) * s
    shift = coefficient(bias, bias_stride, owner)
    step = 0
    while step < steps:
        at, in_mask = site(domain, walk, step, T)
        z = _z(read(x, at) - centre, scale, shift, residual, at)
        if F.is_gated:
            write(y, at, gated(z, F)[0])
        elif F.kind != "none":
            write(y, at, rectified(z, F))
            if mask is not None:
                write_mask(mask, in_mask, passes(z, F), T)
        else:
            write(y, at, z)
        step += 1
    check_indices(domain, images, domains)


@kernel
def backward(dy, x, residual, mask, dx, dresidual, dweight, dbias,
             mean, mean_stride, var, var_stride, weight, weight_stride, p, p_stride, q, q_stride,
             share, share_stride, bias, bias_stride,
             domain, images, domains, lines, packs, steps,
             T: tl.constexpr, EPS: tl.constexpr, F: tl.constexpr):
    """dx = weight * s * g + p * h + q; dresidual = g; dweight = sum(g * h); dbias = sum(g).

    Two passes for the sums alone, four for everything, and one more if z needs the residual.
    """
    walk, owner = locate(domain, domains, lines, packs, steps, T)
    s = inverse_deviation(coefficient(var, var_stride, owner), EPS)
    centre, scale = coefficient(mean, mean_stride, owner), coefficient(weight, weight_stride, owner) * s
    if p is not None:
        slope = coefficient(p, p_stride, owner) * s
    if q is not None:
        shift = coefficient(q, q_stride, owner)
    if share is not None:
        factor = -scale * coefficient(share, share_stride, owner)
        slope, shift = slope * factor, shift * factor
    if F.is_gated:
        offset = coefficient(bias, bias_stride, owner)
    weighted, plain = zero_tile(s.dtype, T), zero_tile(s.dtype, T)
    step = 0
    while step < steps:
        at, in_mask = site(domain, walk, step, T)
        g = read(dy, at)
        centred = -centre
        if x is not None:
            centred = read(x, at) - centre
        if F.is_gated:
            z = tl.where(at[2], _z(centred, scale, offset, residual, at), 0.0)
            g = chained(z, g, gated(z, F)[1], F)
        elif mask is not None:
            g = masked(read_mask(mask, in_mask, T), g, F)
        if dx is not None:
            pulled = g * scale
            if p is not None:
                pulled += centred * slope
            if q is not None:
                pulled += shift
            write(dx, at, pulled)
        if dresidual is not None:
            write(dresidual, at, g)
        if dweight is not None:
            weighted += g * centred
            plain += g
        step += 1
    if dweight is not None:
        write_sums(dweight, owner, by_channel(weighted, T) * s)
        write_sums(dbias, owner, by_channel(plain, T))
    check_indices(domain, images, domains)


@kernel
def double_backward(dy, x, residual, mask, u, v, d_dy, d_x, d_residual, d_weight, d_bias,
                    mean, mean_stride, var, var_stride, weight, weight_stride, p, p_stride, q, q_stride,
                    bias, bias_stride,
                    domain, images, domains, lines, packs, steps,
                    T: tl.constexpr, EPS: tl.constexpr, F: tl.constexpr):
    """With t = weight * s * u + v + p * h + q and c = f''(z) * dy * t: d_dy = m * t;
    d_x = p * s * g + weight * s * c; d_residual = c; d_weight = sum(s * g * u + c * h); d_bias = sum(c).

    Up to six passes, or eight with c. The compiler drops the loads that no wanted output needs.
    """
    walk, owner = locate(domain, domains, lines, packs, steps, T)
    s = inverse_deviation(coefficient(var, var_stride, owner), EPS)
    centre, scale = coefficient(mean, mean_stride, owner), coefficient(weight, weight_stride, owner) * s
    slope = tl.zeros(s.shape, s.dtype)
    if p is not None:
        slope = coefficient(p, p_stride, owner) * s
    if q is not None:
        shift = coefficient(q, q_stride, owner)
    if F.is_gated:
        offset = coefficient(bias, bias_stride, owner)
    weighted, plain = zero_tile(s.dtype, T), zero_tile(s.dtype, T)
    step = 0
    while step < steps:
        at, in_mask = site(domain, walk, step, T)
        g = read(dy, at)
        centred = -centre if x is None else read(x, at) - centre
        t = zero_tile(s.dtype, T)
        if u is not None:
            cotangent = read(u, at)
            t = cotangent * scale
        if v is not None:
            t += read(v, at)
        if p is not None:
            t += centred * slope
        if q is not None:
            t += shift
        if F.is_gated:
            z = tl.where(at[2], _z(centred, scale, offset, residual, at), 0.0)
            _, m, curvature = gated(z, F)
            g, t, c = chained(z, g, m, F), chained(z, t, m, F), chained(z, g * t, curvature, F)
            weighted += c * centred
            plain += c
        elif mask is not None:
            keep = read_mask(mask, in_mask, T)
            g, t = masked(keep, g, F), masked(keep, t, F)
        if d_dy is not None:
            write(d_dy, at, t)
        if d_x is not None:
            write(d_x, at, g * slope + c * scale if F.is_gated else g * slope)
        if d_residual is not None:
            write(d_residual, at, c)
        if d_weight is not None and u is not None:
            weighted += g * cotangent
        step += 1
    if d_weight is not None:
        write_sums(d_weight, owner, by_channel(weighted, T) * s)
    if d_bias is not None:
        write_sums(d_bias, owner, by_channel(plain, T))
    check_indices(domain, images, domains)


@kernel
def statistics(x, counts, pivots, offsets, squares,
               domain, images, domains, lines, packs, steps, T: tl.constexpr):
    """Each chunk's count, and its sums of x - pivot and of their squares. One pass.

    The pivot is the mean of the first tile: near a large mean, and not carried off by one outlier.
    """
    walk, owner = locate(domain, domains, lines, packs, steps, T)
    zeros = zero_tile(pivots.dtype.element_ty, T)
    count, total = zeros, zeros
    step = 0
    while step < (steps if T.slab == "domain" else 1):  # there, the first tile may hold none of ours
        at, _ = site(domain, walk, step, T)
        count, total = count + at[2].to(zeros.dtype), total + read(x, at)
        step += 1
    pivot = by_channel(total, T) / tl.maximum(by_channel(count, T), 1.0)

    count, total, square = zeros, zeros, zeros
    step = 0
    while step < steps:
        at, _ = site(domain, walk, step, T)
        offset = tl.where(at[2], read(x, at) - pivot, 0.0)
        count, total, square = count + at[2].to(zeros.dtype), total + offset, square + offset * offset
        step += 1
    write_sums(counts, owner, by_channel(count, T))
    write_sums(pivots, owner, pivot)
    write_sums(offsets, owner, by_channel(total, T))
    write_sums(squares, owner, by_channel(square, T))
    check_indices(domain, images, domains)
# fmt: on
