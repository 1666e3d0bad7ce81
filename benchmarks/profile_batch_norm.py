"""How far BN + add + ReLU is from its floor on a CPU, and why: python benchmarks/profile_batch_norm.py"""

from statistics import median
from timeit import timeit

import torch
from test_kernels import RESNET50, fused, layers_by_layout, sweep

from mabn_fast.engine.allocator import reuse_freed_memory
from mabn_fast.kernels.activations import Activation
from mabn_fast.kernels.interface import Derivative, Normaliser, Problem
from mabn_fast.kernels.selection import backend_for

RELU = Activation("relu")
PASSES = 7  # three forward, four backward


@torch.no_grad()
def kernels_alone(layers):
    backend, problem = backend_for(torch.device("cpu")), Problem(None, 1, True)
    for (x, residual, weight, bias), mean, var, dy in layers:
        norm = Normaliser(mean, var, weight, 1e-5)
        _y, mask = backend.forward(problem, norm, x, bias, residual, RELU, True)
        backend.backward(problem, norm, dy, x, Derivative(RELU, mask), (True, True, True))


if __name__ == "__main__":
    reuse_freed_memory()
    layers = layers_by_layout(RESNET50, 16, "cpu")["channels-last"]
    source, target = (torch.randn(32, 256, 56, 56) for _ in range(2))
    parts = lambda: target.copy_(source), lambda: kernels_alone(layers), lambda: sweep(fused, layers)
    rounds = [[timeit(part, number=1) for part in parts] for _ in range(11)]
    copy, kernels, whole = (1000 * median(seconds) for seconds in zip(*rounds, strict=True))
    floor = copy * PASSES * sum(dy.nbytes for *_, dy in layers) / (2 * source.nbytes)
    print(f"at a copy's speed {floor:.0f} ms, kernels {kernels:.0f} ms, through autograd {whole:.0f} ms")
