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
from mabn_fast.deploy.destination import as_text
from mabn_fast.deploy.inputs import draw
from mabn_fast.deploy.site import Site
from mabn_fast.engine import replacing
from mabn_fast.errors import UserError

SUPPORT = 128  # for a model that brings no number of its own. More images take time, and add little
_MOST_DECODERS = 8  # each may hold a full-size photo


class SiteFiles(NamedTuple):
    """Files that are predicted with one site, or with none."""

    files: list[str]
    site: Site | None
    cells: tuple[str, ...] = ()  # the same in each of their rows


def adapt_to_files(
    adapter: Adapter, files: list[str], support: int | None, method: str | None, quiet: bool = False
) -> Site | None:
    """None if none of the drawn files is readable."""
    served = adapter.served
    count = served.support or SUPPORT if support is None else check_count("--support", support)
    batches = _readable_batches(adapter, list(draw(files, count, served.seed)), quiet)
    return adapter.adapt_to((image for _, images in batches for image in images), method)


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
            print(
                f"warning: {name}: {site.reason if site else 'Its images are unreadable.'}", file=sys.stderr
            )
        yield SiteFiles(files, site, (as_text(name), advice))
    print("Advice on the sites:", ", ".join(f"{n:,} {word}" for word, n in advised.items()), file=sys.stderr)


def write_predictions(
    adapter: Adapter,
    groups: Iterable[SiteFiles],
    out: Path,
    more_columns: tuple[str, ...] = (),
    advance: Callable[[int], None] = lambda _: None,
) -> int:
    """Returns the number of rows. An unreadable file has none, and is named on stderr."""
    written = 0
    with replacing(out, text=True) as file:
        writer = csv.writer(file)
        writer.writerow(["path", "prediction", "confidence", *more_columns])
        for group in groups:
            for names, images in _readable_batches(adapter, group.files):
                for name, cells in zip(names, _cells(adapter, images, group.site), strict=True):
                    writer.writerow([as_text(name, prefix="./"), *cells, *group.cells])  # still the path
                written += len(names)
                advance(len(names))
        if not written:
            raise UserError(f"No image could be read, so {out} was not written.")
    return written


def _readable_batches(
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
                        print(f"skipped: {error}", file=sys.stderr)
            yield names, images


def _cells(adapter: Adapter, images: list[Tensor], site: Site | None) -> list[tuple[str, str]]:
    scores = adapter.scores_of(images, site)
    if scores.shape[1] == 1:
        return [(f"{value:.9g}", "") for value in scores[:, 0].tolist()]  # every digit of a float32
    confidences, indices = scores.softmax(1).max(1)
    pairs = zip(indices.tolist(), confidences.tolist(), strict=True)
    return [(as_text(adapter.classes[index]), f"{confidence:.6f}") for index, confidence in pairs]
