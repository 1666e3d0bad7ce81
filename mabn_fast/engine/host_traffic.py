"""Finds what a CUDA graph can't hold, while a function runs eagerly. A capture would fail on it, which can
leave CUDA unfit for further work, or would replay a stale value."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These read results on the host, though no tag of theirs says so.
_UNTAGGED = {
    *("aten::_linalg_check_errors", "aten::_linalg_eigh", "aten::_linalg_svd", "aten::linalg_eig"),
    *("aten::linalg_matrix_exp", "aten::linalg_pinv", "aten::histc", "torchvision::nms"),
}
READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostTraffic(TorchDispatchMode):
    """Changes no operator. `first` says what the first one that needs the host does."""

    supports_higher_order_operators = True
    first: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled model stays compiled

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        is_plain = isinstance(op, torch._ops.OpOverload)
        if is_plain and not self.first and (need := _need(op, args, kwargs or {}, results)):
            self.first = f"{need} ({op.overloadpacket})"
        return results


def _need(op: Any, args: Any, kwargs: dict[str, Any], results: Any) -> str | None:
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs, results)) if isinstance(leaf, Tensor)]
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if not any(tensor.is_cuda for tensor in tensors):
        is_random = on_host and torch.Tag.nondeterministic_seeded in op.tags
        return "draws random numbers on the host" if is_random else None
    if op is aten.lift_fresh.default or (on_host and op.overloadpacket in _COPIES):
        return "copies a tensor between the host and the GPU"
    if op.overloadpacket in _INDEXING:
        if any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1]):
            return "indexes by a mask or from the host"
        return "copies a tensor between the host and the GPU" if on_host else None
    if op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is not None:
        return None
    reads = op._schema.name in _UNTAGGED or not READING_TAGS.isdisjoint(op.tags)
    return "reads a tensor's value on the host" if reads else None
