"""A way of adapting: from a model's norms and one site's images to a change."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor

from mabn_fast.adaptation.logits import Task
from mabn_fast.adaptation.reference import Reference
from mabn_fast.adaptation.site import Change
from mabn_fast.nn.norms import Norms


@dataclass(frozen=True)
class Support:
    """One site's unlabeled images, shuffled. Iterating gives batches of them, as the model takes them."""

    images: Sequence[Tensor]  # as they were read
    batch_size: int
    prepare: Callable[[list[Tensor]], Tensor] = torch.stack
    reference: Reference | None = None
    answered: Callable[[Any], None] = lambda _: None
    """Takes the model's outputs for its one batch, if adapting gave those that the change does. That spares
    the guard a pass."""

    @property
    def is_one_batch(self) -> bool:
        return 0 < len(self.images) <= self.batch_size and len({image.shape for image in self.images}) == 1

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.prepare, in_batches(self.images, self.batch_size))


class Adaptation:
    """A dataclass's fields are its options. To offer it to every command, enter it in `ADAPTATIONS`."""

    includes_guard = False
    """The guard is part of it, so a study scores it behind the guard. A paper's is scored as published."""

    takes_reference = False
    """It moves the site toward `Support.reference` where there is one, and then suits any model."""

    @property
    def trained(self) -> bool:
        """If it learned from targets, the guard lets it have smaller shifts and fewer images."""
        return False

    def adapt(self, norms: Norms, support: Support) -> Change:
        """Runs without gradients, and must leave `norms.model` as it was."""
        raise NotImplementedError

    def unsuited(self, norms: Norms, task: Task | None) -> str | None:
        """Why it can do nothing for this model, if so."""
        return None if any(norm.stored for norm in norms) else NO_STATISTICS

    def calibrate(self, norms: Norms, sources: Iterable[Tensor]) -> None:
        """In a study, it sees up to an epoch of source batches before it is scored."""


NO_STATISTICS = "The model has no batch norm statistics, so there is nothing to adapt."


def in_batches(images: Iterable[Tensor], size: int) -> Iterator[list[Tensor]]:
    """Images of different shapes go in different batches."""
    for _, alike in groupby(images, Tensor.size):
        while batch := list(islice(alike, size)):
            yield batch
