"""In a backward pass, a frozen convolution leaves its work to the norm that made its input.

Only that norm knows when the input's gradient is complete. It runs the convolution, and adds other readers'
gradients, applies its mask and takes its sums while each tile is in the cache. Autograd never sees the
convolution's share, so nothing is handed over if anything might look at it.
"""

import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

from mabn_fast.kernels.convolution import SINK_CHANNELS, Pending

_current_pass = torch._C._current_graph_task_id


class Inbox:
    """On the node that made a tensor. Its backward pass `transposes` what it gets, or else convolves it."""

    def __init__(self, y: Any, transposes: bool) -> None:
        y.register_hook(lambda _: None).remove()  # which leaves the dict that later hooks go into
        self.transposes, self._y, self._hooks = transposes, weakref.ref(y), y._backward_hooks
        # For each backward pass, as several may run at once. The pass owns its own: if it stopped short,
        # a call that was left here would keep the graph alive.
        self._pending = weakref.WeakValueDictionary[int, deque[Pending]]()

    def accepts(self, convolution: Pending) -> bool:
        """Whoever still holds the tensor may be asking for its gradient."""
        if self._hooks or self._y() is not None or _current_pass() in self._pending:
            return False
        self._pending[_current_pass()] = held = deque([convolution])
        torch.autograd.Variable._execution_engine.queue_callback(held.clear)
        return True

    def take(self) -> Pending | None:
        held = self._pending.pop(_current_pass(), None)
        return held.pop() if held else None


def invite(y: Any, transposes: bool) -> None:
    """For the first result of a function whose backward pass runs what it has `received`."""
    if y is not None and y.grad_fn is not None and y.shape[1] % SINK_CHANNELS == 0:
        y.grad_fn.inbox = Inbox(y, transposes)


def inbox_of(x: Tensor, transposes: bool) -> Inbox | None:
    inbox = None if x.output_nr else getattr(x.grad_fn, "inbox", None)
    return inbox if inbox and inbox.transposes == transposes else None


def received(ctx: Any) -> Pending | None:
    return ctx.inbox.take() if hasattr(ctx, "inbox") else None
