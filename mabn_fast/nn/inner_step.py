"""What a gradient step inside a loss needs, so that the outer gradient is right for any backbone."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mabn_fast.errors import UserError

_CHECKPOINTS = (
    "This method runs the backbone on stepped weights, which a checkpoint's second pass wouldn't see. "
    "Turn the backbone's activation checkpointing off."
)


def inner_gradients(
    loss: Tensor, values: Sequence[Tensor], create_graph: bool, **options: Any
) -> tuple[Tensor, ...]:
    """`torch.autograd.grad`, but differentiable through hardsigmoid too, as in MobileNetV3."""
    with ExitStack() as hooks:
        for node in _nodes(loss) if create_graph else ():
            if node.name() == "HardsigmoidBackward0":
                hooks.enter_context(node.register_hook(partial(_through_hardsigmoid, node)))
        return torch.autograd.grad(loss, values, create_graph=create_graph, **options)


@contextmanager
def refusing_checkpoints() -> Iterator[None]:
    """Around a loss that lends a model other weights, which are gone again by the backward pass."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTS):
            yield
    except RuntimeError as error:
        if _CHECKPOINTS not in str(error):
            raise
        raise UserError(_CHECKPOINTS) from None


def _nodes(loss: Tensor) -> set[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return seen


def _through_hardsigmoid(node: Any, _: object, incoming: Sequence[Tensor | None]) -> tuple[Tensor] | None:
    (dy,) = incoming
    return None if dy is None else (torch.where(node._saved_self.abs() < 3, dy / 6, 0),)
