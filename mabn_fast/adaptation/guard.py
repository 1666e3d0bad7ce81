"""Says without labels whether adapting to some images is useful, unneeded or unusable.

It looks at the model's deep norms, unadapted. A shift that the model copes with has faded by then. A shift of
appearance that it doesn't cope with is about level. A lopsided mix of classes is largest at the very end.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from mabn_fast.adaptation.moments import Moments
from mabn_fast.adaptation.outcome import Advice
from mabn_fast.adaptation.screening import Screening
from mabn_fast.nn.norms import Columns, Norms

FEWEST = 8  # with fewer, a gap can't be told from sampling noise
PROBED = 12, 32  # the least and the most that the model runs on; between them, a third of the images
NEGLIGIBLE = 0.25  # stored deviations. Clean photos are 0.2 from a pretrained ResNet's statistics
LATE_RISE = 1.25  # from the third quarter of the norms to the last. One class gives 1.3 to 3
SIGNIFICANT = 3  # times the sampling noise, which chance alone seldom gives


def advise(
    norms: Norms, batches: Iterable[Tensor], fewest: int = FEWEST, negligible: float = NEGLIGIBLE
) -> tuple[Advice, str]:
    """The advice, and one sentence why. A method that was trained to adapt gains from less than the blend."""
    guard = Guard(norms)
    for _ in guard.watch(batches):
        pass
    return guard.verdict(fewest, negligible)


class Guard:
    """Watches a stream of images go by, and keeps a uniform sample of them for its verdict."""

    def __init__(self, norms: Norms) -> None:
        self.norms, self.screening = norms, Screening()
        self._sample: list[Tensor] = []

    def watch(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yields the usable images."""
        draw, seen = random.Random(0), 0
        for images in self.screening.usable(batches):
            for image in images:
                place, seen = draw.randint(0, seen), seen + 1
                if place < PROBED[1]:  # a shuffled reservoir, whose first images are a uniform sample too
                    self._sample.insert(place, image.clone())
                    del self._sample[PROBED[1] :]
            yield images

    def verdict(self, fewest: int = FEWEST, negligible: float = NEGLIGIBLE) -> tuple[Advice, str]:
        if objection := self.screening.objection(fewest):
            return "unusable", objection
        count = self.screening.passed
        layers = _unadapted(self.norms, self._sample[: max(PROBED[0], count // 3)]) if count >= FEWEST else []
        if not layers:
            return "use", f"Nothing speaks against adapting to these {count} images."
        distance = torch.stack([layer.gap for layer in layers[len(layers) // 2 :]]).mean().sqrt()
        if not distance.isfinite():
            return "unusable", "The model's activations overflow on these images."
        measured = f"The model's deep layers are {distance:.2f} deviations from their stored statistics"
        if distance < negligible:
            return "unneeded", f"{measured}, which is too little to correct."
        if _rises_at_the_end(layers):
            return "unusable", "The images stand out most in the last layers, as those of a single class do."
        return "use", f"{measured}, and nothing speaks against correcting that."


@torch.no_grad()
def _unadapted(norms: Norms, images: Sequence[Tensor]) -> list[Moments]:
    """Of the batch norms that the images reach, in the order of their calls."""
    layers: dict[int, Moments] = {}

    def columns(i: int, x: Tensor) -> Columns:
        if norms[i].stored and x.numel():
            layers.setdefault(i, Moments(norms[i])).add(x)
        return Columns(*norms[i].affine)

    if any(norm.stored for norm in norms):
        with norms.lend(columns):
            for _, alike in groupby(images, lambda image: image.shape):
                norms.model(torch.stack(list(alike)))
    return list(layers.values())


def _rises_at_the_end(layers: Sequence[Moments]) -> bool:
    if len(layers) < 8:  # so shallow a model has no layers for classes alone
        return False
    measures = torch.stack([torch.stack([layer.mean_gap, layer.noise[0]]) for layer in layers])
    gaps, noise = torch.stack([quarter.mean(0) for quarter in measures.tensor_split(4)]).T.tolist()
    return bool(gaps[3] > max(LATE_RISE * gaps[2], sum(gaps[:3]) / 3, SIGNIFICANT * noise[3]))
