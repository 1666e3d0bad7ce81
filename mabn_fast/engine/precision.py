"""The arithmetic of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

Precision = Literal["fp32", "tf32", "bf16"]


@contextmanager
def arithmetic(precision: Precision) -> Iterator[None]:
    """Allow TF32 on a GPU only if it was asked for. By default, cuDNN uses it for fp32 convolutions."""
    operations: list[Any] = [torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = [operation.fp32_precision for operation in operations]

    def choose(values: list[str]) -> None:
        # torch has an older and a newer switch for each, and raises where the two disagree.
        torch.backends.cudnn.allow_tf32 = values[0] == "tf32"
        torch.backends.cuda.matmul.allow_tf32 = values[2] == "tf32"
        for operation, value in zip(operations, values, strict=True):
            operation.fp32_precision = value

    choose(["tf32" if precision == "tf32" else "ieee"] * 3)
    try:
        yield
    finally:
        choose(before)
