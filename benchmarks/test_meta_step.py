"""The second-order meta-step of meta_step.py: time, memory, and the distance to its floor."""

import json
import os
import subprocess
import sys
import timeit

import meta_step
import pytest
import torch
from common import LAYOUTS, assert_same, listed
from floor import Convolutions
from meta_step import our_step, stock_step

from mabn_fast.engine.graphs import Graphed

WORK = "ResNet-50 meta-step"
TOLERANCE = 0.03  # two stock layouts differ by about 1% in fp32; the tests compare in float64


def test_on_a_cpu(race, record, device, quick):
    if device.type != "cpu":
        pytest.skip("not a CPU")
    layout = "NCHW" if quick else faster_stock_layout(device)
    ours, stock, best = (
        our_step(device, "channels-last", quick),
        stock_step(device, layout, quick),
        f"stock {layout}",
    )
    with Convolutions() as floor:
        gradient = ours()
    assert_same(gradient, stock(), TOLERANCE)
    floors = {"our convolutions": floor, "torch's convolutions": floor.on_stock_kernels}
    seconds = race({"ours": ours, best: stock} | floors, rounds=2)
    record(
        f"{WORK}, freed memory reused on both sides",
        f"{seconds[best] / seconds['ours']:.2f}x stock; "
        + ", ".join(f"{seconds['ours'] / seconds[name]:.2f} of {name}" for name in floors),
        listed(seconds),
    )

    plain = in_fresh_process("stock", layout, quick)
    lean = in_fresh_process("ours", "channels-last", quick)
    record(
        f"{WORK}, default allocator on both sides",
        f"{plain['seconds'] / lean['seconds']:.2f}x stock",
        listed({"ours": lean["seconds"], best: plain["seconds"]}),
    )
    record(
        f"{WORK}, as our command runs it against a plain script",
        f"{plain['seconds'] / seconds['ours']:.2f}x stock",
        f"of which the allocator gives {plain['seconds'] / seconds[best]:.2f}x",
    )
    record_memory(record, lean["bytes"], plain["bytes"])


def test_in_bf16(race, record, device, quick):
    if device.type == "cpu" and not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("this CPU has no bf16 arithmetic")
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16 arithmetic")
    full = our_step(device, "channels-last", quick)
    half = torch.autocast(device.type, torch.bfloat16)(full)
    stock_half = torch.autocast(device.type, torch.bfloat16)(stock_step(device, "channels-last", quick))
    exact = full()
    ours, theirs = (float((step() - exact).norm() / exact.norm()) for step in (half, stock_half))
    assert ours < 1.5 * theirs
    seconds = race({"bf16": half, "fp32": full}, rounds=2)
    wide = "TF32" if device.type == "cuda" else "fp32"
    detail = f"{listed(seconds)}; gradient error {ours:.1%}, stock bf16's {theirs:.1%}"
    record(f"{WORK} in bf16", f"{seconds['fp32'] / seconds['bf16']:.2f}x our {wide}", detail)


def test_on_a_gpu(race, record, device, quick):
    if device.type != "cuda":
        pytest.skip("not a GPU")
    steps = {"ours": our_step(device, "channels-last", quick)}
    steps |= {f"stock {layout}": stock_step(device, layout, quick) for layout in LAYOUTS}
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
    eager, replayed = (
        min(seconds[f"stock {layout}{form}"] for layout in LAYOUTS) for form in ("", " graphed")
    )
    ours = seconds["ours graphed"]
    record(
        f"{WORK}, graphed",
        f"{eager / ours:.2f}x stock eager, {replayed / ours:.2f}x stock graphed",
        listed(seconds),
    )
    record_memory(record, peaks.pop("ours"), min(peaks.values()))


def faster_stock_layout(device):
    """Judged on a quarter of the episode, as the whole one takes most of a minute for each."""
    steps = {layout: stock_step(device, layout, False, counts=(3, 4)) for layout in LAYOUTS}
    return min(steps, key=lambda layout: min(timeit.repeat(steps[layout], number=1, repeat=2)))


def in_fresh_process(side, layout, quick):
    command = [sys.executable, meta_step.__file__, side, layout, "quick" if quick else "full"]
    untuned = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "THP_"))}
    return json.loads(subprocess.run(command, env=untuned, capture_output=True, check=True).stdout)


def record_memory(record, ours, stock):
    record(
        f"{WORK}, peak memory",
        f"{ours / stock:.0%} of stock",
        f"ours {ours / 1e9:.2f} GB, stock {stock / 1e9:.2f} GB",
    )
