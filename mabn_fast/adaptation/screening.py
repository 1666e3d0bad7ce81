"""Keeps out the images that say nothing of a site, whatever the model: blank frames, noise and copies."""

from collections import Counter, deque
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional

FEWEST = 8  # with fewer, a gap can't be told from sampling noise
SIDE = 16  # of a thumbnail, in which a sensor's noise averages out and a scene remains
REMEMBERED = 64  # the latest images, whose copies are recognised
BLANK = 1e-4  # deviation over magnitude: rounding, far below one grey level of 256
NOISE = 0.2  # correlation of neighbours: about 0.7 in a photo's thumbnail, and 0 in noise
COPY = 1e-3  # squared distance over variance: above what saving as JPEG leaves in a thumbnail
SAME_SCENE = 0.95  # correlation of thumbnails. Looser, and a slow car's frames would count as one scene


class Screening:
    """Counts the images that it passes and, by their fault, those that it doesn't."""

    def __init__(self) -> None:
        self.passed = 0
        self.faults: Counter[str] = Counter()
        self._latest: deque[Tensor] = deque(maxlen=REMEMBERED)

    def passes(self, images: Tensor) -> list[bool]:
        thumbnails = _thumbnails(images)
        faults, energies = _faults_of_their_own(thumbnails)
        alike = [other for other in self._latest if other.shape == thumbnails.shape[1:]]
        rows = torch.stack([*alike, *thumbnails]).reshape(len(alike) + len(images), -1)
        distances = torch.cdist(rows[len(alike) :], rows, compute_mode="donot_use_mm_for_euclid_dist")
        kept, are_copies = (
            deque(range(len(alike)), REMEMBERED),
            distances.square() <= COPY * energies[:, None],
        )
        for place, is_copy in enumerate(are_copies.tolist()):
            if not faults[place] and any(is_copy[other] for other in kept):
                faults[place] = "copies of others"
            if not faults[place]:
                kept.append(len(alike) + place)
                self._latest.append(thumbnails[place])
        self.faults.update(filter(None, faults))
        self.passed += faults.count(None)
        return [not fault for fault in faults]

    def objection(self, fewest: int) -> str | None:
        """Why the set as a whole is unusable, if it is."""
        total = self.passed + self.faults.total()
        if self.passed >= fewest and 2 * self.passed > total:
            return None
        if total < fewest:
            return f"Too few images: adapting needs {fewest}, and got {total}."
        faults = " and ".join(f"{count} are {fault}" for fault, count in self.faults.most_common())
        return f"Of {total} images, {faults}."


def commonest_scene(images: Tensor) -> Tensor:
    """The largest set of a batch's pictures that are alike but for light and noise, as empty frames are.

    Only pictures: signals and volumes are often aligned, and so alike, whatever their class.
    """
    if images.dim() != 4:
        return images[:0]
    thumbnails = _thumbnails(images)
    patterns = functional.normalize((thumbnails - thumbnails.mean((2, 3), keepdim=True)).flatten(1))
    alike = patterns @ patterns.T > SAME_SCENE
    return images[alike[alike.sum(1).argmax()].to(images.device)]


def _thumbnails(images: Tensor) -> Tensor:
    """Pictures and volumes shrink. Signals stay whole, since averaging would erase a wave."""
    images = images.detach().to(torch.promote_types(images.dtype, torch.float32))
    if images.dim() in (4, 5) and len(images):
        pool = functional.avg_pool2d if images.dim() == 4 else functional.avg_pool3d
        images = pool(images, [max(1, size // SIDE) for size in images.shape[2:]])
    return images.cpu()


def _faults_of_their_own(thumbnails: Tensor) -> tuple[list[str | None], Tensor]:
    """Also each one's sum of squares, about each channel's mean."""

    def each(values: Tensor) -> Tensor:
        return values.reshape(len(values), -1)

    patterns, tests = thumbnails, {"not finite": ~each(thumbnails).isfinite().all(1)}
    if thumbnails.shape[2:].numel() > 1:  # a row of features has no neighbours
        axes = [axis for axis, size in enumerate(thumbnails.shape) if axis > 1 and size > 1]
        patterns = thumbnails - thumbnails.mean(axes, keepdim=True)
        tests["blank"] = each(patterns).norm(dim=1) <= BLANK * each(thumbnails).norm(dim=1)
        shifted = ([patterns.narrow(axis, n, patterns.shape[axis] - 1) for n in (0, 1)] for axis in axes)
        strongest = torch.stack([each(a * b).mean(1).abs() for a, b in shifted]).amax(0)
        tests["noise"] = strongest / each(patterns).square().mean(1) < NOISE
    rows = torch.stack([*tests.values()], 1).tolist()
    return [next(compress(tests, row), None) for row in rows], each(patterns).square().sum(1)
