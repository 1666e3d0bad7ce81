"""Which back end serves a device, and what happens when one can't."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from mabn_fast.errors import UserError
from mabn_fast.kernels import native, selection
from mabn_fast.kernels.selection import BACKENDS, backend_for

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(autouse=True)
def _fresh_choice(monkeypatch):
    monkeypatch.delenv("MABN_FAST_BACKEND", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    selection._choose.cache_clear()
    yield
    selection._choose.cache_clear()


def unusable():
    raise OSError("no kernel image")


def test_a_gpu_gets_cuda_then_triton_then_the_reference(monkeypatch):
    for name in ("cuda", "triton"):
        monkeypatch.setitem(BACKENDS, name, (BACKENDS[name][0], lambda name=name: name))
    for name in ("cuda", "triton"):
        assert backend_for(GPU) == name
        monkeypatch.setitem(BACKENDS, name, (("cuda",), unusable))
        selection._choose.cache_clear()
    with pytest.warns(RuntimeWarning, match="cuda: no kernel image; triton: no kernel image"):
        assert backend_for(GPU).name == "reference"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where the library can't run")
@pytest.mark.skipif(not native.library("cuda").exists(), reason="the CUDA library was not built")
def test_a_library_that_loads_but_has_no_driver_gives_way_to_triton(monkeypatch):
    pytest.importorskip("triton")
    native.load("cuda", "cuda")
    assert torch._C._dispatch_has_kernel_for_dispatch_key("mabn_fast_cuda::double_backward", "CUDA")
    assert backend_for(GPU).name == "triton"
    monkeypatch.setenv("MABN_FAST_BACKEND", "cuda")
    with pytest.raises(UserError, match=r"MABN_FAST_BACKEND=cuda cannot run: .*(driver|device)"):
        backend_for(GPU)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where Triton can't start")
def test_a_triton_that_imports_but_cannot_start_gives_way_to_the_reference(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setitem(BACKENDS, "cuda", (("cuda",), unusable))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.warns(RuntimeWarning, match="Triton can't start"):
        assert backend_for(GPU).name == "reference"


def test_threads_that_start_together_load_once(monkeypatch):
    @cache
    def load():
        time.sleep(0.05)  # as loading a library does, this lets the other threads run
        return object()

    monkeypatch.setitem(BACKENDS, "cpu", (("cpu",), load))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(backend_for, [CPU] * 4))) == 1


def test_triton_serves_the_cpu_only_when_interpreted_and_asked_for(monkeypatch):
    monkeypatch.setitem(BACKENDS, "triton", (BACKENDS["triton"][0], lambda: "triton"))
    monkeypatch.setenv("MABN_FAST_BACKEND", "triton")
    with pytest.raises(UserError, match="cannot run on cpu tensors"):
        backend_for(CPU)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert backend_for(CPU) == "triton"

    monkeypatch.setenv("MABN_FAST_BACKEND", "auto")
    monkeypatch.setitem(BACKENDS, "cpu", (("cpu",), unusable))
    with pytest.warns(RuntimeWarning):
        assert backend_for(CPU).name == "reference"


def test_an_unknown_name_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("MABN_FAST_BACKEND", "gpu")
    with pytest.raises(UserError, match="auto, reference, cpu, cuda, triton"):
        backend_for(CPU)
