"""The shipped Triton kernels in Triton's interpreter, as a back end for CPU tensors.

It runs in a process of its own, since one process can't both interpret and compile.
"""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from remote_backend import RemoteBackend
from torch.utils._pytree import tree_leaves

from mabn_fast.kernels.selection import backend_for
from mabn_fast.kernels.triton import geometry

_spans = []  # of the running kernel's tensors


class InterpretedTriton(RemoteBackend):
    def __init__(self):
        pytest.importorskip("triton")
        super().__init__("interpreted")
        self.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)

    def close(self):
        self.worker.shutdown()

    def call(self, operator, arguments):
        # Plain pickle keeps strides and offsets, and needs no shared memory.
        reply = self.worker.submit(_run, operator, pickle.dumps(arguments), self.as_if_large).result()
        for name, value in pickle.loads(reply).items():
            if isinstance(value, torch.Tensor):
                arguments[name].untyped_storage().copy_(value.untyped_storage())


def _run(operator, message, as_if_large):
    arguments = pickle.loads(message)
    backend = backend_for(torch.device("cpu"))
    geometry.cut.cache_clear()
    with mock.patch.object(geometry, "ENOUGH_PROGRAMS", 1 if as_if_large else geometry.ENOUGH_PROGRAMS):
        try:
            backend.operators[operator](*arguments.values())
        except Exception as error:  # Triton's own errors don't survive pickling
            raise RuntimeError(repr(error)) from error
    return pickle.dumps(arguments)


def _start():
    os.environ.update(TRITON_INTERPRET="1", MABN_FAST_BACKEND="triton")
    from triton.runtime import interpreter

    np.seterr(all="ignore")
    torch.set_deterministic_debug_mode("warn")  # fills new tensors with NaN
    _convert_as_hardware_does(interpreter)
    _check_bounds(interpreter)
    _patch_once_a_launch(interpreter)


def _convert_as_hardware_does(interpreter):
    """The interpreter's own conversion truncates to bf16, where a GPU rounds to nearest even."""

    def convert(values, source, target, rounding):
        tensor = torch.from_numpy(values.copy())
        if source.is_bf16():
            return tensor.view(torch.bfloat16).float().numpy()
        return tensor.bfloat16().view(torch.uint16).numpy()

    interpreter._convert_float = convert


def _check_bounds(interpreter):
    """Makes every load and store lie in the memory of one of the kernel's tensors."""
    builder, stock_launch = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__

    def launch(self, *arguments, **options):
        storages = [t.untyped_storage() for t in tree_leaves(arguments) if isinstance(t, torch.Tensor)]
        _spans[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        return stock_launch(self, *arguments, **options)

    def checked(access, mask_position):
        def method(self, pointers, *rest, **options):
            live = pointers.data[rest[mask_position].data.astype(bool)]
            if live.size:
                low, high = live.min(), live.max()
                assert any(begin <= low and high < end for begin, end in _spans), "stray access"
            return access(self, pointers, *rest, **options)

        return method

    interpreter.GridExecutor.__call__ = launch
    builder.create_masked_load = checked(builder.create_masked_load, 0)
    builder.create_masked_store = checked(builder.create_masked_store, 1)


def _patch_once_a_launch(interpreter):
    """The interpreter sets up the language again at every nested call, which is most of its time."""
    stock_patch, stock_launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def launch(self, *arguments, **options):
        done.clear()
        return stock_launch(self, *arguments, **options)

    def patch(function):
        if function.__module__ not in done:
            done.add(function.__module__)
            return stock_patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch, patch
