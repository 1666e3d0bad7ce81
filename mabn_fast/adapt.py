"""Adapt a trained model to one site, from a few of its unlabeled images."""

import sys
import warnings

import tyro

from mabn_fast.command import exit_status
from mabn_fast.data.dataset import counted
from mabn_fast.deploy.adapter import Adapter, model_file
from mabn_fast.deploy.destination import check_destination
from mabn_fast.deploy.inputs import list_files


def _adapt(
    run: str, images: list[str], /, out: str, support: int | None = None, device: str = "auto"
) -> None:
    """Adapt a trained model to one site, from a few of its unlabeled images.

    Args:
        run: The folder that train wrote.
        images: Folders, image files, or .txt files with one path a line.
        out: The site file to write, such as site.safetensors.
        support: The most images to draw. Default: the run's own --support.
        device: auto, cpu, cuda or cuda:N.
    """
    adapter = Adapter(run, device)
    files = [name for given in images for name in list_files(given, adapter.preprocessing)]
    check_destination(out, [model_file(run), *images, *files])
    with warnings.catch_warnings(record=True) as cautions:
        warnings.simplefilter("always", UserWarning)
        site = adapter.adapt(files, support)
    for caution in cautions:
        print(f"warning: {caution.message}", file=sys.stderr)
    site.save(out)
    print(f"Adapted to {site.support} of {counted(len(files), 'image')}. Wrote {out}", file=sys.stderr)


def main(argv: list[str] | None = None) -> int:
    return exit_status(lambda: tyro.cli(_adapt, args=argv, prog="python -m mabn_fast.adapt"))


if __name__ == "__main__":
    sys.exit(main())
