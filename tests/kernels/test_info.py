"""`mabn-fast info` must pass on a sound back end, and fail on a wrong one."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from replay import CpuRecorder

from mabn_fast import info
from mabn_fast.kernels import native

# An import of any of these then fails.
WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["tyro", "wilds", "torchvision", "pandas", "rich", "safetensors"]))
runpy.run_module("mabn_fast.info", run_name="__main__")
"""


def test_passes_without_the_training_dependencies():
    run = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"torch {torch.__version__}" in run.stdout
    assert "uses the cpu back end" in run.stdout
    assert "cpu back end: matches the reference" in run.stdout
    assert ("triton back end: not available (no GPU)" in run.stdout) != torch.cuda.is_available()


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_fails_on_a_wrong_second_order(monkeypatch, capsys, no_gpu, factor):
    backend = native.cpu()
    stock = backend.double_backward
    monkeypatch.setattr(
        backend, "double_backward", lambda *arguments: [t * factor for t in stock(*arguments)]
    )
    assert info.main([]) == 1
    printed = capsys.readouterr().out
    assert "cpu back end: FAILED" in printed and "second order of weight is off" in printed
    assert "gradient of" not in printed


def test_fails_on_a_crash(monkeypatch, capsys, no_gpu):
    monkeypatch.setattr(native.cpu(), "statistics", lambda *_: 1 / 0)
    assert info.main([]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.parametrize("replays", [True, False])
def test_the_replay_check_sees_stale_results(monkeypatch, replays):
    @contextmanager
    def capture(graph):
        with graph:
            yield
        if not replays:
            graph.ops.clear()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: CpuRecorder())
    monkeypatch.setattr(torch.cuda, "graph", capture)
    assert any(info._replay_mismatches(torch.device("cpu"))) != replays
