"""A draw's tensors on the device, and the forms of its images that methods ask for.

Everything here may run inside a captured step: shapes are fixed, nothing is read back or copied from the
host, and all randomness comes from the "noise" tensor.
"""

import numpy as np
import torch
from torch import Tensor

from mabn_fast.data import augment
from mabn_fast.data.episodes import EPISODE_NOISE, Episodes, episodes
from mabn_fast.data.preprocessing import Preprocessing, normalise, to_float

# Each use has its own columns of an image's noise, so no two are correlated. Moving or adding a column
# changes every seed's results, so a new use should take free ones.
_NOISE = {
    "free": 15,
    "crop": augment.CROP_NOISE,
    "strong crop": augment.CROP_NOISE,
    "free for a crop": augment.CROP_NOISE,
    "jitter": augment.JITTER_NOISE,
    "free for a jitter": augment.JITTER_NOISE,
    "spare": 256,
}


def draw_noise(rng: np.random.Generator, groups: int, size: int) -> Tensor:
    return torch.from_numpy(rng.random((groups, size, sum(_NOISE.values())), dtype=np.float32))


class Batch:
    """`groups` groups of `size` images. Images come out as normalised channels-last [groups * size, ...]."""

    def __init__(self, tensors: dict[str, Tensor], preprocessing: Preprocessing) -> None:
        self.tensors = tensors
        self.preprocessing = preprocessing
        self.groups, self.size = tensors["images"].shape[:2]

    @property
    def labels(self) -> Tensor:
        return self.tensors["labels"].flatten(0, 1)

    @property
    def domains(self) -> Tensor:
        """Each image's position among the source domains."""
        return self.tensors["domains"].flatten(0, 1)

    @property
    def group(self) -> Tensor:
        """Each image's group number."""
        return torch.arange(self.groups * self.size, device=self.tensors["images"].device) // self.size

    def plain(self) -> Tensor:
        return normalise(self._pixels(), self.preprocessing)

    def augmented(self) -> Tensor:
        """Mild: a crop of 80 to 100% of the area, with flips and turns where allowed."""
        if (kept := self.kept("augmented")) is not None:
            return kept
        pixels = augment.crop(self._pixels(), self._noise("crop"), 0.8, self.preprocessing)
        return normalise(pixels, self.preprocessing)

    def distorted(self) -> Tensor:
        """BYOL's strong view. Crops keep half the area or more, so that small images stay legible."""
        if (kept := self.kept("distorted")) is not None:
            return kept
        pixels = augment.crop(self._pixels(), self._noise("strong crop"), 0.5, self.preprocessing)
        if self.preprocessing.photometric:
            pixels = augment.jitter(pixels, self._noise("jitter"))
        return normalise(pixels, self.preprocessing)

    def keeping(self, **rows: Tensor) -> "Batch":
        """With further tensors of one row an image, which go with the images into any part."""
        grouped = {name: tensor.unflatten(0, (self.groups, self.size)) for name, tensor in rows.items()}
        return Batch(self.tensors | grouped, self.preprocessing)

    def kept(self, name: str) -> Tensor | None:
        if (grouped := self.tensors.get(name)) is None:
            return None
        if grouped.dim() == 5:  # images, which a copy must leave channels-last
            return grouped.movedim(2, -1).flatten(0, 1).movedim(-1, 1)
        return grouped.flatten(0, 1)

    def split(self, count: int) -> tuple["Batch", "Batch"]:
        """The first `count` images of each group, and the rest."""
        first = {name: tensor[:, :count] for name, tensor in self.tensors.items()}
        rest = {name: tensor[:, count:] for name, tensor in self.tensors.items()}
        return Batch(first, self.preprocessing), Batch(rest, self.preprocessing)

    def each_group(self) -> list["Batch"]:
        slices = ({name: t[g : g + 1] for name, t in self.tensors.items()} for g in range(self.groups))
        return [Batch(tensors, self.preprocessing) for tensors in slices]

    def as_episodes(self, support: int, strength: float) -> Episodes:
        """Each group under one simulated shift, with a support set of any size up to `support`."""
        noise = self.uniform(EPISODE_NOISE)[:: self.size]
        first, counts, rest = episodes(self.tensors["images"], noise, support, strength)
        return Episodes(normalise(first, self.preprocessing), counts, normalise(rest, self.preprocessing))

    def uniform(self, count: int) -> Tensor:
        """[groups * size, count] numbers in [0, 1) that no augmentation uses. The same at every call."""
        if count > _NOISE["spare"]:
            raise ValueError(f"an image carries {_NOISE['spare']} spare random numbers, not {count}")
        return self._noise("spare")[:, :count]

    def _pixels(self) -> Tensor:
        return to_float(self.tensors["images"]).flatten(0, 1)

    def _noise(self, use: str) -> Tensor:
        columns = self.tensors["noise"].split(list(_NOISE.values()), dim=-1)
        return columns[list(_NOISE).index(use)].flatten(0, 1)
