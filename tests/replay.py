"""A CPU stand-in for CUDA graphs: record a function's ops, then replay them on the same buffers.

As on a GPU, no model code runs in a replay, so Python numbers and branches are baked in, and a capture fails
on whatever would read a tensor on the host or copy host data to the device. It can't see inside an op, nor
tell which device or stream a tensor would have been on. So it refuses every `x[...] = number`, though a GPU
captures some of them: write `x[...].fill_(number)`.
"""

import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from mabn_fast.engine import graphs

aten = torch.ops.aten


@contextmanager
def cpu_graphs():
    """Make `Graphed` and `train(graphs=True)` capture on the CPU. Yields the list of recorders made."""
    made = []

    def make(device):
        made.append(CpuRecorder())
        return made[-1]

    with mock.patch.dict(graphs.RECORDERS, cpu=make):
        yield made


class Dispatched(TorchDispatchMode):
    """Changes no op. Yet under any such mode, a recorder included, torch may round some second derivatives
    differently, so eager steps that take those are compared with replays under this one."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and importing dynamo takes seconds

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


class CpuRecorder(Dispatched):
    def __init__(self):
        super().__init__()
        self.ops = []
        self.replays = 0

    def warm_up(self, fn):
        fn()

    def capture(self, fn):
        with _as_on_a_gpu(), self:
            return fn()

    def replay(self):
        self.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # the casts were recorded
            for op, (args, kwargs), buffers in self.ops:
                results = op(*args, **kwargs)
                if op.namespace == "c10d":
                    results[-1].wait()
                for buffer, result in zip(buffers, _tensors(results), strict=True):
                    if buffer.data_ptr() != result.data_ptr():
                        buffer.copy_(result)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            raise RuntimeError("a tensor made from host data needs a host-to-device copy")
        if needs_host_sync(op, args, kwargs):
            raise RuntimeError(f"{op} needs a host sync")
        arguments = _aliases((args, kwargs))
        results = op(*args, **kwargs)
        if not (op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler"):
            self.ops.append((op, arguments, _tensors(_aliases(results))))
        return results


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _aliases(tree):
    """Hold on to each tensor's memory and present shape, as a launched kernel does."""
    return pytree.tree_map_only(Tensor, Tensor.detach, tree)


def needs_host_sync(op, args, kwargs):
    if op in (
        aten.index.Tensor,
        aten.index_put.default,
        aten.index_put_.default,
        aten._index_put_impl_.default,
    ):
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    if op is aten._linalg_check_errors.default:
        return True
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


@contextmanager
def _as_on_a_gpu():
    """Cover the calls that reach the dispatcher differently, or not at all, for a CPU tensor."""
    capturing_thread = threading.current_thread()
    stock_one_hot = torch.nn.functional.one_hot

    def refusing(name):
        stock = getattr(Tensor, name)

        def method(*args, **kwargs):
            if threading.current_thread() is capturing_thread:  # a loader's thread may carry on
                raise RuntimeError(f"Tensor.{name} needs a host sync")
            return stock(*args, **kwargs)

        return method

    def one_hot(tensor, num_classes=-1):  # only the CPU's version reads the labels to check them
        if num_classes < 0:
            return stock_one_hot(tensor)
        return (tensor[..., None] == torch.arange(num_classes)).long()

    with ExitStack() as patches:
        for name in ("tolist", "numpy", "cpu"):
            patches.enter_context(mock.patch.object(Tensor, name, refusing(name)))
        patches.enter_context(mock.patch.object(torch.nn.functional, "one_hot", one_hot))
        yield
