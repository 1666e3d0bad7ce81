"""One site on trial: the predictions that it changes, and what their labels say of it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from mabn_fast.adaptation.site import Verdict
from mabn_fast.scoring.intervals import Interval
from mabn_fast.scoring.verdict import FEWEST, change_of, outcome_of, verdict_of

MOST_LABELS = 500  # of a site. What so many can't decide is too small to matter


class Changed(NamedTuple):
    path: str
    before: str
    after: str


class Finding(NamedTuple):
    verdict: Verdict
    change: float | None  # in accuracy
    interval: Interval
    labelled: int
    gained: Counter[str]  # labelled images that adapting puts right, by their class
    lost: Counter[str]


@dataclass
class Trial:
    name: str
    images: int  # that were predicted with the site and without
    changed: int
    queue: list[Changed]  # in a random order, which is that of asking
    rounds: list[int] = field(default_factory=list)  # how many of them each round asked for

    @classmethod
    def of(cls, name: str, predictions: Sequence[Changed]) -> Self:
        """From those of all the images, in a random order."""
        changed = [each for each in predictions if each.before != each.after]
        return cls(name, len(predictions), len(changed), changed[:MOST_LABELS])

    @property
    def asked(self) -> list[Changed]:
        return self.queue[: sum(self.rounds)]

    @property
    def can_ask(self) -> bool:
        return self.changed >= FEWEST and sum(self.rounds) < len(self.queue)

    def ask(self, most: int) -> range:
        """Starts a round. Gives the places in the queue of its images, which may be none."""
        start = sum(self.rounds)
        if self.can_ask:
            self.rounds.append(min(most, len(self.queue) - start))
        return range(start, sum(self.rounds))

    def finding(self, label_of: Callable[[str], str | None]) -> Finding:
        labels = [label_of(each.path) for each in self.asked]
        outcomes = [outcome_of(label, *each[1:]) for label, each in zip(labels, self.asked, strict=True)]
        gained, lost = (
            Counter(str(label) for label, outcome in zip(labels, outcomes, strict=True) if outcome == sign)
            for sign in (1, -1)
        )
        verdict, labelled = verdict_of(outcomes, sum(self.rounds[:1])), len(labels) - labels.count(None)
        return Finding(verdict, *change_of(outcomes, self.changed, self.images), labelled, gained, lost)
