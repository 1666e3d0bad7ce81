"""Tables of gamma and beta against a loop over domains on stock modules."""

import copy
from functools import partial

import pytest
import torch
from side_by_side import Block, images, network, pair
from timm.layers import BatchNormAct2d
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

from mabn_fast import affine_call, affine_table, convert

DOMAIN = torch.tensor([2, 0, 0, 2, 2])


def tables_for(model):
    table = affine_table(model).detach()
    return (table + 0.3 * torch.randn(3, *table.shape, dtype=table.dtype)).requires_grad_()


def stock_call(model, tables, domain, x):
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.BatchNorm2d) and m.affine]
    outputs = {}
    for d in domain.unique().tolist():
        state = {name: buffer.clone() for name, buffer in model.named_buffers()}
        for (name, _), affine in zip(
            layers, tables[d].split([m.num_features for _, m in layers], 1), strict=True
        ):
            state[f"{name}.weight"], state[f"{name}.bias"] = affine
        rows = (domain == d).nonzero().flatten().tolist()
        outputs |= zip(rows, torch.func.functional_call(model, state, x[rows]), strict=True)
    return torch.stack([outputs[row] for row in range(len(x))])


def meta_gradient(call, tables, x):
    (step,) = torch.autograd.grad(call(tables, DOMAIN, x).square().sum(), tables, create_graph=True)
    y = call(tables - 0.1 * step, DOMAIN.flip(0), x.cos())
    return y, step, *torch.autograd.grad(y.sin().sum(), tables)


@pytest.mark.parametrize("training", [False, True])
def test_meta_gradient(device, training):
    front = BatchNormAct2d(4), nn.BatchNorm2d(4, affine=False), FrozenBatchNorm2d(4)
    stock, fused = pair(nn.Sequential(*front, network()).train(training).requires_grad_(False))
    tables, x = tables_for(fused), images(5, 4, 4, 4)
    before = copy.deepcopy(fused.state_dict())
    expected = meta_gradient(partial(stock_call, stock), tables, x)
    actual = meta_gradient(partial(affine_call, fused.to(device)), tables.to(device), x.to(device))
    assert_close(actual, expected, rtol=1e-8, atol=1e-10, check_device=False)
    assert_close(fused.state_dict(), before, rtol=0, atol=0, check_device=False)


def test_the_table_is_in_module_order_and_passes_gradients_on():
    stock, fused = pair(Block().eval())
    layers = stock.bn1, stock.bn2, stock.downsample[1]
    table, x = affine_table(fused), images()
    assert_close(table, torch.cat([torch.stack([layer.weight, layer.bias]) for layer in layers], 1))
    affine_call(fused, table[None], torch.zeros(3, dtype=torch.int32), x=x).sum().backward()
    stock(x).sum().backward()
    assert_close(fused.bn2.weight.grad, stock.bn2.weight.grad)


def test_a_missing_beta_reads_as_zero():
    fused = convert(nn.BatchNorm1d(2))
    fused.bias = None
    assert affine_table(fused).tolist() == [[1, 1], [0, 0]]


def test_mistakes_are_named_and_leave_the_model_as_it_was():
    stock, fused = pair(Block().eval())
    tables, x = tables_for(fused), images(5, 4, 2, 2)
    with pytest.raises(ValueError, match="convert"):
        affine_table(stock)
    with pytest.raises(ValueError, match=r"\[D, 2, 12\]"):
        affine_call(fused, tables[0], DOMAIN, x)
    with pytest.raises(ValueError, match="one index an image"):
        affine_call(fused, tables, DOMAIN[1:], x)
    assert_close(fused(x), stock(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    def gradient(call):
        tables.grad = None
        call(tables, DOMAIN, x).square().sum().backward()
        return tables.grad

    stock, fused = pair(Block().eval())
    tables, x = tables_for(fused), images(5, 4, 2, 2).requires_grad_()
    around = partial(checkpoint, partial(affine_call, fused), use_reentrant=reentrant)
    assert_close(gradient(around), gradient(partial(stock_call, stock)))

    inside = convert(Checkpointed().double().eval())
    inside.load_state_dict(stock.state_dict())
    with pytest.raises(RuntimeError, match="Put the checkpoint around affine_call"):
        affine_call(inside, tables, DOMAIN, x)
    with torch.no_grad():
        assert_close(affine_call(inside, tables, DOMAIN, x), stock_call(stock, tables, DOMAIN, x))


@pytest.mark.parametrize("name", ["compile", "grad"])
def test_transformed(name):
    def loss(call, tables):
        return call(tables, DOMAIN, x).square().sum()

    stock, fused = pair(Block().eval())
    tables, x = tables_for(fused), images(5, 4, 2, 2)
    (expected,) = torch.autograd.grad(loss(partial(stock_call, stock), tables), tables)
    ours = partial(loss, lambda *arguments: affine_call(fused, *arguments))
    if name == "compile":
        (actual,) = torch.autograd.grad(
            torch.compile(ours, backend="aot_eager", fullgraph=True)(tables), tables
        )
    else:
        actual = torch.func.grad(ours)(tables)
    assert_close(actual, expected)
    assert_close(fused(x), stock(x))


def test_a_norm_with_another_forward_is_named_and_not_left_out():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3))
    model[1].forward = lambda x: x
    with pytest.raises(ValueError, match="forward of 1 was replaced"):
        affine_table(convert(model))
