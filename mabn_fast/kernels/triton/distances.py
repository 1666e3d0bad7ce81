# mypy: allow-untyped-defs
"""The distance of each domain's statistics from the stored ones. A program takes one domain."""

import triton
import triton.language as tl

from mabn_fast.kernels.triton.tiles import coefficient


# fmt: off
@triton.jit(do_not_specialize=["channels"])
def average(mean, mean_stride, var, var_stride, old_mean, old_mean_stride, old_var, old_var_stride,
            distance, channels, EPS: tl.constexpr):
    """Of gap / (gap + old_var + eps). Past the last channel every table reads 1, so the gap is 0."""
    index, first = tl.program_id(0).to(tl.int64), 0
    total = tl.zeros((256,), distance.dtype.element_ty)
    while first < channels:
        owner = index, first + tl.arange(0, 256), channels, index
        old = coefficient(old_var, old_var_stride, owner)
        shift = coefficient(mean, mean_stride, owner) - coefficient(old_mean, old_mean_stride, owner)
        stretch = _root(coefficient(var, var_stride, owner)) - _root(old)
        gap = shift * shift + stretch * stretch
        total += gap / (gap + old + tl.full(old.shape, EPS, old.dtype))
        first += 256
    tl.store(distance + index, tl.sum(total) / channels)
# fmt: on


@triton.jit
def _root(values):
    """Triton's own is approximate in fp32, and a difference of two would show it."""
    return tl.sqrt(values.to(tl.float64)).to(values.dtype)
