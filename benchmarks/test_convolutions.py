"""Our convolutions against torch's, forward and backward, on ResNet-50's shapes."""

from copy import deepcopy

import pytest
import torch
from common import LAYOUTS, assert_same, listed, ratio

from mabn_fast.functional.convolution import kernels_for, run
from mabn_fast.kernels.convolution import Use

STAGES = [(64, 56), (128, 28), (256, 14), (512, 7)]  # channels and side
# Inputs, outputs, taps, stride and the input's side.
SHAPES = {
    "3x3": [(c, c, 3, 1, side) for c, side in STAGES],
    "1x1 and strided": [
        *[(a, b, 1, 1, side) for c, side in STAGES for a, b in ((c, 4 * c), (4 * c, c))],
        *[(c, c, 3, 2, 2 * side) for c, side in STAGES[1:]],
    ],
}
CASES = [("3x3", True, 0), ("3x3", False, 0), *[("1x1 and strided", True, zeros) for zeros in (0, 0.5, 0.75)]]


def as_before_a_norm(layer, x):
    tensors = x, layer.weight, None
    return run(kernels_for(*tensors, layer.stride, layer.padding, 1, 1, Use(meets_norm=True)), *tensors)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "frozen", "zeros"), CASES)
def test_forward_and_backward(race, record, device, quick, kind, frozen, zeros):
    if device.type != "cpu":
        pytest.skip("not a CPU")

    def activation(channels, side):
        return torch.rand(1 if quick else 16, channels, side, side).sub_(zeros).relu_()

    work = [
        (
            torch.nn.Conv2d(a, b, taps, stride, taps // 2, bias=False),
            activation(a, side),
            activation(b, side // stride),
        )
        for a, b, taps, stride, side in SHAPES[kind][-1 if quick else 0 :]
    ]

    def sweep(call, layout):
        ready = [
            (
                deepcopy(layer).requires_grad_(not frozen).to(memory_format=LAYOUTS[layout]),
                x.clone(memory_format=LAYOUTS[layout]).requires_grad_(),
                dy.contiguous(memory_format=LAYOUTS[layout]),
            )
            for layer, x, dy in work
        ]
        return lambda: [
            torch.autograd.grad(call(layer, x), [x] if frozen else [layer.weight, x], dy)[0]
            for layer, x, dy in ready
        ]

    stock = {f"stock {layout}": sweep(lambda layer, x: layer(x), layout) for layout in LAYOUTS}
    ours = sweep(as_before_a_norm, "channels-last")
    for rival in stock.values():
        for result, expected in zip(ours(), rival(), strict=True):
            assert_same(result, expected, 1e-5)
    seconds = race({"ours": ours} | stock, rounds=5 if kind == "3x3" else 3)
    gain = ratio(min(seconds[name] for name in stock), seconds["ours"])
    inputs = f"{'frozen' if frozen else 'trained'} weights, {zeros:.0%} zeros"
    record(f"{kind} convolutions, forward and backward, {inputs}", f"{gain} stock", listed(seconds))
