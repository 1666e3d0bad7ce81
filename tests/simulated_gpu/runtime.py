"""Stand-ins for `torch.cuda`: its queries, streams and graphs."""

import ctypes
import gc
import itertools
import math
import re
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from threading import Thread
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from mabn_fast.engine import graphs
from mabn_fast.functional import arguments
from mabn_fast.kernels import selection, self_check
from mabn_fast.kernels.compiled import Compiled
from simulated_gpu.device import Device, OnCard

_numbers, _pools = itertools.count(), weakref.WeakValueDictionary()


@contextmanager
def simulated_gpu(gib=math.inf, values=True, capability=(9, 0), checks_itself=False):
    """A card with this much memory. Without `values` it follows shapes alone, so any size is quick.

    The back end's self-check is left out unless it is asked for, as its launches would count.
    """
    backend, gpu = _prepare_process(), Device(gib * 2**30, values)
    constants = {
        **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "manual_seed", "manual_seed_all"]),
        **dict.fromkeys(["get_rng_state", "set_rng_state"]),  # random numbers come from the CPU's generator
        **dict.fromkeys(["is_available", "is_bf16_supported"], True),
        **{"device_count": 1, "current_device": 0, "device": nullcontext(), "current_stream": Stream()},
        **{"get_device_name": "a simulated GPU", "get_device_capability": capability},
        "get_device_properties": SimpleNamespace(total_memory=gpu.memory.capacity),
    }
    functions = {name: partial(lambda value, *_, **__: value, value) for name, value in constants.items()}
    functions |= {"Stream": Stream, "stream": partial(_on_stream, gpu), "empty_cache": gpu.memory.empty_cache}
    functions |= {"is_current_stream_capturing": lambda: gpu.capturing is not None}
    check = {"Thread": partial(_thread_on, gpu)} if checks_itself else {"fault_of": lambda *_: None}
    functions |= {"CUDAGraph": partial(Graph, gpu), "graph": partial(_capture, gpu)}
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.dict(selection.BACKENDS, cuda=(("cuda",), lambda: backend)),
        mock.patch.multiple(selection, _FAULTS={}, _choose=cache(selection._choose.__wrapped__)),
        mock.patch.multiple(self_check, **check),
        mock.patch.object(arguments, "PLAIN_TYPES", arguments.PLAIN_TYPES | {OnCard}),
        mock.patch.object(graphs, "WARM_UP_RUNS", 1),  # nothing is compiled or searched for here
        torch.autograd.set_multithreading_enabled(False),
        gpu,
    ):
        yield gpu
    gc.collect()


def _thread_on(gpu, target):
    def run():
        torch._C._push_on_torch_dispatch_stack(gpu)
        target()

    return Thread(target=run)


@cache
def _prepare_process():
    """What can't be undone. Returns a back end whose operators the device hands to the CPU's kernels."""
    assert not torch.cuda.is_available(), "hide the real GPU, with an empty CUDA_VISIBLE_DEVICES"
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor` reaches the card through an operator
    _deny_any_context()
    gc.freeze()  # each capture collects, which would otherwise walk all of torch
    return Compiled("cuda", "cuda")


@cache  # which keeps the new table and its callback alive
def _deny_any_context():
    """Autograd asks `CUDAHooks::hasPrimaryContext`, which raises with no driver. Python has no switch for it,
    so the hooks get a copy of their table of virtual functions, in which that one says no.
    """
    folder = Path(torch.__file__).parent
    header = (folder / "include/ATen/detail/AcceleratorHooksInterface.h").read_text()
    slot = 1 + re.findall(r"^ *virtual .*?(\w+)\(", header, re.M).index(
        "hasPrimaryContext"
    )  # two destructors
    get_hooks = ctypes.CDLL(str(folder / "lib/libtorch_cpu.so"))._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    deny = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda hooks, index: False)
    entries = get_hooks()[0][:128]  # more than it has
    entries[slot] = ctypes.cast(deny, ctypes.c_void_p).value
    get_hooks()[0] = table = (ctypes.c_void_p * len(entries))(*entries)
    return table, deny


class Stream:
    """Everything runs in order, so a stream matters only to the allocator."""

    def __init__(self, device=None):
        self.workspace_is_freed = False

    def wait_stream(self, other):
        pass


@contextmanager
def _on_stream(gpu, stream):
    with mock.patch.object(gpu, "stream", stream):
        yield


class Pool:
    def __init__(self, memory):
        self.number = next(_numbers)
        memory.pools.add(self.number)
        weakref.finalize(self, memory.pools.remove, self.number)


class Graph:
    def __init__(self, gpu):
        self.gpu, self.launches, self.tape, self.stream = gpu, Counter(), [], Stream()

    def __del__(self):
        self.stream.workspace_is_freed = True  # torch frees cuBLAS's, though other graphs may be using it

    def begin(self, pool, stream):
        self._pool = Pool(self.gpu.memory) if pool is None else _pools[pool]  # torch refuses a dead one
        _pools[self.pool()], self.stream = self._pool, stream or self.stream

    def pool(self):
        return self._pool.number

    def replay(self):
        assert not self.stream.workspace_is_freed, "another graph of this stream was freed"
        self.gpu.launches += self.launches
        with _disable_current_modes(), torch.no_grad():
            for launch in self.tape:
                launch()


@contextmanager
def _capture(gpu, graph, pool=None, stream=None, capture_error_mode="global"):
    gpu.memory.empty_cache()
    graph.begin(pool, stream)
    with _on_stream(gpu, graph.stream), mock.patch.object(gpu, "capturing", graph):
        yield
    gpu.graphs.append(graph.launches)
