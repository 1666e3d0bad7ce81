"""From what one command asks for to its runs, each with its settings and its folder."""

from dataclasses import dataclass, field
from pathlib import Path

from mabn_fast.errors import UserError
from mabn_fast.runs.config.grid import grid_points
from mabn_fast.runs.config.merging import merged, resolve
from mabn_fast.runs.config.presets import preset
from mabn_fast.runs.config.settings import Settings, Values, affecting, catalog
from mabn_fast.runs.datasets import as_folder
from mabn_fast.runs.folder import Request, RunFolder
from mabn_fast.text import flag


@dataclass(frozen=True)
class Study:
    runs: dict[Path, Settings]  # by their folders under --out, with the targets not yet written out
    out: str | None
    grid: list[Request] = field(default_factory=list)  # if it has --seeds or --grid


def plan(config: Values, flags: Values) -> Study:
    asked = merged([config, flags])
    if asked.get("resume") and asked.get("out") and (requests := RunFolder(asked["out"]).grid()):
        return _carried_on(requests, config, flags)
    if asked.get("seeds") or asked.get("grid"):
        return _grid(asked, flags)
    return Study({Path(): resolve(asked, stored=_resumed(asked) or _reused(asked))}, asked.get("out"))


def _carried_on(requests: list[Request], config: Values, flags: Values) -> Study:
    """The command's settings over each earlier request's. A run stays with the request that planned it."""
    studies = [_grid(merged([request.settings, config, flags]), flags) for request in requests]
    owners = {folder: study for study in studies for folder in study.runs}
    for request, study in zip(requests, studies, strict=True):
        owners |= dict.fromkeys(study.runs.keys() & map(Path, request.runs), study)
    grid = [
        Request(study.grid[0].settings, [str(folder) for folder in study.runs if owners[folder] is study])
        for study in studies
    ]
    runs = {folder: study.runs[folder] for folder, study in owners.items()}
    return Study(runs, studies[0].out, [request for request in grid if request.runs])


def _grid(asked: Values, flags: Values) -> Study:
    """A run is given only the options that it uses, so that one which lacks an axis isn't repeated."""
    if not (asked.get("seeds") or asked.get("grid")):
        raise UserError(f"{asked['out']} holds a grid, so --seeds and --grid can't both be empty.")
    points, runs = grid_points(tuple(asked.get("grid", ())), tuple(asked.get("seeds", ()))), {}
    common = [name for name in points[0] if all(name in point for point in points)]
    if twice := [name for name in common if name in flags]:
        raise UserError(f"{flag(twice[0])} is given on its own, and in --grid or --seeds too.")
    shared = {name: value for name, value in asked.items() if name not in ("grid", "seeds")}
    used: set[str] = set()
    switches: dict[str, str] = {}
    for point in points:
        own = merged([shared, point])
        settings = resolve(own, stored=_reused(own))
        switches |= (off := settings.switched_off())
        unused = [name for name in own if not settings.uses(name) or (name in point and name in off)]
        point = {name: value for name, value in point.items() if name not in unused}
        folder = Path(*(f"{flag(name)[2:]}={as_folder(value, '.')}" for name, value in point.items()))
        own = {name: value for name, value in own.items() if name not in unused}
        placed = own | {"out": str(Path(asked["out"], folder)) if asked.get("out") else None}
        runs[folder], used = resolve(placed, stored=_resumed(placed) or _reused(own)), used | point.keys()
    if idle := [name for point in points for name in point if name not in used]:
        users = flag(switches[idle[0]]) if idle[0] in switches else ", ".join(catalog()[idle[0]].methods)
        raise UserError(f"--grid: {flag(idle[0])} is only for {users}.")
    # With its paths made absolute, so that it resumes from any folder.
    first = next(iter(runs.values())).values()
    kept = {name: first[name] if catalog()[name].about.is_path else value for name, value in asked.items()}
    kept = {name: value for name, value in kept.items() if name not in ("out", "config", "resume")}
    return Study(runs, asked.get("out"), [Request(kept, [*map(str, runs)])])


def _resumed(asked: Values) -> Values:
    if not asked.get("resume"):
        return {}
    if not asked.get("out"):
        raise UserError("--resume needs --out, the run to carry on.")
    run = RunFolder(asked["out"])
    if run.started:
        return _without(run.settings(), {"config", "all_targets"})
    return _without(run.shared_settings(), {"config"}) if run.holds_targets else {}


def _reused(asked: Values) -> Values:
    if not (path := asked.get("reuse") or asked.get("reuse_joint")):
        return {}
    earlier = _source_of(path, asked).settings()
    own = {"tent", "adabn", "reuse", "reuse_joint"}  # the new run's method decides the first two
    own |= (
        set()
        if asked.get("reuse")
        else {"meta_steps", "meta_epochs", "light_form", "reframe", "gradient_steps"}
    )
    values = _without(earlier, own | affecting("process"))
    values["joint_method"] = values["joint_method"] or values["method"]
    method = asked.get("method", values["method"])
    values["light_form"] = values.get("light_form", False) and method == values["method"]
    return preset(values["dataset"], values["data"] is not None, method) | values


def _source_of(path: str, asked: Values) -> RunFolder:
    """If it has gone, a run of the grid that took its settings stands in for it."""
    source = RunFolder(path)
    if source.started or not (asked.get("resume") and asked.get("out")):
        return source
    top = RunFolder(asked["out"])
    for run in (RunFolder(file.parent) for file in sorted(top.path.rglob("settings.json"))):
        training = run.settings().training
        if str(source.path.resolve()) in (training.reuse, training.reuse_joint):
            return run
    return source


def _without(settings: Settings, names: set[str]) -> Values:
    return {name: value for name, value in settings.values().items() if name not in names}
