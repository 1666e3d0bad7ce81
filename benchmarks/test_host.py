"""What a layer costs when its arithmetic is next to nothing."""

import copy

import pytest
import torch
from common import assert_same, ratio
from torch import nn

import mabn_fast

CALLS = 20


@pytest.mark.parametrize("mode", ["training", "frozen"])
def test_small_layer(race, record, device, mode):
    stock = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(inplace=True)).to(device).train(mode == "training")
    x, dy = torch.randn(2, 2, 16, 4, 4, device=device)

    def calls(module):
        leaves = [x.clone().requires_grad_(), *module.parameters()]
        return lambda: [torch.autograd.grad(module(leaves[0]), leaves, dy) for _ in range(CALLS)][-1][0]

    sides = {"ours": calls(mabn_fast.convert(copy.deepcopy(stock))), "stock": calls(stock)}
    assert_same(sides["ours"](), sides["stock"](), 1e-4)
    seconds = race(sides, rounds=100)
    detail = ", ".join(f"{name} {value / CALLS * 1e6:.0f} us" for name, value in seconds.items())
    work = f"Host time of a small BN + ReLU, forward and backward, {mode}"
    record(work, f"{ratio(seconds['ours'], seconds['stock'])} stock's time", detail)
