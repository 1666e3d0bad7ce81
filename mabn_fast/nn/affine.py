"""All of a model's gamma and beta as one table, and calls that give each image its own table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.functional import domain_batch_norm, frozen_batch_norm
from mabn_fast.nn.batch_norm import FusedBatchNorm, Override


def affine_table(model: nn.Module) -> Tensor:
    """[2, channels]: gamma and beta of every fused layer that has them, in `model.modules()` order.

    It is a copy, through which gradients reach the layers' parameters.
    """
    layers = affine_layers(model)
    return torch.stack(
        [torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])]
    )


def affine_call(model: nn.Module, tables: Tensor, domain: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`model(*args, **kwargs)`, where image n takes its gamma and beta from `tables[domain[n]]`.

    `tables` is [D, 2, channels]. A layer in training mode normalises each domain by that domain's own
    batch statistics, and leaves its running statistics as they are.
    """
    layers = affine_layers(model)
    affines = split_tables(layers, tables)
    overrides = [
        partial(_normalise, layer, *affine, domain) for layer, affine in zip(layers, affines, strict=True)
    ]
    with overridden(layers, overrides):
        return model(*args, **kwargs)


def affine_layers(model: nn.Module) -> list[FusedBatchNorm]:
    layers = [m for m in model.modules() if isinstance(m, FusedBatchNorm) and m.weight is not None]
    if not layers:
        raise ValueError(
            "the model has no fused batch norm with gamma and beta; pass it through convert() first"
        )
    return layers


def split_tables(layers: Sequence[FusedBatchNorm], tables: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each layer's two [D, C] slices. One split, so that the backward pass is one concatenation."""
    widths = [layer.num_features for layer in layers]
    if tables.shape[1:] != (2, sum(widths)):
        raise ValueError(f"tables must be [D, 2, {sum(widths)}] for this model, not {list(tables.shape)}")
    pieces = tables.flatten(1).split(widths * 2, dim=1)
    return list(zip(pieces[: len(layers)], pieces[len(layers) :], strict=True))


@contextmanager
def overridden(layers: Sequence[FusedBatchNorm], overrides: Sequence[Override]) -> Iterator[None]:
    """Like `torch.func.functional_call`, this changes the layers while it lasts: one thread at a time."""
    before = [layer._override for layer in layers]
    try:
        for layer, override in zip(layers, overrides, strict=True):
            layer._override = override
        yield
    finally:
        for layer, previous in zip(layers, before, strict=True):
            layer._override = previous


def _normalise(
    layer: FusedBatchNorm,
    weight: Tensor,
    bias: Tensor,
    domain: Tensor,
    x: Tensor,
    residual: Tensor | None,
    activation: str | None,
) -> Tensor:
    if (frozen := layer._frozen_statistics()) is not None:
        return frozen_batch_norm(x, *frozen, weight, bias, domain, residual, activation, layer.eps)
    return domain_batch_norm(x, weight, bias, domain, weight.shape[0], residual, activation, layer.eps)[0]
