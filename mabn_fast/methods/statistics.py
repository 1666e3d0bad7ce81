"""Adapting batch norm's statistics without touching them: the change is folded into gamma and beta."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.functional import domain_batch_norm
from mabn_fast.nn.affine import affine_layers, overridden, split_tables

Pair = tuple[Tensor, Tensor]


def stored_statistics(model: nn.Module) -> Tensor:
    """[2, channels]: running means and variances, in the order of the affine table."""
    layers: list[Any] = affine_layers(model)
    means, variances = zip(*((layer.running_mean, layer.running_var) for layer in layers), strict=True)
    return torch.stack([torch.cat(means), torch.cat(variances)])


def fold(model: nn.Module, tables: Tensor, statistics: Tensor) -> Tensor:
    """Tables that do, with the stored statistics, what `tables` do with `statistics` ([D, 2, channels])."""
    stored = stored_statistics(model)
    eps = torch.cat([stored.new_full((layer.num_features,), layer.eps) for layer in affine_layers(model)])
    return torch.stack(folded_affine(tables.unbind(-2), statistics.unbind(-2), stored.unbind(), eps), dim=-2)


def folded_affine(
    affine: Sequence[Tensor], statistics: Sequence[Tensor], stored: Sequence[Tensor], eps: Tensor | float
) -> Pair:
    """The gamma and beta that do, with `stored`, what `affine` does with `statistics`."""
    (gamma, beta), (mean, var), (stored_mean, stored_var) = affine, statistics, stored
    scale = gamma * (var + eps).rsqrt()
    return scale * (stored_var + eps).sqrt(), beta + scale * (stored_mean - mean)


def with_batch_statistics(model: nn.Module, tables: Tensor, domain: Tensor, *args: Any) -> tuple[Any, Tensor]:
    """`affine_call` with each domain's own statistics. Returns those too, as [D, 2, channels]."""
    layers, seen = affine_layers(model), {}
    affines, groups = split_tables(layers, tables), len(tables)

    def normalise(i: int, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        y, *seen[i] = domain_batch_norm(x, *affines[i], domain, groups, residual, activation, layers[i].eps)
        return y

    with overridden(layers, normalise):
        return model(*args), stacked(seen)


@torch.no_grad()
def track_average(model: nn.Module, statistics: Tensor) -> None:
    """Move the running statistics toward the average of the domains' ([D, 2, channels])."""
    layers: list[Any] = affine_layers(model)
    for layer, (mean, var) in zip(
        layers, split_tables(layers, statistics.mean(0, keepdim=True)), strict=True
    ):
        layer.running_mean.lerp_(mean[0], layer.momentum)
        layer.running_var.lerp_(var[0], layer.momentum)


def stacked(pairs: dict[int, Any]) -> Tensor:
    """Each layer's two [D, C] tensors, by its index, as one [D, 2, channels]. Undoes `split_tables`."""
    means, variances = zip(*(pairs[i] for i in range(len(pairs))), strict=True)
    return torch.stack([torch.cat(means, dim=1), torch.cat(variances, dim=1)], dim=1)
