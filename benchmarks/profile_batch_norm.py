"""How far BN + add + ReLU is from its floor on a CPU, and why: python benchmarks/profile_batch_norm.py"""

from statistics import median
from timeit import timeit

import torch
from test_kernels import RESNET50, fused

from mabn_fast.engine.allocator import reuse_freed_memory
from mabn_fast.kernels.interface import Normaliser, Problem
from mabn_fast.kernels.selection import backend_for

PASSES = 7  # three forward, four backward


def activation(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def layer(channels, side):
    x, residual, dy = (activation(16, channels, side, side) for _ in range(3))
    weight, bias, mean, var = (torch.rand(channels) + 0.5 for _ in range(4))
    return [t.requires_grad_() for t in (x, residual, weight, bias)], mean, var, dy


def through_autograd(layers):
    for leaves, mean, var, dy in layers:
        torch.autograd.grad(fused(*leaves, mean, var), leaves, dy)


@torch.no_grad()
def kernels_alone(layers):
    backend, problem = backend_for(torch.device("cpu")), Problem(None, 1, True)
    for (x, residual, weight, bias), mean, var, dy in layers:
        norm = Normaliser(mean, var, weight, 1e-5)
        _y, mask = backend.forward(problem, norm, x, bias, residual, True, True)
        backend.backward(problem, norm, dy, x, mask, (True, True, True))


if __name__ == "__main__":
    reuse_freed_memory()
    layers = [each for channels, side, repeats in RESNET50 for each in [layer(channels, side)] * repeats]
    source, target = (activation(32, 256, 56, 56) for _ in range(2))
    parts = lambda: target.copy_(source), lambda: kernels_alone(layers), lambda: through_autograd(layers)
    rounds = [[timeit(part, number=1) for part in parts] for _ in range(11)]
    copy, kernels, whole = (1000 * median(seconds) for seconds in zip(*rounds, strict=True))
    floor = copy * PASSES * sum(dy.nbytes for *_, dy in layers) / (2 * source.nbytes)
    print(f"at a copy's speed {floor:.0f} ms, kernels {kernels:.0f} ms, through autograd {whole:.0f} ms")
