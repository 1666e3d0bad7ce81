"""A way of adapting: from a model's norms and one site's images to a change."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor

from mabn_fast.adaptation.logits import Task, candidates_in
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


class Together:
    """Supports that share their passes. Several make one batch, so their images are of one shape, and the
    model is a classifier that keeps a row for each image."""

    ends: Tensor | None = None  # with several, of each one's images in that batch,
    domain: Tensor | None = None  # and each image's

    def __init__(self, supports: Sequence[Support]) -> None:
        self._batches: Iterable[Tensor] = supports[0]
        self.sizes = [len(support.images) for support in supports]
        if len(supports) > 1:
            batch = supports[0].prepare([image for support in supports for image in support.images])
            self._batches, sizes = [batch], torch.tensor(self.sizes)
            self.ends, self.domain = (
                sizes.cumsum(0).to(batch.device),
                torch.repeat_interleave(sizes).to(batch.device),
            )

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._batches)

    def apart(self, outputs: Any) -> Sequence[Any]:
        """Each one's share of a pass's outputs: with several, of the scores."""
        return [outputs] if self.ends is None else candidates_in(outputs)[0].split(self.sizes)

    def as_rows(self, values: Sequence[Tensor]) -> Tensor:
        """One from each, as a rule gives them."""
        return values[0] if self.ends is None else torch.stack([*values])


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

    def adapt_together(self, norms: Norms, supports: Sequence[Support]) -> list[Change]:
        """To each of some that could share their passes, as `Together` describes."""
        return [self.adapt(norms, support) for support in supports]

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
