"""Predict any number of images."""

import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path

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
    sites: str | None = None,
    support: int | None = None,
    method: NamedMethod = None,
    min_score: float = 0.5,
    device: str = "auto",
    reading: tyro.conf.OmitArgPrefixes[Reading] = PLAINLY,
) -> int:
    """Predict any number of images. Exits with status 1 if some were unreadable.

    If it is stopped or killed, the same command goes on from where it was.

    Args:
        model: The folder that train wrote, or a timm or transformers model's hub id or folder.
        images: Folders, image files, manifests, or .txt files with one path a line.
        out: The .csv or .tsv file to write, whose columns start with path,prediction,confidence.
            For a detector, a .json file of COCO boxes. For a segmenter, a new folder for its masks.
        site: A file that adapt wrote. With none of this, --each-site and --sites, the model is unadapted.
        each_site: Adapt each subfolder, or domain of a manifest, to itself.
        sites: A folder that check wrote. As --each-site, but with its sites, and by their verdicts.
        support: With --each-site, the most images to adapt to. Default: a run's own --support, or 128.
        min_score: The lowest score of a detector's boxes to keep.
        device: auto, cpu, cuda or cuda:N.
    """
    if not images:
        raise UserError("Name the images to predict, after the model.")
    if sites is not None and site is not None:
        raise UserError("Give --site or --sites, not both.")
    if not 0 <= min_score <= 1:
        raise UserError(f"--min-score is from 0 to 1, but is {min_score}.")
    check_site_flags(site, each_site or sites is not None, support, method, reading.reference)
    review = None
    if sites is None:
        adapter, model_files = reading.load(model, device)
    else:
        from mabn_fast.cli import reviews  # its statistics are slow to import

        review, model_files = reviews.open_review(sites, model, device, reading)
        adapter = review.adapter
    served = adapter.served
    if not (served.classes or served.finder or served.task == "regression"):
        raise UserError(
            f"{model} is not a classifier, a segmenter or a detector. "
            "In Python, adapter.outputs() gives what it returns."
        )
    kind = served.finder.kind if served.finder else None
    if not (kind == "masks" and out.endswith("/")):
        check_suffix(out, *{"masks": ["/"], "boxes": [".json"], None: predictions.SEPARATORS}[kind])

    by_site, checked = reviews.checked_sites(review, images, reading) if review else ([], {})
    for given in images if each_site and not review else ():
        check_sites(own := list_sites(given, served.reader, reading), adapter.classes)
        by_site += own.items()
    files = [name for _, names in by_site for name in names]
    files = files or [name for given in images for name in list_files(given, served.reader, reading)]
    adapted = None if site is None else adapter.load_site(site)
    inputs = [*model_files, *filter(None, [site]), *files]
    path = Path(out).expanduser() if kind == "masks" else check_destination(out, [*inputs, *images])
    # With the inputs, all that the rows depend on.
    model_in_use = served.identity, adapter.classes, choose_device(device)
    settings = model_in_use, [(name, len(own)) for name, own in by_site], support, method, min_score, reading
    with (
        journal_beside(path, settings, inputs) as journal,
        Progress(console=Console(stderr=True)) as progress,
    ):
        groups: Iterable[predictions.SiteFiles] = [predictions.SiteFiles(files, adapted, site or "")]
        if by_site:
            groups = predictions.each_site(adapter, by_site, support, method, journal, checked)
        advance = partial(progress.advance, progress.add_task("Predicting", total=len(files)))
        if kind:
            from mabn_fast.cli.found_files import write_found

            rows = write_found(adapter, groups, files, inputs, path, journal, advance, min_score)
        else:
            rows = predictions.write_predictions(adapter, groups, path, journal, advance)
    print(f"Predicted {rows:,} of {counted(len(files), 'image')}. Wrote {out}", file=sys.stderr)
    return int(rows < len(files))


def main(argv: list[str] | None = None) -> int:
    reuse_freed_memory()
    return exit_status(lambda: tyro.cli(_predict, args=unrepeated(argv), prog="python -m mabn_fast.predict"))
