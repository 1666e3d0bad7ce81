"""A model at work on one domain. Whoever scores it needn't know how, or whether, it adapts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from mabn_fast.adaptation import guarded
from mabn_fast.adaptation.online import Stream
from mabn_fast.adaptation.protocol import Adaptation, Support
from mabn_fast.adaptation.reference import Reference
from mabn_fast.adaptation.site import NO_CHANGE, Advice
from mabn_fast.adaptation.subject import Subject
from mabn_fast.data import Preprocessing, normalise


@dataclass(frozen=True)
class Condition:
    """How a split is predicted."""

    adaptation: Adaptation | None = None
    support: int = 0
    guard: bool = False
    each_batch: bool = False  # it adapts anew to the very images that it predicts
    stream: Callable[[], Stream] | None = None  # steps on each batch, from wherever adapting has led
    # The images that a session observes: the domain's, another's, or one class of the domain's.
    source: Literal["own", "other", "one class"] = "own"

    @property
    def observes(self) -> bool:
        """Whether it needs a support set."""
        return self.adaptation is not None and not self.each_batch

    @property
    def online(self) -> bool:
        """Whether a prediction depends on the other images that are predicted."""
        return self.each_batch or self.stream is not None


class Session:
    """It takes pixels, as they are read."""

    def __init__(
        self,
        subject: Subject,
        condition: Condition,
        preprocessing: Preprocessing,
        reference: Reference | None,
    ) -> None:
        self._reference = reference
        self._subject, self._condition, self._preprocessing = subject, condition, preprocessing
        self._stream = condition.stream() if condition.stream else None
        self.change = NO_CHANGE
        self.advice: Advice | None = None

    def observe(self, pixels: Tensor) -> None:
        adaptation, support = (
            self._condition.adaptation,
            Support([*pixels], len(pixels), self._prepare, self._reference),
        )
        assert adaptation is not None
        if self._condition.guard:
            site = guarded.adapt(self._subject, support, adaptation)
            self.change, self.advice = site.change, site.advice
        else:
            self.change = adaptation.adapt(self._subject.norms, support)
        if self._stream and self.change.table is not None:
            self._stream.table.detach().copy_(self.change.table)

    def predict(self, pixels: Tensor) -> Tensor:
        if self._condition.each_batch:
            self.observe(pixels)
        images = normalise(pixels, self._preprocessing)
        return self._stream(images) if self._stream else self._subject(images, self.change)

    def _prepare(self, images: list[Tensor]) -> Tensor:
        return normalise(torch.stack(images), self._preprocessing)
