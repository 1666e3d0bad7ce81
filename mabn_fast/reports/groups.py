"""Finding runs, and grouping those that repeat one experiment."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mabn_fast.errors import UserError
from mabn_fast.methods import METHODS
from mabn_fast.reports.papers import MEAN
from mabn_fast.runs.config.settings import Settings, affecting
from mabn_fast.runs.folder import RunFolder
from mabn_fast.text import some

# Runs of one group may differ in which repeat they are, in where things lay, and in what else was scored.
_REPEAT_AND_PLACES = {"seed", "fold", "target", "data", "image_root", "reuse", "reuse_joint"}
_META_LENGTH = {"meta_steps", "meta_epochs"}
# Runs that agree on these have the same fingerprint, unless the data itself has changed.
_SPLITTING = "target", "val_fraction", "all_domains", "path_column", "label_column", "domain_column"
_NO_CHOICE = "legacy_decoding", "reduced_jpeg"  # they follow from the release that began a run
_DECODING = "image_size", "keep_shape", "channels", "value_range", "stack", *_NO_CHOICE  # and pixels

Fold = tuple[str, ...]  # PovertyMap's, and the domains that were held out for validation
Repeat = tuple[int, Fold]  # seed and fold


class Run:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._stored, self.results = folder, folder.settings(), folder.results()
        self.settings = self._stored.values()
        self.maybe_idle = self._stored.others.keys() if folder.settings_format() < 2 else None
        self.fingerprint, self.pixels = folder.fingerprint()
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
        stored = self._stored
        free = stored.affecting("process", "rows") | _REPEAT_AND_PLACES | stored.switched_off().keys()
        free |= {*_NO_CHOICE}
        if stored.training.method in METHODS:  # so the others are of a method whose joint stage it took
            is_ours = stored.training.joint_method in METHODS
            free |= stored.others.keys() & (affecting("meta", "test") if is_ours else _META_LENGTH)
        choices = {name: value for name, value in self.settings.items() if name not in free}
        choices["val_domains"] = "held-out" if choices["val_domains"] else None
        choices["corruptions"] = choices["corruptions"] or None
        choices["light_form"] = choices["light_form"] or None
        # Each target and fold leaves another number of images, so equal epochs are unequal steps.
        if images := self.results.get("train_images"):
            implied = stored.steps_from_epochs(images)
            choices |= {name: None for name, steps in implied.items() if choices[name] == steps}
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
class Comparison:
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


def find_runs(paths: list[str]) -> tuple[list[Run], list[Path]]:
    """Each path is a run, or a folder with runs at any depth. Gives the finished and the unfinished."""
    found: dict[Path, Run] = {}
    unfinished: dict[Path, Path] = {}
    for path in map(RunFolder, paths):
        folders, real = list(_folders_under(path.path, set())), path.path.resolve()
        if not any(folder.started for folder in folders):
            raise UserError(f"{path.path} is not a run folder, and holds none.")
        # A study that was killed has runs that never started. It may lie above the folder that was named.
        missing = [run for folder in folders for run in folder.unfinished()]
        missing += [
            run for above in real.parents for run in RunFolder(above).unfinished() if real in run.parents
        ]
        for folder in folders:
            if folder.finished or (
                folder.started and folder.path == path.path
            ):  # named outright, it has to be
                found.setdefault(folder.path.resolve(), Run(folder))
            elif folder.started or not os.path.exists(folder.path):
                missing.append(folder.path)
        unfinished = {Path(os.path.realpath(run)): run for run in missing} | unfinished
    if not found:
        raise UserError("None of these runs has finished." if paths else "Name at least one run.")
    return list(found.values()), sorted(unfinished.values())


def studies(runs: list[Run], notes: list[str]) -> list[Comparison]:
    by_data: dict[tuple[str, str | None], list[Run]] = defaultdict(list)
    moved_from: dict[str | None, str | None] = {}
    first_with: dict[str, Run] = {}
    for run in runs:  # the same images at two paths are one dataset
        twin = first_with.setdefault(run.fingerprint, run).settings["data"]
        moved_from.setdefault(run.settings["data"], moved_from.get(twin, twin))
        by_data[run.dataset, moved_from[run.settings["data"]]].append(run)
    names = [name for name, _ in by_data]
    found = []
    for (name, data), own in by_data.items():
        title, versions = name if names.count(name) == 1 else f"{name} ({data})", _versions(own)
        if len(versions) > 1:
            firsts = some([str(version[0].folder.path) for version in versions])
            notes.append(
                f"The images, labels or splits of {title} differ in {firsts}, so each version is apart."
            )
        for number, version in enumerate(versions, start=1):
            found.append(
                Comparison(title + f", version {number}" * (len(versions) > 1), _groups(version, notes))
            )
    return found


def _versions(runs: list[Run]) -> list[list[Run]]:
    """Runs on data that changed between them are never averaged or compared."""
    known: dict[object, dict[object, int]] = defaultdict(dict)
    versions: dict[int, list[Run]] = defaultdict(list)

    def number(value: object, *among: object) -> int:
        return known[among].setdefault(value, len(known[among]))

    for run in runs:
        splitting, decoding = ([run.settings[name] for name in own] for own in (_SPLITTING, _DECODING))
        edit = number(run.pixels, run.fingerprint, *splitting, *decoding) if run.pixels else 0
        versions[number((run.fingerprint, edit), run.repeat[1], *splitting)].append(run)
    return list(versions.values())


def _defined(rows: dict[str, dict[str, float | None]]) -> dict[str, dict[str, float]]:
    return {row: {m: math.nan if v is None else v for m, v in scores.items()} for row, scores in rows.items()}


def _folders_under(path: Path, visited: set[Path]) -> Iterator[RunFolder]:
    """Through links too, which may loop, or lead to a run that has gone."""
    if (real := Path(os.path.realpath(path))) not in visited:
        visited.add(real)
        yield RunFolder(path)
        for child in sorted(path.iterdir()) if path.is_dir() else ():
            if not child.name.startswith(".") and not child.is_file():
                yield from _folders_under(child, visited)


def _forget_idle_options(runs: list[Run]) -> None:
    """An older run of a user's method holds every method's options. A newer one shows which are its own."""
    own: dict[tuple[str, str | None], set[str]] = {}
    for run in sorted(runs, key=lambda run: run.maybe_idle is not None):
        methods = run.settings["method"], run.settings["joint_method"]
        if run.maybe_idle is None:
            own.setdefault(methods, set()).update(run.settings)
        elif methods in own:
            idle = run.maybe_idle - own[methods]
            run.choices = {name: value for name, value in run.choices.items() if name not in idle}


def _groups(runs: list[Run], notes: list[str]) -> list[Group]:
    _forget_idle_options(runs)
    alike: dict[object, list[Run]] = defaultdict(list)
    place = {name: index for index, name in enumerate(METHODS)}  # a user's own methods come last
    for run in sorted(runs, key=lambda run: place.get(run.settings["method"], len(place))):
        alike[frozenset(run.choices.items())].append(run)
    names = dict.fromkeys(name for run in runs for name in run.choices)
    varying = [name for name in names if len({run.choices[name] for run in runs if name in run.choices}) > 1]
    for own in alike.values():
        notes += _doubts(own)
    return [Group(_shown(own[0], varying), own) for own in alike.values()]


def _shown(run: Run, varying: list[str]) -> list[str]:
    usual = Settings.from_values({"method": run.settings["method"]}).values()
    implied = {"method", *(name for name in ("schedule", "tent") if run.choices.get(name) == usual[name])}
    shown = [name for name in varying if name not in implied and run.choices.get(name) is not None]
    return [f"{name.replace('_', '-')}={_text(run.choices[name])}" for name in shown]


def _text(value: object) -> str:
    return " ".join(map(str, value)) or "none" if isinstance(value, tuple) else str(value)


def _doubts(runs: list[Run]) -> Iterator[str]:
    same_repeat: dict[tuple[str, Repeat], Run] = {}
    for run in runs:
        path = run.folder.path
        if (first := same_repeat.setdefault((run.target, run.repeat), run)) is not run:
            yield f"{path} has the settings and seed of {first.folder.path}, so only its extra rows count."
