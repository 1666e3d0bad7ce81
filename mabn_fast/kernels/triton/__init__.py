"""The Triton back end. Triton itself is imported only when it is loaded."""

import os
from functools import cache

import torch

from mabn_fast.kernels.compiled import Compiled


def is_interpreted() -> bool:
    """Whether Triton runs kernels on the host. It must be told so before it is first imported."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def load() -> Compiled:
    """Triton may import, yet lack the C compiler or the headers with which it builds its launcher."""
    from triton.runtime import driver

    if torch.cuda.is_available() and not is_interpreted():
        try:
            driver.active.get_current_target()
        except Exception as error:  # each missing piece raises a different type
            raise OSError(f"Triton can't start: {error}") from error
    return _register()


@cache
def _register() -> Compiled:
    from mabn_fast.kernels.triton import operators

    backend = Compiled("triton", "triton")
    for name in backend.operators:
        for device in ("CUDA", "CPU") if is_interpreted() else ("CUDA",):
            backend.library.impl(name, getattr(operators, name), device)
    return backend
