"""The learned adaptation, against the blend, stock modules and finite differences, in float64."""

from copy import deepcopy

import pytest
import torch
from adapting import blended_table
from small_models import two_norms
from torch import nn
from torch.testing import assert_close

import mabn_fast
from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.adaptation.protocol import Support
from mabn_fast.adaptation.steps import FIRST_RATE, HALF_TRUST, outputs_by_domain
from mabn_fast.nn.norms import Norms


def stock_model():
    return two_norms(nn.Tanh()).requires_grad_(False)  # smooth, for finite differences


def fused(model):
    return Norms.every(mabn_fast.convert(deepcopy(model)))


def trained(norms, steps=0, inner_loss=None):
    learned = LearnedAdaptation(norms, steps, inner_loss, rank=2).double()
    for parameter in learned.parameters():
        parameter.data.normal_(0, 0.3)
    return learned


def domains(count=3, size=4):
    return torch.randn(count, size, 3, 7, 7).double() * (2 * torch.rand(count, 1, 3, 1, 1)) + 0.5


def test_untrained_it_is_the_blend_of_each_domains_distinct_images():
    norms, images, counts = fused(stock_model()), domains(), [4, 2, 1]
    repeated = torch.cat([own[torch.arange(4) % count] for own, count in zip(images, counts, strict=True)])
    tables = LearnedAdaptation(norms).double()(norms, repeated, torch.tensor(counts).double())
    expected = [blended_table(norms, [own[:count]]) for own, count in zip(images, counts, strict=True)]
    assert_close(tables, torch.stack(expected))
    assert not torch.allclose(tables[0], norms.table(), atol=0.05)


@pytest.mark.parametrize("steps", [0, 2])
def test_fused_domains_at_once_are_stock_domains_one_by_one(steps):
    model, images = stock_model(), domains()
    learned, counts = trained(fused(model), steps), torch.full((3,), 4.0).double()
    together = learned(fused(model), images.flatten(0, 1), counts)
    assert_close(together, torch.cat([learned(Norms.every(model), own, counts[:1]) for own in images]))
    if not steps:  # as a site's stream is adapted
        assert_close(together[0], learned.adapt(fused(model), Support([*images[0]], len(images[0]))).table)


@pytest.mark.parametrize("steps", [0, 2])
def test_the_meta_gradient_is_that_of_finite_differences(steps):
    """It would differ if the support pass, or a step's second order, were cut off."""
    norms, support, query = fused(stock_model()), domains().flatten(0, 1), domains().flatten(0, 1)
    learned = trained(norms, steps)

    def loss():
        tables = learned(norms, support, torch.full((3,), 4.0).double())
        return torch.cat(outputs_by_domain(norms, tables, query)).sin().sum()

    parameters = [*learned.parameters()]
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss(), parameters), strict=True):
        direction, ends = torch.randn_like(parameter), []
        with torch.no_grad():
            for distance in 1e-6, -2e-6, 1e-6:
                parameter += distance * direction
                ends.append(loss())
        assert gradient.any()
        assert_close((gradient * direction).sum(), (ends[0] - ends[1]) / 2e-6, rtol=1e-4, atol=1e-8)


def test_a_step_descends_the_inner_loss_about_each_norms_beta():
    model = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5)).double().requires_grad_(False)
    gamma, beta = model[1].weight.uniform_(0.5, 2), model[1].bias.normal_()
    norms, rows = Norms.every(model), torch.randn(6, 3).double()
    learned = LearnedAdaptation(norms, 1, lambda outputs: outputs.square().sum(1) / 2).double()
    outputs, rate = model(rows), FIRST_RATE * 6 / (6 + HALF_TRUST)
    scale, shift = -rate * (outputs * (outputs - beta)).mean(0), -rate * gamma * outputs.mean(0)
    expected = torch.stack([gamma * (1 + scale), beta + gamma * shift])
    assert_close(learned(norms, rows, torch.tensor([6.0]).double())[0], expected)


@pytest.mark.parametrize("count", [1, 4])
def test_blank_images_and_dead_channels_leave_the_gradient_finite(count):
    model = stock_model().float()
    model[0].weight[0], model[1].running_var[0], model[1].running_mean[0] = 0, 0, model[0].bias[0]
    model[1].running_var[1] = 1e4
    norms = fused(model)
    learned = trained(norms, 1).float()
    tables = learned(norms, torch.zeros(4, 3, 7, 7), torch.tensor([float(count)]))
    assert all(each.isfinite().all() for each in torch.autograd.grad(tables.sum(), [*learned.parameters()]))
