"""Test-time domain adaptation through batch norm's gamma and beta, on fused kernels."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from mabn_fast import functional, nn
from mabn_fast.nn.affine import affine_call, affine_table
from mabn_fast.nn.conversion import convert, revert
from mabn_fast.nn.explanation import explain

if TYPE_CHECKING:
    from collections.abc import Sequence

    from mabn_fast.adaptation.logits import Task
    from mabn_fast.serve.adapter import Adapter

__all__ = [
    "Adapter",
    "affine_call",
    "affine_table",
    "convert",
    "explain",
    "functional",
    "load",
    "nn",
    "revert",
]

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
    """
    from mabn_fast.loading import open_model  # imports torchvision, which the layers don't need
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
    if name != "Adapter":
        raise AttributeError(f"module 'mabn_fast' has no attribute {name!r}")
    from mabn_fast.serve.adapter import Adapter  # the layers don't need it

    return Adapter
