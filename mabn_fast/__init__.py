"""Test-time domain adaptation through batch norm's gamma and beta, on fused kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mabn_fast import functional, nn
from mabn_fast.nn.affine import affine_call, affine_table
from mabn_fast.nn.conversion import convert, revert
from mabn_fast.nn.explanation import explain

if TYPE_CHECKING:
    from pathlib import Path

    from mabn_fast.deploy.adapter import Adapter

__all__ = ["affine_call", "affine_table", "convert", "explain", "functional", "load", "nn", "revert"]


def load(run: str | Path, device: str = "auto") -> Adapter:
    """The model of a finished run, ready to adapt to a site and to predict."""
    from mabn_fast.deploy.adapter import Adapter  # imports torchvision, which the layers don't need

    return Adapter(run, device)
