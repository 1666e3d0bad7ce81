"""A model under adaptation: running it with a change, and writing one into it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mabn_fast.adaptation.folding import by_holder, write_layers, write_table, write_weights
from mabn_fast.adaptation.layers import scaled
from mabn_fast.adaptation.logits import Task
from mabn_fast.adaptation.online import Online
from mabn_fast.adaptation.patches import mapped
from mabn_fast.adaptation.protocol import Adaptation
from mabn_fast.adaptation.registry import DEFAULT
from mabn_fast.adaptation.site import NO_CHANGE, Change
from mabn_fast.engine.stage import Tensors
from mabn_fast.nn.norms import Norms


@dataclass(frozen=True)
class Subject:
    norms: Norms  # and, as `norms.model`, the model
    task: Task | None = None
    own: Adaptation | None = None  # the one that it was trained with
    predict: Callable[[Tensor, Tensors | None], Any] | None = None  # where that takes more than the model

    @property
    def default(self) -> Adaptation:
        """A deployed prediction never depends on other images, so an online method's steps are not taken."""
        return DEFAULT if self.own is None or isinstance(self.own, Online) else self.own

    def __call__(self, images: Tensor, change: Change = NO_CHANGE) -> Any:
        if self.predict:
            return self.predict(images, change.tensors or None)
        if not change:
            return self.norms.model(images)
        with self._changed([change], None):
            return self._with_weights(images, change.named)

    def mixed(self, images: Tensor, changes: Sequence[Change], domain: Tensor) -> Any:
        """Image n with `changes[domain[n]]`, in one pass. None of them has weights by name."""
        with self._changed(changes, domain):
            return self.norms.model(images)

    def take_in(self, change: Change) -> None:
        """For good, so only on a copy of the model."""
        if change.table is not None:
            write_table(self.norms, change.table)
        if change.named:
            write_weights(self.norms.model, change.named)
        write_layers(self.norms.model, change.inputs, change.outputs)

    @contextmanager
    def _changed(self, changes: Sequence[Change], domain: Tensor | None) -> Iterator[None]:
        norms, layer = self.norms, self.norms.model.get_submodule

        def by_image(own: list[Tensors], name: str, unchanged: Callable[[Tensor], Tensor]) -> Tensor:
            some = next(each[name] for each in own if name in each)
            return (
                some
                if domain is None
                else torch.stack([each.get(name, unchanged(some)) for each in own])[domain]
            )

        with ExitStack() as stack:
            if any(each.table is not None for each in changes):
                tables = torch.stack(
                    [norms.table() if each.table is None else each.table for each in changes]
                )
                stack.enter_context(norms.lend(norms.columns(tables, domain)))
            inputs, outputs = [each.inputs for each in changes], [each.outputs for each in changes]
            for name in set().union(*inputs):
                maps = by_image(inputs, name, lambda some: torch.eye(len(some)).to(some))
                stack.enter_context(
                    layer(name).register_forward_pre_hook(lambda _, x, maps=maps: mapped(x[0], maps))
                )
            for name in set().union(*outputs):
                pairs = by_image(outputs, name, lambda some: torch.eye(2, 1).to(some).expand_as(some))
                stack.enter_context(
                    layer(name).register_forward_hook(lambda _, __, y, pairs=pairs: scaled(y, pairs))
                )
            yield

    def _with_weights(self, images: Tensor, weights: Tensors) -> Any:
        model = self.norms.model
        if not weights:
            return model(images)
        return torch.func.functional_call(model, by_holder(model, weights), (images,), tie_weights=False)
