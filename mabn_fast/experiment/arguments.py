"""From a command line to settings. Flags override the config file, then a stored run, then a preset."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tyro

from mabn_fast.errors import UserError
from mabn_fast.experiment.config_file import read_config
from mabn_fast.experiment.presets import PRESETS, preset
from mabn_fast.experiment.run_folder import RunFolder
from mabn_fast.experiment.settings import OPERATIONAL, Settings, checked

Values = dict[str, Any]

# A run that reuses another works these out again, as they depend on its own method.
_NOT_INHERITED = {"adabn", "tent", "reuse", "reuse_joint"}
_META_BUDGET = {"meta_steps", "meta_epochs"}


def parse_settings(argv: list[str] | None) -> Settings:
    def with_flags(defaults: Values) -> Settings:
        default = replace(Settings(), **defaults)
        return tyro.cli(Settings, args=argv, default=default, prog="python -m mabn_fast.train")

    flags = with_flags({})
    config = read_config(Path(flags.config).expanduser()) if flags.config else {}
    asked = with_flags(config) if config else flags
    if asked.resume and not asked.out:
        raise UserError("--resume needs --out, the run to carry on.")
    if asked.dataset is not None and asked.dataset not in PRESETS:
        raise UserError(f"Unknown dataset '{asked.dataset}'. Choose from {', '.join(PRESETS)}.")

    base = _resumed(asked) or _reused(asked) or preset(asked.dataset, asked.data is not None, asked.method)
    if asked.backbone == "small" and base.get("backbone") != "small":  # a preset's weights can't fit it
        base = base | {"weights": "none"}
    settings = with_flags(base | _steps_outranked_by(config) | config | _steps_outranked_by(asdict(flags)))
    if settings.joint_method == settings.method:
        settings = replace(settings, joint_method=None)
    return checked(settings)


def _steps_outranked_by(layer: Values) -> Values:
    """Steps beat epochs only where both are given in the same place."""
    return {f"{stage}_steps": None for stage in ("joint", "meta") if layer.get(f"{stage}_epochs") is not None}


def _resumed(asked: Settings) -> Values:
    run = RunFolder(asked.out or "")
    if asked.resume and run.started:
        return _without(run.settings(), {"config", "all_targets"})
    return _without(run.shared_settings(), {"config"}) if asked.resume and run.holds_targets else {}


def _reused(asked: Settings) -> Values:
    if not (path := asked.reuse or asked.reuse_joint):
        return {}
    source = RunFolder(path).settings()
    values = _without(source, OPERATIONAL | _NOT_INHERITED | (set() if asked.reuse else _META_BUDGET))
    values["joint_method"] = source.joint_method or source.method
    return preset(source.dataset, source.data is not None, source.method) | values


def _without(settings: Settings, names: set[str]) -> Values:
    return {name: value for name, value in asdict(settings).items() if name not in names}
