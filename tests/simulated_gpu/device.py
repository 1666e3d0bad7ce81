"""Tensors that report `cuda:0`, and the dispatch mode that computes with them on the CPU.

Their values lie in the allocator's segments, so memory that is freed too early is really overwritten, and a
graph replays on addresses, as on a card. Without values they hold meta tensors, of any size, and the host
reads ones from them.
"""

from collections import Counter

import torch
from replay import needs_host_sync
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from mabn_fast.kernels import native
from simulated_gpu.launches import launches
from simulated_gpu.memory import Memory
from simulated_gpu.shapes import on_meta

aten = torch.ops.aten
CARD = torch.device("cuda", 0)
_TAKE_HOST_TENSORS = {aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten._index_put_impl_}


class OnCard(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, block):
        layout = held.shape, held.stride(), held.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=CARD)
        self.held, self.block = held, block
        return self

    def __format__(self, spec):  # torch formats a lone number only for its own class
        return format(self.item(), spec) if spec else repr(self)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise RuntimeError(f"{op} was called outside the simulation, or in another thread")

    def __repr__(self):
        return f"OnCard({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    # That these exist makes `Module.to` replace a parameter's class as well as its data.
    __tensor_flatten__ = __tensor_unflatten__ = None


class Device(TorchDispatchMode):
    def __init__(self, capacity, has_values):
        super().__init__()
        self.memory, self.has_values = Memory(capacity, has_values), has_values
        self.launches = Counter()  # so far, by operator
        self.graphs = []  # the same for each captured graph
        self.stream, self.capturing = None, None
        self.allows_tf32 = set()  # cuDNN's setting at each fp32 convolution so far
        self._kernels = getattr(torch.ops, f"mabn_fast_{native.cpu().variant}")

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and importing dynamo takes seconds

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if op.overloadpacket in (aten.is_pinned, aten._pin_memory):
            return False if op.overloadpacket is aten.is_pinned else args[0].clone()
        tensors = _tensors([*args, *kwargs.values()])
        on_card = [tensor for tensor in tensors if isinstance(tensor, OnCard)]
        target = kwargs.get("device")
        if not on_card and (target is None or target.type != "cuda"):
            return op(*args, **kwargs)

        leaves = (target is not None and target.type == "cpu") or (
            op is aten.copy_.default and args[0].is_cpu
        )
        self._check(op, args, kwargs, leaves, [t for t in tensors if not isinstance(t, OnCard)])
        args_held, kwargs_held = _map(_held, args), {name: _map(_held, each) for name, each in kwargs.items()}
        if leaves or op is aten._local_scalar_dense.default or op is aten.equal.default:
            return op(*_map(_readable, args_held), **kwargs_held)
        if torch.Tag.inplace_view in op.tags:
            op(*args_held, **kwargs_held)
            return return_and_correct_aliasing(op, args, kwargs, args[0])

        if target is not None:
            kwargs_held["device"] = "cpu" if self.has_values else "meta"
        if op is aten.convolution.default and args[0].dtype == torch.float32:
            self.allows_tf32.add(torch.backends.cudnn.allow_tf32)
        kernel = op
        if op.namespace == "mabn_fast_cuda":
            kernel = getattr(self._kernels, op.overloadpacket.__name__).default
        results = (
            kernel(*args_held, **kwargs_held) if self.has_values else on_meta(op, args_held, kwargs_held)
        )
        results = _map(lambda result: self._placed(result, on_card, op.is_view), results)

        if count := launches(op, args):
            (self.capturing or self).launches[op.overloadpacket.__name__] += count
            if self.capturing and self.has_values:
                self.capturing.tape.append(_Launch(kernel, args_held, kwargs_held, _map(_held, results)))
        return results

    def _check(self, op, args, kwargs, leaves, on_host):
        is_transfer = op.overloadpacket in _TAKE_HOST_TENSORS
        if not is_transfer and any(tensor.dim() for tensor in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        if self.capturing and (leaves or (is_transfer and on_host) or needs_host_sync(op, args, kwargs)):
            raise RuntimeError(f"{op} is not permitted when stream is capturing")

    def _placed(self, result, inputs, is_view):
        """An input itself, a view of one, or else a tensor in a new block."""
        for each in inputs:
            if result is each.held and not is_view:
                return each
            if torch._C._is_alias_of(result, each.held):
                return OnCard(result, each.block)
        values = result.untyped_storage()
        block = self.memory.allocate(values.nbytes(), self.capturing and self.capturing.pool(), self.stream)
        if self.has_values and values.nbytes():
            storage = block.segment.storage[block.start : block.start + values.nbytes()].copy_(values)
            result = result.new_empty(0).set_(storage, result.storage_offset(), result.shape, result.stride())
        return OnCard(result, block)


class _Launch:
    """Keeps addresses and shapes, but no block: the allocator may hand that memory on."""

    def __init__(self, kernel, args, kwargs, results):
        self.kernel, self.args, self.results = (
            kernel,
            _map(_address, args),
            _tensors(_map(_address, [results])),
        )
        self.kwargs = {name: _map(_address, each) for name, each in kwargs.items()}

    def __call__(self):
        for address, result in zip(
            self.results, _tensors([self.kernel(*self.args, **self.kwargs)]), strict=True
        ):
            if address.data_ptr() != result.data_ptr():
                address.copy_(result)


def _map(function, value):
    if isinstance(value, Tensor):
        return function(value)
    return type(value)(_map(function, each) for each in value) if type(value) in (list, tuple) else value


def _tensors(values):
    found = []
    _map(found.append, values)
    return found


def _held(tensor):
    return tensor.held if isinstance(tensor, OnCard) else tensor


def _address(tensor):
    return tensor.detach()


def _readable(tensor):
    return torch.ones_like(tensor, device="cpu") if tensor.is_meta else tensor
