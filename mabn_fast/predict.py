"""Predict any number of images, into a CSV file."""

import sys

import tyro

from mabn_fast.command import exit_status
from mabn_fast.data.dataset import counted
from mabn_fast.deploy.adapter import Adapter, model_file
from mabn_fast.deploy.destination import check_destination
from mabn_fast.deploy.inputs import list_files
from mabn_fast.deploy.predictions import write_predictions
from mabn_fast.engine.allocator import reuse_freed_memory
from mabn_fast.errors import UserError


def _predict(run: str, images: list[str], /, out: str, site: str | None = None, device: str = "auto") -> int:
    """Predict any number of images, into a CSV file. Exits with status 1 if some were unreadable.

    Args:
        run: The folder that train wrote.
        images: Folders, image files, or .txt files with one path a line.
        out: The file to write, with the columns path,prediction,confidence.
        site: A file that adapt wrote. Without it, the model is unadapted.
        device: auto, cpu, cuda or cuda:N.
    """
    if not images:
        raise UserError("Name the images to predict, after the run.")
    adapter = Adapter(run, device)
    files = [name for given in images for name in list_files(given, adapter.preprocessing)]
    path = check_destination(out, [model_file(run), site, *images, *files])
    rows = write_predictions(adapter, files, None if site is None else adapter.load_site(site), path)
    print(f"Predicted {rows:,} of {counted(len(files), 'image')}. Wrote {out}", file=sys.stderr)
    return int(rows < len(files))


def main(argv: list[str] | None = None) -> int:
    reuse_freed_memory()
    return exit_status(lambda: tyro.cli(_predict, args=argv, prog="python -m mabn_fast.predict"))


if __name__ == "__main__":
    sys.exit(main())
