"""Backbones on which torch's own second order fails, or is silently wrong."""

import pytest
import torch
import torch.nn.functional as F
from literal import CLASSES, assert_close, draw, method_and_stock, trained_by
from torch import nn
from torch.utils.checkpoint import checkpoint

import mabn_fast
from mabn_fast.adaptation.steps import GradientSteps
from mabn_fast.errors import UserError
from mabn_fast.nn.norms import Norms

SMALL = {"support": 2, "head_hidden": 8, "head_output": 4, "inner_lr": 0.1}
METHODS = [("mabn", SMALL | {"scope": "all"}), ("arm-ll", {}), ("meta-dmoe", {"support": 2})]


class Gated(nn.Module):
    def __init__(self, gate, checkpoints=False):
        super().__init__()
        self.gate, self.checkpoints = gate, checkpoints
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh())
        self.fc = nn.Linear(8, CLASSES)

    def forward(self, x):
        x = checkpoint(self.body, x, use_reentrant=False) if self.checkpoints else self.body(x)
        return self.fc((x * self.gate(5 * x)).mean((2, 3)))


def by_hand(x):
    return (x + 3).clamp(0, 6) / 6


def last_gradient(name, options, *model):
    torch.manual_seed(0)
    method, _ = method_and_stock(name, Gated(*model), **options)
    (update,) = method.meta_updates() or method.joint_updates()
    trained = [parameter.requires_grad_() for parameter in trained_by(update)]
    gradients = torch.autograd.grad(update.loss(draw()), trained, materialize_grads=True)
    return torch.cat([each.flatten() for each in gradients])


@pytest.mark.parametrize("gate", [F.hardsigmoid, nn.Hardsigmoid(inplace=True)])
@pytest.mark.parametrize(("name", "options"), [*METHODS, ("mabn", SMALL | {"inner_steps": 2})])
def test_hardsigmoid_has_a_second_order(name, options, gate):
    expected = last_gradient(name, options, by_hand)
    assert (last_gradient(name, options, gate) - expected).norm() < 1e-6 * expected.norm()


def test_fits_gradient_steps_go_through_hardsigmoid():
    def gradient(gate):
        torch.manual_seed(0)
        norms = Norms.fused(mabn_fast.convert(Gated(gate).double().eval()))
        steps, images = GradientSteps(norms, 2, None).double(), draw().plain()
        tables = steps(norms, norms.table().detach()[None], images, torch.tensor([len(images)]))
        return torch.autograd.grad(tables.square().sum(), steps.log_rates)[0]

    assert_close(gradient(F.hardsigmoid), gradient(by_hand))


@pytest.mark.parametrize(("name", "options"), [*METHODS, ("masf", {})])
def test_a_checkpoint_is_refused(name, options):
    with pytest.raises(UserError, match="activation checkpointing off"):
        last_gradient(name, options, by_hand, True)
