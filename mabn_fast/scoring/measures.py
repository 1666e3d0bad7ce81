"""The figures of each task, from each image's target and the model's answer."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from sklearn import metrics

from mabn_fast.errors import UserError
from mabn_fast.scoring import intervals
from mabn_fast.scoring.tally import Tally
from mabn_fast.text import legible

Figures = dict[str, Any]


class Measure:
    task: str
    limits: tuple[float, float] = 0, 1  # of its figures

    def differ(self, before: Any, after: Any) -> bool:
        return bool(before != after)

    def pair(self, target: Any, answer: Any) -> Any:
        """All that `figures` needs of one image. It is kept, so it is small."""
        return target, answer

    def figures(self, pairs: Sequence[Any]) -> dict[str, float]:
        raise NotImplementedError

    def details(self, pairs: Sequence[Any]) -> Figures:
        return {}

    def compared(self, before: Sequence[Any], after: Sequence[Any]) -> dict[str, Figures]:
        """The rows of scores.json. A site that isn't applied gives the same pairs as none."""
        old, new = self._both(before, after)
        ranges = self.intervals(before, after, old, new)
        return {
            "no_adapt": old | {"intervals": ranges[0]} | self.details(before),
            "matched": new | {"intervals": ranges[1]} | self.details(after),
            "change": {name: new[name] - old[name] for name in old} | {"intervals": ranges[2]},
        }

    def intervals(self, before: Sequence[Any], after: Sequence[Any], old: Figures, new: Figures) -> Any:
        """Of the figures before, of those after, and of their change."""
        parts = intervals.jackknife_parts(len(before))
        replicates = [self._both([before[n] for n in part], [after[n] for n in part]) for part in parts]

        def of(name: str, of_old: int, of_new: int) -> list[float] | None:
            whole, *others = (of_old * a[name] + of_new * b[name] for a, b in [(old, new), *replicates])
            found = intervals.of_jackknife(whole, others)
            return found and (np.clip(found, *self.limits).tolist() if of_old >= 0 else [*found])

        return [{name: of(name, *weights) for name in old} for weights in ((1, 0), (0, 1), (-1, 1))]

    def _both(self, before: Sequence[Any], after: Sequence[Any]) -> tuple[Figures, Figures]:
        old, is_same = self.figures(before), all(a is b for a, b in zip(before, after, strict=True))
        return old, old if is_same else self.figures(after)


class Classes(Measure):
    """By name. Balanced accuracy and macro F1 average over the classes that occur among the labels."""

    task = "classification"

    def figures(self, pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
        tally = _tally(pairs)[0]
        balanced = fmean(tally.by_group(tally.labels).values())
        return {"accuracy": 0.0, "balanced_accuracy": balanced} | tally.scores

    def details(self, pairs: Sequence[tuple[str, str]]) -> Figures:
        (tally, names), confusions = _tally(pairs), dict[str, dict[str, int]]()
        for (label, prediction), count in sorted(tally.confusions.items()):
            confusions.setdefault(names[label], {})[names[prediction]] = count
        recall = {names[label]: share for label, share in tally.by_group(tally.labels).items()}
        return {"recall": recall, "confusions": confusions}

    def intervals(self, before: Sequence[Any], after: Sequence[Any], old: Figures, new: Figures) -> Any:
        """These are means, whose intervals hold for a few images too."""

        def of(values: list[int], lowest: int) -> Figures:
            by_class = defaultdict(list)
            for (label, _), value in zip(before, values, strict=True):
                by_class[label].append(value)
            groups = {"accuracy": [values], "balanced_accuracy": [*by_class.values()]}
            return {name: [*intervals.of_means(own, lowest)] for name, own in groups.items()}

        was, now = ([int(label == answer) for label, answer in pairs] for pairs in (before, after))
        return of(was, 0), of(now, 0), of([b - a for a, b in zip(was, now, strict=True)], -1)


class Labels(Measure):
    """Sets of names. Macro F1 averages over the labels that occur among the targets."""

    task = "multi-label"

    def figures(self, pairs: Sequence[tuple[set[str], set[str]]]) -> dict[str, float]:
        def f1(name: str) -> float:
            wanted, given = np.array([[name in each for each in pair] for pair in pairs]).T
            return float(2 * (wanted & given).sum() / (wanted.sum() + given.sum()))

        present = sorted(set().union(*(target for target, _ in pairs)))
        macro = fmean(map(f1, present)) if present else np.nan
        return {"exact_match": fmean(target == answer for target, answer in pairs), "macro_f1": macro}


class Values(Measure):
    task, limits = "regression", (0, np.inf)

    def figures(self, pairs: Sequence[tuple[list[float], list[float]]]) -> dict[str, float]:
        errors = np.array([np.subtract(*pair) for pair in pairs])
        return {"mae": float(abs(errors).mean()), "rmse": float(np.sqrt(np.square(errors).mean()))}


class Masks(Measure):
    """Of class numbers. Any other number in a target is void. Mean IoU is over the classes that occur among
    the targets, so the same ones count before and after."""

    task = "segmentation"

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self._met = names, set[int]()

    def compared(self, before: Sequence[Any], after: Sequence[Any]) -> dict[str, Figures]:
        if self._met - {0} and self._met.isdisjoint(range(1, len(self.names))):
            raise UserError(
                f"The masks hold no class but 0, and their {max(self._met)} is void. If that marks the "
                "objects, save it as 1."
            )
        return super().compared(before, after)

    def differ(self, before: np.ndarray, after: np.ndarray) -> bool:
        return bool((before != after).any())

    def pair(self, target: np.ndarray, answer: np.ndarray) -> np.ndarray:
        """Rows of a label, a prediction, and their number of pixels."""
        classes, target = len(self.names), target.astype(np.int64)
        self._met.update(np.unique(target).tolist())
        codes = (target * classes + answer)[(target >= 0) & (target < classes)]
        codes, counts = np.unique(codes, return_counts=True)
        return np.stack([*divmod(codes, classes), counts], 1)

    def figures(self, pairs: Sequence[np.ndarray]) -> dict[str, float]:
        labels, predictions, pixels = np.concatenate(pairs).T
        if not len(pixels):
            return dict.fromkeys(["miou", "pixel_accuracy"], np.nan)
        accuracy = float(metrics.accuracy_score(labels, predictions, sample_weight=pixels))
        return {"miou": fmean(self.details(pairs)["iou"].values()), "pixel_accuracy": accuracy}

    def details(self, pairs: Sequence[np.ndarray]) -> Figures:
        labels, predictions, pixels = np.concatenate(pairs).T
        if not (present := np.unique(labels).tolist()):
            return {"iou": {}}
        each = metrics.jaccard_score(labels, predictions, labels=present, average=None, sample_weight=pixels)
        return {"iou": {self.names[n]: float(iou) for n, iou in zip(present, each, strict=True)}}


def _tally(pairs: Sequence[tuple[str, str]]) -> tuple[Tally, list[str]]:
    number = {name: index for index, name in enumerate(sorted({name for pair in pairs for name in pair}))}
    labels, predictions = torch.tensor([[number[name] for name in pair] for pair in pairs]).T
    return Tally(labels, predictions), [*map(legible, number)]
