"""Lending table columns to every kind of norm, against stock modules that hold those values."""

import copy
from functools import wraps

import pytest
import torch
from timm.layers import BatchNormAct2d, FrozenBatchNormAct2d, GroupNorm, GroupNormAct, LayerNorm, LayerNorm2d
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import convnext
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
    "group with activation": lambda: GroupNormAct(4, 2),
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


class WithoutHostReads(TorchDispatchMode):
    """Counts torch's norms, and refuses whatever would stall a GPU."""

    norms = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags), op
        self.norms += op.overloadpacket.__name__ in ("native_layer_norm", "native_group_norm")
        return op(*args, **(kwargs or {}))


AT_ONCE = {
    "layer": lambda: nn.LayerNorm(5),
    "layer over two axes": lambda: nn.LayerNorm([3, 5]),
    "layer over the image": lambda: nn.LayerNorm([4, 3, 5]),
    "layer with no beta": lambda: nn.LayerNorm(5, bias=False),
    "group": lambda: nn.GroupNorm(2, 4),
    "timm's layer": lambda: LayerNorm(5),
    "timm's group": lambda: GroupNorm(4, 2),
    "timm's on channels": lambda: LayerNorm2d(4),
    "torchvision's on channels": lambda: convnext.LayerNorm2d(4),
}
LAYOUTS = (
    lambda t: t,
    lambda t: t.contiguous(memory_format=torch.channels_last),
    lambda t: t.repeat_interleave(2, -1)[..., ::2],
)


@pytest.mark.parametrize("kind", AT_ONCE)
def test_layer_and_group_norm_serve_every_domain_in_one_call(device, kind):
    model = roughened(AT_ONCE[kind]()).to(device)[:1]
    norms, shape = Norms.every(model), model[0].weight.shape
    tables = torch.randn(3, *norms.table().shape, dtype=torch.float64, device=device, requires_grad=True)

    def one_image(image, domain):
        rows = zip(dict(model.named_parameters()), tables[domain], strict=False)
        return torch.func.functional_call(model, {name: row.view(shape) for name, row in rows}, image[None])

    def two_orders(y, *leaves):
        first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        return y, first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    for layout in LAYOUTS:
        x = layout(torch.randn(5, 4, 3, 5, dtype=torch.float64, device=device)).requires_grad_()
        with WithoutHostReads() as mode, norms.lend(norms.columns(tables, DOMAIN.to(device))):
            y = model(x)
        assert mode.norms == 1
        assert y.stride() == model(x).stride()
        expected = torch.cat(list(map(one_image, x, DOMAIN)))
        assert_close(two_orders(y.mul_(2), x, tables), two_orders(2 * expected, x, tables))


@pytest.mark.parametrize("kind", ["layer", "group", "instance"])
@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_is_an_error(kind, index):
    norms = Norms.every(KINDS[kind]())
    columns = norms.columns(norms.table().expand(3, -1, -1), torch.tensor([0, index]))
    with norms.lend(columns), pytest.raises(IndexError, match="out of range"):
        norms.model(torch.randn(2, 4, 3, 2))


def test_groups_of_one_value():
    norms = Norms.every(nn.GroupNorm(4, 4))
    tables = torch.randn(3, 2, 4)
    with norms.lend(norms.columns(tables, DOMAIN)):
        y = norms.model(torch.zeros(5, 4, 1, 1))
    assert_close(y.flatten(1), tables[DOMAIN, 1])


def test_a_patched_layer_norm_runs_as_it_is(monkeypatch):
    stock = nn.LayerNorm.forward
    monkeypatch.setattr(nn.LayerNorm, "forward", wraps(stock)(lambda self, x: stock(self, x).square()))
    norms, x = Norms.every(nn.LayerNorm(3)), torch.randn(5, 3)
    with norms.lend(norms.columns(2 * norms.table().expand(3, -1, -1), DOMAIN)):
        y = norms.model(x)
    assert_close(y, 4 * norms.model(x))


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
