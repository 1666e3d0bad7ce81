"""Loads the libraries that CMake builds from csrc/."""

from functools import cache
from pathlib import Path

import torch

from mabn_fast.kernels.compiled import Compiled


def instruction_sets() -> list[str]:
    """Those that this CPU runs, best first. torch's ATEN_CPU_CAPABILITY variable lowers the choice."""
    best = torch.backends.cpu.get_cpu_capability()
    return {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(best, []) + ["baseline"]


@cache
def load(name: str, variant: str) -> Compiled:
    path = Path(__file__).with_name(f"_{variant}.so")
    if not path.exists():
        raise ImportError(f"{path} was not built; in a checkout, `pip install -e .` builds it")
    torch.ops.load_library(str(path))
    return Compiled(name, variant)


def cpu() -> Compiled:
    return load("cpu", instruction_sets()[0])
