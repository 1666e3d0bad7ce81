"""The CUDA emulator must catch faults planted in a copy of the shipped source."""

import shutil

import cuda_emulator
import pytest
from kernel_cases import Case, Inputs

FAULTS = {
    "overread": ("i * walk.hop < walk.left", "i * walk.hop <= walk.left", "heap-buffer-overflow"),
    "missing barrier": ("__syncthreads();", "", "backward's result 2"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_is_caught(tmp_path, fault):
    right, wrong, symptom = FAULTS[fault]
    source = shutil.copytree(cuda_emulator.SOURCE, tmp_path / "csrc")
    kernel = source / "cuda" / "sweep.cuh"
    assert kernel.read_text().count(right) == 1
    kernel.write_text(kernel.read_text().replace(right, wrong))

    backend = cuda_emulator.EmulatedCuda(cuda_emulator.build(tmp_path, source, ["-DONLY_FP32_BACKWARD"]))
    try:
        with pytest.raises((RuntimeError, AssertionError), match=symptom):
            Inputs(Case((3, 5, 7, 7))).check(backend, "cpu", "backward")
    finally:
        backend.close()
