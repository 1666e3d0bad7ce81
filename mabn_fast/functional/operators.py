"""A call as one operator for the compiler: tracing into its autograd would silently drop the second order."""

from collections.abc import Callable
from typing import Any

import torch

from mabn_fast.kernels.activations import Activation
from mabn_fast.kernels.selection import backend_for


def define(name: str, arguments: str, results: str, run: Callable[..., Any]) -> None:
    """`mabn_fast::<name>` takes `backend_key`, `arguments`, eps and any activation's fields."""

    def call(_key: str, *inputs: Any) -> Any:
        *given, eps, kind, slope = inputs
        return run(*given, Activation(kind, slope) if kind else None, eps)

    schema = f"(str backend_key, {arguments}, float eps, str? activation, float slope) -> {results}"
    torch.library.define(f"mabn_fast::{name}", schema)
    torch.library.impl(f"mabn_fast::{name}", "CompositeImplicitAutograd", call)


def fields(activation: Activation | None) -> tuple[str | None, float]:
    return (None, 0.0) if activation is None else (activation.kind, activation.slope)


def backend_key(device: torch.device) -> str:
    """Compiled code calls one back end's kernels, and is cached on disk by its graph, which must name it."""
    backend = backend_for(device)
    return getattr(backend, "variant", backend.name)


# As `torch.compiler.assume_constant_result` does, but without importing the whole compiler.
backend_key._dynamo_marked_constant = True  # type: ignore[attr-defined]
