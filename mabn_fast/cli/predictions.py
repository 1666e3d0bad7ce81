"""Streaming image files through a model, a batch at a time: into a site, or into a CSV file."""

import csv
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mabn_fast.adaptation.site import Site
from mabn_fast.cli.journal import Journal
from mabn_fast.data.stream import Skip, batched, one_ahead, readable
from mabn_fast.engine import replacing
from mabn_fast.errors import NoData, UnreadableImage, UserError
from mabn_fast.serve import answers
from mabn_fast.serve.adapter import Adapter, check_count
from mabn_fast.serve.sharing import read_together
from mabn_fast.text import as_text, legible

SUPPORT = 128  # for a model that brings no number of its own. More images take time, and add little
SEPARATORS = {".csv": ",", ".tsv": "\t"}
SITE_COLUMNS = "site", "advice", "verdict", "reason"
COLUMNS = (
    "path",
    "prediction",
    "confidence",
    *SITE_COLUMNS[:2],
    "runner_up",
    "runner_up_confidence",
    *SITE_COLUMNS[2:],
)
_KEPT_BYTES = 2**27  # of decoded images: 222 photos of 224 px
_NO_SITE = "unusable", "It has no image to adapt to."

Advance = Callable[[int], None]


class SiteFiles(NamedTuple):
    """Files that are predicted with one site, or with none."""

    files: list[str]
    site: Site | None
    name: str = ""
    lacking: tuple[str, str] = "", ""  # the advice and its reason, where adapting gave no site
    decoded: Mapping[str, Tensor] = {}  # those that adapting has read already

    @property
    def record(self) -> dict[str, str]:
        site = self.site
        advice, reason = (site.advice, site.reason) if site else self.lacking
        verdict = site.verdict if site and site.verdict else ""
        return dict(zip(SITE_COLUMNS, (legible(self.name), advice, verdict, reason), strict=True))

    @property
    def cells(self) -> list[str]:
        return [*map(as_text, self.record.values())]


def name_skipped(fault: object) -> None:
    if not isinstance(fault, NoData):  # no fault of the file's
        print(f"skipped: {legible(str(fault))}", file=sys.stderr)


def adapt_to_files(
    adapter: Adapter,
    files: list[str],
    support: int | None,
    method: str | None,
    skip: Skip = name_skipped,
    on_trial: bool = False,
) -> Site | None:
    """None if no file is readable."""
    return adapter.adapt_to(files, _count(adapter, support), method, skip, threaded=True, on_trial=on_trial)


def _count(adapter: Adapter, support: int | None) -> int:
    return adapter.served.support or SUPPORT if support is None else check_count("--support", support)


def each_site(
    adapter: Adapter,
    sites: Iterable[tuple[str, list[str]]],
    support: int | None,
    method: str | None,
    journal: Journal | None = None,
    checked: Mapping[str, Callable[[], Site]] = {},
) -> Iterator[SiteFiles]:
    """Adapts to sites only when their turn comes, so that memory holds one, or a few small ones.

    A site that was `checked` is not adapted again, and nor are those whose rows are all in `journal`.
    """
    advised, finished = Counter[str](), dict[str, Any]() if journal is None else journal
    steps = ((f"site {number}", *site) for number, site in enumerate(sites))
    count = _count(adapter, support)
    for some in read_together(steps, lambda site: min(len(site[2]), count), adapter.batch_size):
        decoded, is_done = dict[str, Tensor](), all(step in finished for step, *_ in some)
        new = {step: files for step, name, files in some if not (is_done or name in checked)}
        adapted = adapter.adapt_to_each(  # quietly, as predicting names the unreadable
            new.values(), count, method, lambda _: None, threaded=True, keep=partial(_keep, decoded)
        )
        by_step = dict(zip(new, adapted, strict=True))
        for step, name, files in some:
            site = checked[name]() if name in checked and step not in finished else by_step.get(step)
            record = finished[step] if step in finished else SiteFiles(files, site, name, _NO_SITE).record
            word = record["verdict"] if record["verdict"] in ("helps", "harms") else record["advice"]
            advised[word] += 1
            if word == "unusable":
                print(f"warning: {legible(name)}: {record['reason']}", file=sys.stderr)
            yield SiteFiles(files, site, name, _NO_SITE, decoded)
            finished[step] = record
    print("Advice on the sites:", ", ".join(f"{n:,} {word}" for word, n in advised.items()), file=sys.stderr)


def _keep(decoded: dict[str, Tensor], file: str, image: Tensor) -> None:
    if (len(decoded) + 1) * image.nbytes <= _KEPT_BYTES:
        decoded[file] = image


def write_predictions(
    adapter: Adapter,
    groups: Iterable[SiteFiles],
    out: Path,
    journal: Journal,
    advance: Advance = lambda _: None,
) -> int:
    """Returns the number of rows."""

    def rows_of(group: SiteFiles, files: list[str], images: list[Tensor]) -> Iterator[list[str]]:
        cells, about = answers.cells(adapter.served, adapter.scores_of(images, group.site)), group.cells
        for name, (best, second) in zip(files, cells, strict=True):
            yield [as_text(name, prefix="./"), *best, *about[:2], *second, *about[2:]]  # still the path

    written = 0
    with replacing(out, text=True) as file:
        writer = csv.writer(file, delimiter=SEPARATORS.get(out.suffix.lower(), ","))
        writer.writerow(COLUMNS)
        for row in each_row(adapter, groups, rows_of, out, journal, advance):
            writer.writerow(row)
            written += 1
    return written


def each_row(
    adapter: Adapter,
    groups: Iterable[SiteFiles],
    rows_of: Callable[[SiteFiles, list[str], list[Tensor]], Iterable[Any]],
    out: Path,
    journal: Journal,
    advance: Advance,
) -> Iterator[Any]:
    """Batch by batch, from the journal where it has them. An unreadable file has none, and is named."""
    # Where the model keeps every core busy, decoding beside it only stalls its threads.
    has_idle_cores = adapter.served.device.type != "cpu" or (os.cpu_count() or 0) > torch.get_num_threads()
    has_any, reading = False, one_ahead if has_idle_cores else map
    for number, group in enumerate(groups):
        steps = {f"batch {number}.{n}": own for n, own in enumerate(batched(group.files, adapter.batch_size))}
        read = reading(
            partial(read_batch, adapter, decoded=group.decoded),
            [own for step, own in steps.items() if step not in journal],
        )
        for step, batch in steps.items():
            if step not in journal:
                files, images, skipped = next(read)
                journal[step] = [*rows_of(group, files, images)] if files else [], skipped
            rows, faults = journal[step]
            for fault in faults:
                name_skipped(fault)
            yield from rows
            has_any |= bool(rows)
            advance(len(batch))
    if not has_any:
        journal.holds_work = False
        raise UserError(f"No image could be read, so {out} was not written.")


def read_batch(
    adapter: Adapter, files: list[str], decoded: Mapping[str, Tensor] = {}
) -> tuple[list[str], list[Tensor], list[str]]:
    """The readable files, their images, and what is wrong with the others."""
    faults = list[UnreadableImage]()

    def image_of(file: str) -> Tensor:
        return decoded[file] if file in decoded else adapter.served.reader(file)

    read = list(readable(files, image_of, faults.append, threaded=not all(map(decoded.__contains__, files))))
    return [file for file, _ in read], [image for _, image in read], [*map(str, faults)]
