"""A large weight on one small image, whose strides are often not what they seem."""

import copy

import pytest
import timm
import torch
import torchvision
from side_by_side import flat
from torch import nn

from mabn_fast import convert

VIEWS = {
    "dense": lambda x: x.clone(),
    "sliced": lambda x: nn.functional.pad(x, (1, 1, 1, 1))[..., 1:-1, 1:-1],
    "transposed": lambda x: x.mT,
    "expanded": lambda x: x[..., :1].expand_as(x),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "from HWC": lambda x: x[0].permute(1, 2, 0).contiguous().permute(2, 0, 1)[None],
}


def assert_stock_gradients(model, x):
    def gradients(model, x):
        return flat(torch.autograd.grad(model(x).square().sum(), list(model.parameters())))

    exact = gradients(copy.deepcopy(model).double(), x.double())
    assert (gradients(convert(model), x) - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("view", VIEWS)
def test_a_strided_convolution(view, layout):
    model = nn.Sequential(nn.Conv2d(256, 512, 3, 2, 1)).to(memory_format=layout)
    assert_stock_gradients(model, VIEWS[view](torch.randn(1, 256, 4, 4)))


def test_resnet18_on_an_image_permuted_from_hwc():
    model = torchvision.models.resnet18(num_classes=2)
    assert_stock_gradients(model.eval(), torch.randn(1, 32, 32, 3).permute(0, 3, 1, 2))
    assert_stock_gradients(model.train(), torch.randn(1, 64, 64, 3).permute(0, 3, 1, 2))


def test_a_network_that_splits_its_channels():
    model = timm.create_model("skresnet18", num_classes=2, zero_init_last=False)
    assert_stock_gradients(model.eval(), torch.randn(1, 3, 64, 64))
