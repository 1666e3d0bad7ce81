"""From what a user calls a model to its adapter."""

import os
import re
from pathlib import Path

from mabn_fast.deploy.adapter import Adapter
from mabn_fast.deploy.modes import own_modes
from mabn_fast.deploy.pretrained import open_pretrained
from mabn_fast.deploy.trained import TrainedRun
from mabn_fast.engine.world import choose_device
from mabn_fast.errors import UserError


def load(name: str | os.PathLike[str], device: str) -> Adapter:
    if not isinstance(name, str | os.PathLike):
        raise UserError(
            f"load takes a folder or a hub id, not a {type(name).__name__}. mabn_fast.Adapter takes a model."
        )
    path, place = Path(name).expanduser(), choose_device(str(device))
    if path.is_file():
        raise UserError(f"{path} is a file. Name the model's folder.")
    with own_modes():
        if (path / "config.json").is_file() and not (path / "settings.json").exists():
            return Adapter.serving(open_pretrained(str(path), place))
        if isinstance(name, str) and _is_hub_id(name):
            return Adapter.serving(open_pretrained(name, place))
        return Adapter.serving(TrainedRun(path, place))


def _is_hub_id(name: str) -> bool:
    """OWNER/MODEL. A mistyped run, under the folder that train makes, isn't sent to the hub."""
    return bool(re.fullmatch(r"(?!runs/)\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not os.path.exists(name)
