"""Where a command's output may go, and writing it a row at a time without risk to an older file."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from mabn_fast.errors import UserError

_OF_A_RUN = (
    *("settings.json", "results.json", ".lock", "*_pred.csv", "checkpoint-*"),
    *("model.safetensors", "joint.safetensors", "features.safetensors"),
)


def check_destination(out: str | Path, inputs: Iterable[str | Path | None] = ()) -> Path:
    """Refuse a folder, one of `inputs`, and the files that any run keeps."""
    path = Path(out).expanduser()
    real = Path(os.path.realpath(path))
    if os.path.isdir(real):
        raise UserError(f"{path} is a folder. Name a file to write.")
    if any(map(real.match, _OF_A_RUN)) and os.path.exists(real.with_name("settings.json")):
        raise UserError(f"{path} is one of a run's own files. Choose another name.")
    if os.path.exists(real):
        for name in map(os.path.expanduser, filter(None, inputs)):
            if os.path.exists(name) and real.samefile(name):
                raise UserError(f"{path} is one of the inputs, and would be lost. Choose another name.")
    return path


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A text file that takes `path`'s place once it is complete. A pipe is written to directly."""
    real = Path(os.path.realpath(path))
    partial = real.with_name(f".{real.name}.{os.getpid()}.partial")
    try:
        if direct := path.exists() and not path.is_file():
            target = path
        else:
            real.parent.mkdir(parents=True, exist_ok=True)
            target = partial
        # surrogateescape gives back the very bytes of a file name that isn't UTF-8.
        with target.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            yield file
        if not direct:
            partial.replace(real)
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def as_text(cell: str, prefix: str = "'") -> str:
    """Keep a spreadsheet from reading a CSV cell as a formula."""
    return prefix + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
