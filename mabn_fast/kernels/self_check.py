"""A back end's check of itself against the reference, quick enough for its first use on a GPU.

Inputs and expected values are made on the host, so the card runs only copies and the kernels under test.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from itertools import product
from threading import Thread

import torch
from torch import Tensor

from mabn_fast.kernels import blend
from mabn_fast.kernels.activations import GATED, Activation, operands
from mabn_fast.kernels.interface import (
    Backend,
    Derivative,
    MaybeTensor,
    Normaliser,
    Problem,
    Running,
    table_dtype,
)
from mabn_fast.kernels.reference import REFERENCE

Results = dict[str, tuple[MaybeTensor, ...]]

# Of each result's norm. That of a 16-bit one is a single rounding.
_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float64: 1e-12}
# Each takes other kernels: its shape, and whether its channels are last.
_LAYOUTS = {
    "NCHW": ((6, 16, 8, 8), False),
    "NCHW at 7x7": ((6, 16, 7, 7), False),
    "channels-last": ((6, 16, 7, 7), True),
    "[N, C]": ((48, 16), True),
}
_ACTIVATIONS = Activation("relu"), Activation("silu")
_DOMAINS, _EPS, _MOMENTUM = 3, 1e-5, 0.25


def fault_of(backend: Backend, device: torch.device) -> str | None:
    """What the back end gets wrong, if anything."""
    verdict: Future[str | None] = Future()

    def check() -> None:
        try:
            with torch.device("cpu"):  # the default tensor type may be a GPU's
                verdict.set_result(next(_mismatches(backend, device), None))
        except BaseException as error:
            verdict.set_exception(error)

    # A new thread is outside the caller's autocast, fake tensors, tracing and transforms. A pool would
    # refuse the work once the main thread has ended, as a server's may.
    Thread(target=check).start()
    try:
        return verdict.result()
    except torch.OutOfMemoryError:  # no fault of the kernels
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def _mismatches(backend: Backend, device: torch.device) -> Iterator[str]:
    count = 1 if backend.name == "triton" else None  # each case would make it compile its kernels again
    exact = torch.device("cpu"), torch.float64
    for layout, activation in [*product(_LAYOUTS, _ACTIVATIONS)][:count]:
        case = _Case(layout, activation)
        expected = case.primitives(REFERENCE, *exact) | case.layer_by_primitives(*exact)
        for dtype in [*_TOLERANCES][:count]:
            results = case.primitives(backend, device, dtype)
            if backend.layer_operators:
                results |= case.layer(backend, device, dtype)
            yield from _compared(results, expected, f"{layout}, {activation.kind} and {dtype}")
    for dtype in (torch.float32, torch.float64)[:count] if backend.blend else ():
        yield from _compared(_blended(backend.blend, device, dtype), _blended(None, *exact), str(dtype))


def _compared(results: Results, expected: Results, case: str) -> Iterator[str]:
    for name, tensors in results.items():
        for found, wanted in zip(tensors, expected[name], strict=True):
            if found is None or wanted is None:
                continue
            error = float((found.cpu().double() - wanted.detach()).norm() / wanted.detach().norm())
            if not error <= _TOLERANCES[found.dtype]:
                yield f"{name} is off by {error:.1e} for {case}"


def _blended(operator: blend.Operator | None, device: torch.device, dtype: torch.dtype) -> Results:
    """With more channels than a block has threads. With no operator, by the formula."""
    generator, channels = torch.Generator().manual_seed(0), 300
    shapes: tuple[tuple[int, ...], ...]
    shapes = *[(4 * _DOMAINS, channels)] * 2, (2 * channels, blend.RANK), (blend.RANK, 2 * channels)
    shapes += (blend.FINDINGS, 2, 1), (), (2, _DOMAINS, channels), (_DOMAINS,), (6, channels)
    given = (
        torch.rand(shape, generator=generator, dtype=torch.float32).add(0.5).to(dtype) for shape in shapes
    )
    *leaves, cotangents, distinct, tables = (each.to(device) for each in given)
    mean, var, down, up, coefficients, threshold = (each.requires_grad_(operator is None) for each in leaves)
    site = blend.Site(tables[0], tables[1], None, distinct, None, 4, _EPS)
    rule = blend.Rule(
        blend.Affine(*tables[2:]), 0.5, blend.Learned(down, up, coefficients, threshold, 1e-3, 0.1)
    )
    if operator is None:
        results = blend.in_plain_ops(mean, var, site, rule)
        dmean, dvar, *others = torch.autograd.grad(
            [t for t in results[2:] if t is not None], leaves, [*cotangents]
        )
        return {"blend": results, "blend's backward": (2 * dvar, dmean, *others)}
    gradients = blend.run_backward(operator, mean, var, site, rule, 1, None, *cotangents)
    return {"blend": blend.run(operator, mean, var, site, rule), "blend's backward": gradients}


class _Case:
    def __init__(self, layout: str, activation: Activation) -> None:
        (shape, self.channels_last), self.activation = _LAYOUTS[layout], activation
        generator = torch.Generator().manual_seed(0)

        def sixty_fourths(low: int, *shape: int) -> Tensor:
            """Every dtype holds them exactly."""
            return torch.randint(low, 128, shape, generator=generator, dtype=torch.float64) / 64

        self.activations = sixty_fourths(-128, 5, *shape)
        if self.channels_last:
            self.activations = self.activations.movedim(2, -1).contiguous().movedim(-1, 2)
        self.tables = sixty_fourths(32, 6, _DOMAINS, shape[1]) + 2**-8  # so that no z is exactly 0
        self.domain = torch.arange(shape[0]) % _DOMAINS

    def _inputs(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
        activations = self.activations.to(dtype).to(device)
        return *activations, *self.tables.to(table_dtype(dtype), copy=True).to(device)

    def _derivative(self, mask: MaybeTensor, bias: Tensor, residual: Tensor) -> Derivative:
        if self.activation.kind in GATED:
            return Derivative(self.activation, None, bias, residual)
        return Derivative(self.activation, mask)

    def primitives(self, backend: Backend, device: torch.device, dtype: torch.dtype) -> Results:
        x, residual, dy, u, v, mean, var, weight, bias, p, q = self._inputs(device, dtype)
        problem = Problem(self.domain.to(device), _DOMAINS, self.channels_last)
        layer, activation = (problem, Normaliser(mean, var, weight, _EPS)), self.activation
        y, mask = backend.forward(*layer, x, bias, residual, activation, activation.kind not in GATED)
        given = *layer, dy, x, self._derivative(mask, bias, residual)
        return {
            "forward": (y,),
            "backward": backend.backward(*given, (True, True, True), p, q),
            "double_backward": backend.double_backward(*given, (u, v, p, q), (True, True, True, True)),
            "statistics": backend.statistics(problem, x),
        }

    def _layer_inputs(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
        x, residual, dy, _, _, *tables = self._inputs(device, dtype)
        return x, residual, dy, *(table[0] for table in tables[:4]), torch.tensor(1).to(device)

    def layer(self, backend: Backend, device: torch.device, dtype: torch.dtype) -> Results:
        """A training layer, as one operator each way."""
        x, residual, dy, mean, var, weight, bias, batches = self._layer_inputs(device, dtype)
        (forward, backward), options = backend.layer_operators, (_EPS, *operands(self.activation))
        y, statistics, mask = forward(
            x, residual, weight, bias, mean, var, batches, _MOMENTUM, *options, True
        )
        _, _, bias, residual = self._derivative(mask, bias, residual)  # type: ignore[assignment]
        saved = x, residual, weight, bias, None, None, statistics, mask
        gradients = backward(dy, *saved, *options, True, True, True)
        return {"layer_forward": (y, mean, var), "layer_backward": gradients}

    def layer_by_primitives(self, device: torch.device, dtype: torch.dtype) -> Results:
        x, residual, dy, mean, var, weight, bias, batches = self._layer_inputs(device, dtype)
        problem = Problem(None, 1, self.channels_last)
        *seen, share = REFERENCE.statistics(problem, x, Running(mean, var, batches, _MOMENTUM))
        layer = problem, Normaliser(seen[0], seen[1], weight, _EPS)
        y, mask = REFERENCE.forward(*layer, x, bias, residual, self.activation, True)
        given = *layer, dy, x, self._derivative(mask, bias, residual)
        _, dresidual, dweight, dbias = REFERENCE.backward(*given, (False, True, True))
        dx, *_ = REFERENCE.backward(*given, (True, False, False), dweight, dbias, share)
        return {"layer_forward": (y, mean, var), "layer_backward": (dx, dresidual, dweight, dbias)}
