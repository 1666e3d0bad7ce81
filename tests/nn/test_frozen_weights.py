"""What the backward pass keeps and computes when only gamma and beta are trained."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torchvision
from side_by_side import images, pair
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mabn_fast import convert
from mabn_fast.functional import plan
from mabn_fast.kernels.reference import REFERENCE

aten = torch.ops.aten

LAYERS = [
    (nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2), (2, 4, 8)),
    (nn.Conv2d(4, 6, 1, bias=False), (2, 4, 5, 5)),
    (nn.Conv2d(4, 6, 3, padding=1), (2, 4, 8, 8)),
    (nn.Conv2d(4, 4, (3, 2), stride=(2, 3), padding=(1, 0), dilation=(1, 2), groups=4), (2, 4, 8, 8)),
    (nn.Conv3d(4, 6, 2, stride=2), (2, 4, 3, 4, 5)),
    (nn.Linear(4, 6), (5, 4)),
    (nn.Linear(4, 6), (2, 5, 4)),
    (nn.MaxPool2d(3, 2, 1), (2, 4, 7, 7)),
    (nn.MaxPool2d((2, 3), dilation=2, ceil_mode=True), (4, 8, 9)),
    (nn.MaxPool2d(2), (1, 1, 182, 182)),  # its indices need more than 16 bits
]
OTHER_LAYERS = [
    (nn.Conv2d(4, 6, 3, padding="same"), (2, 4, 5, 5)),
    (nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 5, 5)),
    (nn.Conv2d(4, 6, 3), (4, 5, 5)),
    (nn.Conv2d(4, 6, 3), (0, 4, 5, 5)),
]


@contextmanager
def saved_storages():
    """Yields a dict of the size of each storage that autograd saves, by its address."""
    sizes, alive = {}, []

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        alive.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes


class Products(TorchDispatchMode):
    """Counts the convolutions and matrix products that run."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten.convolution_backward.default:
            self.count += sum(args[-1][:2])
        self.count += op.overloadpacket in (aten.convolution, aten.mm, aten.addmm, aten.bmm)
        return op(*args, **(kwargs or {}))


def frozen_pair(layer):
    return pair(nn.Sequential(copy.deepcopy(layer)).requires_grad_(False))


def both_orders(layer, x):
    y = layer(x)
    (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    return y, first, *torch.autograd.grad(first.square().sum(), x, materialize_grads=True)


@pytest.mark.parametrize(("layer", "shape"), LAYERS + OTHER_LAYERS, ids=str)
def test_both_orders(layer, shape):
    stock, fused = frozen_pair(layer)
    for x in images(*shape), images(*shape).movedim(1, -1).contiguous().movedim(-1, 1):
        assert_close(*(both_orders(each, x.requires_grad_()) for each in (fused, stock)))


@pytest.mark.parametrize(("layer", "shape"), LAYERS, ids=str)
def test_no_input_is_saved_and_no_weight_gradient_computed(layer, shape):
    _, fused = frozen_pair(layer)
    x = images(*shape).requires_grad_()
    dy = torch.randn_like(fused(x)).requires_grad_()
    with saved_storages() as saved, Products() as products:
        (dx,) = torch.autograd.grad(fused(x), x, dy, create_graph=True)
        torch.autograd.grad(dx, dy, x.detach())
    assert {x.untyped_storage().data_ptr(), dy.untyped_storage().data_ptr()}.isdisjoint(saved)
    assert products.count <= 3  # the map, its transpose, and the map again
    if isinstance(layer, nn.MaxPool2d):
        assert max(saved.values()) <= dy.numel() * 8


def test_a_weight_unfrozen_later_gets_its_gradient():
    stock, fused = frozen_pair(nn.Conv2d(4, 6, 3))
    x = images().requires_grad_()
    for layer in stock, fused:
        layer(x)
        layer.requires_grad_()(x).sin().sum().backward()
    assert_close(fused[0].weight.grad, stock[0].weight.grad)


def test_a_pool_may_still_return_its_indices():
    stock, fused = frozen_pair(nn.MaxPool2d(2, return_indices=True))
    x = images().requires_grad_()
    assert_close(fused(x), stock(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_resnet50_saves_at_most_55_percent(resnet50, layout):
    def activation_bytes(model):
        with saved_storages() as saved:
            model(torch.randn(1, 3, 128, 128).contiguous(memory_format=layout))
        state = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
        return sum(size for address, size in saved.items() if address not in state)

    if plan.backend_for(torch.device("cpu")) is REFERENCE:
        pytest.skip("the reference back end keeps a byte for each bit of a mask")
    assert activation_bytes(convert(resnet50)) <= 0.55 * activation_bytes(resnet50)


@pytest.fixture(scope="module")
def resnet50():
    with torch.device("meta"):  # random initialisation would take longer than the test
        model = torchvision.models.resnet50()
    model.to_empty(device="cpu").eval()
    for tensor in model.state_dict().values():
        tensor.zero_()
    for module in model.modules():
        module.requires_grad_(isinstance(module, nn.BatchNorm2d))
    return model


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_large_weight_on_one_small_image(layout, frozen):
    stock = nn.Sequential(nn.Conv2d(256, 256, 3, 2, 1)).to(memory_format=layout).requires_grad_(not frozen)
    x = torch.randn(1, 256, 5, 5).to(memory_format=layout).requires_grad_()

    def results(layer):
        y = layer(x)
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        leaves = [x] if frozen else [x, *layer.parameters()]
        return y, dx, *torch.autograd.grad(dx.square().sum(), leaves)

    ours, expected = results(convert(stock)), results(stock)
    assert ours[0].stride() == expected[0].stride()
    assert_close(ours, expected, rtol=1e-4, atol=1e-4)
