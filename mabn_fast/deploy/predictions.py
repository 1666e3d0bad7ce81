"""Streaming image files through a model, a batch at a time: into a site, or into a CSV file."""

import csv
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mabn_fast.deploy.adapter import Adapter, check_count
from mabn_fast.deploy.destination import as_text, legible
from mabn_fast.deploy.inputs import draw
from mabn_fast.deploy.site import Site
from mabn_fast.engine import replacing
from mabn_fast.errors import UserError

SUPPORT = 128  # for a model that brings no number of its own. More images take time, and add little
SEPARATORS = {".csv": ",", ".tsv": "\t"}
COLUMNS = "path", "prediction", "confidence"  # programs unpack exactly these, so the others come on request
DETAILS = "site", "advice", "runner_up", "runner_up_confidence"
_MOST_DECODERS = 8  # each may hold a full-size photo


class SiteFiles(NamedTuple):
    """Files that are predicted with one site, or with none."""

    files: list[str]
    site: Site | None
    name: str = ""

    @property
    def advice(self) -> str:
        return self.site.advice if self.site else ""


def adapt_to_files(
    adapter: Adapter, files: list[str], support: int | None, method: str | None, quiet: bool = False
) -> Site | None:
    """None if no file is readable."""
    served = adapter.served
    count = served.support or SUPPORT if support is None else check_count("--support", support)
    return adapter.adapt_to(_drawn(adapter, files, count, quiet), method)


def _drawn(adapter: Adapter, files: list[str], count: int, quiet: bool) -> Iterator[Tensor]:
    """Others are drawn in place of any that are unreadable."""
    while files and count:
        drawn = list(draw(files, count, adapter.served.seed))
        for _, images in readable_batches(adapter, drawn, quiet):
            count -= len(images)
            yield from images
        tried = set(drawn)
        files = [name for name in files if name not in tried]


def each_site(
    adapter: Adapter, sites: Iterable[tuple[str, list[str]]], support: int | None, method: str | None
) -> Iterator[SiteFiles]:
    """Adapts to a site only when its turn comes, so that memory holds one."""
    advised = Counter[str]()
    for name, files in sites:
        site = adapt_to_files(adapter, files, support, method, quiet=True)  # predicting names the unreadable
        advice = site.advice if site else "unusable"
        advised[advice] += 1
        if advice == "unusable":
            reason = site.reason if site else "Its images are unreadable."
            print(f"warning: {legible(name)}: {reason}", file=sys.stderr)
        yield SiteFiles(files, site, name)
    print("Advice on the sites:", ", ".join(f"{n:,} {word}" for word, n in advised.items()), file=sys.stderr)


def write_predictions(
    adapter: Adapter,
    groups: Iterable[SiteFiles],
    out: Path,
    advance: Callable[[int], None] = lambda _: None,
    details: bool = False,
) -> int:
    """Returns the number of rows. An unreadable file has none, and is named on stderr."""
    written = 0
    with replacing(out, text=True) as file:
        writer = csv.writer(file, delimiter=SEPARATORS.get(out.suffix.lower(), ","))
        writer.writerow(COLUMNS + DETAILS * details)
        for group in groups:
            for names, images in readable_batches(adapter, group.files):
                for name, (best, second) in zip(names, _best_two(adapter, images, group.site), strict=True):
                    path = as_text(name, prefix="./")  # still the path
                    writer.writerow([path, *best, *[as_text(group.name), group.advice, *second] * details])
                written += len(names)
                advance(len(names))
        if not written:
            raise UserError(f"No image could be read, so {out} was not written.")
    return written


def readable_batches(
    adapter: Adapter, files: list[str], quiet: bool = False
) -> Iterator[tuple[list[str], list[Tensor]]]:
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_DECODERS)) as pool:
        for start in range(0, len(files), adapter.batch_size):
            batch = files[start : start + adapter.batch_size]
            reads = [pool.submit(adapter.served.reader, name) for name in batch]
            names, images = [], []
            for name, read in zip(batch, reads, strict=True):
                try:
                    images.append(read.result())
                    names.append(name)
                except UserError as error:
                    if not quiet:
                        print(f"skipped: {legible(str(error))}", file=sys.stderr)
            yield names, images


def _best_two(adapter: Adapter, images: list[Tensor], site: Site | None) -> list[list[tuple[str, str]]]:
    """Each as its cells: the class and its confidence."""
    scores = adapter.scores_of(images, site)
    if scores.shape[1] == 1:
        return [[(f"{value:.9g}", ""), ("", "")] for value in scores[:, 0].tolist()]  # a float32's digits
    # By score, as a sure prediction leaves the other probabilities 0. Of a tie the first wins, as in argmax.
    indices = scores.argsort(dim=1, descending=True, stable=True)[:, :2]
    rows = zip(indices.tolist(), scores.softmax(1).gather(1, indices).tolist(), strict=True)
    return [[(as_text(adapter.classes[i]), f"{p:.6f}") for i, p in zip(*row, strict=True)] for row in rows]
