"""The default adaptation against a literal float64 version of its formula."""

import copy

import pytest
import torch
from adapting import blended_table, by_default
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import mabn_fast
from mabn_fast.adaptation.moments import Moments
from mabn_fast.nn.norms import Norms

pytestmark = pytest.mark.usefixtures("any_outputs")


def scenes(count, *size):
    return torch.randn(count, 3, *(size or (12, 12))).cumsum(-1) / 2


def shifted(images):
    """One channel gains variance and the others lose it."""
    return images * torch.tensor([3, 0.2, 0.2]).view(3, *[1] * (images.dim() - 2)) + 2


def calibrated(dims=2):
    """Its statistics are those of `scenes`."""
    convolution, norm = getattr(nn, f"Conv{dims}d"), getattr(nn, f"BatchNorm{dims}d")
    blocks = [(convolution(c, 6, 1), norm(6, momentum=None), nn.ReLU()) for c in (3, 6, 6)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    for _, layer, _ in blocks:
        nn.init.uniform_(layer.weight, 0.5, 1.5)
        nn.init.uniform_(layer.bias, -0.3, 0.3)
    model(scenes(256, *[4] * (dims - 1), 12))
    return model.eval().requires_grad_(False)


def literal(model, images):
    """A float64 copy whose running statistics are the blended ones."""
    model, x, n = copy.deepcopy(model).double(), images.double(), len(images)
    depths = iter([0, 0.5, 1])
    for layer in model:
        if hasattr(layer, "running_mean"):
            unit = layer.running_var + layer.eps
            z = (x.flatten(2) - layer.running_mean[:, None]) / unit.sqrt()[:, None]
            mean, variance = z.mean((0, 2)), z.var((0, 2), correction=0) + layer.eps / unit
            scatter = z.mean(2).var(0, correction=0) + z.std(2, correction=0).var(0, correction=0)
            gap = (mean**2 + (variance.sqrt() - 1) ** 2 - scatter / (n - 1)).mean().clamp(min=0)
            depth = next(depths)
            weight = gap / (gap + ((1 - depth) ** 2 + 1 / n) * (scatter / variance).mean())
            share = torch.stack([weight**2 if depth and channel < 1 else weight for channel in variance])
            blended = 1 - share + share * variance
            left = (1 - (variance / blended).sqrt()) / (1 - variance.sqrt())  # of the deviation's gap
            layer.running_mean += (mean - left * mean * blended.sqrt()) * unit.sqrt()
            layer.running_var = blended * unit - layer.eps
        x = layer(x)
    return model


def outputs(model, table, images):
    norms = Norms.every(model)
    with norms.lend(norms.columns(table[None], None)):
        return model(images)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("converted", [False, True])
def test_follows_its_formula(dims, converted):
    model = calibrated(dims).double()
    support, others = shifted(scenes(20, *[3] * (dims - 1), 30)).double().split(16)
    expected = literal(model, support)(others)
    model = mabn_fast.convert(model) if converted else model
    before = copy.deepcopy(model.state_dict())
    site = by_default(Norms.every(model), [support])
    table, advice = site.change.table, site.advice
    assert (advice, table.dtype) == ("use", torch.float64)
    torch.testing.assert_close(outputs(model, table, others), expected)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_lower_precisions_give_a_float32_table(dtype, tolerance):
    model, support = calibrated(), shifted(scenes(16))
    expected = by_default(Norms.every(copy.deepcopy(model).double()), [support.double()]).change.table
    model = mabn_fast.convert(model.to(dtype=dtype, memory_format=torch.channels_last))
    table = by_default(Norms.every(model), [support.to(dtype)]).change.table
    torch.testing.assert_close(table, expected.float(), rtol=tolerance, atol=tolerance)


def test_a_dead_channel_that_stirs_does_not_sway_the_others():
    model, images = nn.Sequential(nn.BatchNorm2d(3)).eval(), scenes(16)
    model[0].running_var[0] = 0
    without = blended_table(Norms.every(nn.Sequential(nn.BatchNorm2d(2)).eval()), [images[:, 1:]])
    torch.testing.assert_close(blended_table(Norms.every(model), [images])[:, 1:], without)


def test_frozen_norms_adapt_alike():
    model, support = calibrated(), shifted(scenes(16))
    expected = by_default(Norms.every(model), [support]).change.table
    for place in (1, 4, 7):
        state, model[place] = model[place].state_dict(), FrozenBatchNorm2d(6)
        model[place].load_state_dict(state)
    torch.testing.assert_close(by_default(Norms.every(model), [support]).change.table, expected)


@pytest.mark.parametrize("size", [1, 7])
def test_batching_changes_little(size):
    model, support = calibrated(), shifted(scenes(64))
    norms = Norms.every(model)
    whole, streamed = (
        outputs(model, by_default(norms, support.split(n)).change.table, support) for n in (64, size)
    )
    assert (streamed - whole).norm() < 0.1 * (model(support) - whole).norm()


def test_moments_pool_batches_of_any_shape():
    batches = [scenes(3, 5, 4).double(), scenes(1, 2, 9).double(), scenes(4, 3, 3).double()]
    moments = Moments((torch.zeros(3).double(), torch.ones(3).double()), 0)
    for batch in batches:
        moments.add(batch)
    mean = torch.cat([batch.mean((2, 3)) for batch in batches]).mean(0)
    square = torch.cat([batch.square().mean((2, 3)) for batch in batches]).mean(0)
    torch.testing.assert_close(moments.statistics[:2].unbind(), (mean, square - mean**2))


class Irregular(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.never, self.empty, self.dead = (nn.BatchNorm2d(3) for _ in range(4))
        self.regions, self.group = nn.BatchNorm1d(3), nn.GroupNorm(1, 3)
        self.dead.running_var.zero_()

    def forward(self, images):
        x = self.twice(images) + self.twice(images[..., ::2]).mean() + self.dead(images * 0)
        return {
            "regions": self.regions(x.movedim(1, -1).flatten(0, 2)),
            "rest": [self.empty(x[:0]), self.group(x)],
        }


def test_only_the_norms_that_see_a_shift_move():
    norms = Norms.every(Irregular().eval())
    site = by_default(norms, [shifted(scenes(9)), shifted(scenes(1, 8, 10))])
    table, advice = site.change.table, site.advice
    moved = (table - norms.table()).abs().view(2, 6, 3).amax((0, 2)) > 1e-6
    assert (advice, moved.tolist()) == ("use", [True, False, False, False, True, False])


def test_faulty_images_are_left_out():
    norms, support = Norms.every(calibrated()), shifted(scenes(12))
    faulty = torch.cat([support[:2], support[:2] * 0, support[:1] * torch.nan])
    mixed = by_default(norms, [torch.cat([support, faulty])])
    assert mixed.advice == "use"
    torch.testing.assert_close(mixed.change.table, by_default(norms, [support]).change.table)


@pytest.mark.parametrize(
    ("count", "advice"), [(0, "unusable"), (1, "unusable"), (4, "unusable"), (96, "unneeded")]
)
def test_other_advice_keeps_the_models_own_table(count, advice):
    norms = Norms.every(calibrated())
    result = by_default(norms, [scenes(count, 4, 12)])
    assert result.advice == advice
    assert not result.change


@pytest.mark.parametrize("model", [nn.GroupNorm(1, 3), nn.Identity()])
def test_without_batch_statistics_it_asks_for_a_reference(model):
    site = by_default(Norms.every(model), [scenes(8)])
    assert not site.change and site.advice == "unusable" and "With a reference" in site.reason
