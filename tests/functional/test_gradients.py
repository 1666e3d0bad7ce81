"""Finite differences, in float64, on every back end."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from mabn_fast.functional import domain_batch_norm, frozen_batch_norm

# Eleven channels and nine positions leave a tail after whole vectors of every width.
LAYOUTS = {
    "planes": lambda t: t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "rows": lambda t: t[:, :, 0, 0].contiguous(),
}


def leaves(device, layout):
    x, residual = (LAYOUTS[layout](torch.randn(5, 11, 3, 3, dtype=torch.float64)) for _ in range(2))
    weight, bias = torch.randn(2, 3, 11, dtype=torch.float64)
    return [t.to(device).requires_grad_() for t in (x, residual, weight, bias)]


def check(function, inputs):
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_frozen(device, layout, activation):
    mean, var = torch.rand(2, 11, dtype=torch.float64, device=device) + 0.5
    domain = torch.tensor([2, 0, 2, 0, 0], device=device)

    def function(x, residual, weight, bias):
        return frozen_batch_norm(x, mean, var, weight, bias, domain, residual, activation)

    check(function, leaves(device, layout))


def test_frozen_through_its_statistics(device):
    mean = torch.randn(3, 11, dtype=torch.float64, device=device, requires_grad=True)
    var = (torch.rand(11, dtype=torch.float64, device=device) + 0.5).requires_grad_()
    domain = torch.tensor([2, 0, 1, 0, 0], device=device)

    def function(x, residual, weight, bias, mean, var):
        return frozen_batch_norm(x, mean, var, weight, bias, domain, residual, "relu")

    check(function, [*leaves(device, "planes"), mean, var])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_batch_statistics(device, layout, activation):
    domain = torch.tensor([2, 0, 2, 0, 0], device=device)

    def function(x, residual, weight, bias):
        return domain_batch_norm(x, weight, bias, domain, 3, residual, activation, eps=0.1)

    check(function, leaves(device, layout))


@pytest.mark.parametrize(("layout", "activation"), [*((each, "relu") for each in LAYOUTS), ("rows", "silu")])
def test_third_order(device, layout, activation):
    mean, var = torch.rand(2, 11, dtype=torch.float64, device=device) + 0.5
    domain = torch.tensor([2, 0, 1, 0, 0], device=device)

    def gradients(x, residual, weight, bias):
        y = frozen_batch_norm(x, mean, var, weight, bias, domain, residual, activation)
        return torch.autograd.grad(y.pow(3).sum(), (x, residual, weight, bias), create_graph=True)

    check(gradients, leaves(device, layout))


def test_the_second_order_keeps_one_gradient_for_a_sum_of_two_layers_and_none_for_a_first_layer(device):
    image, _, weight, bias = leaves(device, "channels_last")
    mean, var = torch.rand(2, 11, dtype=torch.float64, device=device) + 0.5
    image, saved = image.detach(), {}

    def loss(weight, bias):
        stem = frozen_batch_norm(image, mean, var, weight[0], bias[0], activation="relu")
        shortcut = frozen_batch_norm(stem * 2, mean, var, weight[1], bias[1])
        return (
            frozen_batch_norm(stem * 3, mean, var, weight[2], bias[2], None, shortcut, "relu").square().sum()
        )

    def keep(tensor):
        if tensor.shape == image.shape and tensor.is_floating_point():
            saved[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        value = loss(weight, bias)
        before = len(saved)
        torch.autograd.grad(value, (weight, bias), create_graph=True)
    assert len(saved) - before == 2  # the other is the loss's own
    check(loss, (weight, bias))
