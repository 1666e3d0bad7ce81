"""Inputs for the four primitives, and their comparison with the reference in float64."""

import math
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch

from mabn_fast.kernels import reference
from mabn_fast.kernels.activations import GATED, Activation
from mabn_fast.kernels.interface import Derivative, Normaliser, Problem, Running, table_dtype
from mabn_fast.kernels.reference import REFERENCE

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
ACTIVATIONS = ["x", "residual", "dy", "u", "v"]
TABLES = ["mean", "var", "weight", "bias", "p", "q"]
# Each gives `count` indices below 3. Two of them leave a domain with no image.
ASSIGNMENTS = {
    "uniform": lambda count: torch.arange(count)[torch.randperm(count)] % 3,
    "none": lambda count: None,
    "skewed": lambda count: torch.where(torch.arange(count) == count // 2, 0, 2),
    "identical": lambda count: torch.ones(count, dtype=torch.int64),
    "distinct": lambda count: torch.randperm(count),  # as many domains as images
}


@dataclass(frozen=True)
class Case:
    shape: tuple
    channels_last: bool = False
    dtype: str = "fp32"
    domains: str = "uniform"
    offset: int = 0  # of each activation in its storage, in elements
    as_if_large: bool = False  # see RemoteBackend
    kind: str = "relu"  # of activation

    def __str__(self):
        words = ["x".join(map(str, self.shape)), "last" if self.channels_last else "planes"]
        words += [self.dtype, self.domains, f"+{self.offset}" * bool(self.offset), "long" * self.as_if_large]
        return "-".join(filter(None, [*words, self.kind * (self.kind != "relu")]))


class Inputs:
    """Random values for every input, on the CPU, in `values`. A test may change them or set them to None."""

    def __init__(self, case, eps=1e-3):
        torch.manual_seed(0)
        self.case, self.eps, self.dtype = case, eps, DTYPES[case.dtype]
        # What one step of arithmetic may lose. In fp64 the reference's own long sums lose several bits.
        self.unit = 2.0**-48 if case.dtype == "fp64" else 2.0**-23
        images, channels = case.shape[:2]
        self.domain = ASSIGNMENTS[case.domains](images)
        self.num_domains = {"none": 1, "distinct": max(images, 1)}.get(case.domains, 3)
        self.values = {
            name: torch.randn(case.shape, dtype=table_dtype(self.dtype)).to(self.dtype)
            for name in ACTIVATIONS
        }
        self.values["mask"] = torch.rand(case.shape) < 0.6
        for index, name in enumerate(TABLES):
            shared = self.domain is None or (index + channels) % 3 == 0
            rows = () if shared else (self.num_domains,)
            table = torch.randn(*rows, channels, dtype=table_dtype(self.dtype))
            self.values[name] = table.abs() + 0.1 if name == "var" else table
        if case.kind == "relu6":
            self.values["x"] *= 4
        self.values["share"], self.running = None, None

    def train(self):
        """Adds what only a training layer gives: `share`, and for one domain, running statistics."""
        self.values["share"] = self.values["var"].flip(-1)
        if self.domain is None:
            mean, var = self.values["mean"].clone(), self.values["var"].clone()
            self.running = Running(mean, var, torch.tensor(2**40), momentum=0.3)
        return self

    def run(self, backend, device, primitive, want=None):
        values = {name: self._place(name, t, device) for name, t in self.values.items()}
        domain = None if self.domain is None else self.domain.to(device)
        if running := self.running:
            tensors = (t.to(device) for t in (running.mean, running.var, running.batches))
            self.running = Running(*tensors, running.momentum)
        backend.as_if_large = self.case.as_if_large
        return [t if t is None else t.cpu() for t in self._call(backend, primitive, want, values, domain)]

    def expect(self, primitive, want=None, magnitudes=False):
        """With `magnitudes`, each result's terms are all made positive: rounding errors scale with that."""
        values = {name: t if t is None or name == "mask" else t.double() for name, t in self.values.items()}
        if not magnitudes:
            return self._call(REFERENCE, primitive, want, values, self.domain)
        values = {name: t if t is None or name == "mask" else t.abs() for name, t in values.items()}
        values |= {name: -values[name] for name in ("mean", "share") if values[name] is not None}
        want = (False, False) if primitive == "forward" else want
        # A gated activation's derivatives are about 1 at most, and carry the error of z too.
        with mock.patch.object(reference, "_gated_derivative", lambda kind, z, order: 1 + z):
            return self._call(REFERENCE, primitive, want, values, self.domain)

    def check(self, backend, device, primitive, want=None):
        results = self.run(backend, device, primitive, want)
        expected, magnitudes = self.expect(primitive, want), self.expect(primitive, want, magnitudes=True)
        if primitive == "statistics":
            magnitudes = magnitudes[0], 4 * expected[1], expected[2]  # however large the mean is
        # rsqrt on a GPU is good to 2 ulp, and a handful of roundings follow it.
        slack = [m if m is None else 8 * self.unit * m for m in magnitudes]
        if primitive == "forward" and results[1] is not None:
            z = self.expect(primitive, (False, False))[0]
            to_kink = torch.minimum(z.abs(), (z - 6).abs()) if self.case.kind == "relu6" else z.abs()
            assert ((results[1] == expected[1]) | (to_kink < slack[0])).all(), "wrong mask"
            results, expected = results[:1], expected[:1]
        for index, (result, exact) in enumerate(zip(results, expected, strict=True)):
            assert (result is None) == (exact is None)
            if result is not None:
                assert_rounded(result, exact, slack[index], f"{primitive}'s result {index}")

    def _call(self, backend, primitive, want, t, domain):
        problem = Problem(domain, self.num_domains, self.case.channels_last)
        norm = Normaliser(t["mean"], t["var"], t["weight"], self.eps)
        if primitive == "statistics":
            return list(backend.statistics(problem, t["x"], None if backend is REFERENCE else self.running))
        activation, is_gated = Activation(self.case.kind, 0.3), self.case.kind in GATED
        if primitive == "forward":
            activates, want_mask = want or (True, not is_gated)
            tail = t["residual"], activation if activates else None, want_mask
            y, mask = backend.forward(problem, norm, t["x"], t["bias"], *tail)
            return [y, backend.unpack_mask(problem, mask, y)]
        kept = (None, t["bias"], t["residual"]) if is_gated else (t["mask"],)
        shared, want = (problem, norm, t["dy"], t["x"], Derivative(activation, *kept)), want or (True,) * 3
        if primitive == "backward":
            return list(backend.backward(*shared, want, t["p"], t["q"], t["share"]))
        want = want[0], want[1], want[1], want[2]  # d_residual goes with d_x
        return list(backend.double_backward(*shared, (t["u"], t["v"], t["p"], t["q"]), want))

    def _place(self, name, t, device):
        if t is None:
            return None
        if name in (*TABLES, "share"):  # a slice of a wider table, which ends where its memory does
            return torch.cat([torch.full_like(t[..., :1], math.nan), t], -1).to(device)[..., 1:]
        t = t.movedim(1, -1) if self.case.channels_last else t
        if name == "mask":
            lines = t.flatten(0, -2) if self.case.channels_last else t[..., None].flatten(2).flatten(0, 1)
            # Inverted twice, so that the padding bits are set.
            return torch.from_numpy(~np.packbits(~lines.contiguous().numpy(), 1, "little")).to(device)
        storage = torch.cat([t.new_full((self.case.offset,), math.nan), t.flatten()]).to(device)
        t = storage[self.case.offset :].view(t.shape)
        return t.movedim(-1, 1) if self.case.channels_last else t


def assert_rounded(result, exact, slack, label):
    """`result` is `exact` but for `slack` and one rounding to its dtype."""
    assert result.shape == exact.shape, label
    precision = torch.finfo(result.dtype)
    allowed = slack + precision.eps / 2 * exact.abs().clamp(min=precision.smallest_normal)
    close = ((result.double() - exact).abs() <= allowed) & exact.isfinite()
    right = close | (result == exact) | (result.isnan() & exact.isnan())
    assert right.all(), f"{label}: {result[~right][:4].tolist()} should be {exact[~right][:4].tolist()}"


def _in_every_dtype(cases):
    """The five assignments take turns, so each meets every dtype and layout."""
    mixed = [replace(case, dtype=dtype) for case in cases for dtype in DTYPES]
    for index, case in enumerate(mixed):
        domains = list(ASSIGNMENTS)[index % 5]
        yield replace(case, domains="uniform" if domains == "distinct" and case.shape[0] > 10 else domains)


PLANES = [(3, 5, 7, 7), (2, 3, 14, 14), (3, 35, 2, 4), (2, 3, 5), (2, 2, 2, 3, 8)]
CHANNELS_LAST = [(3, 16, 5, 5), (2, 3, 9, 9), (2, 1, 5, 5), (2, 37, 3), (2, 320, 1, 2, 1)]
ROWS = [(7, 16), (9, 3), (70, 12)]

CASES = [
    *_in_every_dtype(
        [Case(shape) for shape in PLANES] + [Case(shape, True) for shape in CHANNELS_LAST + ROWS]
    ),
    # Views that start off a 16-byte boundary.
    Case((2, 3, 4, 4), offset=1),
    Case((2, 3, 4, 4), dtype="bf16", offset=4),
    Case((2, 3, 4, 4), dtype="fp16", offset=1),
    Case((2, 16, 2, 2), True, "bf16", offset=4),
    Case((5, 8), True, "fp64", offset=1),
    # Several chunks in each slab.
    Case((2, 1, 96, 90), domains="skewed"),
    Case((2, 2, 65, 67), dtype="bf16", domains="none"),
    Case((2, 32, 18, 18), True),
    Case((3, 64, 14, 14), True, "fp16", "none"),
    Case((600, 32), True, domains="skewed"),
    Case((1100, 5), True, "bf16"),
    # Long walks.
    Case((2, 3, 40, 52), as_if_large=True),
    Case((2, 1, 200, 180), dtype="bf16", as_if_large=True),
    Case((2, 256, 7, 7), True, "bf16", as_if_large=True),
    Case((3, 128, 14, 14), True, domains="none", as_if_large=True),
    # Nothing to read.
    Case((0, 3, 2, 2)),
    Case((0, 3), True, domains="none"),
    Case((2, 3, 0, 2)),
    Case((2, 0, 2, 2), True),
]

# Whole packs and single elements in both layouts, where each dtype meets each gated activation.
_FOUR = [Case((2, 3, 6, 6)), Case((3, 2, 7, 7)), Case((2, 60, 2), True), Case((5, 37), True)]
ACTIVATION_CASES = [
    *(
        replace(case, kind=sorted(GATED)[(index + index // 4) % 4])
        for index, case in enumerate(_in_every_dtype(_FOUR))
    ),
    *(
        replace(case, dtype=dtype, kind=kind)
        for kind in ("relu6", "leaky_relu")
        for case, dtype in zip(_FOUR, ("bf16", "fp32", "fp16", "fp64"), strict=True)
    ),
    Case((2, 1, 48, 50), dtype="bf16", offset=4, kind="silu"),  # several chunks
    Case((2, 32, 9, 9), True, as_if_large=True, kind="gelu"),
]

# Too slow to emulate. The first three reach the CPU's streaming stores.
LARGE_CASES = [
    Case((8, 84, 56, 56)),
    Case((16, 256, 32, 32), True, "bf16", "skewed"),
    Case((65536, 16), True, "fp64"),
    Case((65536, 2, 3), domains="none"),
    Case((65536, 3, 2), True, "fp16"),
    Case((24, 512, 7, 7), dtype="bf16", domains="distinct"),
]


CPU, ON_HOST, GPU = ["avx512", "avx2", "baseline"], ["emulated", "interpreted"], ["gpu_cuda", "gpu_triton"]


def only_on(names):
    return pytest.mark.parametrize("target", names, indirect=True)
