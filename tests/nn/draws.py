"""Drawing layers and strides, comparing them with float64, and proving which lines the draws ran."""

import copy
import inspect
import linecache
import random
import sys
from contextlib import contextmanager, nullcontext
from types import CodeType

import torch
from torch import nn

from mabn_fast import convert

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 0.03}


def functions_in(owner):
    """The code of a function, or of all that a module or a class defines."""
    if isinstance(owner, CodeType):
        return [owner, *(c for k in owner.co_consts if isinstance(k, CodeType) for c in functions_in(k))]
    if inspect.isfunction(function := inspect.unwrap(getattr(owner, "fget", owner))):
        return [] if getattr(owner, "__isabstractmethod__", False) else functions_in(function.__code__)
    home = getattr(owner, "__module__", None) or owner.__name__
    members = [m for m in vars(owner).values() if getattr(getattr(m, "fget", m), "__module__", None) == home]
    return [code for m in members if callable(m) or isinstance(m, property) for code in functions_in(m)]


@contextmanager
def reaching_every_line(*owners, but=()):
    codes = {c for owner in owners for c in functions_in(owner) if "mabn_fast" in c.co_filename}
    codes = {c for c in codes if c.co_name != "__annotate__"}  # Python 3.14 runs it only on demand
    missing = {(c.co_filename, n) for c in codes for *_, n in c.co_lines() if n and n > c.co_firstlineno}
    files, before = {name for name, _ in missing}, sys.gettrace()
    assert missing

    def trace(frame, *_):
        missing.discard((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_code.co_filename in files else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)
    lines = [
        (*place, text) for place in sorted(missing) if (text := linecache.getline(*place).strip()) not in but
    ]
    assert not lines, f"no draw reached {lines}"


class Draw(random.Random):
    def one(self, *options):
        return self.choice(options)

    def each(self, axes, *options):
        return tuple(self.choices(options, k=axes))

    def tensor(self, shape, dtype):
        """Dense, channels last or in any order, and then perhaps sliced, stepped or expanded on each axis."""
        axes = list(range(len(shape)))
        order = self.one(axes, axes[:1] + axes[2:] + axes[1:2], self.sample(axes, len(axes)))
        cuts = self.each(len(axes), *self.one(["whole"], ["whole", "whole", "sliced", "stepped", "expanded"]))
        sizes = [{"sliced": n + 2, "stepped": 2 * n}.get(cut, n) for n, cut in zip(shape, cuts, strict=True)]
        index = {"sliced": slice(1, -1), "stepped": slice(None, None, 2), "expanded": slice(1)}
        values = torch.empty_permuted(sizes, order, dtype=dtype).normal_()
        return values[tuple(index.get(cut, slice(None)) for cut in cuts)].expand(shape)

    def fill(self, layer, dtype):
        """Gives the layer's tensors any strides, and freezes some."""
        for name, old in list(layer.to(dtype).named_parameters()):
            setattr(layer, name, nn.Parameter(self.tensor(old.shape, dtype), self.random() < 0.6))
        return layer

    def compare(
        self,
        stock,
        inputs,
        dtype,
        ours=None,
        theirs=None,
        context=nullcontext,
        may_batch=True,
        is_private=False,
    ):
        """`ours` and `theirs` take a model and the inputs. Results are expected in `dtype`.

        A private graph allows no transform and no third order.
        """
        exact, fused = copy.deepcopy(stock), convert(stock)
        for tensor in *exact.parameters(), *exact.buffers():
            tensor.data = widened(tensor.data) if tensor.is_floating_point() else tensor.data
        inputs = [x.requires_grad_(self.random() < 0.8) for x in inputs]
        wide = [widened(x) for x in inputs]
        with context():
            y = ours(fused, *inputs) if ours else fused(*inputs)
        exact_y = theirs(exact, *wide) if theirs else exact(*wide)
        assert y.dtype == dtype
        actual, expected = (
            [y, *map(torch.clone, fused.buffers())],
            [exact_y, *map(torch.clone, exact.buffers())],
        )
        leaves = [t for t in (*inputs, *fused.parameters()) if t.requires_grad]
        if leaves and torch.is_grad_enabled():
            exact_leaves = [t for t in (*wide, *exact.parameters()) if t.requires_grad]
            cotangents = [self.tensor(t.shape, t.dtype).requires_grad_() for t in (y, *leaves)]
            batched = may_batch and not is_private and self.random() < 0.15
            actual += derivatives(y, leaves, cotangents, batched, not is_private and self.random() < 0.2)
            expected += derivatives(exact_y, exact_leaves, list(map(widened, cotangents)))
        for place, (a, b) in enumerate(zip(actual, expected, strict=True)):
            assert a.shape == b.shape
            error = (a.double() - b).norm() / b.double().norm().clamp(min=1)
            assert error <= TOLERANCES[dtype], (place, stock, [(x.shape, x.stride()) for x in inputs])


def widened(t):
    return torch.empty(t.shape, dtype=torch.float64).copy_(t.detach()).requires_grad_(t.requires_grad)


def derivatives(y, leaves, cotangents, batched=False, for_a_third=False):
    """The first order alone, the first as a graph, and the second."""
    dy, *seconds = cotangents
    alone = torch.autograd.grad(y, leaves, dy[None] if batched else dy, True, is_grads_batched=batched)
    first = torch.autograd.grad(y, leaves, dy, create_graph=True)
    second = torch.autograd.grad(
        first, [*leaves, dy], seconds, create_graph=for_a_third, materialize_grads=True
    )
    return [*(g[0] if batched else g for g in alone), *first, *second]
