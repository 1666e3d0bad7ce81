"""The shipped CUDA source, compiled for the host under ASan and UBSan, as a back end for CPU tensors.

A request is 8-byte numbers (the operator, its scalars and sizes, the number of tensors), then each tensor's
size, misalignment, row stride and bytes. The reply is a line with the number of launches and any
failed assertion, then each tensor's bytes.
"""

import ctypes
import math
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from remote_backend import RemoteBackend

SOURCE = Path(__file__).parents[2] / "csrc"
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
HOST_FLAGS = "-fsanitize=address,-fsanitize=undefined,-fno-sanitize-recover=all,-fno-strict-aliasing"


def build(folder, source=SOURCE, flags=()):
    """nvcc only passes the file on to the host compiler, with the real fp16 and bf16 headers."""
    if not shutil.which("nvcc"):
        pytest.skip("no nvcc")
    server, program = Path(__file__).with_name("emulator") / "server.cpp", folder / "server"
    options = ["-std=c++17", "-cudart=none", f"-Xcompiler={HOST_FLAGS}", f"-I{source}", *flags]
    subprocess.run(["nvcc", *options, server, "-o", program], check=True)
    return program


class EmulatedCuda(RemoteBackend):
    def __init__(self, program):
        super().__init__("emulated")
        self.launches = 0
        self.log = program.with_name("log")
        with self.log.open("w") as log:
            environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(program, stdin=pipe, stdout=pipe, stderr=log, env=environment)

    def close(self):
        self.process.communicate()

    def call(self, operator, arguments):
        if operator == "blend":
            return self._blend(arguments)
        scalars = {name: value for name, value in arguments.items() if isinstance(value, int | float)}
        tensors = [value for name, value in arguments.items() if name not in scalars]
        like, real = tensors[0], scalars["momentum" if operator == "statistics" else "eps"]
        activation = scalars.get("activation", 0), scalars.get("slope", 0)
        options = list(self.operators).index(operator), self.as_if_large, *activation, real
        sizes = *like.shape[:2], math.prod(like.shape[2:]), scalars["num_domains"], scalars["channels_last"]
        self._ask(struct.pack("3q2d6q", *options, DTYPES.index(like.dtype), *sizes), tensors)

    def _blend(self, given):
        numbers = [value for value in given.values() if isinstance(value, int | float)]
        (rows, channels), domains = given["mean"].shape, given["summary"].numel() // 2
        images = rows // domains if given["ends"] is None else rows
        sizes = domains, images, channels, 0 if given["up"] is None else len(given["up"])
        header = struct.pack(
            "7q4dq", list(self.operators).index("blend"), given["mean"].itemsize == 8, *sizes, *numbers
        )
        self._ask(header, [value for value in given.values() if not isinstance(value, int | float)])

    def _ask(self, header, tensors):
        send = self.process.stdin.write
        send(header + struct.pack("q", len(tensors)))
        for t in tensors:
            if t is None:
                send(struct.pack("3q", -1, 0, 0))
            else:
                send(struct.pack("3q", _span(t), t.data_ptr() % 16, t.stride(0) if t.dim() == 2 else 0))
                send(ctypes.string_at(t.data_ptr(), _span(t)) if t.numel() else b"")
        self.process.stdin.flush()

        status = self.process.stdout.readline()
        if not status:
            raise RuntimeError(self.log.read_text())
        for t in tensors:
            if t is not None:
                ctypes.memmove(t.data_ptr(), self.process.stdout.read(_span(t)), _span(t))
        launches, _, assertion = status.decode().partition(" ")
        self.launches += int(launches)
        if assertion.strip():
            raise RuntimeError(f"device-side assert: {assertion}")


def _span(t):
    """The bytes from a tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    return (last + 1) * t.itemsize if t.numel() else 0
