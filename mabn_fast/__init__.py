"""Test-time domain adaptation through batch norm's gamma and beta, on fused kernels."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Sequence

    from mabn_fast import errors, functional, nn
    from mabn_fast.adaptation.logits import Task
    from mabn_fast.adaptation.site import Site
    from mabn_fast.nn.affine import affine_call, affine_table
    from mabn_fast.nn.conversion import convert, revert
    from mabn_fast.nn.explanation import explain
    from mabn_fast.nn.timing import benchmark
    from mabn_fast.serve.adapter import Adapter

__all__ = [
    "Adapter",
    "Site",
    "affine_call",
    "affine_table",
    "benchmark",
    "convert",
    "errors",
    "explain",
    "functional",
    "load",
    "nn",
    "revert",
]

_HOMES = {
    **dict.fromkeys(["affine_call", "affine_table"], "nn.affine"),
    **dict.fromkeys(["convert", "revert"], "nn.conversion"),
    **{"explain": "nn.explanation", "benchmark": "nn.timing", "Adapter": "serve.adapter"},
    "Site": "adaptation.site",
}

IMPORTING_PROCESS = os.getpid()  # any other that sees this value is a fork


def load(
    name: str | os.PathLike[str],
    device: str = "auto",
    learned: str | os.PathLike[str] | None = None,
    *,
    reference: Any = None,
    batch_size: int | None = None,
    keep_shape: bool = False,
    value_range: tuple[float, float] | None = None,
    stack: str | int | None = None,
    task: Task | None = None,
    imports: Sequence[str] = (),
) -> Adapter:
    """The adapter of a finished run, or of a timm or transformers model, by its hub id or folder.

    `reference` is images on which the model works. A run brings its own.
    `learned` is a file that the same model's adapter saved. `keep_shape` shows a hub model the
    whole frame, uncropped. `value_range` gives black and white in images of more than 8 bits, and `stack`
    how to read a stack. `task` is "classification", "multi-label" or "regression", for a hub model whose
    config doesn't say. `imports` names the modules of a run's own backbone or method.

    Classes that share a name get their output's index, as in "crane (134)". A PEFT adapter in the model's
    folder is applied, and needs `peft`. timm's hf-hub: and local-dir: may go before the name. Of a run, only
    model.safetensors is needed. With `keep_shape`, the shorter side is the usual one, a model of a fixed size
    gets the frame squeezed to that, and preprocessing that keeps the shape already stays as it is.
    """
    from mabn_fast.loading import open_model
    from mabn_fast.serve.adapter import Adapter

    served = open_model(name, device, keep_shape, task, imports)
    return Adapter(
        served,
        learned=learned,
        reference=reference,
        batch_size=batch_size,
        value_range=value_range,
        stack=stack,
    )


def __getattr__(name: str) -> Any:
    """Each name is imported when it is asked for, as even torch takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'mabn_fast' has no attribute {name!r}")
    module = import_module(f"mabn_fast.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return __all__
