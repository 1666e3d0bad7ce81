"""Where our meta-step's time goes on a CPU: python benchmarks/profile_meta_step.py"""

import time
from collections import Counter
from unittest import mock

import torch
from meta_step import FULL, our_step
from torch.utils._python_dispatch import TorchDispatchMode

from mabn_fast.engine.allocator import reuse_freed_memory


class Timer(TorchDispatchMode):
    """torch's profiler pins small blocks all over the heap, and would time the page faults that follow."""

    def __init__(self):
        super().__init__()
        self.seconds = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        start = time.perf_counter()
        result = op(*args, **(kwargs or {}))
        self.seconds[op.overloadpacket.__name__] += time.perf_counter() - start
        return result


if __name__ == "__main__":
    reuse_freed_memory()
    step = our_step(torch.device("cpu"), FULL)
    step()  # the heap grows to its full size
    # Packing steps aside for a dispatch mode, which might record it.
    with Timer() as timer, mock.patch("mabn_fast.functional.packed.is_plain_eager", lambda: True):
        step()
    for name, seconds in timer.seconds.most_common(12):
        print(f"{name:36}{seconds:6.2f} s{seconds / timer.seconds.total():6.0%}")
