"""Says without labels whether adapting to some images is useful, unneeded or unusable.

It looks at the model's deep norms, unadapted. A shift that the model copes with has faded by then. A shift of
appearance that it doesn't cope with is about level. A lopsided mix of classes is largest at the very end.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from mabn_fast.adaptation.moments import Moments
from mabn_fast.adaptation.outcome import Advice
from mabn_fast.adaptation.screening import Screening
from mabn_fast.nn.norms import Columns, Norms

FEWEST = 8  # with fewer, a gap can't be told from sampling noise
KEPT = 32
PROBED = 12  # or a third of the images, if that is more: so the verdict costs a third of a pass
NEGLIGIBLE = 0.25  # stored deviations. Clean photos are 0.2 from a pretrained ResNet's statistics
UNSHIFTED = 0.1  # the same, in early layers, which a model's own training images stay within
LATE_RISE = 1.25  # from the third quarter of the norms to the last. One class gives 1.3 to 3
FADED = 2 / 3  # of the stored variance, in early layers. One class keeps over 0.7, and streaks about half
CLASS_SHARE = 0.25  # of the variance between images. A class accounts for more, and a chance mix for less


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

    def verdict(self, fewest: int = FEWEST, trained: bool = False) -> tuple[Advice, str]:
        if objection := self.screening.objection(fewest):
            return "unusable", objection
        count = self.screening.passed
        probed = self._sample if trained else self._sample[: max(PROBED, count // 3)]
        batches = (self.prepare(torch.stack([*alike])) for _, alike in groupby(probed, lambda x: x.shape))
        layers = _unadapted(self.norms, batches) if count >= FEWEST else []
        if not layers:
            return "use", f"Nothing speaks against adapting to these {count} images."
        gaps, half = torch.stack([layer.gap for layer in layers]), (len(layers) + 1) // 2
        if not gaps.isfinite().all():
            return "unusable", "The model's activations overflow on these images."
        early, deep = gaps[:half].mean().sqrt(), gaps[-half:].mean().sqrt()
        measured = f"The model's deep layers are {deep:.2f} deviations from their stored statistics"
        if deep < NEGLIGIBLE and not trained:
            return "unneeded", f"{measured}, which is too little to correct."
        if _looks_like_one_class(layers):
            return "unusable", "The images stand out most in the last layers, as those of a single class do."
        if early < UNSHIFTED:
            return "unneeded", "To the model's early layers, these images look like its training images."
        return "use", f"{measured}, and its early layers {early:.2f}."


@torch.no_grad()
def _unadapted(norms: Norms, batches: Iterable[Tensor]) -> list[Moments]:
    """Of the batch norms that the images reach, in the order of their calls."""
    layers: dict[int, Moments] = {}

    def columns(i: int, x: Tensor) -> Columns:
        if norms[i].stored and x.numel():
            layers.setdefault(i, Moments(norms[i])).add(x)
        return Columns(*norms[i].affine)

    if any(norm.stored for norm in norms):
        with norms.lend(columns):
            for images in batches:
                norms.model(images)
    return list(layers.values())


def _looks_like_one_class(layers: Sequence[Moments]) -> bool:
    if len(layers) < 8:  # so shallow a model has no layers for classes alone
        return False

    def by_quarter(measure: Callable[[Moments], Tensor]) -> list[float]:
        return [float(part.mean()) for part in torch.stack([*map(measure, layers)]).tensor_split(4)]

    gaps, means = by_quarter(lambda layer: layer.gap), by_quarter(lambda layer: layer.mean_gap)
    scatter = by_quarter(lambda layer: layer.scatter[0].mean())
    rises = means[3] > max(LATE_RISE * means[2], CLASS_SHARE * scatter[3])
    # Two shifts of appearance rise at the end too, since the model takes them for a kind of thing.
    # A style, such as sketches, stands out more in the first half. Streaks fade images that stay varied.
    is_style = max(gaps[:2]) > LATE_RISE * gaps[3]
    is_faded = max(by_quarter(lambda layer: layer.variance.median())[:2]) < FADED
    is_varied = 2 * by_quarter(lambda layer: layer.spread)[3] > gaps[3]
    return rises and not is_style and not (is_faded and is_varied)
