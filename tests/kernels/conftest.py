import cuda_emulator
import pytest
import torch
from kernel_cases import CPU, GPU
from triton_interpreter import InterpretedTriton

from mabn_fast.kernels import native
from mabn_fast.kernels.selection import BACKENDS


@pytest.fixture(scope="session")
def started():
    backends = {}
    yield backends
    for backend in backends.values():
        backend.close()


@pytest.fixture
def target(request, started, tmp_path_factory):
    """A back end and its device."""
    name = request.param
    if name in CPU:
        if name not in native.instruction_sets():
            pytest.skip(f"this CPU has no {name}")
        return native.load("cpu", name), "cpu"
    if name in GPU:
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        return BACKENDS[name.removeprefix("gpu_")][1](), "cuda"
    if name not in started and name == "emulated":
        started[name] = cuda_emulator.EmulatedCuda(cuda_emulator.build(tmp_path_factory.mktemp(name)))
    elif name not in started:
        started[name] = InterpretedTriton()
    return started[name], "cpu"


@pytest.fixture
def new_tensors_hold_nan():
    """So that an output left unwritten can't pass on what its memory held before."""
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode("default")
