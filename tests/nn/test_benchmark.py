"""`benchmark` on a clock that the test sets, so that nothing here depends on speed."""

from collections import UserDict
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import mabn_fast
from mabn_fast.nn import FusedBatchNorm2d, timing


@dataclass
class Result:
    maps: torch.Tensor
    count: torch.Tensor


class Clocked(nn.Module):
    """A call takes 3 ticks on stock layers and 2 on fused ones, and twice that in training."""

    now, tick = 0.0, 0.1

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout())
        self.last = nn.Sequential(nn.BatchNorm2d(4), nn.Tanh())

    def forward(self, images, needs_targets=False):
        if needs_targets and self.training:
            raise AttributeError("no targets")
        Clocked.now += self.tick * (3 - isinstance(self.body[1], FusedBatchNorm2d)) * (1 + self.training)
        return Result(self.last(self.body(images.mul_(2))), torch.tensor(len(images)))


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    Clocked.now = 0
    monkeypatch.setattr(
        timing, "time", SimpleNamespace(monotonic=lambda: Clocked.now, perf_counter=lambda: Clocked.now)
    )


@pytest.mark.parametrize("is_frozen", [False, True])
def test_it_reports_both_modes_and_leaves_everything_as_it_was(is_frozen):
    model, images = Clocked().eval().requires_grad_(not is_frozen), torch.randn(2, 3, 8, 8)
    before = deepcopy((model.state_dict(), images, torch.get_rng_state()))
    with torch.inference_mode():
        found = mabn_fast.benchmark(model, images)
    assert (*found.inference[:2], *found.training[:2]) == pytest.approx((0.3, 0.2, 0.6, 0.4))
    assert found.inference.difference < 1e-5 and found.training.difference < 1e-5 and 15 < Clocked.now <= 20
    assert [each.layer for each in found.unfused] == ["last.0"]
    assert "inference  1.50x (1.50 to 1.50)" in str(found) and "not fused  last.0" in str(found)
    torch.testing.assert_close((model.state_dict(), images, torch.get_rng_state()), before, rtol=0, atol=0)
    assert not model.training and model.last[0].weight.requires_grad != is_frozen


def test_what_is_not_timed_says_why(monkeypatch):
    images = torch.randn(2, 3, 8, 8)
    for example in (images, True), UserDict(images=images, needs_targets=True):
        assert "no targets" in mabn_fast.benchmark(Clocked(), example).training
    monkeypatch.setattr(Clocked, "tick", 3)
    Clocked.now = 0
    prune.identity((model := mabn_fast.convert(Clocked())).body[0], "weight")
    found = mabn_fast.benchmark(model, images)
    assert "too long" in found.training and "one turn" in str(found) and Clocked.now == 30
