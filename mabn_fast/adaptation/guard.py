"""Says without labels whether adapting to some images is useful, unneeded or unusable.

It looks at the model's deep norms, unadapted. A shift that the model copes with has faded by then. A shift of
appearance that it doesn't cope with is about level. A lopsided mix of classes arises at the very end.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from mabn_fast.adaptation.blend import blended
from mabn_fast.adaptation.logits import logits_of
from mabn_fast.adaptation.moments import Moments
from mabn_fast.adaptation.outcome import Advice
from mabn_fast.adaptation.screening import FEWEST, Screening, commonest_scene
from mabn_fast.nn.norms import Columns, Norms

KEPT = 32
PROBED = 12  # or a third of the images, if that is more: so a look at them costs a third of a pass
NEGLIGIBLE = 0.25  # stored deviations. Clean photos are 0.2 from a pretrained ResNet's statistics
UNSHIFTED = 0.1  # the same, in early layers, which a model's own training images stay within
GROSS = 0.4  # there too. One class of clean photos gives 0.15 to 0.3, so beyond this it isn't the main cause
PEAK = 1.25  # the last quarter's gap over the largest before it. One class gives 1.4 to 2.3
SURVIVING = 0.85  # the same, with the early half corrected. Shifts leave up to 0.8, and a class over 0.9
CLASS_SHARE = 0.25  # of the variance between images. A class accounts for more, and a chance mix for less
RECURRING = 0.25  # of the images. A rarer scene moves the statistics too little to be erased


def advise(
    norms: Norms, batches: Iterable[Tensor], fewest: int = FEWEST, trained: bool = False
) -> tuple[Advice, str]:
    """The advice, and one sentence why.

    A method that was `trained` to adapt gains from shifts too small for the blend, so any that shows in the
    early layers is worth its while. Telling that takes a larger sample.
    """
    guard = Guard(norms)
    for _ in guard.watch(batches):
        pass
    return guard.verdict(fewest, trained)


class Guard:
    """Watches a stream of images go by, and keeps a uniform sample of them for its verdict.

    `prepare` makes the model's input of a batch of them.
    """

    def __init__(self, norms: Norms, prepare: Callable[[Tensor], Tensor] = lambda images: images) -> None:
        self.norms, self.prepare, self.screening = norms, prepare, Screening()
        self._sample: list[Tensor] = []

    def watch(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yields the usable images."""
        draw, seen = random.Random(0), 0
        for images in self.screening.usable(batches):
            for image in images:
                place, seen = draw.randint(0, seen), seen + 1
                if place < KEPT:  # a shuffled reservoir, whose first images are a uniform sample too
                    self._sample.insert(place, image.clone())
                    del self._sample[KEPT:]
            yield images

    def alike(self) -> Tensor:
        """The images of the sample that have the first one's shape, as a batch."""
        return self.prepare(torch.stack([x for x in self._sample if x.shape == self._sample[0].shape]))

    def verdict(
        self, fewest: int = FEWEST, trained: bool = False, table: Tensor | None = None
    ) -> tuple[Advice, str]:
        """`table` is the adaptation in question, where it is known."""
        if objection := self.screening.objection(fewest):
            return "unusable", objection
        count = self.screening.passed
        probed = self._sample if trained else self._sample[: max(PROBED, count // 3)]
        batches = [self.prepare(torch.stack([*alike])) for _, alike in groupby(probed, lambda x: x.shape)]
        layers = _moments(self.norms, batches, {}) if count >= FEWEST else {}
        if not layers:
            return "use", f"Nothing speaks against adapting to these {count} images."
        gaps, half = torch.stack([layer.gap for layer in layers.values()]), _half(layers)
        if not gaps.isfinite().all():
            return "unusable", "The model's activations overflow on these images."
        early, deep = gaps[:half].mean().sqrt(), gaps[-half:].mean().sqrt()
        measured = f"The model's deep layers are {deep:.2f} deviations from their stored statistics"
        if deep < NEGLIGIBLE and not trained:
            return "unneeded", f"{measured}, which is too little to correct."
        if early < GROSS and _is_one_class(self.norms, batches, layers):
            return "unusable", "The images' difference arises in the last layers, as a single class's does."
        if early < UNSHIFTED:
            return "unneeded", "To the model's early layers, these images look like its training images."
        if not trained and (objection := _empty_frames(self.norms, self.alike(), table)):
            return "unusable", objection
        return "use", f"{measured}, and its early layers {early:.2f}."


@torch.no_grad()
def _empty_frames(norms: Norms, images: Tensor, table: Tensor | None) -> str | None:
    """Centring on a scene that recurs can erase what marks its class, and so change every frame of it."""
    scene = commonest_scene(images)
    if len(scene) > max(len(images) / 2, 1):
        return "Most of these images show one unchanging scene, as empty frames do."
    if table is None or len(scene) < max(RECURRING * len(images), 2):
        return None
    if (before := _shares(norms.model(scene))) is None:
        return None
    with norms.lend(norms.columns(table[None], None)):
        after = _shares(norms.model(scene))
    if after is not None and after[before.argmax()] < 0.99 * before.max():
        return "Adapting would make the model less sure of a scene that recurs, as empty frames do."
    return None


def _shares(outputs: Any) -> Tensor | None:
    """Each class's mean probability. None for a model that is no classifier."""
    logits = logits_of(outputs)
    return None if logits is None or logits.dim() != 2 else logits.float().softmax(1).mean(0)


def _is_one_class(norms: Norms, batches: Sequence[Tensor], unadapted: Mapping[int, Moments]) -> bool:
    """Whether the means' gap arises in the last quarter of the norms.

    A shift's gap may peak there too, where the model takes a texture for a kind of thing. But that gap is
    inherited, and much of it goes when the early norms are corrected. A class's stays.
    """
    if len(unadapted) < 8:  # so shallow a model has no layers for classes alone
        return False
    *earlier, last = _by_quarter(layer.mean_gap for layer in unadapted.values())
    variety = _by_quarter(layer.over_channels(layer.scatter[0]) for layer in unadapted.values())[-1]
    if last <= max(PEAK * max(earlier), CLASS_SHARE * variety):
        return False
    early = [*unadapted][: _half(unadapted)]
    corrected = _moments(norms, batches, {i: place / (len(unadapted) - 1) for place, i in enumerate(early)})
    return _by_quarter(layer.mean_gap for layer in corrected.values())[-1] > SURVIVING * max(earlier)


@torch.no_grad()
def _moments(norms: Norms, batches: Iterable[Tensor], depths: Mapping[int, float]) -> dict[int, Moments]:
    """Of the batch norms that the images reach, in the order of their calls. It blends those in `depths`."""
    layers: dict[int, Moments] = {}

    def columns(i: int, x: Tensor) -> Columns:
        if norms[i].stored and x.numel():
            layers.setdefault(i, Moments(norms[i])).add(x)
            if i in depths:
                return Columns(*blended(norms[i].affine, layers[i], depths[i]))
        return Columns(*norms[i].affine)

    if any(norm.stored for norm in norms):
        with norms.lend(columns):
            for images in batches:
                norms.model(images)
    return layers


def _half(layers: Sized) -> int:
    return (len(layers) + 1) // 2


def _by_quarter(values: Iterable[Tensor]) -> list[float]:
    return [float(part.mean()) for part in torch.stack([*values]).tensor_split(4)]
