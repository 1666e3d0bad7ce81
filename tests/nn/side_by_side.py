"""Runs a converted model beside the stock one."""

import copy
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mabn_fast
from mabn_fast.functional import convolution, plan
from mabn_fast.kernels import convolution as convolution_kernels
from mabn_fast.kernels import native
from mabn_fast.kernels.activations import KINDS, operands


def trained(model):
    """In float64, with batch norms that are far from the identity."""
    for module in model.modules():
        if hasattr(module, "running_mean"):
            for name, low in ("weight", 0.5), ("bias", -0.5), ("running_mean", -0.5), ("running_var", 0.5):
                if (tensor := getattr(module, name)) is not None:
                    tensor.data.uniform_(low, low + 1)
    return model.double()


def pair(model):
    """The model, and a conversion of it with tensors of its own."""
    return trained(model), mabn_fast.convert(copy.deepcopy(model))


def images(*shape):
    return torch.randn(shape or (3, 4, 5, 5), dtype=torch.float64)


def flat(tensors):
    return torch.cat([t.detach().flatten().double() for t in tensors])


def observe(model, x, **kwargs):
    """The outputs, gradients, buffers and input after one pass, which starts from a fixed seed."""
    torch.manual_seed(1)
    model.zero_grad()
    leaf = x.clone().requires_grad_()
    x = leaf.clone()
    outputs = tree_leaves(model(x, **kwargs))
    sum(y.sin().mean() for y in outputs).backward()
    gradients = [t.grad for t in (leaf, *model.parameters()) if t.grad is not None]
    return [y.detach() for y in outputs], flat(gradients), flat([x, *model.buffers()])


def assert_same(stock, fused, x=None, modes=(False, True), **kwargs):
    x = images() if x is None else x
    for training in modes:
        actual, expected = (observe(model.train(training), x, **kwargs) for model in (fused, stock))
        assert_close(actual, expected, rtol=1e-8, atol=1e-10)


@contextmanager
def counting_kernels():
    """Counts the forward kernels that run, under the names that `explain` uses."""
    counts, backend = Counter(), plan.backend_for(torch.device("cpu"))
    forward, fill = backend.forward, convolution_kernels.Kernels.fill

    def count(residual, code):
        counts["bn" + "+add" * (residual is not None) + ["", *(f"+{kind}" for kind in KINDS)][code]] += 1

    def counted(problem, norm, x, bias, residual, activation, want_mask):
        count(residual, operands(activation)[0])
        return forward(problem, norm, x, bias, residual, activation, want_mask)

    def counted_layer(*args):
        if (results := operators[0](*args))[0] is not None:
            count(args[1], args[9])
        return results

    def counted_convolution(self, y, x, weight, bias, finish, *moments):
        fill(self, y, x, weight, bias, finish, *moments)
        if finish:
            count(finish.residual, finish.activation)
        return y

    operators = backend.layer_operators
    with (
        mock.patch.object(backend, "forward", counted),
        mock.patch.object(backend, "layer_operators", operators and (counted_layer, operators[1])),
        mock.patch.object(convolution_kernels.Kernels, "fill", counted_convolution),
    ):
        yield counts


@contextmanager
def our_convolutions_at_any_size():
    with mock.patch.multiple(
        convolution_kernels, _TUNED_VARIANTS=native.instruction_sets(), _FEWEST_PRODUCTS=0, _NONZERO=1
    ):
        convolution._chosen.cache_clear()
        yield
    convolution._chosen.cache_clear()


def kernels(model, x=None, **kwargs):
    with counting_kernels() as counts, torch.no_grad():
        copy.deepcopy(model).eval()(images() if x is None else x.clone(), **kwargs)
    return counts


class Calls(TorchDispatchMode):
    """The names of the convolution operators that run."""

    def __enter__(self):
        super().__enter__()
        self.names = []
        return self.names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (name := op.overloadpacket.__name__).startswith(("convol", "correlate")):
            self.names.append(name)
        return op(*args, **(kwargs or {}))


class PassOn(nn.GroupNorm):
    """Counts as a norm, so the convolution before it may use Winograd's algorithm, but changes nothing."""

    def __init__(self):
        super().__init__(1, 1, affine=False)

    def forward(self, x):
        return x


class Block(nn.Module):
    """A residual block as torchvision writes it."""

    def __init__(self, downsample=True):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) if downsample else None

    def forward(self, x):
        identity = x
        out = self.conv1(x)
        out = self.bn1(out)
        out = self.relu(out)
        out = self.conv2(out)
        out = self.bn2(out)
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        out = self.relu(out)
        return out


def network():
    stem = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2, 1)
    return nn.Sequential(*stem, Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
