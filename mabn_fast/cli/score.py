"""Score a model on labelled images, site by site, before and after adapting."""

import json
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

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
from mabn_fast.cli.score_tables import tables
from mabn_fast.engine import write_atomically
from mabn_fast.engine.allocator import reuse_freed_memory
from mabn_fast.engine.destination import check_destination
from mabn_fast.engine.precision import arithmetic
from mabn_fast.scoring.sites import seen_count
from mabn_fast.serve.scorer import Scorer
from mabn_fast.text import counted


@arithmetic("fp32")
def _score(
    model: str,
    labelled: str,
    /,
    out: str | None = None,
    site: str | None = None,
    each_site: bool = False,
    support: int | None = None,
    method: NamedMethod = None,
    device: str = "auto",
    reading: tyro.conf.OmitArgPrefixes[Reading] = PLAINLY,
) -> int:
    """Score a model on labelled images, site by site. Exits with status 1 if some couldn't be scored.

    Images that a run trained or validated on are marked, and kept out of the total.

    Args:
        model: The folder that train wrote, or a timm or transformers model's hub id or folder.
        labelled: A manifest, or a folder of site/class/image or of class/image. Some may lack a label.
            For a segmenter, a manifest whose labels are mask files. For a detector, COCO JSON.
        out: Such as scores.json. Pictures of the confusions go beside it, as scores.confusions.png and .pdf.
        site: A file that adapt wrote. Without it or --each-site, the model is unadapted.
        each_site: Adapt each site to itself, without its labels, as predict does.
        support: With --each-site, the most images to adapt to. Default: a run's own --support, or 128.
        device: auto, cpu, cuda or cuda:N.
    """
    check_site_flags(site, each_site, support, method, reading.reference)
    outputs = [] if out is None else _outputs(out)
    adapter, model_files = reading.load(model, device)
    faults = list[object]()

    def skip(fault: object) -> None:
        faults.append(fault)
        predictions.name_skipped(fault)

    scorer = Scorer(adapter, skip, labelled, reading)
    data = scorer.listed(needs_sites=each_site)
    outputs = outputs if data.task == "classification" else outputs[:1]
    files = [file for own in data.sites.values() for file in own]
    inputs = [
        *model_files,
        site,
        labelled,
        *files,
        *(data.targets.values() if data.task == "segmentation" else ()),
    ]
    paths = [check_destination(name, inputs) for name in outputs]

    groups: Iterable[predictions.SiteFiles]
    if each_site:
        groups = predictions.each_site(adapter, data.sites.items(), support, method)
    else:
        given = None if site is None else adapter.load_site(site)
        groups = [predictions.SiteFiles(own, given, name) for name, own in data.sites.items()]
    with Progress(console=Console(stderr=True)) as progress:
        advance = partial(progress.advance, progress.add_task("Scoring", total=len(files)))
        for group in groups:
            scorer.add(
                group.name, ((file, data.targets.get(file)) for file in group.files), group.site, advance
            )
    scores, adapted = scorer.summary(), each_site or site is not None
    # No markup or emoji codes: the names are the user's text.
    Console(markup=False, emoji=False, highlight=False).print(*tables(scores, adapted))
    _write(scores, adapted, paths)
    seen, unlabeled = seen_count(scores), scores["unlabeled"]
    remarks = (
        f"Scored {scores['images'] + seen:,} of {counted(len(files), 'image')}.",
        f"{unlabeled:,} had no label." * bool(unlabeled),
        f"The run trained or validated on {seen:,}, which leaves {scores['images']:,} for the total."
        * bool(seen),
        f"Wrote {', '.join(map(str, outputs))}" * bool(outputs),
    )
    print(*filter(None, remarks), file=sys.stderr)
    if adapted and unlabeled and data.task == "classification":
        print("To learn the most from a few labels, let mabn-fast check choose the images.", file=sys.stderr)
    return int(bool(faults))


def _outputs(out: str) -> list[Path]:
    """A name such as /dev/stdout has no place beside it."""
    if check_suffix(out, ".json") != ".json":
        return [Path(out)]
    return [Path(out), *(Path(out).with_suffix(f".confusions.{kind}") for kind in ("png", "pdf"))]


def _write(scores: dict[str, Any], adapted: bool, paths: list[Path]) -> None:
    contents: list[bytes] = []
    if len(paths) > 1:
        from mabn_fast.reports.confusions import pictures  # matplotlib is slow to import

        *contents, key = pictures(scores, adapted)
        scores = scores | {"picture_key": key}
    text = json.dumps(scores, indent=2, ensure_ascii=False) + "\n"
    for path, content in zip(paths, [text.encode(), *contents], strict=False):
        write_atomically(path, content)


def main(argv: list[str] | None = None) -> int:
    reuse_freed_memory()
    return exit_status(lambda: tyro.cli(_score, args=unrepeated(argv), prog="python -m mabn_fast.score"))
