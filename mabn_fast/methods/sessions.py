"""A method at work on one domain. Whoever scores it needn't know how, or whether, it adapts."""

from collections.abc import Callable

from torch import Tensor

from mabn_fast.adaptation.online import Stream
from mabn_fast.data import Batch

# What adapting gives: a "table" of gamma and beta, or else tensors that the method names.
Adapted = dict[str, Tensor]
Adapt = Callable[[Batch], Adapted]  # stacked, with one entry for each group of the batch
Predict = Callable[[Tensor, Adapted | None], Tensor]


class Session:
    """Adapts once, to the support set that it observes. Without `adapt`, it only predicts."""

    online = False  # whether a prediction depends on the other images that are predicted

    def __init__(self, predict: Predict, adapt: Adapt | None = None) -> None:
        self._predict, self._adapt = predict, adapt
        self.observes = adapt is not None  # whether it needs a support set
        self.adapted: Adapted | None = None

    def observe(self, support: Batch) -> None:
        self.adapted = self._adapted_to(support)

    def predict(self, batch: Batch) -> Tensor:
        return self._predict(batch.plain(), self.adapted)

    def _adapted_to(self, batch: Batch) -> Adapted:
        assert self._adapt is not None
        return {name: stacked[0] for name, stacked in self._adapt(batch).items()}


class EachBatchSession(Session):
    """Adapts anew to every batch that it predicts."""

    online = True

    def __init__(self, predict: Predict, adapt: Adapt) -> None:
        super().__init__(predict, adapt)
        self.observes = False

    def predict(self, batch: Batch) -> Tensor:
        return self._predict(batch.plain(), self._adapted_to(batch))


class StreamSession(Session):
    """Steps on every batch that it predicts, from wherever `adapt` has taken gamma and beta."""

    online = True

    def __init__(self, stream: Stream, adapt: Adapt | None = None) -> None:
        super().__init__(lambda images, _: stream(images), adapt)
        self._stream = stream

    def observe(self, support: Batch) -> None:
        self.adapted = self._adapted_to(support)
        self._stream.table.detach().copy_(self.adapted["table"])
