"""An adapter packs its weights once, unless the model might rewrite its own."""

import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mabn_fast import Adapter
from mabn_fast.kernels import native

pytestmark = pytest.mark.skipif(len(native.instruction_sets()) < 2, reason="torch runs these convolutions")


def values_of(x):
    return x[0, :, :3, :3].repeat(70, 1, 1, 1)


class Rewriting(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.conv, self.bn, self.write = nn.Conv2d(20, 70, 3), nn.BatchNorm2d(70), write

    def forward(self, x):
        self.write(self.conv, values_of(x))
        return self.bn(self.conv(x))


def packed(adapter):
    return [each._packed for each in adapter.served.found.strips.values() if each._packed is not None]


@torch.no_grad()
def test_once_for_all_threads_and_only_for_few_pixels():
    model = nn.Sequential(nn.Conv2d(20, 70, 3), nn.BatchNorm2d(70)).eval()
    adapter, x = Adapter(model, batch_size=1), torch.randn(1, 20, 32, 32)
    adapter.outputs(x)
    assert not packed(adapter)
    small, size = x[..., :6, :6], len(pickle.dumps(adapter))
    assert_close(adapter.outputs(small), model(small))
    (first,) = packed(adapter)
    with adapter.served.borrowed():  # so the next call gets another copy of the modules
        assert_close(adapter.outputs(small), model(small))
    assert [each is first for each in packed(adapter)] == [True]
    assert len(pickle.dumps(adapter)) == size and not vars(adapter.folded(images=small)[0].weight)


@pytest.mark.parametrize(
    "write",
    [
        lambda conv, values: conv.weight.data.copy_(values),
        lambda conv, values: conv.weight.data[0, 0].copy_(values[0, 0]),
        lambda conv, values: setattr(conv.weight, "data", values),
        lambda conv, values: setattr(conv, "weight", nn.Parameter(values)),
    ],
)
@pytest.mark.parametrize("by_a_hook", [False, True])
@torch.no_grad()
def test_a_model_that_writes_its_own_weights(write, by_a_hook):
    model = Rewriting(write)
    if by_a_hook:
        model = nn.Sequential(model.conv, model.bn)
        model.register_forward_pre_hook(lambda own, x: (write(own[0], values_of(x[0])), x)[1])
    adapter = Adapter(model.eval())
    for x in torch.randn(3, 1, 20, 6, 6):
        assert_close(adapter.outputs(x), model(x), rtol=1e-4, atol=1e-4)
