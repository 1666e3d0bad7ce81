"""How many kernels an operator launches. A call into cuDNN or cuBLAS counts as one, whatever it does."""

import math

import torch

_NONE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_FILL_AND_WRITE = {
    *("select_backward", "slice_backward", "constant_pad_nd", "eye", "index_add", "scatter", "scatter_add"),
    *("index_put", "max_pool2d_with_indices_backward", "nll_loss_backward", "addmm"),
}
# Our operators leave partial sums for a gather if they have this output.
_SUMS = {"backward": "dweight", "double_backward": "d_weight", "statistics": "mean"}
# The tensors that one launch takes from each list, by the number of lists, and its elements at most.
_TENSORS, _CHUNK, _CHUNKS = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}, 65536, 320


def launches(op, args):
    name = op.overloadpacket.__name__
    if op.namespace.startswith("mabn_fast"):
        return own_launches(name, dict(zip((a.name for a in op._schema.arguments), args, strict=False)))
    if name in _NONE or op.is_view or torch.Tag.inplace_view in op.tags:
        return 0
    if name.startswith(("_foreach_", "_fused_")):
        return _for_lists([each for each in args if isinstance(each, list) and each and each[0].dim()], args)
    if name in ("cat", "stack"):
        return math.ceil(len(args[0]) / 64)
    if name == "convolution_backward":
        return sum(args[-1])
    return 2 if name in _FILL_AND_WRITE else 1


def own_launches(operator, arguments):
    """A sweep and, for sums, a gather. CUDA skips the gather for a few hundred rows, so this may be over."""
    return 1 + (arguments.get(_SUMS.get(operator)) is not None)


def _for_lists(lists, args):
    lists = lists or args[:1]
    if any(_layout(a) != _layout(b) for other in lists[1:] for a, b in zip(lists[0], other, strict=True)):
        return len(lists[0])  # torch then takes them one by one
    chunks = sum(math.ceil(tensor.numel() / _CHUNK) for tensor in lists[0])
    return math.ceil(len(lists[0]) / _TENSORS[len(lists)]) + chunks // _CHUNKS


def _layout(tensor):
    return tensor.dtype, [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
