"""Loads the libraries that CMake builds from csrc/."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from mabn_fast.kernels import convolution, packed, pooling
from mabn_fast.kernels.compiled import Compiled
from mabn_fast.kernels.convolution import Kernels, Stock, Use

_OPTIONS = "float eps, int activation, float slope"
_LAYER_SCHEMAS = {
    "layer_forward": "(Tensor x, Tensor? residual, Tensor weight, Tensor bias, Tensor(a!) mean, "
    f"Tensor(b!) var, Tensor(c!)? batches, float momentum, {_OPTIONS}, bool for_backward) "
    "-> (Tensor?, Tensor?, Tensor?)",
    "layer_backward": "(Tensor dy, Tensor? x, Tensor? residual, Tensor weight, Tensor? bias, Tensor? mean, "
    f"Tensor? var, Tensor? statistics, Tensor? mask, {_OPTIONS}, bool want_x, bool want_residual, "
    "bool want_sums) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
}


class Native(Compiled):
    """A library in C++, which can also run a whole layer in one call."""

    def __init__(self, name: str, variant: str) -> None:
        super().__init__(name, variant)
        for operator, schema in _LAYER_SCHEMAS.items():
            self.library.define(operator + schema)
        operators = getattr(torch.ops, f"mabn_fast_{variant}")
        self.layer_operators = tuple(getattr(operators, name).default for name in _LAYER_SCHEMAS)


class Cpu(Native):
    """The one back end with convolutions of its own."""

    def __init__(self, name: str, variant: str) -> None:
        super().__init__(name, variant)
        convolution.declare(variant)
        self.packing = packed.Packing(variant)
        self.max_pool = pooling.MaxPool(variant)

    def convolution(self, stock: Stock, dtype: torch.dtype, channels_last: bool, use: Use) -> Kernels | Stock:
        return convolution.fastest(self.variant, stock, dtype, channels_last, use)


def instruction_sets() -> list[str]:
    """Those that this CPU runs, best first. torch's ATEN_CPU_CAPABILITY variable lowers the choice."""
    best = torch.backends.cpu.get_cpu_capability()
    return [*{"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(best, []), "baseline"]


def library(variant: str) -> Path:
    return Path(__file__).with_name(f"_{variant}.so")


@cache
def load(name: str, variant: str) -> Compiled:
    path = library(variant)
    if not path.exists():
        needs = ", given nvcc and a CUDA build of torch" if name == "cuda" else ""
        raise ImportError(f"{path} was not built; in a checkout, `pip install -e .` builds it{needs}")
    torch.ops.load_library(str(path))
    return (Cpu if name == "cpu" else Native)(name, variant)


def cpu() -> Compiled:
    return load("cpu", instruction_sets()[0])


def cuda() -> Compiled:
    """The library may load, yet hold no code for the current card or need a newer driver."""
    backend = load("cuda", "cuda")
    obstacle = ctypes.CDLL(str(library("cuda"))).mabn_fast_cuda_obstacle
    obstacle.restype = ctypes.c_char_p
    if reason := obstacle():
        raise OSError(reason.decode() + _remedy(reason.decode()))
    return backend


def _remedy(reason: str) -> str:
    if "no kernel image" not in reason and "invalid device function" not in reason:
        return ""
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) < (7, 5):
        return f"; this card is sm_{major}{minor}, and the kernels start at sm_75"
    return f"; install again with CUDAARCHS={major}{minor} to build for this card"
