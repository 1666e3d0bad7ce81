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

# A run that reuses a joint stage works these out again, as they depend on its own method.
_NOT_INHERITED = {"meta_steps", "adabn", "tent", "reuse", "reuse_joint"}


def parse_settings(argv: list[str] | None) -> Settings:
    def with_flags(defaults: dict[str, Any]) -> Settings:
        default = replace(Settings(), **defaults)
        return tyro.cli(Settings, args=argv, default=default, prog="python -m mabn_fast.train")

    path = with_flags({}).config
    config = read_config(Path(path).expanduser()) if path else {}
    asked = with_flags(config)
    if asked.resume and not asked.out:
        raise UserError("--resume needs --out, the run to carry on.")
    if asked.dataset is not None and asked.dataset not in PRESETS:
        raise UserError(f"Unknown dataset '{asked.dataset}'. Choose from {', '.join(PRESETS)}.")

    base = _inherited(asked) or preset(asked.dataset, asked.data is not None, asked.method)
    settings = with_flags(base | config)
    if settings.backbone == "small" and base.get("backbone") != "small":  # a preset's weights can't fit it
        settings = with_flags(base | {"weights": "none"} | config)
    return checked(settings)


def _inherited(asked: Settings) -> dict[str, Any]:
    if asked.resume and asked.out and (run := RunFolder(asked.out)).started:
        source, left_out = run, OPERATIONAL
    elif asked.reuse:
        source, left_out = RunFolder(asked.reuse), OPERATIONAL | _NOT_INHERITED - {"meta_steps"}
    elif asked.reuse_joint:
        source, left_out = RunFolder(asked.reuse_joint), OPERATIONAL | _NOT_INHERITED
    else:
        return {}
    return {name: value for name, value in asdict(source.settings()).items() if name not in left_out}
