"""Finding runs, and grouping those that repeat one experiment."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mabn_fast.config.settings import Settings, abouts, affecting, ignored, switched_off, with_defaults
from mabn_fast.errors import UserError
from mabn_fast.evaluation.reports.papers import MEAN
from mabn_fast.methods import METHODS
from mabn_fast.runs.folder import RunFolder

# Runs of one group may differ in which repeat they are, in where things lay, and in what else was scored.
_REPEAT_AND_PLACES = {"seed", "fold", "target", "data", "reuse", "reuse_joint"}

Fold = tuple[str, ...]  # PovertyMap's, and the domains that were held out for validation
Repeat = tuple[int, Fold]  # seed and fold


class Run:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._stored, self.results = folder, folder.settings(), folder.results()
        self.settings = self._stored.values()
        self.fingerprint = folder.fingerprint()
        self.target = self.settings["target"] or ""
        self.repeat: Repeat = self.settings["seed"], (self.settings["fold"], *self.settings["val_domains"])
        try:
            self.dataset, self.metric = self.results["dataset"], self.results["metric"]
            self.sees_test_batch, self.history = self.results["sees_test_batch"], self.results["history"]
            details = self.results["details"].items()
            self.scores = {
                split: _defined(self.results[split] | each["comparisons"]) for split, each in details
            }
            self.by_domain = {split: each["by_domain"] for split, each in details}
            self.streams = {split: each.get("streams", {}) for split, each in details}
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"The results.json in {folder.path} is damaged ({error!r}).") from error
        try:
            costs = folder.costs()
            self.training_seconds = float(sum(costs.get("training", {}).values()))
            self.costs = {
                (split, row, name): float(value)
                for split, rows in costs.get("scoring", {}).items()
                for row, own in rows.items()
                for name, value in own.items()
            }
        except (TypeError, AttributeError) as error:
            raise UserError(f"The costs.json in {folder.path} is damaged ({error!r}).") from error

    @cached_property
    def choices(self) -> dict[str, Any]:
        """The settings that tell one experiment from another."""
        free = affecting("process", "rows") | _REPEAT_AND_PLACES | switched_off(self._stored).keys()
        choices = {name: value for name, value in self.settings.items() if name not in free}
        choices["val_domains"] = "held-out" if choices["val_domains"] else None
        choices["corruptions"] = choices["corruptions"] or None
        # Each target and fold leaves another number of images, so equal epochs are unequal steps.
        if images := self.results.get("train_images"):
            implied = self._stored.steps_from_epochs(images)
            choices |= {name: None for name, steps in implied.items() if choices[name] == steps}
        methods = [self.settings[name] for name in ("method", "joint_method") if self.settings[name]]
        if set(methods) <= METHODS.keys():  # other methods' options say nothing of this run
            unused = set.intersection(*({*ignored(self._stored.changed(method=m), choices)} for m in methods))
            return {name: value for name, value in choices.items() if name not in unused}
        return choices


@dataclass(frozen=True)
class Group:
    """One experiment, over seeds, folds and targets."""

    choices: list[str]  # NAME=VALUE, for the settings that vary in its study
    runs: list[Run]

    @property
    def label(self) -> str:
        return ", ".join([self.settings["method"], *self.choices])

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings


@dataclass(frozen=True)
class Study:
    """All the experiments on one dataset."""

    title: str
    groups: list[Group]

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @property
    def metric(self) -> str:
        return str(self.runs[0].metric)

    @cached_property
    def targets(self) -> list[str]:
        return sorted({run.target for run in self.runs}, key=lambda name: (name.casefold(), name))

    @property
    def overall(self) -> tuple[str, str]:
        """The target and metric of the one figure that sums a line up."""
        return MEAN if len(self.targets) > 1 else self.targets[0], self.metric

    @cached_property
    def classifies(self) -> bool:
        splits = self.runs[0].scores.values()
        return any("accuracy" in scores for rows in splits for scores in rows.values())


def find_runs(paths: list[str], notes: list[str]) -> list[Run]:
    """Each path is a run, or a folder with runs at any depth. Those that it leaves out go into `notes`."""
    found: dict[Path, Run] = {}
    for path in map(RunFolder, paths):
        folders = list(_runs_under(path.path))
        if not folders:
            raise UserError(f"{path.path} is not a run folder, and holds none.")
        for folder in folders:
            if folder.finished or path.started:  # for one that was named outright, this is an error
                found.setdefault(folder.path.resolve(), Run(folder))
            else:
                notes.append(f"{folder.path} has not finished, and is left out.")
    if not found:
        raise UserError("None of these runs has finished." if paths else "Name at least one run.")
    return list(found.values())


def studies(runs: list[Run], notes: list[str]) -> list[Study]:
    by_data: dict[tuple[str, str | None], list[Run]] = defaultdict(list)
    moved_from: dict[str | None, str | None] = {}
    first_with: dict[str, Run] = {}
    for run in runs:  # the same images at two paths are one dataset
        twin = first_with.setdefault(run.fingerprint, run).settings["data"]
        moved_from.setdefault(run.settings["data"], moved_from.get(twin, twin))
        by_data[run.dataset, moved_from[run.settings["data"]]].append(run)
    names = [name for name, _ in by_data]
    return [
        Study(name if names.count(name) == 1 else f"{name} ({data})", _groups(own, notes))
        for (name, data), own in by_data.items()
    ]


def _defined(rows: dict[str, dict[str, float | None]]) -> dict[str, dict[str, float]]:
    return {row: {m: math.nan if v is None else v for m, v in scores.items()} for row, scores in rows.items()}


def _runs_under(root: Path) -> Iterator[RunFolder]:
    for parent, children, files in os.walk(root):
        children.sort()
        if "settings.json" in files:
            yield RunFolder(parent)
        children[:] = [name for name in children if not name.startswith(".")]
        # os.walk enters no links, which could loop. A link to a run is still a run.
        linked = (RunFolder(Path(parent, name)) for name in children if Path(parent, name).is_symlink())
        yield from (folder for folder in linked if folder.started)


def _groups(runs: list[Run], notes: list[str]) -> list[Group]:
    alike: dict[tuple[Any, ...], list[Run]] = defaultdict(list)
    place = {name: index for index, name in enumerate(METHODS)}  # a user's own methods come last
    for run in sorted(runs, key=lambda run: place.get(run.settings["method"], len(place))):
        alike[tuple(run.choices.items())].append(run)
    names = dict.fromkeys(name for run in runs for name in run.choices)
    varying = [name for name in names if len({run.choices[name] for run in runs if name in run.choices}) > 1]
    for own in alike.values():
        notes += _doubts(own)
    return [Group(_shown(own[0], varying), own) for own in alike.values()]


def _shown(run: Run, varying: list[str]) -> list[str]:
    method = run.settings["method"]
    usual = with_defaults(Settings.from_values({"method": method}).values())
    implied = {
        "method",
        *(n for n, about in abouts().items() if about.per_method and run.choices.get(n) == usual[n]),
    }
    shown = [name for name in varying if name not in implied and run.choices.get(name) is not None]
    return [f"{name.replace('_', '-')}={_text(run.choices[name])}" for name in shown]


def _text(value: object) -> str:
    return " ".join(map(str, value)) or "none" if isinstance(value, tuple) else str(value)


def _doubts(runs: list[Run]) -> Iterator[str]:
    same_repeat: dict[tuple[str, Repeat], Run] = {}
    same_split: dict[tuple[str, Fold], Run] = {}
    for run in runs:
        path = run.folder.path
        if (first := same_repeat.setdefault((run.target, run.repeat), run)) is not run:
            yield f"{path} has the settings and seed of {first.folder.path}, so only its extra rows count."
        if (first := same_split.setdefault((run.target, run.repeat[1]), run)).fingerprint != run.fingerprint:
            yield f"{path} is averaged with {first.folder.path}, but its images or splits differ."
