"""Runs the body of each test in this folder in one other process. Its arguments must be picklable."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest
import torch

from simulated_gpu import simulated_gpu


@cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _hide_gpus)


def _hide_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("MABN_FAST_BACKEND", None)
    with simulated_gpu():  # autograd counts the devices once, in its first backward pass
        torch.ones(1, requires_grad=True).sum().backward()


def _run(test, arguments):
    torch.manual_seed(0)
    try:
        test(**arguments)
    except pytest.fail.Exception as failure:  # which can't be pickled
        raise AssertionError(failure.msg) from failure


def pytest_pyfunc_call(pyfuncitem):
    if not torch.backends.cuda.is_built():
        pytest.skip("the simulated GPU needs a CUDA build of torch")
    code = pyfuncitem.obj.__code__
    arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
    _worker().submit(_run, pyfuncitem.obj, arguments).result()
    return True
