"""The operators of compiled.py, as Triton launches on the tensors' device and current stream."""

import math
from typing import Any

import torch
from torch import Tensor

from mabn_fast.kernels.blend import RANK
from mabn_fast.kernels.interface import MaybeTensor
from mabn_fast.kernels.triton import gathers, sweeps
from mabn_fast.kernels.triton.activations import formula
from mabn_fast.kernels.triton.blend import Given, blend_forward
from mabn_fast.kernels.triton.blend_backward import blend_backward
from mabn_fast.kernels.triton.geometry import GATHER_WARPS, WARPS, ceil_div, cut, gather_tile

# Triton compiles assertions only in debug mode, which would also check every integer operation.
_OPTIONS = {"num_warps": WARPS, "debug": True, "sanitize_overflow": False}


def _tables(*tables: MaybeTensor) -> list[MaybeTensor | int]:
    """Each table and its row stride."""
    return [item for t in tables for item in (t, 0 if t is None or t.dim() == 1 else t.stride(0))]


class _Job:
    def __init__(self, like: Tensor, domain: MaybeTensor, domains: int, channels_last: bool) -> None:
        self.domain, self.domains, self.device = domain, domains, like.get_device()
        self.images, self.channels = like.shape[:2]
        shape = self.images, self.channels, math.prod(like.shape[2:])
        self.geometry = cut(shape, None if domain is None else domains, channels_last, like.itemsize)

    def sweep(self, kernel: Any, *arguments: object, **constants: object) -> None:
        g = self.geometry
        sizes = self.domain, self.images, self.domains, g.lines, g.packs, g.steps
        with torch.cuda.device(self.device):
            kernel[(g.rows * g.groups,)](*arguments, *sizes, T=g.tiling, **constants, **_OPTIONS)

    def gather(self, kernel: Any, *arguments: object) -> None:
        g = self.geometry
        height, width = gather_tile(g.chunks if g.tiling.slab == "domain" else g.rows)
        sizes = self.domain, self.domains, self.channels, g.rows, g.chunks
        with torch.cuda.device(self.device):
            grid = (self.domains * ceil_div(self.channels, width),)
            kernel[grid](*arguments, *sizes, g.tiling.slab, height, width, num_warps=GATHER_WARPS)

    def new_partial(self, total: Tensor) -> Tensor:
        return total.new_empty(self.geometry.rows, self.channels)

    def partial_for(self, total: MaybeTensor) -> MaybeTensor:
        return total if total is None or self.geometry.is_final else self.new_partial(total)


def _is_empty(like: Tensor, *sums: MaybeTensor) -> bool:
    """If so, nothing is launched, and the sums are zeroed here."""
    if like.numel() == 0:
        for total in sums:
            if total is not None:
                total.zero_()
    return like.numel() == 0


def forward(*arguments: Any) -> None:
    x, residual, mean, var, weight, bias, *problem, eps, code, slope, y, mask = arguments
    if not _is_empty(x):
        job, tables = _Job(x, *problem), _tables(mean, var, weight, bias)
        job.sweep(sweeps.forward, x, residual, y, mask, *tables, EPS=eps, F=formula(code, slope))


def backward(*arguments: Any) -> None:
    dy, x, residual, mask, p, q, share, mean, var, weight, bias, *problem = arguments[:-7]
    eps, code, slope, dx, dresidual, dweight, dbias = arguments[-7:]
    if _is_empty(dy, dweight, dbias):
        return
    job, tables = _Job(dy, *problem), _tables(mean, var, weight, p, q, share, bias)
    partials = job.partial_for(dweight), job.partial_for(dbias)
    streams = dy, x, residual, mask, dx, dresidual
    job.sweep(sweeps.backward, *streams, *partials, *tables, EPS=eps, F=formula(code, slope))
    if partials[0] is not dweight:
        job.gather(gathers.sums, *partials, dweight, dbias)


def double_backward(*arguments: Any) -> None:
    dy, x, residual, mask, u, v, p, q, mean, var, weight, bias, *problem = arguments[:-8]
    eps, code, slope, d_dy, d_x, d_residual, d_weight, d_bias = arguments[-8:]
    if _is_empty(dy, d_weight, d_bias):
        return
    job, tables = _Job(dy, *problem), _tables(mean, var, weight, p, q, bias)
    partials = job.partial_for(d_weight), job.partial_for(d_bias)
    streams = dy, x, residual, mask, u, v, d_dy, d_x, d_residual
    job.sweep(sweeps.double_backward, *streams, *partials, *tables, EPS=eps, F=formula(code, slope))
    if partials[0] is not d_weight:
        job.gather(gathers.sums, *partials, d_weight, d_bias)


def statistics(*arguments: Any) -> None:
    x, *problem, momentum, mean, var, share, running_mean, running_var, batches = arguments
    if _is_empty(x, mean, var):
        share.fill_(1)
        return
    job = _Job(x, *problem)
    partials = [job.new_partial(mean) for _ in range(4)]
    job.sweep(sweeps.statistics, x, *partials)
    job.gather(gathers.moments, *partials, mean, var, share, running_mean, running_var, batches, momentum)


def blend(*arguments: Any) -> None:
    given, (seen, *numbers) = Given(*arguments[:16]), arguments[16:21]
    padded: Any = (*arguments, *[None] * 7)  # torch leaves out those at the end that have their defaults
    moments, summary, new_gamma, new_beta, positions, *cotangents, scratch, pulls, d_learned = padded[21:32]
    (rows, channels), domains = given.mean.shape, summary.numel() // 2
    rank, tables = 0 if given.up is None else len(given.up), (*given[2:5], *given[8:12])
    if rank > RANK or any(t is not None and t.numel() != channels for t in tables):
        raise RuntimeError(f"expected tables of {channels} channels, and a rank of at most {RANK}")
    job = rows // domains if given.ends is None else rows, channels, rank, seen, *numbers
    if pulls is None:
        kernel, own = blend_forward, (new_gamma, new_beta, *job)
    else:
        kernel, own = blend_backward, (*cotangents, scratch, pulls, d_learned, *job, positions)
    with torch.cuda.device(given.mean.get_device()):
        kernel[(domains,)](given, moments, summary, *own, num_warps=GATHER_WARPS)
