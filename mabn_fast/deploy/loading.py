"""From what a user calls a model to its adapter."""

import os
import re
from pathlib import Path

from mabn_fast.data.depth import ValueRange, checked_range
from mabn_fast.deploy import learning
from mabn_fast.deploy.adapter import Adapter
from mabn_fast.deploy.modes import own_modes
from mabn_fast.deploy.pretrained import Pretrained, open_pretrained
from mabn_fast.deploy.trained import TrainedRun
from mabn_fast.engine.world import choose_device
from mabn_fast.errors import UserError


def load(
    name: str | os.PathLike[str],
    device: str,
    learned: str | os.PathLike[str] | None = None,
    keep_shape: bool = False,
    value_range: ValueRange = None,
) -> Adapter:
    if not isinstance(name, str | os.PathLike):
        raise UserError(
            f"load takes a folder or a hub id, not a {type(name).__name__}. mabn_fast.Adapter takes a model."
        )
    path, place = Path(name).expanduser(), choose_device(str(device))
    if path.is_file():
        raise UserError(f"{path} is a file. Name the model's folder.")
    served: Pretrained | TrainedRun
    with own_modes():
        if (path / "config.json").is_file() and not (path / "settings.json").exists():
            served = open_pretrained(str(path), place)
        elif isinstance(name, str) and _is_hub_id(name):
            served = open_pretrained(name, place)
        else:
            served = TrainedRun(path, place)
        learning.restore(served, learned, None)
    served.reader.value_range = checked_range(value_range) or served.reader.value_range
    if keep_shape:
        served.keep_shape()
    return Adapter.serving(served)


def _is_hub_id(name: str) -> bool:
    """OWNER/MODEL. A mistyped run, under the folder that train makes, isn't sent to the hub."""
    return bool(re.fullmatch(r"(?!runs/)\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not os.path.exists(name)
