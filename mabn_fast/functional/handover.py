"""In a backward pass, a frozen convolution leaves its work to the norm that made its input.

Only that norm knows when the input's gradient is complete. It runs the convolution, and adds other readers'
gradients, applies its mask and takes its sums while each tile is in the cache. Autograd never sees the
convolution's share, so nothing is handed over if anything might look at it.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from mabn_fast.kernels.convolution import SINK_CHANNELS, Pending


class Inbox:
    """On the node that made a tensor."""

    def __init__(self, y: Any) -> None:
        y.register_hook(print).remove()  # which leaves the dict that later hooks go into
        self._y, self._hooks = weakref.ref(y), y._backward_hooks
        self._pending: dict[int, Pending] = {}  # by backward pass: several may run at once, or stop short

    def accepts(self, convolution: Pending) -> bool:
        """Whoever still holds the tensor may be asking for its gradient."""
        if self._hooks or self._y() is not None:
            return False
        return self._pending.setdefault(torch._C._current_graph_task_id(), convolution) is convolution

    def take(self) -> Pending | None:
        return self._pending.pop(torch._C._current_graph_task_id(), None)


def invite(y: Any) -> None:
    """For the first result of a function whose backward pass calls `received`."""
    if y is not None and y.grad_fn is not None and y.shape[1] % SINK_CHANNELS == 0:
        y.grad_fn.inbox = Inbox(y)


def inbox_of(x: Tensor) -> Inbox | None:
    return None if x.output_nr else getattr(x.grad_fn, "inbox", None)


def received(ctx: Any) -> Pending | None:
    return ctx.inbox.take() if hasattr(ctx, "inbox") else None
