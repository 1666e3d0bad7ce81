"""The packed second order against stock layers in float64, one domain at a time."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import mabn_fast
from mabn_fast.functional import plan
from mabn_fast.functional.packed import private_graph
from mabn_fast.kernels import native
from mabn_fast.kernels.packed import Packing

VARIANTS = native.instruction_sets()[:-1]  # the baseline's convolutions write no masks
AFFINE = [f"{norm}.{name}" for name in ("weight", "bias") for norm in ("stem.1", "middle.1", "norm")]
RATE = 0.3
pytestmark = pytest.mark.skipif(not VARIANTS, reason="needs AVX2")


class Net(nn.Module):
    def __init__(self, width, activation):
        super().__init__()
        layers = [(nn.Conv2d(inputs, width, 3, 1, 1), nn.BatchNorm2d(width)) for inputs in (3, width)]
        self.stem, self.middle = (nn.Sequential(*pair, activation()) for pair in layers)
        self.conv, self.norm, self.last = nn.Conv2d(width, width, 1), nn.BatchNorm2d(width), activation()
        for norm in self.stem[1], self.middle[1], self.norm:
            for tensor, limit in (norm.weight, 8), (norm.bias, 1), (norm.running_mean, 0.3):
                nn.init.uniform_(tensor, -limit, limit)
            norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = self.stem(x)
        return self.last(self.norm(self.conv(self.middle(x))) + x)


@pytest.fixture
def packs(monkeypatch):
    """A weak reference to each layer's packed values, and their share of its activation."""

    def spy(packing, x, mask):
        packed = room_for(packing, x, mask)
        seen.append((weakref.ref(packed.g), packed.g.numel() / x.numel()))
        return packed

    seen, room_for = [], Packing.room_for
    monkeypatch.setattr(Packing, "room_for", spy)
    return seen


def case(width=32, activation=nn.ReLU, size=(4, 6)):
    torch.manual_seed(0)
    stock = Net(width, activation).eval().requires_grad_(False).to(memory_format=torch.channels_last)
    return stock, torch.randn(4, 3, *size)


def loss(outputs):
    return (outputs / 5).sin().mean((1, 2, 3)).sum()


def meta_loss(run, start, steps=1):
    """It reads the first pass's outputs too, so that a layer's dy has two sources."""
    values, total = start, 0
    for _ in range(steps):
        with private_graph():
            inner = loss(run(values))
        gradients = torch.autograd.grad(inner, values, create_graph=True)
        values, total = [v - RATE * g for v, g in zip(values, gradients, strict=True)], total + inner / 100
    return total + sum((v - s).square().sum() for v, s in zip(values, start, strict=True))


def by_name(model, x, names):
    start = [model.get_parameter(name).detach().requires_grad_() for name in names]
    return lambda values: functional_call(model, dict(zip(names, values, strict=True)), (x,)), start


def gradient(run, start, steps=1):
    return torch.cat([each.flatten() for each in torch.autograd.grad(meta_loss(run, start, steps), start)])


def assert_near(ours, exact):
    tolerance = 1e-11 if ours.dtype == torch.float64 else 2e-4
    assert (ours - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("width", "activation", "size"),
    [
        *[(5, nn.ReLU, (2, 3)), (27, nn.ReLU6, (3, 5)), (56, nn.ReLU, (1, 6)), (96, nn.ReLU6, (13, 14))],
        (128, nn.ReLU, (64, 65)),  # in several bands, and written past the cache
    ],
)
def test_each_domains_meta_gradient(monkeypatch, packs, variant, dtype, width, activation, size):
    monkeypatch.setattr(plan, "backend_for", lambda _: native.load("cpu", variant))
    (stock, x), domain = case(width, activation, size), torch.tensor([1, 0, 1, 1])
    ours = mabn_fast.convert(copy.deepcopy(stock).to(dtype))
    tables = mabn_fast.affine_table(ours).detach().repeat(2, 1, 1).requires_grad_()
    found = gradient(lambda values: mabn_fast.affine_call(ours, values[0], domain, x.to(dtype)), [tables])
    assert len(packs) == 3
    for row, own in enumerate(found.chunk(2)):
        assert_near(own, gradient(*by_name(stock.double(), x[domain == row].double(), AFFINE)))
    assert len(packs) == 3


def test_every_weight_over_two_steps(packs):
    stock, x = (each.double() for each in case())
    names = [name for name, _ in stock.named_parameters()]
    found = gradient(*by_name(mabn_fast.convert(stock), x, names), steps=2)
    assert len(packs) == 6 and all(0.25 < share < 0.75 for _, share in packs)
    assert_near(found, gradient(*by_name(stock, x, names), steps=2))


def test_masks_that_are_all_on_and_all_off(packs):
    stock, x = (each.double() for each in case())
    stock.stem[1].bias += 50
    stock.middle[1].bias -= 1e4
    found = gradient(*by_name(mabn_fast.convert(stock), x, AFFINE))
    assert sorted(round(share, 1) for _, share in packs) == [0, 1, 1]
    assert_near(found, gradient(*by_name(stock, x, AFFINE)))


@pytest.mark.parametrize(("activation", "width"), [(nn.LeakyReLU, 32), (nn.SiLU, 32), (nn.ReLU, 8)])
def test_other_layers_take_the_general_path(packs, activation, width):
    stock, x = (each.double() for each in case(width, activation, (3, 5)))  # the last's masks are 60 bytes
    found = gradient(*by_name(mabn_fast.convert(stock), x, AFFINE))
    assert not packs
    assert_near(found, gradient(*by_name(stock, x, AFFINE)))


def test_a_checkpointed_layer_takes_the_general_path(packs):
    stock, x = (each.double() for each in case())

    def with_checkpoint(model):
        run, start = by_name(model, x, AFFINE)
        return gradient(lambda values: checkpoint(run, values, use_reentrant=False), start)

    assert_near(with_checkpoint(mabn_fast.convert(stock)), gradient(*by_name(stock, x, AFFINE)))
    assert not packs


def test_a_first_order_gradient_packs_nothing(packs):
    stock, x = (each.double() for each in case())

    def first(model):
        run, start = by_name(model, x, AFFINE)
        with private_graph():
            return torch.cat(torch.autograd.grad(loss(run(start)), start))

    assert_near(first(mabn_fast.convert(stock)), first(stock))
    assert not packs


def test_the_values_last_as_long_as_saved_tensors_would(packs):
    stock, x = case()
    run, start = by_name(mabn_fast.convert(stock), x, AFFINE)
    outer = meta_loss(run, start)
    first = torch.autograd.grad(outer, start, retain_graph=True)
    assert len(packs) == 3 and all(values() is not None for values, _ in packs)
    gc.disable()
    try:
        assert all(map(torch.equal, first, torch.autograd.grad(outer, start)))
        assert all(values() is None for values, _ in packs)
    finally:
        gc.enable()


def test_a_third_order_is_refused():
    stock, x = case()
    run, start = by_name(mabn_fast.convert(stock), x, AFFINE)
    with pytest.raises(NotImplementedError, match="one backward pass with create_graph"):
        torch.autograd.grad(meta_loss(run, start), start, create_graph=True)


def test_threads_change_no_bit(packs):
    (stock, x), threads, found = case(64, size=(24, 24)), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            found.append(gradient(*by_name(mabn_fast.convert(stock), x, AFFINE)))
    finally:
        torch.set_num_threads(threads)
    assert len(packs) == 6 and torch.equal(*found)
