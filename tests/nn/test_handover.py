"""A frozen convolution's backward kernel adds the gradients of its input's later readers."""

import copy
import itertools
import weakref
from collections import Counter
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
from mabn_fast.functional import forks, plan
from mabn_fast.functional.packed import for_meta_gradient
from mabn_fast.kernels import native
from mabn_fast.nn.inner_step import _nodes

pytestmark = pytest.mark.skipif(len(native.instruction_sets()) < 2, reason="the baseline writes no masks")
FIRST = {
    "pointwise": (32, 32, 1),
    "winograd": (32, 32, 3, 1, 1),
    "strided": (32, 32, 3, 2, 1),
    "depthwise": (32, 32, 3, 1, 1, 1, 32),
    "stem": (8, 8, 3, 1, 1),
}


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(plan, "backend_for", lambda _: native.cpu())
    monkeypatch.setattr(forks, "_FEWEST_BYTES", 0)
    with our_convolutions_at_any_size():
        yield


class Residual(nn.Module):
    def __init__(self, first, activation):
        super().__init__()
        self.conv1, self.act = nn.Conv2d(*FIRST[first]), activation()
        width, stride = self.conv1.in_channels, self.conv1.stride
        self.conv2, self.bn1, self.bn2 = (
            nn.Conv2d(width, width, 1),
            nn.BatchNorm2d(width),
            nn.BatchNorm2d(width),
        )
        shortcut = nn.Conv2d(width, width, 1, stride), nn.BatchNorm2d(width)
        self.shortcut = nn.Sequential(*shortcut) if stride[0] > 1 else nn.Identity()

    def forward(self, x, between=lambda x: None):
        out = self.act(self.bn1(self.conv1(x)))
        between(x)
        identity = self.shortcut(x)
        return self.act(self.bn2(self.conv2(out)) + identity)


def both(first="pointwise", activation=nn.ReLU):
    stock = trained(Residual(first, activation)).eval().to(memory_format=torch.channels_last)
    for module in stock.modules():
        if isinstance(module, nn.Conv2d):
            module.requires_grad_(False)
    leaf = torch.randn(2, stock.conv1.in_channels, 12, 12, dtype=torch.float64)
    return (
        convert(copy.deepcopy(stock)),
        stock,
        leaf.contiguous(memory_format=torch.channels_last).requires_grad_(),
    )


def leaves(model, leaf):
    return [leaf, *(each for each in model.parameters() if each.requires_grad)]


class Additions(TorchDispatchMode):
    def __enter__(self):
        self.counts = Counter()
        return super().__enter__().counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.overloadpacket.__name__.rstrip("_")] += 1
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("first", FIRST)
def test_autograd_has_no_sum_left(first):
    ours, _, leaf = both(first)
    y = ours(leaf.clone())
    with Additions() as counts:
        y.backward(torch.ones_like(y))
    assert counts["add"] == (first == "stem")  # whose gradient is torch's


@pytest.mark.parametrize("first", FIRST)
@pytest.mark.parametrize(("activation", "packs"), [(nn.ReLU, False), (nn.ReLU, True), (nn.SiLU, False)])
def test_two_orders_match_stock(first, activation, packs):
    def gradients(model):
        with for_meta_gradient(packs):
            y = model(leaf.sin())
        once = torch.autograd.grad(y.square().sum(), leaves(model, leaf), create_graph=True)
        return once, torch.autograd.grad(sum(each.square().sum() for each in once), leaves(model, leaf))

    ours, stock, leaf = both(first, activation)
    assert_close(gradients(ours), gradients(stock))


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
def test_distributed_data_parallel(one_process_group, options):
    def gradients(model):
        wrapped = nn.parallel.DistributedDataParallel(model, **options)
        for gain in range(1, 4):
            (y := wrapped(gain * leaf)).square().sum().backward()
        forked.append(any("Fork" in node.name() for node in _nodes(y)))
        return [each.grad for each in leaves(model, leaf)[1:]]

    (ours, stock, leaf), forked = both(), []
    assert_close(gradients(ours), gradients(stock))
    assert forked == [True, False]


def hooked(model, leaf):
    seen, x = [], leaf.clone()
    y = model(x, lambda x: x.register_hook(lambda gradient: seen.append(gradient.clone()) or -gradient))
    x.retain_grad()
    (y.sum() + x.square().sum()).backward(inputs=[x, *leaves(model, leaf)])
    return seen, x.grad, leaf.grad


def edited_in_place(model, leaf):
    """Stock would refuse, as it keeps a frozen convolution's input."""
    with allow_mutation_on_saved_tensors() if type(model) is Residual else nullcontext():
        return torch.autograd.grad(model(leaf.clone(), lambda x: x.mul_(3)).sum(), leaves(model, leaf))


def read_by_several_graphs(model, leaf):
    """Each is differentiated alone, and freed, while the others are alive."""
    outputs = [model(x) for x in [leaf.clone()] * 3]
    return [torch.autograd.grad(outputs[n].sum() * (n + 1), leaves(model, leaf)) for n in (1, 0, 2)]


def with_outputs_of_one_node(model, leaf):
    first, second = torch.cat([leaf, leaf * 2]).chunk(2)
    return torch.autograd.grad((model(first) + 2 * model(second)).sum(), leaves(model, leaf))


def checkpointed(model, leaf):
    x = leaf.clone()
    return torch.autograd.grad(
        (model(x) + checkpoint(model, x, use_reentrant=False)).sum(), leaves(model, leaf)
    )


def batched(model, leaf):
    y = model(leaf.clone())
    return torch.autograd.grad(y, leaves(model, leaf), torch.stack([y.cos(), y.sin()]), is_grads_batched=True)


def with_a_trained_shortcut(model, leaf):
    model.shortcut.requires_grad_()
    return torch.autograd.grad(model(leaf.clone()).sum(), leaves(model, leaf))


PROGRAMS = hooked, edited_in_place, read_by_several_graphs, with_outputs_of_one_node, checkpointed, batched


@pytest.mark.parametrize(
    ("program", "first"), [*itertools.product([*PROGRAMS, with_a_trained_shortcut], ["pointwise", "strided"])]
)
def test_programs_see_what_they_would_in_stock(program, first):
    ours, stock, leaf = both(first)
    assert_close(*(program(model, leaf.detach().requires_grad_()) for model in (ours, stock)))


def test_a_hook_on_saved_tensors_gets_the_weight():
    def gradient(model):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            y = model(leaf.clone())
        model.conv1.weight.data.mul_(2)
        return torch.autograd.grad(y.sum(), leaf)

    ours, stock, leaf = both()
    assert_close(gradient(ours), gradient(stock))


def test_an_input_that_a_loop_reads_grows_no_chain():
    ours, _, leaf = both()
    x, sizes = leaf.clone(), []
    for _ in range(12):
        sizes.append(len(_nodes(y := ours(x))))
    assert y.requires_grad and max(sizes[4:]) == max(sizes[:4])


def test_a_weight_edited_before_the_backward_pass_is_refused():
    for model in (found := both())[:2]:
        y = model(found[2].clone())
        model.conv1.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_the_graph_keeps_neither_the_input_nor_itself_alive():
    ours, _, leaf = both()
    y, storage = ours(x := leaf.clone()), weakref.ref(x.untyped_storage())
    x.grad_fn.metadata["witness"] = torch.ones(1)
    witness = weakref.ref(x.grad_fn.metadata["witness"])
    del x
    assert storage() is None and witness() is not None
    del y
    assert witness() is None
