"""ResNet-50 as a GPU's best user runs it: channels-last, a large batch and bf16, eager or compiled."""

import pytest
import torch
from common import images, listed, ratio
from test_models import prepared
from torch.fx.experimental.optimization import fuse

import mabn_fast

pytestmark = pytest.mark.full


def stepper(module, x, half=True):
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def step():
        with torch.set_grad_enabled(bool(trained)), torch.autocast(x.device.type, torch.bfloat16, half):
            outputs = module(x).float()
        if trained:
            torch.autograd.grad(outputs.square().mean(), trained)
        return outputs.detach()

    return step


@pytest.mark.parametrize("rival", ["eager", "compiled"])
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_resnet(race, record, device, quick, mode, rival):
    if device.type != "cuda" and not (quick and rival == "eager"):
        pytest.skip("not a GPU")
    x = images(2, 64, device) if quick else images(256, 224, device)
    stock = prepared("resnet50", mode, device, "channels-last")
    theirs = stock
    if mode == "inference":
        theirs = fuse(stock).requires_grad_(False).to(memory_format=torch.channels_last)
    if rival == "compiled":
        theirs = torch.compile(theirs, dynamic=False)
    steps = {"ours": stepper(mabn_fast.convert(stock), x), rival: stepper(theirs, x)}

    exact = stepper(stock, x, half=False)()
    error, stocks = ((step() - exact).norm() for step in (steps["ours"], stepper(stock, x)))
    assert error < 1.5 * stocks
    seconds = race(steps, rounds=2)
    folded = ", with folded norms" * (mode == "inference")
    work = f"resnet50, {mode}, channels-last, bf16, batch {len(x)}"
    record(work, f"{ratio(seconds[rival], seconds['ours'])} {rival}{folded}", listed(seconds))
