"""What adapting to 32 images costs, guard included, in the adapter's own forward passes."""

import math

import pytest
import torch
from common import images, listed, model, ratio, replaying
from torch.optim.swa_utils import update_bn

import mabn_fast

MODELS = [("resnet18", 64), ("mobilenet_v3_large", 96), ("efficientnet_b0", 128), ("resnet18", 224)]


@pytest.mark.parametrize(("name", "size"), MODELS)
def test_adapting(race, record, device, quick, monkeypatch, name, size):
    """A site with no shift needs one look. At a faded one, the guard also compares the adapted outputs."""
    size, stock = 48 if quick else size, model(name, device)
    known, usual = images(96, size, device).tensor_split([64])
    adapter, faded = mabn_fast.Adapter(stock, reference=known), 0.3 * usual + 1
    assert adapter.adapt(usual).advice == "unneeded"
    assert "single class or scene" not in (site := adapter.adapt(faded)).reason and site.advice != "unneeded"
    rival, warm = model(name, device), replaying(mabn_fast.Adapter(stock), faded)
    monkeypatch.setattr("mabn_fast.engine.tapes._FEWEST_CALLS", math.inf)  # or the unit would change midway
    runs = {
        "forward": lambda: adapter.outputs(faded),
        "no shift": lambda: adapter.adapt(usual),
        "shifted": lambda: adapter.adapt(faded),
        "stock AdaBN with no guard": torch.no_grad()(lambda: update_bn([faded], rival)),
        "replayed forward": lambda: warm.outputs(faded),
    }
    runs["forward"]()
    seconds = race(runs, rounds=5, budget=3)
    ratios = ", ".join(f"{ratio(seconds[each], seconds['forward'])} {each}" for each in [*runs][1:])
    record(f"Adapting {name} at {size} px, in forward passes", ratios, listed(seconds))
