"""All the runs of one command: one, or one for each seed, point of a grid and target."""

from functools import partial
from pathlib import Path

from mabn_fast.engine import World
from mabn_fast.engine.precision import arithmetic
from mabn_fast.errors import UserError
from mabn_fast.runs.config.settings import Settings
from mabn_fast.runs.datasets import OpenData, one_for_each_target
from mabn_fast.runs.folder import ChangedData, RunFolder, unused_folder
from mabn_fast.runs.planning import Study
from mabn_fast.runs.sharing import joint_recipe
from mabn_fast.runs.trainer import Trainer
from mabn_fast.runs.watcher import Watcher
from mabn_fast.text import counted, some


def run(settings: Settings) -> None:
    run_study(Study({Path(): settings}, settings.process.out), Watcher())


def run_study(study: Study, watcher: Watcher) -> list[RunFolder]:
    """Returns the runs, on the first process alone."""
    first = next(iter(study.runs.values()))
    with World.start(first.process.device) as world:
        name = first.source.dataset or (Path(first.source.data).stem if first.source.data else "demo")
        top = RunFolder(study.out or world.on_main(lambda: unused_folder(name)))
        runs = world.on_main(lambda: _each_run(study, top))
        world.on_main(lambda: _check_folders(study, top, runs))
        display, data = watcher if world.is_main else Watcher(), OpenData()
        trained: dict[object, RunFolder] = {}
        failures: dict[str, list[str]] = {}

        def execute(settings: Settings, parent: Path) -> None:
            recipe = joint_recipe(settings)
            with arithmetic(settings.training.precision):
                trainer = Trainer(settings, world, display, data, trained.get(recipe))
                world.on_main(partial(_record, study, top, parent, runs))
                results = trainer.execute()
            trained.setdefault(recipe, trainer.folder)
            if fault := results.get("learned_nothing"):
                failures.setdefault(fault, []).append(str(settings.process.out))

        for settings, parent in runs:
            try:
                execute(settings, parent)
            except UserError as error:
                # Another process may not have met the error.
                if not study.grid or world.size > 1 or isinstance(error, ChangedData):
                    raise
                display.say(f"{settings.process.out} failed: {error}")
                failures.setdefault(str(error), []).append(str(settings.process.out))
        finished = len(runs) - sum(map(len, failures.values()))
        if study.grid and finished:
            display.say(
                f"Report on the {counted(finished, 'run')} with: mabn-fast report {top.path} --out REPORT"
            )
        own = {path for settings, key in runs for path in (_folder(settings).path, top.path / key)}
        if left := world.on_main(lambda: [path for path in top.unfinished() if path not in own]):
            display.say(
                f"{top.path} has {counted(len(left), 'other run')} to finish. "
                f"Carry on with --out {top.path} --resume."
            )
        if failures:
            causes = (f"{some(folders)}: {cause}" for cause, folders in failures.items())
            raise UserError("\n".join([f"{len(runs) - finished} of {len(runs)} runs failed.", *causes]))
        return [_folder(settings) for settings, _ in runs if world.is_main]


def _each_run(study: Study, top: RunFolder) -> list[tuple[Settings, Path]]:
    """Each with its key in `study.runs`. Those on the same images are together, to read them once.

    The started come first: they show whether the images have changed, and have stages to share.
    """
    by_data: dict[object, dict[object, list[tuple[Settings, Path]]]] = {}
    for folder, settings in study.runs.items():
        out = top.path / folder
        settings = settings.changed(out=str(out))
        for each in one_for_each_target(settings, out) if settings.source.all_targets else [settings]:
            scoring = each.scoring
            how = scoring.splits, scoring.corruptions, scoring.severity, scoring.corrupted_images
            by_data.setdefault(each.source, {}).setdefault(how, []).append((each, folder))
    alike = [sorted(own, key=_is_new) for scored in by_data.values() for own in scored.values()]
    return [each for own in sorted(alike, key=lambda own: _is_new(own[0])) for each in own]


def _is_new(run: tuple[Settings, Path]) -> bool:
    return not _folder(run[0]).started


def _folder(settings: Settings) -> RunFolder:
    return RunFolder(settings.process.out or "")


def _targets(key: Path, runs: list[tuple[Settings, Path]]) -> list[str]:
    return sorted(_folder(settings).path.name for settings, own in runs if own == key)


def _check_folders(study: Study, top: RunFolder, runs: list[tuple[Settings, Path]]) -> None:
    if study.grid and not top.holds_grid:
        if top.started or top.holds_targets:
            raise UserError(f"{top.path} is already in use by other runs. Choose another --out.")
        top.check_free(resume=False)
    planned = set(top.planned()) if study.grid else set()
    for settings, key in runs:
        folder, parent = _folder(settings), RunFolder(top.path / key)
        if settings.source.all_targets and (parent.started or parent.holds_grid):
            user = "a single run" if parent.started else "a grid"
            raise UserError(f"{parent.path} is already in use by {user}. Choose another --out.")
        folder.check_free(settings.process.resume)
        if str(key) in planned and not settings.process.resume:
            raise UserError(
                f"{parent.path} is already in use by an earlier grid. Add --resume, or choose another --out."
            )
        if parent.holds_targets:
            parent.check_settings(study.runs[key], parent.shared_settings())
            if (targets := parent.planned()) and targets != _targets(key, runs):
                raise UserError(
                    f"{parent.path} is already in use for other domains: {some(targets)}. "
                    "Choose another --out."
                )
        if folder.started:  # steps that follow from epochs are known only once the data is open
            stored = folder.settings()
            steps = {name: getattr(stored.options, name, None) for name in settings.open_steps}
            folder.check_settings(settings.changed(**steps), stored)


def _record(study: Study, top: RunFolder, key: Path, runs: list[tuple[Settings, Path]]) -> None:
    """So that --resume needs no flags."""
    if study.grid:
        top.add_to_grid(study.grid)
    if study.runs[key].source.all_targets:
        RunFolder(top.path / key).write_shared_settings(study.runs[key], _targets(key, runs))
