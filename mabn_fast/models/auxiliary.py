"""What a self-supervised branch is, and the images that it is given."""

from typing import Protocol, Self, TypeVar

from torch import Tensor, nn


class Views(Protocol):
    """Forms of the same images."""

    def augmented(self) -> Tensor: ...
    def distorted(self) -> Tensor: ...
    def uniform(self, count: int) -> Tensor: ...
    def keeping(self, **rows: Tensor) -> Self: ...
    def kept(self, name: str) -> Tensor | None: ...


SomeViews = TypeVar("SomeViews", bound=Views)


class Auxiliary(nn.Module):
    """A loss that needs no labels."""

    copies = 1  # every batch norm layer sees this many copies of the batch, one after another
    head: nn.Module  # the part that trains and adapts

    def forward(self, backbone: nn.Module, batch: Views) -> tuple[Tensor, Tensor]:
        """The features of `batch.augmented()`, for the main task, and each image's loss."""
        raise NotImplementedError

    def prepared(self, batch: SomeViews) -> SomeViews:
        """The batch, keeping what no adaptation changes, so that its parts and inner steps share the work.

        It serves only while the statistics and any copy of the backbone are frozen.
        """
        return batch.keeping(augmented=batch.augmented())

    def follow(self, backbone: nn.Module) -> None:
        """Move any copy of the backbone a step toward it."""

    def catch_up(self, backbone: nn.Module) -> None:
        """Make any copy of the backbone equal to it, statistics included."""
