"""How pixels become a network's input. Stored with a run, so that deployment matches training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from mabn_fast.data.raster import Decoding, ValueRange

Size = int | tuple[int, int]  # a square's side, or a height and a width

_LONGEST = 4  # times the shorter side. A strip is squeezed to that, or it could take any amount of memory


@dataclass(frozen=True)
class Preprocessing:
    size: int
    channels: int = 3
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    per_image_standardise: bool = False
    """Use each image's own mean and deviation, per channel, in place of `mean` and `std`."""
    flip: bool = False
    """Augment with horizontal flips. Off by default, as they harm characters."""
    quarter_turns: bool = False
    photometric: bool = True
    """False where the channels aren't RGB: augmentation is then geometric only."""
    frame: tuple[int, int] | None = None
    """The height and width, where images keep their shape. Training then crops nothing away."""
    value_range: ValueRange = None
    measured_range: ValueRange = None
    stack: str | None = None
    legacy_decoding: bool = False
    comes_normalised: bool = False
    """As PovertyMap's bands do, which have no black and no white."""
    dimmest: float | None = None
    reduced_jpeg: bool = False
    """See `Decoding.resized_to`."""

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            values = tuple(getattr(self, name))  # JSON hands back lists
            if len(values) != self.channels:
                raise ValueError(f"{name} has {len(values)} values for {self.channels} channels")
            object.__setattr__(self, name, values)
        for name in ("frame", "value_range", "measured_range"):
            object.__setattr__(self, name, getattr(self, name) and tuple(getattr(self, name)))

    @classmethod
    def for_channels(cls, size: int, channels: int, **others: Any) -> Self:
        if channels == 3:
            return cls(size, **others)
        # ImageNet's, averaged over its colours.
        return cls(size, channels, (0.449,) * channels, (0.226,) * channels, photometric=False, **others)

    @property
    def decoding(self) -> Decoding:
        ranges = self.value_range, self.measured_range
        side = max(self.shape) if self.reduced_jpeg else None
        return Decoding(*ranges, self.stack, self.legacy_decoding, dimmest=self.dimmest, resized_to=side)

    @property
    def shape(self) -> tuple[int, int]:
        return self.frame or (self.size, self.size)

    def scaled(self, mean: tuple[float, ...], std: tuple[float, ...]) -> Self:
        """A single value is for every channel, and none keeps the usual ones."""
        mean, std = (own * self.channels if len(own) == 1 else own for own in (mean, std))
        return replace(self, mean=mean or self.mean, std=std or self.std, per_image_standardise=False)


def height_and_width(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def frame_for(side: int, aspect: float) -> tuple[int, int]:
    """The height and width with this shorter side, for images `aspect` times as wide as high."""
    longer = round(side * min(max(aspect, 1 / aspect), _LONGEST))
    return (side, longer) if aspect >= 1 else (longer, side)


def normalise(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """[N, C, H, W], uint8 or float on a scale of 0 to 1, as normalised channels-last float32."""
    pixels = to_float(images)
    if preprocessing.per_image_standardise:
        std, mean = torch.std_mean(pixels, dim=(2, 3), keepdim=True)
        std = torch.where(std < 1e-6, 1.0, std)  # a blank channel holds only rounding error
    else:
        mean, std = per_channel(preprocessing.mean, pixels), per_channel(preprocessing.std, pixels)
    return ((pixels - mean) / std).contiguous(memory_format=torch.channels_last)


def to_float(images: Tensor) -> Tensor:
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def per_channel(values: Sequence[float], like: Tensor) -> Tensor:
    """Constants shaped [C, 1, 1]. Filled on the device, as a CUDA graph can't capture a host copy."""
    return torch.stack([like.new_full((1, 1), value) for value in values])
