"""All of a model's gamma and beta as one table, and calls that give each image its own table."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.nn.batch_norm import FusedBatchNorm
from mabn_fast.nn.fusable import has_own_forward
from mabn_fast.nn.norms import Columns, Norms, check_thread

_BORROWERS: dict[int, int] = {}  # by a model's id, the thread whose `affine_call` has it


def affine_table(model: nn.Module) -> Tensor:
    """[2, channels]: gamma and beta of every fused layer that has them, in `model.modules()` order.

    It is a copy, through which gradients reach the layers' parameters. A missing beta reads as 0.
    """
    return _with_columns(model).table()


def affine_call(model: nn.Module, tables: Tensor, domain: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`model(*args, **kwargs)`, where image n takes its gamma and beta from `tables[domain[n]]`.

    `tables` is [D, 2, channels]. A layer in training mode normalises each domain by that domain's own
    batch statistics, and leaves its running statistics as they are.

    Layers with `affine=False`, `FrozenBatchNorm2d` and unconverted layers have no columns. With several
    domains, every fused layer must see the images along its first axis. While the call lasts the model
    refuses other threads, so give each its own `convert(model)`. Put any activation checkpoint around the
    call.
    """
    norms, domain = _with_columns(model), domain.to(tables.device)
    bare = Norms(model, lambda module: isinstance(module, FusedBatchNorm) and module.weight is None)
    ones = [tables.new_ones(len(tables), norm.module.num_features) for norm in bare]
    with (
        _borrowed(model) as thread,
        norms.lend(norms.columns(tables, domain), thread),
        bare.lend([Columns(t, t * 0, domain) for t in ones], thread),
    ):
        return model(*args, **kwargs)


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[int | None]:
    """Gives this thread, or None for a compiled call, whose graph changes no module."""
    thread = None if torch.compiler.is_compiling() else threading.get_ident()
    if thread is None or _BORROWERS.get(id(model)) == thread:
        yield thread
        return
    check_thread(_BORROWERS.setdefault(id(model), thread))
    try:
        yield thread
    finally:
        del _BORROWERS[id(model)]


def _with_columns(model: nn.Module) -> Norms:
    norms, stock = Norms.fused(model), (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    for name, module in model.named_modules():
        if type(module) in stock and module.weight is not None and not isinstance(module, FusedBatchNorm):
            if has_own_forward(module) or "_adopted" in vars(module):
                raise ValueError(
                    f"the forward of {name or 'the norm'} was replaced, so it can't have columns"
                )
            if not norms:
                raise ValueError("the model's batch norms are not fused; pass it through convert() first")
    if norms:
        return norms
    others = sorted({type(norm.module).__name__ for norm in Norms.every(model)})
    hint = f", only {', '.join(others)}. mabn_fast.Adapter takes those" if others else ""
    raise ValueError(f"the model has no batch norm with a gamma and beta to train{hint}")
