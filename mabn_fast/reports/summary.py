"""Means and deviations over a group's repeats, with the papers' figures after each row."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mabn_fast.reports.groups import Comparison, Group, Repeat
from mabn_fast.reports.papers import MEAN, published

_FIRST_ROWS = ("joint", "no_adapt", "matched", "deployed", "mismatched", "adabn")


@dataclass(frozen=True)
class Cell:
    mean: float
    deviation: float | None  # the sample's, so a single run has none
    runs: int | None = None  # unknown for a paper's figure

    @classmethod
    def of(cls, values: Collection[float]) -> "Cell":
        array = np.array(list(values))
        return cls(float(array.mean()), float(array.std(ddof=1)) if len(array) > 1 else None, len(array))


@dataclass(frozen=True)
class Line:
    group: Group
    split: str
    row: str
    cells: dict[tuple[str, str], Cell]  # by target and metric
    paper: str = ""  # the table that it is from, if it isn't ours

    @property
    def sees_test_batch(self) -> bool:
        adapted = self.row == "matched" or self.row.startswith(("mismatched", "support_", "single_class"))
        return (self.group.runs[0].sees_test_batch and adapted) or (self.is_stream and self._adapts)

    @property
    def is_headline(self) -> bool:
        """A method's own row, of ours and not of a paper."""
        return not self.paper and self.row == ("matched" if self._adapts else "no_adapt")

    @property
    def is_stream(self) -> bool:
        return self.row.startswith("stream_")

    @property
    def label(self) -> str:
        return self.group.label + f" ({self.row.replace('_', ', ')})" * self.is_stream

    @property
    def training_seconds(self) -> float | None:
        """A run's, with any stage that it took from another."""
        return _mean([run.training_seconds for run in self.group.runs])

    @property
    def seconds_per_image(self) -> float | None:
        return self._cost("seconds_per_image")

    @property
    def peak_bytes(self) -> float | None:
        return self._cost("peak_bytes")

    def _cost(self, name: str) -> float | None:
        return _mean([run.costs.get((self.split, self.row, name), 0) for run in self.group.runs])

    @property
    def _adapts(self) -> bool:
        return any("matched" in run.scores.get(self.split, {}) for run in self.group.runs)


def summarise(study: Comparison) -> list[Line]:
    return [line for group in study.groups for line in _lines(group, study.targets)]


def by_split(lines: list[Line]) -> Iterator[tuple[str, list[Line]]]:
    for split in sorted({line.split for line in lines}, key=lambda split: (split != "test", split)):
        yield split, [line for line in lines if line.split == split]


def briefly_labelled(lines: list[Line]) -> tuple[list[Line], list[str]]:
    """The lines without the choices that most of them share, and those choices, for a caption."""
    counts = Counter(choice for line in lines for choice in line.group.choices)
    named = Counter(choice.partition("=")[0] for choice in counts.elements())
    # Only a setting that every line names, or the caption would be untrue of the rest.
    usual = [c for c, n in counts.items() if 2 * n > len(lines) == named[c.partition("=")[0]]]
    groups = (
        replace(line.group, choices=[c for c in line.group.choices if c not in usual]) for line in lines
    )
    return [replace(line, group=group) for line, group in zip(lines, groups, strict=True)], usual


def unless_stated(usual: list[str]) -> str:
    return f" Unless stated, {', '.join(usual)}." if usual else ""


def _mean(costs: list[float]) -> float | None:
    """Of the runs that recorded theirs."""
    return Cell.of([cost for cost in costs if cost]).mean if any(costs) else None


def support_size(row: str) -> int:
    """12 for the row support_12, and 0 for other kinds of row."""
    return int(row.removeprefix("support_")) if row.startswith("support_") else 0


def _lines(group: Group, targets: list[str]) -> Iterator[Line]:
    values: dict[tuple[str, str], dict[tuple[str, str], dict[Repeat, float]]] = {}
    for run in group.runs:
        for split, rows in run.scores.items():
            for row, scores in rows.items():
                own = values.setdefault((split, row), defaultdict(dict))
                for metric, value in scores.items():
                    own[run.target, metric].setdefault(run.repeat, value)

    dataset = group.settings["dataset"] or group.runs[0].dataset.lower()
    for split, row in sorted(values, key=lambda key: place(key[1])):
        own = values[split, row]
        cells = {key: Cell.of(repeats.values()) for key, repeats in own.items()}
        for metric in dict.fromkeys(metric for _, metric in own):
            if len(targets) > 1 and all((target, metric) in own for target in targets):
                cells[MEAN, metric] = _over_targets([own[target, metric] for target in targets])
        yield Line(group, split, row, cells)
        for line in published(dataset, group.settings, row) if split == "test" else ():
            if figures := {key: Cell(*figure) for key, figure in line.for_targets(targets).items()}:
                yield Line(group, split, row, figures, line.source)


def _over_targets(targets: list[dict[Repeat, float]]) -> Cell:
    """Each target weighs the same. The deviation is of each seed's mean, so it needs the same seeds."""
    if all(target.keys() == targets[0].keys() for target in targets):
        return Cell.of([Cell.of([target[repeat] for target in targets]).mean for repeat in targets[0]])
    means = [Cell.of(target.values()).mean for target in targets]
    return Cell(Cell.of(means).mean, None, min(map(len, targets)))


def place(row: str) -> tuple[int, int]:
    return _FIRST_ROWS.index(row) if row in _FIRST_ROWS else len(_FIRST_ROWS), support_size(row)
