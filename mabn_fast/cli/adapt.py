"""Adapt a model to one site, from a few of its unlabeled images."""

import sys

import tyro

from mabn_fast.cli.command import exit_status
from mabn_fast.cli.flags import PLAINLY, NamedMethod, Reading, check_suffix, unrepeated
from mabn_fast.cli.predictions import adapt_to_files
from mabn_fast.engine.destination import check_destination
from mabn_fast.engine.precision import arithmetic
from mabn_fast.errors import UserError
from mabn_fast.serve.listing import list_files
from mabn_fast.text import counted


@arithmetic("fp32")
def _adapt(
    model: str,
    images: list[str],
    /,
    out: str,
    support: int | None = None,
    method: NamedMethod = None,
    device: str = "auto",
    reading: tyro.conf.OmitArgPrefixes[Reading] = PLAINLY,
) -> None:
    """Adapt a model to one site, from a few of its unlabeled images.

    Args:
        model: The folder that train wrote, or a timm or transformers model's hub id or folder.
        images: Folders, image files, manifests, or .txt files with one path a line.
        out: The site file to write, such as site.safetensors.
        support: The most images to draw. Default: a run's own --support, or 128.
        device: auto, cpu, cuda or cuda:N.
    """
    check_suffix(out, ".safetensors")
    adapter, model_files = reading.load(model, device)
    files = [name for given in images for name in list_files(given, adapter.served.reader, reading)]
    check_destination(out, [*model_files, *images, *files])
    site = adapt_to_files(adapter, files, support, method)
    if site is None:
        raise UserError("There are no readable images to adapt to.")
    site.save(out)
    label, effect = (
        "warning: " * (site.advice == "unusable"),
        " The model stays as it was." * (not site.applies),
    )
    print(f"{label}Advice: {site.advice}. {site.reason}{effect}", file=sys.stderr)
    print(f"Saw {site.support} of {counted(len(files), 'image')}. Wrote {out}", file=sys.stderr)


def main(argv: list[str] | None = None) -> int:
    return exit_status(lambda: tyro.cli(_adapt, args=unrepeated(argv), prog="python -m mabn_fast.adapt"))
