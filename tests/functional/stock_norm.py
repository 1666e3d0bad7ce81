"""The public functions' definitions, one domain at a time on torch's own batch norm in float64."""

import torch
from torch.nn import functional as F

from mabn_fast.functional import Activation

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    Activation("leaky_relu", -1.5): lambda z: F.leaky_relu(z, -1.5),
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
}


def row(table, d):
    """Contiguous, because torch's backward misreads a strided weight."""
    return (table[d] if table.dim() == 2 else table).contiguous()


def stock_frozen(x, mean, var, weight, bias, domain=None, residual=None, activation=None, eps=1e-5):
    def normalise(images, d):
        return F.batch_norm(images, *(row(t, d).double() for t in (mean, var, weight, bias)), eps=eps)

    return _by_domain(normalise, x, domain, residual, activation)


def stock_batch(x, weight, bias, domain, num_domains, residual=None, activation=None, eps=1e-5):
    zeros = x.new_zeros(x.shape[1], dtype=torch.float64)
    means, variances = [zeros] * num_domains, [zeros] * num_domains

    def normalise(images, d):
        variances[d], means[d] = torch.var_mean(images.transpose(0, 1).flatten(1), dim=1, correction=0)
        affine = row(weight, d).double(), row(bias, d).double()
        return torch.batch_norm(images, *affine, None, None, True, 0.0, eps, False)  # F. refuses one value

    y = _by_domain(normalise, x, domain, residual, activation)
    return y, torch.stack(means), torch.stack(variances)


def _by_domain(normalise, x, domain, residual, activation):
    domain = x.new_zeros(len(x), dtype=torch.int64) if domain is None else domain
    y = torch.zeros_like(x, dtype=torch.float64)
    for d in domain.unique().tolist():
        y[domain == d] = normalise(x[domain == d].double().contiguous(), d)
    y = y if residual is None else y + residual
    return ACTIVATIONS[activation](y)


def gradients(outputs, inputs, cotangents, **options):
    """`autograd.grad`, with zeros wherever nothing flows."""
    pairs = [(y, dy) for y, dy in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in inputs]
    ys, dys = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, inputs, dys, allow_unused=True, materialize_grads=True, **options)
