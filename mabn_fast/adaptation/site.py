"""What adapting gives: a change to the model, and the guard's advice on it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor

from mabn_fast.adaptation.modes import own_modes
from mabn_fast.engine.destination import check_destination
from mabn_fast.engine.stage import Tensors
from mabn_fast.engine.storage import save_tensors

Advice = Literal["use", "unneeded", "unusable"]
Verdict = Literal["helps", "harms", "undecided"]


@dataclass(frozen=True, eq=False)
class Change:
    """With nothing in it, the model stays as it was."""

    table: Tensor | None = None
    """[2, channels]: the norms' gamma and beta."""
    named: Tensors = field(default_factory=dict)
    """Weights by their names in the model or, for a method with its own `predict`, whatever that takes."""
    inputs: Tensors = field(default_factory=dict)
    """By a convolution's name, the patch map of its input."""
    outputs: Tensors = field(default_factory=dict)
    """By a layer's name, [2, channels]: a scale and a shift of its output."""

    @classmethod
    def of(cls, tensors: Tensors) -> Self:
        """From the flat form, which files and methods use."""
        named = dict(tensors)
        inputs, outputs = (
            {key.removeprefix(kind): named.pop(key) for key in tensors if key.startswith(kind)}
            for kind in ("input:", "output:")
        )
        return cls(named.pop("table", None), named, inputs, outputs)

    @property
    def tensors(self) -> Tensors:
        flat = {f"input:{name}": each for name, each in self.inputs.items()} | self.named
        flat |= {f"output:{name}": each for name, each in self.outputs.items()}
        return flat if self.table is None else {"table": self.table} | flat

    def __bool__(self) -> bool:
        return bool(self.tensors)

    def to(self, device: torch.device | str) -> Self:
        return self.of({name: tensor.detach().to(device) for name, tensor in self.tensors.items()})

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.tensors.values())


NO_CHANGE = Change()


@dataclass(frozen=True, eq=False)
class Site:
    """One place's adaptation, from `Adapter.adapt`. Its file has 8 bytes a channel, or for a ViT 2.4 MB."""

    change: Change = field(repr=False)
    """@private"""
    support: int
    """The number of images that it was adapted from."""
    advice: Advice
    """One of "use", "unneeded" and "unusable"."""
    reason: str
    """For the advice, in a sentence."""
    method: str | None = None
    """The one that the user named, if any."""
    model: str = field(default="", repr=False)
    """A SHA-256 of the model that it belongs to."""
    verdict: Verdict | None = None
    """What labels say of it, if it was checked. That overrides the advice."""

    @property
    def applies(self) -> bool:
        """If not, the model stays as it was."""
        if self.verdict in ("helps", "harms"):
            return self.verdict == "helps"
        return self.advice == "use" or self.method is not None

    def tried(self) -> Self:
        """As it would be if it were found to help.

        @private
        """
        return replace(self, verdict="helps")

    @own_modes()
    def save(self, path: str | Path) -> None:
        """As a .safetensors file, for `Adapter.load_site` and the commands."""
        metadata = {name: value for name, value in vars(self).items() if name != "change"}
        save_tensors(check_destination(path), self.change.tensors, "site", metadata)
