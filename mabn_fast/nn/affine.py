"""All of a model's gamma and beta as one table, and calls that give each image its own table."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.functional import domain_batch_norm, frozen_batch_norm
from mabn_fast.nn.batch_norm import FusedBatchNorm


def affine_table(model: nn.Module) -> Tensor:
    """[2, channels]: gamma and beta of every fused layer that has them, in `model.modules()` order.

    It is a copy, through which gradients reach the layers' parameters. A missing beta reads as 0.
    """
    layers = affine_layers(model)
    betas: list[Tensor] = [
        torch.zeros_like(layer.weight) if layer.bias is None else layer.bias for layer in layers
    ]
    return torch.stack([torch.cat([layer.weight for layer in layers]), torch.cat(betas)])


def affine_call(model: nn.Module, tables: Tensor, domain: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`model(*args, **kwargs)`, where image n takes its gamma and beta from `tables[domain[n]]`.

    `tables` is [D, 2, channels]. A layer in training mode normalises each domain by that domain's own
    batch statistics, and leaves its running statistics as they are.
    """
    layers = affine_layers(model)
    affines = dict(zip(layers, split_tables(layers, tables), strict=True))
    layers = [module for module in model.modules() if isinstance(module, FusedBatchNorm)]
    call = _Call(domain.to(tables.device), tables.shape[0])
    with overridden(layers, lambda i, *inputs: call.normalise(layers[i], affines.get(layers[i]), *inputs)):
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
def overridden(layers: Sequence[FusedBatchNorm], normalise: Callable[..., Tensor]) -> Iterator[None]:
    """Layer i gives `normalise(i, x, residual, activation)` in place of its own arithmetic.

    Like `torch.func.functional_call`, this changes the layers while it lasts: one thread at a time.
    """
    before = [layer._override for layer in layers]
    try:
        for i, layer in enumerate(layers):
            layer._override = partial(normalise, i)
        yield
    finally:
        for layer, previous in zip(layers, before, strict=True):
            layer._override = previous


class _Call:
    """What the layers of one `affine_call` share."""

    def __init__(self, domain: Tensor, num_domains: int) -> None:
        self.domain, self.num_domains = domain, num_domains
        self.has_backward = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        self.outer_checkpoint = _current_checkpoint() if self.has_backward else None

    def normalise(
        self,
        layer: FusedBatchNorm,
        affine: tuple[Tensor, Tensor] | None,
        x: Tensor,
        residual: Tensor | None,
        activation: str | None,
    ) -> Tensor:
        if self.has_backward and _current_checkpoint() not in (None, self.outer_checkpoint):
            raise RuntimeError(
                "affine_call can't run a model that checkpoints its batch norms: they would be recomputed "
                "without the tables. Put the checkpoint around affine_call instead"
            )
        weight, bias = affine or layer._affine(x)
        domain, eps = self.domain, layer.eps
        if (frozen := layer._frozen_statistics()) is not None:
            return frozen_batch_norm(x, *frozen, weight, bias, domain, residual, activation, eps)
        return domain_batch_norm(x, weight, bias, domain, self.num_domains, residual, activation, eps)[0]


def _current_checkpoint() -> object:
    """Identifies the innermost region that the backward pass will run again. None outside any."""
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return "reentrant"  # only an autograd function's forward switches this off
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None
