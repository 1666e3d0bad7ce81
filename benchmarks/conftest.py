"""Times our code beside its rivals in the same run, and ends with one table of ratios."""

import os
import platform
import time
from pathlib import Path

import pytest
import torch
from common import USED, Seconds

from mabn_fast.engine.allocator import reuse_freed_memory
from mabn_fast.engine.precision import arithmetic

ROWS = []


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")
    parser.addoption(
        "--quick", action="store_true", help="tiny sizes: checks the benchmarks, measures nothing"
    )
    parser.addoption("--full", action="store_true", help="add the slow ones: every model, and the compiler")
    parser.addoption("--photos", type=Path, help="a folder of photos to take the images from")
    parser.addoption("--ratios", type=Path, help="save the table of ratios here, after each benchmark")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    if photos := config.getoption("--photos"):
        os.environ["BENCHMARK_PHOTOS"] = str(photos)


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("needs --full")


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(scope="session")
def device(request):
    reuse_freed_memory()  # for both sides
    torch.backends.cudnn.benchmark = True
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(scope="session")
def quick(request):
    return request.config.getoption("--quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _checks_without_tf32():
    with arithmetic("fp32"):
        yield


@pytest.fixture
def race(device, quick):
    """race({"ours": f, ...}, rounds) gives each function's `Seconds`. A `budget` of seconds buys more rounds.

    They take turns, so that drift in the machine's speed falls on all alike. Each must have run once before.
    On a GPU all of them get TF32, as their best user would allow.
    """

    @arithmetic("tf32")
    def run(contenders, rounds, budget=0, before=lambda name: None):
        for contender in contenders.values() if device.type == "cuda" else ():
            contender()  # cuDNN searches anew for TF32
        seconds, end = {name: [] for name in contenders}, time.monotonic() + budget * (not quick)
        rounds = 1 if quick else max(rounds, 10) if device.type == "cuda" else rounds
        while (rounds := rounds - 1) >= 0 or time.monotonic() < end:
            for name, contender in contenders.items():
                before(name)
                seconds[name].append(_seconds(contender, device))
        return {name: Seconds(timings) for name, timings in seconds.items()}

    return run


@pytest.fixture
def record(request):
    """record(work, ratio, detail) adds a row to the table."""

    def add(work, ratio, detail):
        ROWS.append(f"| {work} | {ratio} | {detail} |")
        if path := request.config.getoption("--ratios"):
            path.write_text("\n".join(_table(request.config)) + "\n")

    return add


def pytest_terminal_summary(terminalreporter, config):
    if ROWS:
        terminalreporter.section("ratios")
        terminalreporter.write_line("\n".join(_table(config)))


def _seconds(function, device):
    if device.type != "cuda":
        start = time.perf_counter()
        function()
        return time.perf_counter() - start
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.empty(1 << 28, dtype=torch.uint8, device=device).zero_()  # larger than L2, which it leaves cold
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _table(config):
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    name = names[0].partition(": ")[2] if names else platform.machine()
    hardware = f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    if (device := config.getoption("--device")) != "cpu":
        hardware = f"{torch.cuda.get_device_name(device)}, on {hardware}"
    warning = " (--quick: these figures mean nothing)" if config.getoption("--quick") else ""
    return [
        f"{hardware}, torch {torch.__version__}{warning}",
        "; ".join(sorted(USED.values())),
        "",
        "| Work | Ratio | Measured |",
        "|---|---|---|",
        *ROWS,
    ]
