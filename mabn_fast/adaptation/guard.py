"""Says without labels whether adapting to some images is useful, unneeded or unusable.

The yardstick is how far single images lie from their average. No mix of classes can move a site further than
that, so a larger gap in the early layers is a gross shift. A smaller one matters only if it reaches the late
layers, where a lopsided mix would look the same, so the predicted mix must be the usual one. Then the change
must show its worth in the model's outputs (evidence.py).
"""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from mabn_fast.adaptation import evidence
from mabn_fast.adaptation.layers import Layers
from mabn_fast.adaptation.moments import NEGLIGIBLE, Moments, at_both_ends, summaries
from mabn_fast.adaptation.protocol import Adaptation, Support, Together
from mabn_fast.adaptation.reference import moments_against
from mabn_fast.adaptation.screening import FEWEST, Screening, commonest_scene
from mabn_fast.adaptation.site import Advice, Change
from mabn_fast.adaptation.subject import Subject
from mabn_fast.functional.statistics import Measurable

KEPT = 32
GROSS = 1  # yardsticks: no mix of classes moves a site further than one image lies from the average
UNSEEN = (
    2  # times that without a reference: the yardstick is then the site's own, which a lopsided mix halves
)
LOPSIDED = 0.1  # from 0 for the usual mix to 1 for one class. The chance of 32 images stays under it
UNSHIFTED = 0.01  # the early gap, in variances, which a model's own training images stay within
RECURRING = 0.25  # of the images. So many of one scene, as empty frames are, shrink the yardstick


class Guard:
    """A site is advised "use" only if `verdicts` says so of the images, and there is then no `objection` to
    the change. Both go by a uniform sample of the `usable` images.

    An adaptation that was `trained` gains from shifts too small for the blend, so any that shows in the early
    layers is worth its while.
    """

    def __init__(self, subject: Subject, support: Support, trained: bool = False) -> None:
        self.subject, self.trained, self.screening = subject, trained, Screening()
        passes = [each for images in support for each in self.screening.passes(images)]
        self.usable = replace(support, images=[*compress(support.images, passes)])
        self._is_gross = False
        self._unadapted, self._adapted = list[evidence.Answers](), list[evidence.Answers]()
        sample = self.usable.images
        if len(sample) <= KEPT and self.usable.is_one_batch and subject.predict is None:
            # No method of its own: the cycle would keep the model and the images until a collection.
            count, noted = len(sample), self._adapted
            self.usable = replace(
                self.usable, answered=lambda out: noted.extend(evidence.answers(out, count, subject.task))
            )
        else:
            draw, sample = random.Random(0), list[Tensor]()
            for seen, image in enumerate(self.usable.images):  # a shuffled reservoir
                sample.insert(draw.randint(0, seen), image)
                del sample[KEPT:]
        self._sample = replace(support, images=sorted(sample, key=Tensor.size))
        self._refusal = self.screening.objection(2 if trained else FEWEST)
        self._gaps = torch.empty(0, 2)  # the `summaries` of the unadapted layers, in the order of their calls

    @staticmethod
    @torch.no_grad()
    def verdicts(guards: Sequence["Guard"]) -> list[tuple[Advice, str]]:
        """On each one's images, with one sentence why. Several share a pass, as `Together` describes."""
        if screened := [guard for guard in guards if not guard._refusal]:
            Guard._look(screened)
        return [guard._verdict() for guard in guards]

    def _verdict(self) -> tuple[Advice, str]:
        if self._refusal:
            return "unusable", self._refusal
        reference, gaps = self.usable.reference, self._gaps
        if not len(gaps) and any(norm.stored for norm in self.subject.norms):
            return "unusable", (
                "The model's forward calls none of its norms, so a site would change nothing. "
                "If it wraps a network, as ultralytics.YOLO does its .model, give that network."
            )
        if not len(gaps) or self.screening.passed < FEWEST:
            return "use", f"The model's outputs for these {self.screening.passed} images speak for adapting."
        early, late = at_both_ends(gaps)
        if not math.isfinite(early + late):
            return "unusable", "The model's activations overflow on these images."
        known = "the reference" if reference else "the stored statistics"
        measured = (
            f"These images are {early**0.5:.2f} times as far from {known} "
            f"as single images are in the early layers, and {late**0.5:.2f} times in the late ones."
        )
        shares = evidence.class_shares(self._unadapted)
        skew = 0 if shares is None else evidence.skew(shares, reference.shares if reference else None)
        # Without a reference the yardstick is the site's own, and is short if it has one class. But a class's
        # gap grows with depth, and a shift's fades.
        limit = max(GROSS, skew) if reference else max(UNSEEN * (GROSS + skew), late)
        self._is_gross = early >= limit and not self._has_a_recurring_scene()
        if self._is_gross:
            return "use", measured
        if gaps[: (len(gaps) + 1) // 2, 0].mean() < UNSHIFTED if self.trained else late < NEGLIGIBLE:
            return "unneeded", f"{measured} That is too little to correct."
        if not self.trained and skew > LOPSIDED:
            return "unusable", f"{measured} A single class or scene could explain that. {_VARIED}"
        return "use", measured

    @torch.no_grad()
    def objection(self, change: Change, adaptation: Adaptation) -> str | None:
        """After a verdict of "use"."""
        if not change.is_finite():
            return "The model's activations overflow on some of these images."
        if not change:
            return "The model has no layer that a site could change."
        shifted = adaptation.includes_guard and self._is_gross
        measured = adaptation.takes_reference and self.usable.reference is not None
        adapted = self._adapted or self._answers(change)
        return evidence.objection(self._unadapted, adapted, self.trained, shifted, measured)

    @staticmethod
    def _look(guards: Sequence["Guard"]) -> None:
        """At the samples, with the unadapted model."""
        subject, reference = guards[0].subject, guards[0].usable.reference
        layers, seen = Layers(subject.norms), dict[str, Moments]()
        together = Together([guard._sample for guard in guards])

        def watch(name: str, x: Measurable) -> None:
            if moments := seen.get(name) or moments_against(reference, layers, name, ends=together.ends):
                seen.setdefault(name, moments).add(x)

        with layers.watched_by(watch):
            for images in together:
                counts = together.sizes if len(guards) > 1 else [len(images)]
                for guard, own, count in zip(guards, together.apart(subject(images)), counts, strict=True):
                    guard._unadapted += evidence.answers(own, count, subject.task)
        if seen.keys() - {layers.head}:  # scores alone can't tell a shift from a class
            gaps = summaries(seen.values()).view(len(seen), len(guards), 2)
            for guard, own in zip(guards, gaps.unbind(1), strict=True):
                guard._gaps = own

    def _has_a_recurring_scene(self) -> bool:
        alike = [image for image in self._sample.images if image.shape == self._sample.images[0].shape]
        return len(commonest_scene(self.usable.prepare(alike))) >= max(RECURRING * len(alike), 2)

    def _answers(self, change: Change) -> list[evidence.Answers]:
        subject = self.subject
        return [
            each
            for images in self._sample
            for each in evidence.answers(subject(images, change), len(images), subject.task)
        ]


_VARIED = (
    'If the model does worse here, adapt to more varied images, or name the method "adabn" and check it.'
)
