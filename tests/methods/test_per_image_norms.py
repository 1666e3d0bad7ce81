"""IBN and switchable norm, against their layers written out."""

import pytest
import torch
import torch.nn.functional as F
from literal import (
    SGD,
    assert_close,
    descend,
    draw,
    method_and_stock,
    norms,
    risk,
    sgd,
    side_by_side,
    staged_resnet,
)
from torch import nn


class Mixed(nn.Module):
    """IBN's layer or switchable norm's."""

    def __init__(self, layer, switchable):
        super().__init__()
        self.layer = layer
        self.scores = nn.Parameter(torch.ones(2, 3, dtype=torch.float64)) if switchable else None

    def forward(self, x):
        layer, half = self.layer, x.shape[1] // 2
        batch = layer.running_var[:, None, None], layer.running_mean[:, None, None]
        if self.training:
            batch = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
            layer.running_var = 0.9 * layer.running_var + 0.1 * batch[0].detach().flatten()
            layer.running_mean = 0.9 * layer.running_mean + 0.1 * batch[1].detach().flatten()
        if self.scores is None:
            y = (x - batch[1]) / (batch[0] + layer.eps).sqrt()
            y = torch.cat([F.instance_norm(x[:, :half]), y[:, half:]], 1)
        else:
            kinds = [torch.var_mean(x, dims, correction=0, keepdim=True) for dims in [(2, 3), (1, 2, 3)]] + [
                batch
            ]
            of_mean, of_var = self.scores.softmax(1)
            mean = sum(share * kind[1] for share, kind in zip(of_mean, kinds, strict=True))
            var = sum(share * kind[0] for share, kind in zip(of_var, kinds, strict=True))
            y = (x - mean) / (var + layer.eps).sqrt()
        return y * layer.weight[:, None, None] + layer.bias[:, None, None]


@pytest.mark.parametrize("name", ["ibn", "switchable-norm"])
def test_norms_that_mix_in_an_images_own_statistics(name):
    method, stock = method_and_stock(name, staged_resnet(), **SGD)
    for path, layer in list(stock.named_modules()):
        if layer in norms(stock) and (name != "ibn" or (path.endswith("bn1") and "layer4" not in path)):
            stock.set_submodule(path, Mixed(layer, name != "ibn"))
    optimizer = sgd(stock.train().parameters())
    side_by_side(
        method, method.joint_updates(), lambda b: descend(optimizer, risk(stock(b.augmented()), b.labels))
    )
    images = draw().plain()
    assert_close(method.predict(images), stock.eval()(images))
