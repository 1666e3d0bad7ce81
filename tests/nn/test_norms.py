"""Lending table columns to every kind of norm, against stock modules that hold those values."""

import copy

import pytest
import torch
from timm.layers import BatchNormAct2d, FrozenBatchNormAct2d, LayerNorm2d
from torch import nn
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d

from mabn_fast import affine_call, affine_table, convert
from mabn_fast.functional import domain_batch_norm, frozen_batch_norm
from mabn_fast.nn.norms import Columns, Norms

DOMAIN = torch.tensor([2, 0, 0, 2, 2])


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


KINDS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "sync": lambda: nn.SyncBatchNorm(4),
    "subclass": lambda: Doubled(4),
    "with activation": lambda: BatchNormAct2d(4),
    "frozen": lambda: FrozenBatchNorm2d(4),
    "frozen with activation": lambda: FrozenBatchNormAct2d(4),
    "layer": lambda: nn.LayerNorm([3, 2]),
    "layer on channels": lambda: LayerNorm2d(4),
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
}


def roughened(norm):
    for tensor in norm.double().eval().state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return nn.Sequential(norm, nn.ReLU())


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_image_gets_its_domains_columns(kind, converted):
    stock, x = roughened(KINDS[kind]()), torch.randn(5, 4, 3, 2, dtype=torch.float64)
    norms, before = Norms.every(convert(stock) if converted else stock), stock(x)
    tables = (norms.table().detach() + torch.randn(3, *norms.table().shape)).requires_grad_()
    with norms.lend(norms.columns(tables, DOMAIN)):
        actual = norms.model(x)
    assert_close(norms.model(x), before)

    shape = stock[0].weight.shape
    states = [{"0.weight": gamma.view(shape), "0.bias": beta.view(shape)} for gamma, beta in tables]
    expected = torch.stack([torch.func.functional_call(stock, states[d], x)[n] for n, d in enumerate(DOMAIN)])
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), tables) for y in (actual, expected)))


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("make", [lambda: Doubled(4), lambda: nn.BatchNorm2d(4, affine=False)])
def test_other_statistics(make, converted):
    stock, x = roughened(make()), torch.randn(5, 4, 3, 2, dtype=torch.float64)
    norms, expected = Norms.every(convert(stock) if converted else stock), copy.deepcopy(stock).train()(x)
    with norms.lend([Columns(*norms[0].affine, None, "batch")]) as seen:
        assert_close(norms.model(x), expected)
    assert_close(seen[0][0][0], x.mean((0, 2, 3)))


def test_a_transformers_fast_path_does_not_skip_the_loan():
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), torch.randn(2, 3, 4)
    norms = Norms.every(layer)
    with torch.no_grad(), norms.lend(norms.columns(0 * norms.table()[None], None)):
        assert not layer(x).any()


def test_norms_on_regions():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.BatchNorm2d(4), nn.BatchNorm1d(4)

        def forward(self, x):
            return self.head(self.body(x).movedim(1, -1).flatten(0, 2))

    stock, x = Detector().eval(), torch.randn(2, 4, 3, 1)
    fused = convert(stock)
    tables = torch.stack([affine_table(fused) * 3, affine_table(fused)])
    assert_close(affine_call(fused, tables[1:], torch.tensor([0, 0]), x), stock(x))
    assert_close(affine_call(fused, tables, torch.tensor([1, 1]), x), stock(x))
    with pytest.raises(ValueError, match="one domain at a time"):
        affine_call(fused, tables, torch.tensor([0, 1]), x)


@pytest.mark.parametrize(
    ("layer", "cause"), [(nn.ReLU(), "no batch norm"), (nn.GroupNorm(1, 2), "GroupNorm")]
)
def test_a_model_without_columns_is_told_what_it_lacks(layer, cause):
    with pytest.raises(ValueError, match=cause):
        affine_table(convert(nn.Sequential(layer)))


def test_a_lone_row_needs_no_domain_for_its_gradient():
    x, row = torch.randn(3, 4, 2), torch.rand(1, 4, requires_grad=True)
    frozen = frozen_batch_norm(x, torch.zeros(4), torch.ones(4), row, row, eps=0)
    assert_close(torch.autograd.grad(frozen.sum(), row)[0], (x + 1).sum((0, 2))[None])
    own = domain_batch_norm(x, row, row, None, 1)[0]
    assert_close(torch.autograd.grad(own.sum(), row)[0], torch.full((1, 4), 6.0))
