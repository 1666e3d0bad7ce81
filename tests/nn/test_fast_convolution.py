"""Converted layers on the CPU's own convolution kernels, against stock PyTorch in float64."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from side_by_side import Calls, PassOn, kernels, our_convolutions_at_any_size
from torch import nn
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torchvision.models import resnet

from mabn_fast import convert
from mabn_fast.functional.arguments import is_channels_last

LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.fixture(autouse=True)
def _every_kernel_at_any_size(monkeypatch):
    monkeypatch.delenv("MABN_FAST_BACKEND", raising=False)
    with our_convolutions_at_any_size():
        yield


@pytest.fixture(
    params=[{}, {"kernel_size": 1, "padding": 0}, {"stride": 2}], ids=["Winograd", "1x1", "strided"]
)
def layers(request):
    def converted_and_stock(layout=torch.channels_last, **others):
        options = {"kernel_size": 3, "padding": 1} | request.param | others
        stock = nn.Sequential(nn.Conv2d(64, 96, **options), PassOn()).double().to(memory_format=layout)
        return convert(copy.deepcopy(stock)), stock

    return converted_and_stock


def inputs(layout=torch.channels_last):
    return torch.randn(3, 64, 8, 7, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("weight_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_to_the_third_order(layers, layout, weight_layout, frozen):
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
    names = {
        (3, 1): ["convolve_winograd", "correlate_winograd"],
        (1, 1): ["convolve_direct"],
        (3, 2): ["convolve_direct", "convolution_backward"],
    }[stock[0].kernel_size[0], stock[0].stride[0]]
    assert set(calls) == set(names[:1] if frozen else names)
    assert ours[0][0].stride() == expected[0][0].stride()
    assert_close(ours, expected, rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("images", [3, 30], ids=["one block", "two blocks"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 2, 1), (2, 0, 3, 1)], ids=str)
@pytest.mark.parametrize("weight_layout", LAYOUTS)
def test_results_have_torchs_layout_and_may_change_in_place(layers, weight_layout, order, images):
    x = torch.empty_permuted((images, 64, 8, 7), order, dtype=torch.float64).normal_()

    def results(layer):
        y = layer.float()(x.float())
        (dweight,) = torch.autograd.grad(y.square().sum(), layer[0].weight, create_graph=True)
        return y.stride(), dweight.mul_(2).squeeze().stride()

    ours, expected = map(results, layers(weight_layout))
    assert ours == expected


@pytest.mark.parametrize(
    "bias", [torch.zeros(96), torch.zeros(1, dtype=torch.float64)], ids=["dtype", "shape"]
)
def test_a_wrong_bias_is_refused(layers, bias):
    for layer in layers():
        layer[0].bias = nn.Parameter(bias)
        with pytest.raises(RuntimeError, match="bias"):
            layer(inputs())


@pytest.mark.parametrize(
    "options", [{"stride": 0}, {"padding": -1}, {"kernel_size": 11}, {"stride": (1, 1, 1)}], ids=str
)
def test_what_torch_refuses_is_refused(layers, options):
    for layer in layers(**options):
        with pytest.raises(RuntimeError, match=r"stride|padding|Kernel size"):
            layer(inputs())


@given(st.data(), st.lists(st.integers(1, 3), min_size=4, max_size=5))
def test_layouts_are_told_apart_as_torch_does(data, shape):
    x = torch.empty_permuted(shape, data.draw(st.permutations(range(len(shape)))))
    x = x[..., :: data.draw(st.integers(1, 2))]
    assert is_channels_last(x.shape, x.stride()) == (suggest_memory_format(x) != torch.contiguous_format)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("options", [{"stride": (2,)}, {"padding": (1,)}, {"dilation": (1,)}], ids=str)
def test_one_number_in_a_tuple_serves_both_axes(layers, options, frozen):
    x = inputs()
    outputs = [layer.requires_grad_(not frozen)(x) for layer in layers(**options)]
    assert_close(*[(y, torch.autograd.grad(y.square().sum(), x)) for y in outputs])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "options", [{"stride": 1}, {"padding": [1, 0]}, {"dilation": 1}, {"stride": 2}], ids=str
)
def test_options_set_after_conversion(layers, options, frozen):
    x, pair = inputs(), layers()
    for layer in pair:
        vars(layer.requires_grad_(not frozen)[0]).update(options)
    with Calls() as calls:
        outputs = [layer(x) for layer in pair]
    assert calls[0] != calls[1] == "convolution"
    assert_close(*[(y, torch.autograd.grad(y.square().sum(), x)) for y in outputs])


@pytest.mark.parametrize(
    "saves",
    [
        lambda op: True,
        lambda op: not op.is_view and "empty" not in str(op),
        lambda op: op.namespace != "aten" or "convolution" in str(op),
    ],
    ids=["everything", "all but allocations", "costly operators"],
)
def test_selective_checkpointing(layers, saves):
    def policy(_, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saves(op) else CheckpointPolicy.PREFER_RECOMPUTE

    x = torch.randn(1, 64, 40, 40, dtype=torch.float64, requires_grad=True)  # Winograd's result is over 1 MB
    contexts = partial(create_selective_checkpoint_contexts, policy)
    stock = nn.Sequential(layers()[1], nn.BatchNorm2d(96).double(), nn.ReLU()).eval()
    outputs = [checkpoint(m, x, use_reentrant=False, context_fn=contexts) for m in (convert(stock), stock)]
    assert_close(*[torch.autograd.grad(y.square().sum(), [x, *stock.parameters()]) for y in outputs])


def test_fake_mode_on_real_tensors(layers):
    (fused, stock), x = layers(), inputs()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fused(x).shape == stock(x).shape


def test_fake_mode_on_a_large_real_activation():
    fused, x = convert(nn.BatchNorm2d(4).eval()), torch.randn(4, 4, 256, 128)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fused(x).shape == x.shape


def test_a_frozen_layer_saves_only_its_weight(layers):
    fused, saved = layers()[0].requires_grad_(False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        y = fused(x := inputs())
        torch.autograd.grad(y, x, torch.ones_like(y).requires_grad_(), create_graph=True)
    assert saved == [fused[0].weight.shape] * 2


def test_a_weight_changed_behind_autograds_back_is_seen(layers):
    x, results = inputs(), []
    for layer in layers():
        layer.requires_grad_(False)(x)
        layer[0].weight.data.mul_(2)
        results.append(layer(x))
    assert_close(*results)


@pytest.mark.parametrize("batching", ["is_grads_batched", "vmap"])
def test_a_batched_backward_pass(layers, batching):
    x, pair = inputs(), layers()
    dy = torch.randn(2, *pair[1](x).shape, dtype=torch.float64)

    def gradients(layer):
        y, leaves = layer(x), (x, layer[0].weight)
        if batching == "vmap":
            return torch.vmap(lambda one: torch.autograd.grad(y, leaves, one, retain_graph=True))(dy)
        return torch.autograd.grad(y, leaves, dy, is_grads_batched=True)

    assert_close(*map(gradients, pair))


@pytest.mark.parametrize("options", [{"dilation": 2}, {"groups": 2}], ids=str)
def test_other_convolutions_are_left_to_torch(layers, options):
    (fused, stock), x = layers(**options), inputs()
    with Calls() as calls:
        assert_close(fused(x), stock(x))
    assert set(calls) == {"convolution"}


def test_so_are_autocast_and_the_reference_back_end(layers, monkeypatch):
    fused, x = layers()[0].float(), inputs().float()
    with Calls() as calls:
        with torch.autocast("cpu"):
            assert fused(x).dtype == torch.bfloat16
        monkeypatch.setenv("MABN_FAST_BACKEND", "reference")
        fused(x)
    assert set(calls) == {"convolution"}


def test_the_switch_keeps_torchs_convolutions():
    stock = nn.Sequential(resnet.BasicBlock(64, 64), nn.Conv2d(64, 64, 3, 1, 1), nn.BatchNorm2d(64)).eval()
    x, plain = inputs().float(), convert(convert(stock), fast_convolutions=False)
    for model, expected in (
        (convert(stock), "convolve_winograd"),
        (plain, "convolution"),
        (copy.deepcopy(plain), "convolution"),
    ):
        with Calls() as calls:
            model(x)
        assert calls == [expected] * 3
        assert kernels(model, x) == {"bn+relu": 1, "bn+add+relu": 1, "bn": 1}


class Masked(nn.Module):
    """A partial convolution's mask, which is read by a norm and also compared with zero."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64)

    def forward(self, mask):
        count = self.conv(mask)
        self.bn(count)
        return count


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: nn.Sequential(m.conv), lambda m: m.conv])
def test_zeros_stay_exact_and_a_huge_pixel_stays_in_place(wrap):
    model = convert(wrap(Masked()))
    nn.init.ones_(next(model.parameters()))
    mask = torch.ones(1, 64, 32, 32)
    mask[..., 9:22, 9:22] = 0
    assert (model(mask)[0, 0] == 0).sum() == 121
    spiked = mask.clone()
    spiked[..., 2, 2] = 1e30
    assert (model(spiked) != model(mask))[0, 0].sum() == 9


class OwnFrozenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_var", torch.ones(64, 1, 1))

    def forward(self, x):
        return x * self.running_var.rsqrt()


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ([], "convolve_winograd"),
        ([nn.Identity(), nn.Sequential(nn.BatchNorm2d(64))], "convolve_winograd"),
        ([nn.InstanceNorm2d(64)], "convolve_winograd"),
        ([OwnFrozenNorm()], "convolve_winograd"),
        ([nn.ReLU()], "convolve_direct"),
        ([nn.MaxPool2d(2)], "convolve_direct"),
    ],
)
def test_winograd_needs_a_norm_straight_after_it(between, expected):
    model = convert(nn.Sequential(nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1)), *between, nn.BatchNorm2d(64)))
    with Calls() as calls:
        model(inputs().float())
    assert calls == [expected]


@pytest.mark.parametrize(
    "change",
    [
        lambda conv, _: conv.register_forward_hook(lambda _, __, y: -y),
        lambda conv, _: setattr(conv, "forward", torch.sin),
        lambda conv, _: setattr(conv, "_conv_forward", lambda x, *_: x.sin()),
        lambda conv, _: setattr(conv, "padding_mode", "circular"),
        lambda _, monkeypatch: monkeypatch.setattr(nn.Conv2d, "forward", lambda _, x: x.sin()),
    ],
    ids=["hook", "forward", "_conv_forward", "padding", "class"],
)
def test_a_convolution_that_was_changed_is_called(layers, change, monkeypatch):
    x, pair = inputs(), layers()
    for layer in pair:
        change(layer[0], monkeypatch)
    assert_close(*(layer(x) for layer in pair), rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_images_weight_gradient_is_ours_and_autocast_leaves_it_alone(layout):
    stock = nn.Sequential(nn.Conv2d(64, 96, 1), PassOn()).to(memory_format=layout)
    x, dy = (torch.randn(1, channels, 5, 6).contiguous(memory_format=layout) for channels in (64, 96))
    y, (expected,) = convert(stock)(x), torch.autograd.grad(stock(x), stock[0].weight, dy)
    with Calls() as calls, torch.autocast("cpu"):
        (actual,) = torch.autograd.grad(y, stock[0].weight, dy)
    assert calls == ["convolve_direct"]
    assert_close(actual, expected)
