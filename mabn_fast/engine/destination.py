"""Where a file may be written without destroying an input or a run."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mabn_fast.errors import UserError

_MARKS_A_RUN = ("settings.json", "all-targets.json", "grid.json")
_OF_A_RUN = (
    *(*_MARKS_A_RUN, "results.json", "costs.json", "blueprint.json", ".lock", "*_pred.csv", "checkpoint-*"),
    *("model.safetensors", "joint.safetensors", "features.safetensors"),
)
_OF_A_REVIEW = "review.json", "labels.csv", "labels-*.csv", "reference.safetensors"


def check_destination(out: str | Path, inputs: Iterable[str | Path | None] = ()) -> Path:
    """Refuse a folder, one of `inputs`, and the files that any run or review keeps."""
    path = Path(out).expanduser()
    real = Path(os.path.realpath(path))
    try:
        with suppress(FileNotFoundError):
            real.stat()
    except OSError as error:  # such as a name that is too long. Better now than after the work
        raise UserError(f"Can't write {path}: {error.strerror}.") from None
    if os.path.isdir(real):
        raise UserError(f"{path} is a folder. Name a file to write.")
    in_a_run = any(os.path.exists(real.with_name(name)) for name in _MARKS_A_RUN)
    if in_a_run and any(map(real.match, _OF_A_RUN)):
        raise UserError(f"{path} is one of a run's own files. Choose another name.")
    if real.with_name("review.json").exists() and any(map(real.match, _OF_A_REVIEW)):
        raise UserError(f"{path} is one of a review's own files. Choose another name.")
    if os.path.exists(real):
        for name in map(os.path.expanduser, filter(None, inputs)):
            if os.path.exists(name) and real.samefile(name):
                raise UserError(f"{path} is one of the inputs, and would be lost. Choose another name.")
    return path
