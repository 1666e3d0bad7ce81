"""The second-order meta-step of meta_step.py: time and memory."""

import os
import subprocess
import sys

import meta_step
import pytest
import torch
from common import LAYOUTS, assert_same, listed, ratio
from meta_step import FULL, QUICK, our_step, step_of

from mabn_fast.engine.graphs import Graphed

WORK = "ResNet-50 meta-step"
RIVALS = {"stock": "stock", "rewritten": "stock with rewritten autograd"}
TOLERANCE = 0.03  # two stock layouts differ by about 1% in fp32; the tests compare in float64


@pytest.fixture
def sizes(quick):
    return QUICK if quick else FULL


def test_time_on_a_cpu(race, record, device, sizes):
    """Each rival runs in both layouts: a smaller episode doesn't tell which is faster."""
    if device.type != "cpu":
        pytest.skip("not a CPU")
    steps = {
        f"{side} {layout}": step_of(side, device, sizes, layout) for side in RIVALS for layout in LAYOUTS
    }
    ours = our_step(device, sizes)
    gradient = ours()
    for step in steps.values():
        assert_same(gradient, step(), TOLERANCE)
    seconds = race({"ours": ours} | steps, rounds=5)  # the first few also pay for the heap's growth
    for side, name in RIVALS.items():
        theirs = {layout: seconds[f"{side} {layout}"] for layout in LAYOUTS}
        detail = listed({"ours": seconds["ours"]} | theirs)
        record(f"{WORK}, against {name}", ratio(min(theirs.values()), seconds["ours"]), detail)


@pytest.mark.full
def test_memory_on_a_cpu(record, device, sizes):
    """With the allocator as Python starts it."""
    if device.type != "cpu":
        pytest.skip("not a CPU")
    untuned = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "THP_"))}

    def peak(side, layout):
        command = sys.executable, meta_step.__file__, side, layout, *map(str, sizes)
        return int(subprocess.check_output(command, env=untuned))

    ours = peak("ours", "channels-last")
    for side, name in RIVALS.items():
        record_memory(record, ours, min(peak(side, layout) for layout in LAYOUTS), name)


@pytest.mark.full
def test_in_bf16(race, record, device, sizes):
    if device.type == "cpu" and not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("this CPU has no bf16 arithmetic")
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16 arithmetic")
    full = our_step(device, sizes)
    half = torch.autocast(device.type, torch.bfloat16)(full)
    stock_half = torch.autocast(device.type, torch.bfloat16)(step_of("stock", device, sizes))
    exact = full()
    ours, theirs = (float((step() - exact).norm() / exact.norm()) for step in (half, stock_half))
    assert ours < 1.5 * theirs
    seconds = race({"bf16": half, "fp32": full}, rounds=2)
    wide = "TF32" if device.type == "cuda" else "fp32"
    detail = f"{listed(seconds)}; gradient error {ours:.1%}, stock bf16's {theirs:.1%}"
    record(f"{WORK} in bf16", f"{ratio(seconds['fp32'], seconds['bf16'])} our {wide}", detail)


def test_on_a_gpu(race, record, device, sizes):
    if device.type != "cuda":
        pytest.skip("not a GPU")
    steps = {"ours": our_step(device, sizes)}
    steps |= {
        f"{side} {layout}": step_of(side, device, sizes, layout) for side in RIVALS for layout in LAYOUTS
    }
    gradient, peaks = steps["ours"](), {}
    for name, step in steps.items():
        step()  # cuDNN's search takes memory of its own
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        assert_same(gradient, step(), TOLERANCE)
        peaks[name] = torch.cuda.max_memory_allocated(device) - before
    for step in steps.values():
        assert_same(Graphed(step, device=device)(), gradient, TOLERANCE)

    # New graphs, as one keeps the arithmetic that it was captured with.
    graphed = {f"{name} graphed": Graphed(step, device=device) for name, step in steps.items()}
    seconds = race(graphed | steps, rounds=10)
    for side, name in RIVALS.items():
        eager, replayed = (
            min(seconds[f"{side} {layout}{form}"] for layout in LAYOUTS) for form in ("", " graphed")
        )
        ours = seconds["ours graphed"]
        ratios = f"{ratio(eager, ours)} eager, {ratio(replayed, ours)} graphed"
        record(f"{WORK}, graphed, against {name}", ratios, listed(seconds))
        record_memory(record, peaks["ours"], min(peaks[f"{side} {layout}"] for layout in LAYOUTS), name)


def record_memory(record, ours, theirs, name):
    record(
        f"{WORK}, peak memory",
        f"{ours / theirs:.0%} of {name}",
        f"{ours / 1e9:.2f} GB against {theirs / 1e9:.2f}",
    )
