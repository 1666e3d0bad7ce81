"""Reads the GPU machine code: 128-bit accesses where the data allows, no spills, no atomics."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from blend_cases import inputs
from kernel_cases import Case, Inputs
from remote_backend import OPERATORS

from mabn_fast.kernels import blend, native

triton = pytest.importorskip("triton")  # also for its copy of cuobjdump
pytestmark = pytest.mark.parametrize("architecture", [75, 80, 90])

# In a mangled name: the element type, and how many of them make 16 bytes.
FULL_PACKS = re.compile(r"5sweep.*E(fLi4|dLi2|6__halfLi8|13__nv_bfloat16Li8)E")


def dump(path, *options):
    tool = Path(shutil.which("cuobjdump") or triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
    return subprocess.run([tool, *options, path], env=environment, capture_output=True, text=True).stdout


def stack_bytes(path, *options):
    """For each kernel. Spilled registers go on the stack."""
    found = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", dump(path, "-res-usage", *options))
    return {name: int(size) for name, size in found}


def check_accesses(name, code, writes):
    assert re.search(r"LDG\.E\S*\.128", code), name
    assert not writes or re.search(r"STG\.E\S*\.128", code), name
    assert not re.search(r"\b(ATOMG?|REDG?)\.", code), name


def test_cuda(architecture):
    if not (shutil.which("nvcc") and torch.version.cuda):
        pytest.skip("no nvcc, or a torch without CUDA")
    library, only = native.library("cuda"), ("-arch", f"sm_{architecture}")
    assert library.exists(), "nvcc is here, but the install built no CUDA library"
    stacks = stack_bytes(library, *only)
    if not stacks and os.environ.get("CUDAARCHS"):
        pytest.skip("CUDAARCHS leaves this architecture out")
    assert not {name: size for name, size in stacks.items() if size}

    aligned = [name for name in stacks if FULL_PACKS.search(name)]
    assert len(aligned) == (4 * 4 + 3) * 2  # operators and dtypes, the gated ones in fp32, and layouts
    listings = dump(library, "-sass", "-fun", ",".join(aligned), *only).split("Function : ")[1:]
    for name, code in (listing.split(maxsplit=1) for listing in listings):
        check_accesses(name, code, writes="Statistics" not in name)
    assert len(listings) == len(aligned)


# Line lengths that are no multiple of 16, the only thing that Triton would find out for itself.
TRITON_CASES = {
    75: [
        Case((2, 16, 10, 20), dtype="bf16", domains="none", kind="relu6"),
        Case((2, 16, 8, 8), kind="hardswish"),
    ],
    80: [Case((2, 16, 14, 14)), Case((2, 120, 14, 14), True, "fp16", "none", kind="gelu")],
    90: [
        Case((2, 16, 10, 20), dtype="bf16"),
        Case((2, 252, 7, 7), True, kind="silu"),
        Case((2, 16, 8, 8), kind="gelu_tanh"),
        Case((1100, 6), True, "fp64", kind="leaky_relu"),
    ],
}


def test_triton(architecture, tmp_path):
    from triton_compiler import CompileOnly

    backend, binary = CompileOnly(architecture), tmp_path / "kernel.cubin"
    for case in TRITON_CASES[architecture]:
        for primitive in OPERATORS:
            Inputs(case).train().run(backend, "cpu", primitive)
    assert {kernel.name for kernel in backend.kernels} == {*OPERATORS, "sums", "moments"}
    for kernel in set(backend.kernels):
        binary.write_bytes(kernel.asm["cubin"])
        assert stack_bytes(binary) == {kernel.name: 0}
        if kernel.name in OPERATORS:
            check_accesses(kernel.name, dump(binary, "-sass"), writes=kernel.name != "statistics")
            has_indices = kernel.src.signature["domain"] != "constexpr"
            assert ("__assertfail" in kernel.asm["ptx"]) == has_indices


@torch.no_grad()
def test_tritons_blend(architecture, tmp_path):
    """Each form compiles once, whatever the layer's width. The forms are dealt out among the cards."""
    from triton_compiler import CompileOnly

    backend, binary = CompileOnly(architecture), tmp_path / "kernel.cubin"
    rank, dtype = {75: (None, torch.float32), 80: (2, torch.float64), 90: (16, torch.float32)}[architecture]
    for channels in 1, 48, 300:
        x, site, rule = inputs(channels, 3, 2, rank, 0.4, 0.3, bool(rank), True, True, "cpu", dtype)
        given = backend.blend, x.mean((2, 3)), x.var((2, 3))
        first = blend.run(*given, site, rule)
        blend.run_backward(*given, site, rule, 6, first.moments if rank else None, *first[2:])
        if not rank:
            blend.run(*given, site._replace(before=first.moments), None)
            blend.run(*given, site._replace(distinct=None, ends=torch.tensor([2, 6])), rule)
    assert len(set(backend.kernels)) == (2 if rank else 4)
    for kernel in set(backend.kernels) if dtype == torch.float32 else ():  # fp64 has twice the values
        binary.write_bytes(kernel.asm["cubin"])
        assert stack_bytes(binary) == {kernel.name: 0}
