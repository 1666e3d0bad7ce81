"""The Winograd convolution against stock PyTorch in float64, on each instruction set."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mabn_fast import convert
from mabn_fast.kernels import native
from mabn_fast.kernels.winograd import Winograd

LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.fixture(autouse=True)
def _compiled_back_end(monkeypatch):
    monkeypatch.delenv("MABN_FAST_BACKEND", raising=False)


class Calls(TorchDispatchMode):
    """The names of the convolution operators that run."""

    def __enter__(self):
        super().__enter__()
        self.names = []
        return self.names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (name := op.overloadpacket.__name__).startswith(("convol", "correlate")):
            self.names.append(name)
        return op(*args, **(kwargs or {}))


def kernels(variant, tile):
    native.load("cpu", variant)
    return Winograd(variant, tile)


def three_results(winograd, x, weight, dy):
    return winograd.convolve(x, weight), winograd.transpose(dy, weight), winograd.correlate(x, dy)


def stock_results(*tensors):
    x, weight, dy = (t.double().requires_grad_() for t in tensors)
    y = torch.conv2d(x, weight, padding=1)
    return y, *torch.autograd.grad(y, (x, weight), dy)


@pytest.mark.parametrize("variant", native.instruction_sets())
@settings(max_examples=40)
@given(
    images=st.integers(1, 9),
    size=st.tuples(st.integers(1, 19), st.integers(1, 19)),
    channels=st.tuples(*[st.sampled_from([32, 64, 128])] * 2),
    tile=st.sampled_from([3, 4]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    order=st.permutations(range(4)),
)
def test_the_three_kernels(variant, images, size, channels, tile, dtype, order):
    x, dy = (torch.randn(images, count, *size, dtype=dtype) for count in channels)
    weight = torch.empty_permuted((*channels[::-1], 3, 3), order, dtype=dtype).normal_()
    ours = three_results(kernels(variant, tile), x, weight, dy)
    for result, exact in zip(ours, stock_results(x, weight, dy), strict=True):
        assert (result - exact).abs().max() < 100 * torch.finfo(dtype).eps * exact.abs().max()


def test_the_number_of_threads_changes_nothing():
    tensors = torch.randn(5, 64, 21, 22), torch.randn(96, 64, 3, 3), torch.randn(5, 96, 21, 22)
    before, results = torch.get_num_threads(), []
    try:
        for threads in 1, 5:
            torch.set_num_threads(threads)
            results.append(three_results(kernels(native.instruction_sets()[0], 4), *tensors))
    finally:
        torch.set_num_threads(before)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("x", "weight"),
    [((1, 48, 4, 4), (32, 48, 3, 3)), ((1, 32, 4, 4), (32, 64, 3, 3)), ((1, 32, 4, 4), (32, 32, 1, 1))],
)
def test_the_operator_refuses_other_shapes(x, weight):
    with pytest.raises(RuntimeError, match=r"multiples of 32|expected a weight"):
        kernels("baseline", 4).convolve(torch.zeros(x), torch.zeros(weight))


def layers(layout=torch.channels_last, **options):
    stock = nn.Conv2d(32, 64, 3, **{"padding": 1} | options).double().to(memory_format=layout)
    return convert(copy.deepcopy(stock)), stock


def inputs(layout=torch.channels_last):
    return torch.randn(3, 32, 8, 7, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("weight_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_to_the_third_order(layout, weight_layout, frozen):
    x = inputs(layout)

    def orders(layer):
        leaves = [x] if frozen else [x, *layer.parameters()]
        results = [[layer.requires_grad_(not frozen)(x).mul_(0.5)]]
        for _ in range(3):
            loss = sum(t.sin().mean() for t in results[-1])
            results.append(torch.autograd.grad(loss, leaves, create_graph=True))
        return results

    fused, stock = layers(weight_layout)
    with Calls() as calls:
        ours = orders(fused)
    expected = orders(stock)
    assert set(calls) == ({"convolve"} if frozen else {"convolve", "correlate"})
    assert ours[0][0].stride() == expected[0][0].stride()
    assert_close(ours, expected, rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("images", [3, 30], ids=["one block", "two blocks"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 2, 1), (2, 0, 3, 1)], ids=str)
def test_results_have_torchs_layout_and_may_change_in_place(order, images):
    x = torch.empty_permuted((images, 32, 8, 7), order, dtype=torch.float64).normal_()

    def results(layer):
        y = layer.float()(x.float())
        (dweight,) = torch.autograd.grad(y.square().sum(), layer.weight, create_graph=True)
        return y.stride(), dweight.mul_(2).stride()

    ours, expected = map(results, layers(torch.contiguous_format))
    assert ours == expected


@pytest.mark.parametrize(
    "bias", [torch.zeros(64), torch.zeros(1, dtype=torch.float64)], ids=["dtype", "shape"]
)
def test_a_wrong_bias_is_refused(bias):
    for layer in layers():
        layer.bias = nn.Parameter(bias)
        with pytest.raises(RuntimeError, match="bias"):
            layer(inputs())


def test_fake_mode_on_real_tensors():
    fused, x = layers()[0], inputs()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fused(x).shape == (3, 64, 8, 7)


def test_a_frozen_layer_saves_only_its_weight():
    fused, saved = layers()[0].requires_grad_(False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        y = fused(x := inputs())
        torch.autograd.grad(y, x, torch.ones_like(y).requires_grad_(), create_graph=True)
    assert saved == [fused.weight.shape] * 2


def test_a_weight_changed_behind_autograds_back_is_seen():
    x, results = inputs(), []
    for layer in layers():
        layer.requires_grad_(False)(x)
        layer.weight.data.mul_(2)
        results.append(layer(x))
    assert_close(*results)


@pytest.mark.parametrize("batching", ["is_grads_batched", "vmap"])
def test_a_batched_backward_pass(batching):
    x, dy = inputs(), torch.randn(2, 3, 64, 8, 7, dtype=torch.float64)

    def gradients(layer):
        y, leaves = layer(x), (x, layer.weight)
        if batching == "vmap":
            return torch.vmap(lambda one: torch.autograd.grad(y, leaves, one, retain_graph=True))(dy)
        return torch.autograd.grad(y, leaves, dy, is_grads_batched=True)

    assert_close(*map(gradients, layers()))


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}], ids=str)
def test_other_convolutions_are_left_to_torch(options):
    (fused, stock), x = layers(**options), inputs()
    with Calls() as calls:
        assert_close(fused(x), stock(x))
    assert set(calls) == {"convolution"}


def test_so_are_autocast_and_the_reference_back_end(monkeypatch):
    fused, x = layers()[0].float(), inputs().float()
    with Calls() as calls:
        with torch.autocast("cpu"):
            assert fused(x).dtype == torch.bfloat16
        monkeypatch.setenv("MABN_FAST_BACKEND", "reference")
        fused(x)
    assert set(calls) == {"convolution"}
