"""Score a classifier on labelled images, site by site, before and after adapting."""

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
from mabn_fast.cli.labelled import list_labelled
from mabn_fast.cli.score_tables import tables
from mabn_fast.engine import write_atomically
from mabn_fast.engine.allocator import reuse_freed_memory
from mabn_fast.engine.destination import check_destination
from mabn_fast.engine.precision import arithmetic
from mabn_fast.errors import UserError
from mabn_fast.runs.seen_images import uses_of_images
from mabn_fast.scoring.sites import Scored, predicted, seen_count, summary
from mabn_fast.serve.answers import task_of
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
    """Score a classifier on labelled images, site by site. Exits with status 1 if some couldn't be scored.

    Images that a run trained or validated on are marked, and kept out of the total.

    Args:
        model: The folder that train wrote, or a timm or transformers classifier's hub id or folder.
        labelled: A manifest, or a folder of site/class/image or of class/image.
        out: Such as scores.json. Pictures of the confusions go beside it, as scores.confusions.png and .pdf.
        site: A file that adapt wrote. Without it or --each-site, the model is unadapted.
        each_site: Adapt each site to itself, without its labels, as predict does.
        support: With --each-site, the most images to adapt to. Default: a run's own --support, or 128.
        device: auto, cpu, cuda or cuda:N.
    """
    check_site_flags(site, each_site, support, method, reading.reference)
    outputs = [] if out is None else _outputs(out)
    adapter, model_files = reading.load(model, device)
    if not adapter.classes:
        raise UserError(f"{model} is not a classifier, and score counts classes.")
    if (task := task_of(adapter.served, len(adapter.classes))) != "classification":
        raise UserError(f"The task of {model} is {task}, and score counts one class an image. Use predict.")
    data = list_labelled(labelled, adapter.served, reading, needs_sites=each_site)
    paths = [check_destination(name, [*model_files, site, labelled, *data.labels]) for name in outputs]

    use_of = uses_of_images(adapter.served, labelled, reading)

    groups: Iterable[predictions.SiteFiles]
    if each_site:
        groups = predictions.each_site(adapter, data.sites.items(), support, method)
    else:
        given = None if site is None else adapter.load_site(site)
        groups = [predictions.SiteFiles(files, given, name) for name, files in data.sites.items()]
    total, adapted = sum(map(len, data.sites.values())), each_site or site is not None
    sites = {}
    with Progress(console=Console(stderr=True)) as progress:
        advance = partial(progress.advance, progress.add_task("Scoring", total=total))
        for group in groups:
            scored = list[Scored]()
            for batch in predictions.batches_of(adapter, group.files):
                files, images = predictions.read_batch(adapter, batch, predictions.name_skipped)
                for file, image, classes in zip(
                    files, images, predicted(adapter, images, group.site), strict=True
                ):
                    scored.append(
                        Scored(data.labels[file], use_of(file, image) if use_of else None, *classes)
                    )
                advance(len(batch))
            sites[group.name] = (
                {"advice": group.advice or None, "reason": group.site and group.site.reason},
                scored,
            )
    scores = summary(sites, knows_uses=use_of is not None)
    # No markup or emoji codes: the names are the user's text.
    Console(markup=False, emoji=False, highlight=False).print(*tables(scores, adapted))
    _write(scores, adapted, paths)
    wrote = f" Wrote {', '.join(map(str, outputs))}" * bool(outputs)
    seen, total = seen_count(scores), total + data.skipped
    apart = (
        f" The run trained or validated on {seen:,}, which leaves {scores['images']:,} for the total."
        * bool(seen)
    )
    print(f"Scored {scores['images'] + seen:,} of {counted(total, 'image')}.{apart}{wrote}", file=sys.stderr)
    return int(scores["images"] + seen < total)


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
