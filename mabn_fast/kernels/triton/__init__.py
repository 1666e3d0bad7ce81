"""The Triton back end. Triton itself is imported only when it is loaded."""

import os
from functools import cache

from mabn_fast.kernels.compiled import Compiled


def is_interpreted() -> bool:
    """Whether Triton runs kernels on the host. It must be told so before it is first imported."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def load() -> Compiled:
    from mabn_fast.kernels.triton import operators

    backend = Compiled("triton", "triton")
    for operator in (operators.forward, operators.backward, operators.double_backward, operators.statistics):
        for device in ("CUDA", "CPU") if is_interpreted() else ("CUDA",):
            backend.library.impl(operator.__name__, operator, device)
    return backend
