"""A tape gives what its function does, bit for bit, and a function that it can't follow is left to run."""

import subprocess
import sys
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mabn_fast.engine import tapes
from mabn_fast.engine.tapes import Tapes

WEIGHT, Pair = torch.linspace(-1, 1, 15).view(5, 3), namedtuple("Pair", "first second")
CALLS, PATIENCE = tapes._FEWEST_CALLS + 6, tapes._FEWEST_CALLS + 1  # with the one that is recorded


def in_place_through_views(x):
    y = x.clone()
    y[1:, 0].mul_(3)
    y.t_().relu_()
    return y, y[0]


def writes_to_an_argument(x):
    return torch.add(x, 1, out=torch.empty_like(x))


def branching(read):
    return lambda x: x.sin() if read(x) else x.cos()


REPLAYED = {
    "constants": lambda x: torch.nn.functional.linear(x, WEIGHT, WEIGHT[:, 0]) + 2,
    "lists": lambda x: torch.cat([*x.unbind(), WEIGHT[0], x[0]]),
    "several results": lambda x: x.max(1)[1] * x.sort(0)[0][:, 0],
    "structure": lambda x: {"a": Pair(x.exp(), None), "b": [x, WEIGHT]},
    "indices": lambda x: x[:, x.argmax(1)],
    "data": lambda x: x.data * x.detach(),
    "views": in_place_through_views,
}
LEFT = {
    "item": branching(lambda x: x.sum().item() > 0),
    "bool": branching(lambda x: x.sum() > 0),
    "equal": branching(lambda x: torch.equal(x.sum().sign(), WEIGHT[-1, -1])),
    "tolist": branching(lambda x: x.sum().tolist() > 0),
    "numpy": branching(lambda x: x.numpy().sum() > 0),
    "array": branching(lambda x: np.asarray(x).sum() > 0),
    "dlpack": branching(lambda x: np.from_dlpack(x).sum() > 0),
    "a mask's size": branching(lambda x: len(x[x > 0]) > 6),
    "nonzero": branching(lambda x: len(x.relu().nonzero()) > 6),
    "a tensor of tensors": lambda x: x * torch.tensor([x.sum() > 0]),
    "a way around the operators": lambda x: x + torch.empty(0).set_(x.untyped_storage())[0],
    "chance": lambda x: x + 0 * torch.rand(()),
    "a number": lambda x: (x, 3),
    "out": writes_to_an_argument,
}


def calls_made(function, inputs, key=None, under=None):
    """It also checks each result, and what was drawn for it."""
    calls, under = [], under or Tapes()
    for x in inputs:
        with torch.random.fork_rng([]):
            expected, state = function(x), torch.get_rng_state()
        found = under.run(key, lambda x: calls.append(x) or function(x), x)
        assert_close(found, expected, rtol=0, atol=0, check_stride=True)
        assert type(found) is type(expected) and torch.equal(torch.get_rng_state(), state)
    return len(calls)


@pytest.mark.parametrize("name", REPLAYED)
@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: x[:, ::2]])
def test_it_is_replayed(name, layout):
    assert calls_made(REPLAYED[name], layout(torch.randn(CALLS, 4, 3))) == PATIENCE


@pytest.mark.parametrize("name", LEFT)
def test_it_is_left_to_run(name):
    """Until the recording, the inputs all take one branch."""
    inputs = torch.randn(CALLS, 4, 3).abs()
    inputs[-3:] *= -1
    assert calls_made(LEFT[name], inputs) == CALLS + 1


def test_another_shape_layout_dtype_or_key_is_another_call():
    shared, x = Tapes(), torch.randn(4, 4)
    assert calls_made(torch.sin, [x] * CALLS, under=shared) == PATIENCE
    assert calls_made(torch.sin, [x[:3], x.T, x.double()], under=shared) == 3
    assert calls_made(torch.cos, [x], "other", shared) == 1
    assert calls_made(torch.sin, [x], under=shared) == 0


def test_calls_that_warm_up_on_zeros_hide_no_constant():
    inputs = [*torch.zeros(CALLS, 4, 3), torch.randn(4, 3)]
    assert calls_made(LEFT["a way around the operators"], inputs) == CALLS + 2


def test_recording_leaves_a_state_as_it_was():
    shared, seen = Tapes(), torch.zeros(())
    for _ in range(CALLS):
        shared.run(None, lambda x: x * seen.add_(1), torch.ones(2))
    assert seen == CALLS


def test_one_recording_at_a_time():
    shared, inputs = Tapes(), torch.randn(CALLS, 3)
    with tapes._RECORDING:
        assert calls_made(torch.sin, inputs, under=shared) == CALLS
    assert calls_made(torch.sin, inputs, under=shared) == 2


def test_recording_imports_no_compiler():
    script = """
import sys, torch
from mabn_fast.engine.tapes import Tapes
shared, calls = Tapes(), []
for x in torch.randn(40, 3):
    shared.run(None, lambda x: calls.append(x) or x.sin(), x)
print(len(calls), "torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{PATIENCE} False\n"


def test_a_large_input_waits_longer():
    inputs = [torch.randn(3 * tapes._VALUES_A_CALL)] * CALLS
    assert calls_made(torch.neg, inputs) == PATIENCE + 3


def test_a_value_is_freed_after_its_last_use():
    def chain(x):
        for _ in range(9):
            x = x.sin()
        return x

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            alive.append(sum(each() is not None for each in made))
            made.append(weakref.ref(result := op(*args)))
            return result

    shared, x, made, alive = Tapes(), torch.randn(3), [], []
    assert calls_made(chain, [x] * CALLS, under=shared) == PATIENCE
    with Watching():
        shared.run(None, None, x)
    assert alive == [0] + [1] * 8
