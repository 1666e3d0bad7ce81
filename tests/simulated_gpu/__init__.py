"""A simulated GPU, on which the package's `cuda` path runs with no card. It says nothing about speed.

    with simulated_gpu() as gpu:
        train.main([..., "--device", "cuda"])
    gpu.graphs  # the launches of each captured graph, by operator
    gpu.memory.peak_live, gpu.memory.peak_reserved

It changes torch for good, so conftest.py runs the tests of this folder in a process of their own.
"""

from simulated_gpu.runtime import simulated_gpu

__all__ = ["simulated_gpu"]
