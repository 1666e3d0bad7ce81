import os
import signal
import socket

import pytest
import torch
from hypothesis import HealthCheck, settings

from mabn_fast.adaptation import evidence
from mabn_fast.functional import plan
from mabn_fast.kernels import native
from mabn_fast.kernels.reference import REFERENCE
from mabn_fast.kernels.selection import BACKENDS

os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # on a GPU, fp32 is compared with fp32, in subprocesses too
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start out ignoring it

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

CPU_VARIANTS = ["avx512", "avx2", "baseline"]
GPU_BACKENDS = [name for name, (device_types, _) in BACKENDS.items() if "cuda" in device_types]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def any_outputs(monkeypatch):
    """For a test of how a site is made, on an untrained model, whose outputs speak for nothing."""
    monkeypatch.setattr(evidence, "objection", lambda *_: None)


@pytest.fixture
def one_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture(params=["reference", *CPU_VARIANTS, *GPU_BACKENDS])
def device(request, monkeypatch):
    """Runs the test once on each back end, and gives the device to put its tensors on."""
    name = request.param
    if name in GPU_BACKENDS:
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        backend = BACKENDS[name][1]()
    elif name in CPU_VARIANTS:
        if name not in native.instruction_sets():
            pytest.skip(f"this CPU has no {name}")
        backend = native.load("cpu", name)
    else:
        backend = REFERENCE
    monkeypatch.setattr(plan, "backend_for", lambda _: backend)
    return "cuda" if name in GPU_BACKENDS else "cpu"
