"""A norm's backward kernel runs its reader's convolution, unless a program could tell."""

import copy
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from side_by_side import our_convolutions_at_any_size, trained
from torch import nn
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mabn_fast import convert
from mabn_fast.functional import plan
from mabn_fast.functional.packed import private_graph
from mabn_fast.kernels import native

pytestmark = pytest.mark.skipif(len(native.instruction_sets()) < 2, reason="the baseline writes no masks")


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(plan, "backend_for", lambda _: native.cpu())
    with our_convolutions_at_any_size():
        yield


class Residual(nn.Module):
    """The first norm's result has three readers: a shortcut, a convolution, and `between`."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(32, 32, taps, padding=taps // 2), nn.BatchNorm2d(32), nn.ReLU())
            for taps in (1, 3)
        )
        self.conv, self.norm, self.act = nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.ReLU()

    def forward(self, x, between=lambda x: 0):
        x = self.first(x)
        out = self.second(x)
        extra = between(x)
        return self.act(self.norm(self.conv(out)) + x).sin() + extra


def both():
    stock = trained(Residual()).eval().to(memory_format=torch.channels_last)
    for module in stock.modules():
        module.requires_grad_(not isinstance(module, nn.Conv2d))
    leaf = torch.randn(2, 32, 12, 12, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    return convert(copy.deepcopy(stock)), stock, leaf.requires_grad_()


def loss(model, *inputs):
    with private_graph():
        return model(*inputs).sum()


def gradients(model, leaf, total, **options):
    return torch.autograd.grad(total, [leaf, *(p for p in model.parameters() if p.requires_grad)], **options)


class Launches(TorchDispatchMode):
    def __enter__(self):
        self.counts = Counter()
        return super().__enter__().counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__.rstrip("_")
        is_small_sum = name == "add" and args[0].dim() < 4
        self.counts["convolve" if name.startswith("convolve") else name] += not is_small_sum
        return op(*args, **(kwargs or {}))


def test_only_the_first_convolution_has_a_call_of_its_own():
    ours, _, leaf = both()
    total = loss(ours, leaf)
    with Launches() as counts:
        gradients(ours, leaf, total)
    assert [counts[name] for name in ("convolve", "packed_backward", "add")] == [1, 3, 0]


def test_the_double_backward_takes_over_every_convolution():
    ours, _, leaf = both()
    total = gradients(ours, leaf, loss(ours, leaf), create_graph=True)[0].square().sum()
    with Launches() as counts:
        gradients(ours, leaf, total)
    assert [counts[name] for name in ("convolve", "packed_double_backward", "packed_backward")] == [1, 3, 3]


def test_a_users_own_graph_is_left_to_autograd():
    ours, _, leaf = both()
    total = ours(leaf).sum()
    with Launches() as counts:
        gradients(ours, leaf, total)
    assert (counts["convolve"], counts["packed_backward"]) == (3, 0)


def hooked(model, leaf):
    """After the convolution has read the tensor, which is gone by the backward pass."""

    def hook(x):
        x.register_hook(lambda gradient: seen.append(gradient.clone()) or -gradient)
        return 0

    seen = []
    return gradients(model, leaf, loss(model, leaf, hook)), seen


def retaining(model, leaf):
    held = []
    loss(model, leaf, lambda x: held.append(x) or x.retain_grad() or 0).backward()
    return held[0].grad


def asking_for_it(model, leaf):
    held = []
    total = loss(model, leaf, lambda x: held.append(x[:1]) or 0)
    return torch.autograd.grad(total, [held[0]._base, leaf])


def edited_in_place(model, leaf):
    """Stock would refuse, as it keeps the ReLU's result."""
    with allow_mutation_on_saved_tensors() if type(model) is Residual else nullcontext():
        return gradients(model, leaf, loss(model, leaf, lambda x: x.mul_(3).mean()))


def read_by_several_convolutions(model, leaf):
    total = loss(model, leaf, lambda x: model.second(x) + model.conv(x).cos())
    first = gradients(model, leaf, total, create_graph=True)
    return first, gradients(model, leaf, sum(each.square().sum() for each in first))


def with_a_convolution_after_the_reader(model, leaf):
    return gradients(model, leaf, loss(model, leaf, lambda x: model.conv(model.conv(x))))


def after_a_pass_that_stopped_short(model, leaf):
    """The first reaches a convolution for its bias alone."""
    bias = model.second[0].bias.requires_grad_()
    total = loss(model, leaf)
    return torch.autograd.grad(5 * total, bias, retain_graph=True), gradients(model, leaf, total)


def as_a_cotangent(model, leaf):
    """The reader is then a transposed convolution, as in a decoder with tied weights."""

    def decoded(x):
        z = torch.ones_like(x, requires_grad=True)
        return torch.autograd.grad(model.conv(z), z, x, create_graph=True)[0].sin()

    return gradients(model, leaf, loss(model, leaf, decoded))


def from_several_threads(model, leaf):
    total = loss(model, leaf)
    with ThreadPoolExecutor(4) as pool:
        return [*pool.map(lambda n: gradients(model, leaf, n * total, retain_graph=True), range(12))]


def checkpointed(model, leaf):
    total = loss(model, leaf, lambda x: checkpoint(model.second, x, use_reentrant=False))
    return gradients(model, leaf, total)


def with_a_trained_reader(model, leaf):
    model.second.requires_grad_()
    return gradients(model, leaf, loss(model, leaf))


@pytest.mark.parametrize(
    "program",
    [
        *(hooked, retaining, asking_for_it, edited_in_place, read_by_several_convolutions, checkpointed),
        *(with_a_convolution_after_the_reader, after_a_pass_that_stopped_short, from_several_threads),
        *(as_a_cotangent, with_a_trained_reader),
    ],
)
def test_programs_see_what_they_would_in_stock(program):
    ours, stock, leaf = both()
    assert_close(*(program(model, leaf.detach().requires_grad_()) for model in (ours, stock)))


@pytest.mark.parametrize("order", [1, 2])
def test_a_weight_edited_before_a_backward_pass_is_refused(order):
    *models, leaf = both()
    for model in models:
        total = loss(model, leaf)
        if order == 2:
            total = gradients(model, leaf, total, create_graph=True)[0].sum()
        model.conv.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()


def to_the_end(model, leaf, total):
    return gradients(model, leaf, total, create_graph=True)


def to_a_bias(model, leaf, total):
    return torch.autograd.grad(total, model.second[0].bias, create_graph=True)


def into_an_error(model, leaf, total):
    model.second[0].bias.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        to_the_end(model, leaf, total)
    return total


@pytest.mark.parametrize("differentiate", [to_the_end, to_a_bias, into_an_error])
def test_the_graph_keeps_neither_the_input_nor_itself_alive(differentiate):
    def watch(x):
        x.grad_fn.metadata["witness"] = torch.ones(1)
        found.extend(map(weakref.ref, (x.untyped_storage(), x.grad_fn.metadata["witness"])))
        return 0

    (ours, _, leaf), found = both(), []
    ours.second[0].bias.requires_grad_()
    result = differentiate(ours, leaf, loss(ours, leaf, watch))
    assert [each() is None for each in found] == [True, False]
    del result
    torch.ones(1, requires_grad=True).backward()  # the engine holds a failed pass's work until its next one
    assert found[1]() is None
