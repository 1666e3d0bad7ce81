"""Winograd's 3x3 convolutions against torch's, on ResNet-50's four shapes."""

from copy import deepcopy

import pytest
import torch
from common import LAYOUTS, assert_same, listed

import mabn_fast

SHAPES = [(64, 56), (128, 28), (256, 14), (512, 7)]  # channels and side


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "trained"])
def test_forward_and_backward(race, record, device, quick, frozen):
    if device.type != "cpu":
        pytest.skip("not a CPU")
    layers = [torch.nn.Conv2d(c, c, 3, padding=1, bias=False).requires_grad_(not frozen) for c, _ in SHAPES]
    inputs = [torch.randn(1 if quick else 16, c, side, side) for c, side in SHAPES]

    def sweep(prepare, layout):
        ready = [prepare(deepcopy(layer).to(memory_format=LAYOUTS[layout])) for layer in layers]
        leaves = [x.clone(memory_format=LAYOUTS[layout]).requires_grad_() for x in inputs]
        return lambda: [
            torch.autograd.grad(layer(x), [x] if frozen else [layer.weight, x], x)[0]
            for layer, x in zip(ready, leaves, strict=True)
        ]

    stock = {f"stock {layout}": sweep(lambda layer: layer, layout) for layout in LAYOUTS}
    ours = sweep(mabn_fast.convert, "channels-last")
    for rival in stock.values():
        for result, expected in zip(ours(), rival(), strict=True):
            assert_same(result, expected, 1e-5)
    seconds = race({"ours": ours} | stock, rounds=5)
    gain = min(seconds[name] for name in stock) / seconds["ours"]
    work = f"3x3 convolutions, forward and backward, {'frozen' if frozen else 'trained'} weights"
    record(work, f"{gain:.2f}x stock", listed(seconds))
