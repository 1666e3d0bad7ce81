"""The kernels against a plain copy, and BN + add + ReLU against stock PyTorch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from common import LAYOUTS, assert_same, listed, ratio

from mabn_fast.engine.precision import arithmetic
from mabn_fast.functional import frozen_batch_norm
from mabn_fast.kernels.activations import Activation
from mabn_fast.kernels.interface import Derivative, Normaliser, Problem
from mabn_fast.kernels.reference import REFERENCE
from mabn_fast.kernels.selection import backend_for

# Channels, side and number of ResNet-50's 53 batch norm layers at 224 px.
RESNET50 = [
    *[(64, 112, 1), (64, 56, 6), (256, 56, 4), (128, 56, 1), (128, 28, 7), (512, 28, 5)],
    *[(256, 28, 1), (256, 14, 11), (1024, 14, 7), (512, 14, 1), (512, 7, 5), (2048, 7, 4)],
]


@pytest.fixture(params=["native", "triton"])
def backend(request, device, monkeypatch):
    if request.param == "triton" and device.type != "cuda":
        pytest.skip("Triton needs a GPU")
    monkeypatch.setenv("MABN_FAST_BACKEND", "triton" if request.param == "triton" else device.type)
    return backend_for(device)


def primitives(backend, problem, norm, x, dy, u, v):
    """Each kernel in its fullest form, with the number of activations that it reads and writes."""
    table, relu = norm.weight, Activation("relu")
    forward = partial(backend.forward, problem, norm, x, table, u, relu, True)
    m = Derivative(relu, forward()[1])
    return {
        "forward": (3, forward),
        "backward": (4, partial(backend.backward, problem, norm, dy, x, m, (True,) * 3)),
        "double backward": (
            6,
            partial(backend.double_backward, problem, norm, dy, x, m, (u, v, table, table), (True,) * 4),
        ),
        "statistics": (1, partial(backend.statistics, problem, x)),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bandwidth(race, record, backend, device, quick, layout, dtype):
    count = 2 if quick else 128 if device.type == "cuda" else 32
    x, dy, u, v = (
        torch.randn(count, 256, 56, 56, device=device).to(dtype, memory_format=LAYOUTS[layout])
        for _ in range(4)
    )
    problem = Problem(torch.arange(count, device=device) * 2 // count, 2, layout == "channels-last")
    norm = Normaliser(*(torch.rand(3, 2, 256, device=device) + 0.5), 1e-5)
    kernels = primitives(backend, problem, norm, x, dy, u, v)
    for name, (_, oracle) in primitives(REFERENCE, problem, norm, x, dy, u, v).items():
        assert_same(kernels[name][1]()[0], oracle()[0], 1e-2 if dtype == torch.bfloat16 else 1e-3)

    target = x.clone()
    kernels["copy"] = 2, lambda: target.copy_(x)
    seconds = race({name: run for name, (_, run) in kernels.items()}, rounds=15)
    speeds = {name: passes * x.nbytes / seconds[name] / 1e9 for name, (passes, _) in kernels.items()}
    copy = speeds.pop("copy")
    record(
        f"{backend.name} kernels, {layout}, {str(dtype).removeprefix('torch.')}",
        " / ".join(f"{speed / copy:.0%}" for speed in speeds.values()) + " of a copy",
        ", ".join(f"{name} {speed:.1f}" for name, speed in (speeds | {"copy": copy}).items()) + " GB/s",
    )


def eager(x, residual, weight, bias, mean, var):
    return F.batch_norm(x, mean, var, weight, bias).add_(residual).relu_()


def fused(x, residual, weight, bias, mean, var):
    return frozen_batch_norm(x, mean, var, weight, bias, residual=residual, activation="relu")


def layers_by_layout(shapes, count, device):
    layers = {layout: [] for layout in LAYOUTS}
    for channels, side, repeats in shapes:
        activations = torch.randn(3, count, channels, side, side, device=device)
        weight, bias, mean, var = (torch.rand(channels, device=device) + 0.5 for _ in range(4))
        for layout, memory_format in LAYOUTS.items():
            x, residual, dy = (t.clone(memory_format=memory_format) for t in activations)
            leaves = [t.requires_grad_() for t in (x, residual, weight, bias)]
            layers[layout] += [(leaves, mean, var, dy)] * repeats
    return layers


def sweep(function, layers):
    for leaves, mean, var, dy in layers:
        gradients = torch.autograd.grad(function(*leaves, mean, var), leaves, dy)
    return gradients


@pytest.mark.parametrize("rival", ["eager", pytest.param("compiled", marks=pytest.mark.full)])
def test_batch_norm_add_relu(race, record, backend, device, quick, rival):
    if quick and rival == "compiled":
        pytest.skip("compiling is never quick")
    count, shapes = (2, RESNET50[-1:]) if quick else (64 if device.type == "cuda" else 16, RESNET50)
    if rival == "compiled" and device.type == "cpu":  # each shape takes it seconds
        shapes = [shape for shape in shapes if shape[2] > 4]
    layers = layers_by_layout(shapes, count, device)

    compiled = torch.compile(eager, dynamic=False)
    functions = {"ours": fused, rival: eager if rival == "eager" else compiled}
    contenders = {
        f"{name} {layout}": partial(sweep, f, layers[layout])
        for name, f in functions.items()
        for layout in LAYOUTS
    }
    expected = sweep(eager, layers["NCHW"])
    # Nothing here uses TF32, but the compiler would start again when `race` allows it.
    with torch._dynamo.config.patch(recompile_limit=64), arithmetic("tf32"):
        for contender in contenders.values():
            for ours, theirs in zip(contender(), expected, strict=True):
                assert_same(ours, theirs, 1e-2)
        seconds = race(contenders, rounds=7 if rival == "eager" else 3)

    best = {name: min(seconds[f"{name} {layout}"] for layout in LAYOUTS) for name in functions}
    ratios = f"{ratio(best[rival], best['ours'])} {rival}"
    record(
        f"BN + add + ReLU, forward and backward, {len(layers['NCHW'])} layers ({backend.name})",
        ratios,
        listed(seconds),
    )
