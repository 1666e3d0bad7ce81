"""What a self-supervised branch is, and the images that it and the methods are given."""

from typing import Protocol, Self

from torch import Tensor, nn


class Batch(Protocol):
    """`groups` groups of `size` images. Every tensor comes out flat, [groups * size, ...]."""

    groups: int
    size: int

    @property
    def labels(self) -> Tensor: ...
    @property
    def domains(self) -> Tensor: ...
    @property
    def group(self) -> Tensor: ...
    def plain(self) -> Tensor: ...
    def augmented(self) -> Tensor: ...
    def distorted(self) -> Tensor: ...
    def uniform(self, count: int) -> Tensor: ...
    def split(self, count: int) -> tuple[Self, Self]: ...
    def restyled(self, strength: float = 1.0) -> Self: ...
    def each_group(self) -> list[Self]: ...


class Auxiliary(nn.Module):
    """A loss that needs no labels."""

    copies = 1  # every batch norm layer sees this many copies of the batch, one after another
    head: nn.Module  # the part that trains and adapts

    def forward(self, backbone: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """The features of `batch.augmented()`, for the main task, and each image's loss."""
        raise NotImplementedError

    def follow(self, backbone: nn.Module) -> None:
        """Move any copy of the backbone a step toward it."""

    def catch_up(self, backbone: nn.Module) -> None:
        """Make any copy of the backbone equal to it, statistics included."""
