"""All the runs of one command: one, or one for each seed, point of a grid and target."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mabn_fast.config.settings import Settings, Values
from mabn_fast.data.dataset import counted, some
from mabn_fast.engine import World
from mabn_fast.engine.precision import arithmetic
from mabn_fast.errors import UserError
from mabn_fast.runs.folder import RunFolder, unused_folder
from mabn_fast.runs.sharing import joint_recipe
from mabn_fast.training.datasets import OpenData, one_for_each_target
from mabn_fast.training.display import Display
from mabn_fast.training.trainer import Trainer


@dataclass(frozen=True)
class Study:
    runs: dict[Path, Settings]  # by their folders under --out, with the targets not yet written out
    out: str | None
    grid: Values | None = None  # what was asked for, if that has --seeds or --grid


def run(settings: Settings) -> None:
    run_study(Study({Path(): settings}, settings.process.out))


def run_study(study: Study) -> None:
    first = next(iter(study.runs.values()))
    with World.start(first.process.device) as world:
        name = first.source.dataset or (Path(first.source.data).stem if first.source.data else "demo")
        top = RunFolder(study.out or world.on_main(lambda: unused_folder(name)))
        runs = _each_run(study, top)
        world.on_main(lambda: _check_folders(study, top, runs))
        display, data = Display(quiet=not world.is_main), OpenData()
        trained: dict[object, RunFolder] = {}
        failures: dict[str, list[str]] = {}

        def execute(settings: Settings, parent: Path) -> None:
            recipe = joint_recipe(settings)
            with arithmetic(settings.training.precision):
                trainer = Trainer(settings, world, display, data, trained.get(recipe))
                world.on_main(partial(_record, study, top, parent))
                trainer.execute()
            trained.setdefault(recipe, trainer.folder)

        for settings, parent in runs:
            try:
                execute(settings, parent)
            except UserError as error:
                if not study.grid or world.size > 1:  # another process may not have met the error
                    raise
                display.say(f"{settings.process.out} failed: {error}")
                failures.setdefault(str(error), []).append(str(settings.process.out))
        finished = len(runs) - sum(map(len, failures.values()))
        if study.grid and finished:
            display.say(
                f"Report on the {counted(finished, 'run')} with: mabn-fast report {top.path} --out REPORT"
            )
        if failures:
            causes = (f"{some(folders)}: {cause}" for cause, folders in failures.items())
            raise UserError("\n".join([f"{len(runs) - finished} of {len(runs)} runs failed.", *causes]))


def _each_run(study: Study, top: RunFolder) -> list[tuple[Settings, Path]]:
    """Each with its key in `study.runs`. Those on the same images are together, to read them once."""
    by_data: dict[object, dict[object, list[tuple[Settings, Path]]]] = {}
    for folder, settings in study.runs.items():
        out = top.path / folder
        settings = settings.changed(out=str(out))
        for each in one_for_each_target(settings, out) if settings.source.all_targets else [settings]:
            scoring = each.scoring
            how = scoring.splits, scoring.corruptions, scoring.severity, scoring.corrupted_images
            by_data.setdefault(each.source, {}).setdefault(how, []).append((each, folder))
    return [each for scored in by_data.values() for own in scored.values() for each in own]


def _check_folders(study: Study, top: RunFolder, runs: list[tuple[Settings, Path]]) -> None:
    if study.grid and not top.holds_grid:
        if top.started or top.holds_targets:
            raise UserError(f"{top.path} is already in use by other runs. Choose another --out.")
        top.check_free(resume=False)
    for settings, key in runs:
        folder, parent = RunFolder(settings.process.out or ""), RunFolder(top.path / key)
        if settings.source.all_targets and parent.started:
            raise UserError(f"{parent.path} is already in use by a single run. Choose another --out.")
        folder.check_free(settings.process.resume)
        if parent.holds_targets:
            parent.check_settings(study.runs[key], parent.shared_settings())
        if folder.started:  # steps that follow from epochs are known only once the data is open
            stored = folder.settings()
            steps = {
                n: stored.all_options[n]
                for n in ("joint_steps", "meta_steps")
                if settings.all_options[n] is None
            }
            folder.check_settings(settings.changed(**steps), stored)


def _record(study: Study, top: RunFolder, folder: Path) -> None:
    """So that --resume needs no flags."""
    if study.grid:
        top.write_grid(study.grid)
    if study.runs[folder].source.all_targets:
        RunFolder(top.path / folder).write_shared_settings(study.runs[folder])
