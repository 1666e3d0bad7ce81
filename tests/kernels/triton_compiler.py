"""Compiles the Triton kernels that a real launch would, with no GPU."""

from contextlib import contextmanager
from unittest import mock

import triton
from remote_backend import RemoteBackend
from triton.backends.compiler import GPUTarget

from mabn_fast.kernels.triton import operators


class CompileOnly(RemoteBackend):
    """Collects in `kernels` what each call would launch, as Triton specialises it. Computes nothing."""

    def __init__(self, architecture):
        super().__init__("compiled")
        self.target, self.kernels = GPUTarget("cuda", architecture, 32), []

    def call(self, operator, arguments):
        with self._instead_of_launching():
            getattr(operators, operator)(*arguments.values())

    @contextmanager
    def _instead_of_launching(self):
        stock_run, driver = triton.JITFunction.run, mock.Mock()
        driver.get_current_target.return_value = self.target
        driver.get_current_device.return_value = str(self.target)  # Triton's key for its cache

        def run(kernel, *arguments, warmup, **options):
            self.kernels.append(stock_run(kernel, *arguments, warmup=True, **options))

        with (
            mock.patch.object(triton.JITFunction, "run", run),
            mock.patch.object(triton.runtime.driver, "_active", driver),
        ):
            yield
