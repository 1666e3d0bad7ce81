"""What a method hands to the training loop."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

Tensors = dict[str, Tensor]  # in a batch, every tensor is [groups, size, ...]


@dataclass(eq=False)
class Update:
    """One optimiser step on one batch."""

    loss: Callable[[Tensors], Tensor]
    """Returns a scalar, with fixed shapes and no host sync. It sets train() or eval() itself."""
    parameters: list[tuple[list[Tensor], float]]
    """Groups of the model's parameters, each with its learning rate."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """SGD has momentum 0.9."""
    weight_decay: float = 0.0
    separable: bool = False
    """True: the loss is a sum over groups, so micro-batches and ranks split the groups and gradients add.
    False: ranks split each group's images, and gradients are averaged."""
    after: Callable[[], None] | None = None
    """Runs after the optimiser, without gradients, as part of the captured step."""
    clip: float | None = None
    """The largest norm of the whole gradient, once it is added up over micro-batches and ranks."""


@dataclass
class Stage:
    """A run of identical steps."""

    name: str
    steps: int
    model: nn.Module
    """Its state_dict is all the state besides the optimisers'."""
    updates: list[Update]
    """Run in order at each step, each on its own batch. As in one torch optimiser, a parameter has the same
    moments in all of them: with its own, Adam would cancel the weight of each update's loss."""
    batches: Callable[[int], Iterator[list[Tensors]]]
    """Given the number of steps done, yields this rank's host batches for each further step, one for each
    entry of `updates`. A step's batches depend on its number alone."""
    validate: Callable[[], tuple[float, float]] | None
    """Returns a score (higher is better) and a loss. Every rank calls it and gets the same."""
    validate_every: int
    halve_on_plateau: bool = False
    """Halve the learning rates when the validation loss stops falling."""
    decay: Callable[[int], float] | None = None
    """Given the number of steps done, a factor on the learning rates of the next."""
    rate: str = "the learning rate"
    """What to lower if training diverges."""


def cosine(steps: int, done: int) -> float:
    """A `decay`, after a warm-up of a twentieth of the steps."""
    warm_up = min((done + 1) / (0.05 * steps), 1)
    return warm_up * (1 + math.cos(math.pi * done / steps)) / 2
