"""Operators on meta tensors, in the layouts that CUDA gives. Cached, as torch's rules are slow."""

import torch
from torch import Tensor

aten = torch.ops.aten
_known = {}  # the results' layouts, by operator and arguments


def on_meta(op, args, kwargs):
    if op.is_view or op is aten._unsafe_view.default:
        return op(*args, **kwargs)
    if not op._schema.returns:
        return None
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    key = op, _layouts(args), _layouts(list(kwargs.items()))
    if key not in _known:
        results = op(*args, **kwargs)
        if op in (aten.convolution.default, aten.convolution_backward.default):
            results = _as_cudnn(results, args)
        _known[key] = (
            isinstance(results, Tensor),
            _layouts([results] if isinstance(results, Tensor) else results),
        )
    is_single, layouts = _known[key]
    results = [each and torch.empty_strided(*each[:2], dtype=each[2], device="meta") for each in layouts]
    return results[0] if is_single else tuple(results)


def _layouts(values):
    return tuple(
        (each.shape, each.stride(), each.dtype)
        if isinstance(each, Tensor)
        else _layouts(each)
        if isinstance(each, list | tuple)
        else each
        if each is None
        else repr(each)  # 1 and 1.0 are equal, but promote differently
        for each in values
    )


def _as_cudnn(results, args):
    """Channels last, if the input or the weight is."""
    x, weight = args[:2] if isinstance(results, Tensor) else args[1:3]
    if not any(t.dim() == 4 and t.stride(1) == 1 and not t.is_contiguous() for t in (x, weight)):
        return results

    def arranged(t):
        return t if t is None or t.dim() < 4 else torch.empty_like(t, memory_format=torch.channels_last)

    return arranged(results) if isinstance(results, Tensor) else [*map(arranged, results)]
