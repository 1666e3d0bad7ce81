"""Predict any number of images, into a CSV file."""

import sys
from collections.abc import Iterable
from functools import partial

import tyro
from rich.console import Console
from rich.progress import Progress

from mabn_fast.cli import predictions
from mabn_fast.cli.command import exit_status
from mabn_fast.cli.flags import (
    PLAINLY,
    NamedMethod,
    Reading,
    check_site_flags,
    check_suffix,
    unrepeated,
)
from mabn_fast.cli.journal import journal_beside
from mabn_fast.data.names import check_sites
from mabn_fast.engine.allocator import reuse_freed_memory
from mabn_fast.engine.destination import check_destination
from mabn_fast.engine.precision import arithmetic
from mabn_fast.engine.world import choose_device
from mabn_fast.errors import UserError
from mabn_fast.serve.listing import list_files, list_sites
from mabn_fast.text import counted


@arithmetic("fp32")
def _predict(
    model: str,
    images: list[str],
    /,
    out: str,
    site: str | None = None,
    each_site: bool = False,
    support: int | None = None,
    method: NamedMethod = None,
    device: str = "auto",
    reading: tyro.conf.OmitArgPrefixes[Reading] = PLAINLY,
) -> int:
    """Predict any number of images, into a CSV file. Exits with status 1 if some were unreadable.

    If it is stopped or killed, the same command goes on from where it was.

    Args:
        model: The folder that train wrote, or a timm or transformers classifier's hub id or folder.
        images: Folders, image files, manifests, or .txt files with one path a line.
        out: The .csv or .tsv file to write, whose columns start with path,prediction,confidence.
        site: A file that adapt wrote. Without it or --each-site, the model is unadapted.
        each_site: Adapt each subfolder, or domain of a manifest, to itself.
        support: With --each-site, the most images to adapt to. Default: a run's own --support, or 128.
        device: auto, cpu, cuda or cuda:N.
    """
    if not images:
        raise UserError("Name the images to predict, after the model.")
    check_site_flags(site, each_site, support, method, reading.reference)
    check_suffix(out, *predictions.SEPARATORS)
    adapter, model_files = reading.load(model, device)
    served = adapter.served
    if not served.classes and served.task != "regression":
        raise UserError(f"{model} is not a classifier. In Python, adapter.outputs() gives what it returns.")

    sites: list[tuple[str, list[str]]] = []
    if each_site:
        for given in images:
            check_sites(own := list_sites(given, served.reader, reading), adapter.classes)
            sites += own.items()
        files = [name for _, names in sites for name in names]
    else:
        files = [name for given in images for name in list_files(given, served.reader, reading)]
    adapted = None if site is None else adapter.load_site(site)
    inputs = [*model_files, *filter(None, [site]), *files]
    path = check_destination(out, [*inputs, *images])
    # With the inputs, all that the rows depend on.
    model_in_use = served.identity, adapter.classes, choose_device(device)
    settings = model_in_use, [(name, len(own)) for name, own in sites], support, method, reading
    with (
        journal_beside(path, settings, inputs) as journal,
        Progress(console=Console(stderr=True)) as progress,
    ):
        groups: Iterable[predictions.SiteFiles] = [predictions.SiteFiles(files, adapted, site or "")]
        if each_site:
            groups = predictions.each_site(adapter, sites, support, method, journal)
        advance = partial(progress.advance, progress.add_task("Predicting", total=len(files)))
        rows = predictions.write_predictions(adapter, groups, path, journal, advance)
    print(f"Predicted {rows:,} of {counted(len(files), 'image')}. Wrote {out}", file=sys.stderr)
    return int(rows < len(files))


def main(argv: list[str] | None = None) -> int:
    reuse_freed_memory()
    return exit_status(lambda: tyro.cli(_predict, args=unrepeated(argv), prog="python -m mabn_fast.predict"))
