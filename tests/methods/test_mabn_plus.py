"""mabn-plus against a literal version on stock modules, in float64."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import mabn_fast
from mabn_fast.methods.base import Task
from mabn_fast.methods.mabn_plus import MabnPlus
from mabn_fast.methods.options import Options
from mabn_fast.models.network import Network


class Episodes:
    """The least of a batch that mabn-plus uses, in float64."""

    def __init__(self, images, labels=None, draws=None):
        self.images, self.all_labels, self.draws = images, labels, draws
        self.groups, self.size = images.shape[:2]
        self.group = torch.arange(self.groups).repeat_interleave(self.size)
        self.labels = None if labels is None else labels.flatten()

    def plain(self):
        return self.images.flatten(0, 1)

    def restyled(self, strength):
        return self

    def uniform(self, count):
        return self.draws[self.group, None]

    def split(self, count):
        parts = slice(None, count), slice(count, None)
        return [Episodes(self.images[:, part], self.all_labels[:, part], self.draws) for part in parts]


def stock_model():
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(),
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)).double().eval()
    for norm in model[1], model[4]:
        for tensor in norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var:
            tensor.uniform_(0.2, 0.8)
    return model


def method_for(model, **options):
    network = mabn_fast.convert(Network(deepcopy(model)))
    return MabnPlus(network, Task(classes=3, sources=2), Options(**options)).double().eval()


def learned(method):
    return method.meta_updates()[0].parameters


def literal(model, method, support, query):
    """Support and query go through side by side, each layer normalised by its blended statistics."""
    i = 0
    for layer in model:
        if not isinstance(layer, nn.BatchNorm2d):
            support, query = layer(support), layer(query)
            continue
        var, mean = torch.var_mean(support.detach(), (0, 2, 3), correction=0)
        gap = (mean - layer.running_mean) ** 2 + (var.sqrt() - layer.running_var.sqrt()) ** 2
        evidence = len(support) * (gap / (gap + layer.running_var + layer.eps)).mean()
        trust = evidence**2 / (evidence**2 + (2 * method.threshold[i]).exp())
        w = (method.strength[i] + method.channel_strength[i]).sigmoid() * trust
        mean = ((1 - w[0]) * layer.running_mean + w[0] * mean)[:, None, None]
        var = ((1 - w[1]) * layer.running_var + w[1] * var)[:, None, None]
        gamma, beta = layer.weight[:, None, None], layer.bias[:, None, None]
        support, query = (gamma * (x - mean) / (var + layer.eps).sqrt() + beta for x in (support, query))
        i += 1
    return query


@pytest.fixture
def pair():
    model = stock_model()
    method = method_for(model, support=7, back_off=False)
    for parameter in learned(method):
        parameter.data.normal_(-0.5, 1)
    return model, method


def test_a_site_is_the_blend_folded_into_one_table(pair):
    model, method = pair
    support, query = torch.randn(2, 2, 5, 3, 8, 8, dtype=torch.float64) * 2 + 1
    before = deepcopy(method.state_dict())
    tables = method.adapt(Episodes(support))["table"]
    for domain in range(2):
        expected = literal(model, method, support[domain], query[domain])
        assert_close(method.predict(query[domain], {"table": tables[domain]}), expected)
        assert not torch.allclose(expected, model(query[domain]), atol=1e-3)
    assert_close(method.state_dict(), before, rtol=0, atol=0)


def test_the_meta_gradient_with_a_support_size_for_each_episode(pair):
    model, method = pair
    images, labels = torch.randn(3, 11, 3, 8, 8, dtype=torch.float64) + 1, torch.randint(3, (3, 11))
    loss = method.meta_loss(Episodes(images, labels, draws=torch.tensor([0.0, 0.6, 0.999]).double()))
    expected = sum(
        F.cross_entropy(literal(model, method, images[g, :count], images[g, 7:]), labels[g, 7:])
        for g, count in enumerate([1, 3, 7])
    )
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, learned(method)), torch.autograd.grad(expected, learned(method)))
    assert not set(learned(method)) & set(method.network.parameters())


def test_it_backs_off_and_warns_where_the_images_show_one_class():
    # A classifier of colours: an image's class is its brightest channel.
    model = nn.Sequential(
        nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False)
    )
    model[3].weight.data = torch.eye(3)
    model[0].running_mean.fill_(0.1)
    colours = 0.3 * torch.eye(3, dtype=torch.float64)[:, :, None, None]
    noise = torch.randn(1, 12, 3, 32, 32, dtype=torch.float64)
    varied, alike = Episodes(noise + colours[torch.arange(12) % 3]), Episodes(noise + colours[0])
    careful, bold = (method_for(model.double(), back_off=flag) for flag in (True, False))

    def change(method, support):
        return (method.adapt(support)["table"][0] - mabn_fast.affine_table(method.network)).norm()

    assert change(careful, alike) < 0.2 * change(bold, alike)
    assert change(careful, varied) == change(bold, varied)
    assert "one class" in careful.caution(alike)
    assert careful.caution(varied) is None
    assert "under 8 images" in careful.caution(Episodes(varied.images[:, :3]))
