"""What `predict` writes for a segmenter or a detector: masks as PNG, or boxes as COCO JSON."""

import base64
import csv
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from mabn_fast.cli.journal import Journal
from mabn_fast.cli.predictions import SITE_COLUMNS, Advance, SiteFiles, each_row, read_batch
from mabn_fast.data.layout import USUAL
from mabn_fast.engine import replacing, write_atomically
from mabn_fast.engine.destination import check_destination
from mabn_fast.engine.storage import is_stream, require_empty
from mabn_fast.errors import UserError
from mabn_fast.reports import before_after
from mabn_fast.scoring.detections import Box
from mabn_fast.scoring.measures import Masks
from mabn_fast.serve.adapter import Adapter
from mabn_fast.serve.comparing import Comparer
from mabn_fast.text import legible

SHOWN = 6  # images in the picture of before and after
TABLE, PICTURE = "masks.csv", "before-after.png"


def write_found(
    adapter: Adapter,
    groups: Iterable[SiteFiles],
    files: list[str],
    inputs: list[str],
    out: Path,
    journal: Journal,
    advance: Advance,
    least: float,
) -> int:
    """Of `files`, which are all those of the groups. Returns how many were readable."""
    comparer = Comparer.for_files(adapter, files[0], USUAL)
    if gives_masks := isinstance(comparer.measure, Masks):
        picture = out / PICTURE
        if not len(journal):
            require_empty(out)
    else:  # a name such as /dev/stdout has no place beside it
        picture = (
            Path(os.devnull) if is_stream(out) else check_destination(out.with_suffix(f".{PICTURE}"), inputs)
        )
    rows = partial(
        each_row,
        adapter,
        _showing(comparer, groups, len(files), journal, least),
        out=out,
        journal=journal,
        advance=advance,
    )
    count = (
        _write_masks(comparer, rows, files, out) if gives_masks else _write_boxes(comparer, rows, least, out)
    )
    write_atomically(picture, _picture(journal))
    return count


def _write_masks(comparer: Comparer, each: Callable[..., Iterator[Any]], files: list[str], out: Path) -> int:
    names, written = _mask_names(files), 0
    paths = {legible(os.path.abspath(file)): file for file in files}

    def rows_of(group: SiteFiles, batch: list[str], images: list[Tensor]) -> Iterator[list[str]]:
        for file, _, mask in _answers(comparer, group, batch, images):
            write_atomically(out / names[file], _png(mask, len(comparer.names)))
            yield [legible(os.path.abspath(file)), legible(names[file]), *group.cells]

    with replacing(out / TABLE, text=True) as table:
        (writer := csv.writer(table)).writerow(["path", "mask", *SITE_COLUMNS])
        for row in each(rows_of):
            if not (out / names[paths[row[0]]]).exists():
                raise UserError(f"The stopped job's masks are gone from {out}. Delete {out}.progress too.")
            writer.writerow(row)
            written += 1
    write_atomically(out / "classes.txt", "\n".join([*comparer.names, ""]).encode())
    return written


def _write_boxes(comparer: Comparer, each: Callable[..., Iterator[Any]], least: float, out: Path) -> int:
    def rows_of(group: SiteFiles, batch: list[str], images: list[Tensor]) -> Iterator[Any]:
        for file, (height, width), boxes in _answers(comparer, group, batch, images):
            about = {
                "file_name": legible(os.path.abspath(file)),
                "width": width,
                "height": height,
                **group.record,
            }
            yield about, [box for box in boxes if box.score >= least]

    images, annotations = list[Any](), list[Any]()
    for number, (about, boxes) in enumerate(each(rows_of), 1):
        images.append({"id": number, **about})
        annotations += [Box(*box).in_coco(n, number) for n, box in enumerate(boxes, len(annotations) + 1)]
    categories = [{"id": label, "name": name} for label, name in enumerate(comparer.names)]
    with replacing(out, text=True) as file:
        json.dump(
            {"images": images, "annotations": annotations, "categories": categories}, file, ensure_ascii=False
        )
    return len(images)


def _answers(
    comparer: Comparer, group: SiteFiles, files: list[str], images: list[Tensor]
) -> Iterator[tuple[str, Any, Any]]:
    """Each file, with its size and the model's answer."""
    sizes = comparer.sizes([*zip(files, images, strict=True)])
    return zip(files, sizes, comparer.answers(images, sizes, group.site), strict=True)


def _showing(
    comparer: Comparer, groups: Iterable[SiteFiles], total: int, journal: Journal, least: float
) -> Iterator[SiteFiles]:
    """Passes them on. While each one's site is at hand, it draws those of a few evenly spaced images that
    are its own. A job that goes on doesn't adapt its finished sites again, so the journal keeps those."""
    places, start = np.unique(np.linspace(0, total - 1, SHOWN).round().astype(int)).tolist(), 0
    for group in groups:
        for number, place in enumerate(places):
            if start <= place < start + len(group.files) and (step := f"picture {number}") not in journal:
                journal[step] = _strip(comparer, group, group.files[place - start], least)
        start += len(group.files)
        yield group


def _strip(comparer: Comparer, group: SiteFiles, file: str, least: float) -> str | None:
    files, images, _ = read_batch(comparer.adapter, [file])  # its row will name any fault
    if not files:
        return None
    ((before, after, _),) = comparer.compare([(file, images[0])], group.site)
    answers = [before] if group.site is None else [before, after]
    picture = comparer.adapter.served.reader.picture(file)
    return base64.b64encode(before_after.strip(picture, answers, comparer.names, least)).decode()


def _picture(journal: Journal) -> bytes:
    steps = (step for number in range(SHOWN) if (step := f"picture {number}") in journal)
    return before_after.stacked([base64.b64decode(strip) for step in steps if (strip := journal[step])])


def _mask_names(files: Sequence[str]) -> dict[str, str]:
    """As the images lie under their common folder. If any two share a stem, all keep their suffixes."""
    paths = {file: os.path.abspath(file) for file in files}
    root = os.path.commonpath([*map(os.path.dirname, paths.values())])
    stems = {file: os.path.splitext(path)[0] for file, path in paths.items()}
    are_distinct = len({*map(str.casefold, stems.values())}) == len({*paths.values()})
    return {
        file: f"masks/{os.path.relpath(name, root)}.png"
        for file, name in (stems if are_distinct else paths).items()
    }


def _png(mask: np.ndarray, classes: int) -> bytes:
    """Each pixel is its class's number. A palette shows them in colour, unless there are too many for one."""
    image = Image.fromarray(mask.astype(np.uint8 if classes <= 256 else np.uint16))
    if classes <= 256:
        image.putpalette(before_after.colours(256).tobytes())
    image.save(content := io.BytesIO(), "png")
    return content.getvalue()
