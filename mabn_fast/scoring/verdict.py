"""Whether a site helps, from the labels of a random few of the images whose prediction it changes.

Only those images can tell the two models apart. A label is a gain if the adapted model is right, a loss if
the unadapted one is, and otherwise neither. If the site doesn't help, gains are no likelier than losses, so
their counts take an exact sign test, which is McNemar's. Looking again after more labels would give chance
another try, so the error rate is divided between two tests that no looking can mislead:

    the first round    4%, with a blank counted against the verdict, so filling it in can only confirm it
    all the labels     1%, spent over every number of labels that there could ever be
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.special import bdtrc

from mabn_fast.adaptation.site import Verdict
from mabn_fast.scoring.intervals import Interval, around, moments_of

Outcome = int | None  # 1 for a gain, -1 for a loss, 0 for neither, and None for a blank

FIRST_ROUND, RUNNING = 0.04, 0.01
ROUND = 20  # labels. The running test has spent half of its share by then
FEWEST = 5  # changed predictions: fewer couldn't give a verdict even if all went one way
LEVEL = 0.9  # of the interval, which like the verdict leaves 5% on each side


def outcome_of(label: str | None, before: str, after: str) -> Outcome:
    return None if label is None else (label == after) - (label == before)


def verdict_of(outcomes: Sequence[Outcome], first_round: int) -> Verdict:
    """The first round's outcomes come first. Where the tests disagree, the one with more labels decides."""
    first, words = outcomes[:first_round], dict[int, Verdict]({1: "helps", -1: "harms"})
    for sign, word in words.items():
        if outcomes.count(sign) >= _needed(outcomes.count(1) + outcomes.count(-1))[0]:
            return word
    for sign, word in words.items():
        is_borne_out = outcomes.count(sign) > outcomes.count(-sign)
        if is_borne_out and chance(first.count(sign), len(first) - first.count(0)) <= FIRST_ROUND:
            return word
    return "undecided"


def chance(heads: int, tosses: int) -> float:
    """Of so many or more."""
    return float(bdtrc(heads - 1, tosses, 0.5))


def change_of(outcomes: Sequence[Outcome], changed: int, images: int) -> tuple[float | None, Interval]:
    """In accuracy: the share of predictions that changed, times their mean outcome. None with no labels."""
    known, share = [each for each in outcomes if each is not None], changed / max(images, 1)
    estimate = share * sum(known) / len(known) if known else 0.0
    mean, variance = moments_of(known, -1)
    part, part_variance = moments_of([1] * changed + [0] * (images - changed), 0)
    variance = part**2 * variance + (mean**2 + variance) * part_variance
    interval = around(part * mean, variance, estimate, (-1, 1), LEVEL)
    return estimate if known or not changed else None, interval


@cache
def _needed(tosses: int) -> tuple[int, np.ndarray, float]:
    """The heads that the running test needs. Also the chance of each number of heads with no verdict so far,
    and that of a verdict."""
    if not tosses:
        return 1, np.ones(1), 0
    *_, (_, before, spent) = map(_needed, range(tosses))  # in order, so that none recurses deeply
    chances = np.convolve(before, [0.5, 0.5])
    tails = np.append(chances[::-1].cumsum()[::-1], 0)
    needed = int((spent + tails > RUNNING * tosses / (tosses + ROUND)).sum())
    return needed, chances * (np.arange(tosses + 1) < needed), spent + tails[needed]
