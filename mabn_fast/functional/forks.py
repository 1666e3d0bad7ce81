"""Where a convolution's input has a later reader, such as a shortcut, its backward kernel adds up the two.

Autograd would spend three passes over memory on that sum of gradients. So the convolution has a second
result, a stand-in for its input with no values, which our later layers give autograd in the input's place.
Their gradient then arrives through the convolution, and the input still gets the whole sum, as hooks expect.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mabn_fast.functional import convolution
from mabn_fast.functional.modes import hooks_saved_tensors, is_plain_eager
from mabn_fast.functional.plan import eager_apply
from mabn_fast.kernels.convolution import Kernels
from mabn_fast.kernels.interface import MaybeTensor

_FEWEST_BYTES = 1 << 20  # below, the sum costs less than this bookkeeping
_MOST_READERS = 4  # in a row. An input that a loop reads again and again would chain all of its graphs


def recorded(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: MaybeTensor,
    known: Tensor,
    norm: Callable[[Tensor], Tensor],
) -> Tensor:
    """`norm` of a convolution's `known` result, with both in autograd's graph."""
    if not _may_fork(x) or weight.requires_grad or (bias is not None and bias.requires_grad):
        return norm(convolution.recorded(kernels, x, weight, bias, known))
    earlier = standing_in_for(x)
    readers = 1 if earlier is x else _notes(earlier)["readers"] % _MOST_READERS + 1
    sums, stand_in = _apply(x if readers == 1 else earlier, weight, kernels, (known,))
    _notes(stand_in)["readers"] = readers
    # On x's node, which an edit in place replaces. A later node owns it, or the graph would hold itself.
    _notes(x)[__name__, x.output_nr] = weakref.ref(stand_in)
    _notes(y := norm(sums))[__name__] = stand_in
    return y


def standing_in_for(x: Tensor) -> Tensor:
    """The stand-in of the last convolution that read it, or else itself. Its values must not be read."""
    latest = _notes(x).get((__name__, x.output_nr)) if _may_fork(x) else None
    return x if latest is None or (stand_in := latest()) is None else stand_in


def _may_fork(x: Tensor) -> bool:
    return x.nbytes >= _FEWEST_BYTES and not x.is_leaf and is_plain_eager() and not hooks_saved_tensors()


def _notes(x: Any) -> dict[Any, Any]:
    return x.grad_fn.metadata


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, kernels: Kernels, known: tuple[Tensor]) -> Any:
        # Not a saved tensor: a later reader's backward pass comes through here, and would free it.
        ctx.facts = weight, weight._version, kernels
        ctx.set_materialize_grads(False)
        return known[0], x.new_empty_strided(x.shape, (0, 0, 0, 0))

    @staticmethod
    def backward(ctx: Any, dy: MaybeTensor, dx: MaybeTensor) -> tuple[MaybeTensor, ...]:
        if dy is not None:
            weight, version, kernels = ctx.facts
            if weight._version != version:
                raise RuntimeError(
                    "a weight needed for gradient computation has been modified by an inplace operation"
                )
            dx = convolution.gradient_in(convolution.X, None, weight, dy, dx, kernels)
        return dx, None, None, None


_apply = eager_apply(_Fork)
