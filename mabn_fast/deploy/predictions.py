"""Streaming image files through a model into a CSV file, a batch at a time."""

import csv
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from mabn_fast.deploy.adapter import Adapter
from mabn_fast.deploy.destination import as_text
from mabn_fast.deploy.inputs import read_pixels
from mabn_fast.deploy.site import Site
from mabn_fast.engine import replacing
from mabn_fast.errors import UserError

_MOST_DECODERS = 8  # each may hold a full-size photo


def write_predictions(adapter: Adapter, files: list[str], site: Site | None, out: Path) -> int:
    """Returns the number of rows. An unreadable file has none, and is named on stderr."""
    written = 0
    with replacing(out, text=True) as file:
        writer = csv.writer(file)
        writer.writerow(["path", "prediction", "confidence"])
        for names, images in _readable_batches(adapter, files):
            for name, cells in zip(names, _cells(adapter, images, site), strict=True):
                writer.writerow([as_text(name, prefix="./"), *cells])  # so that it is still the path
            written += len(names)
        if not written:
            raise UserError(f"No image could be read, so {out} was not written.")
    return written


def _readable_batches(adapter: Adapter, files: list[str]) -> Iterator[tuple[list[str], list[Tensor]]]:
    starts = range(0, len(files), adapter.batch_size)
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_DECODERS)) as pool:
        for start in track(starts, "Predicting", console=Console(stderr=True)):
            batch = files[start : start + adapter.batch_size]
            reads = [pool.submit(read_pixels, name, adapter.preprocessing) for name in batch]
            names, images = [], []
            for name, read in zip(batch, reads, strict=True):
                try:
                    images.append(read.result())
                    names.append(name)
                except UserError as error:
                    print(f"skipped: {error}", file=sys.stderr)
            yield names, images


def _cells(adapter: Adapter, images: list[Tensor], site: Site | None) -> list[tuple[str, str]]:
    if not adapter.classes:
        return [(f"{value:.9g}", "") for value in adapter.predict(images, site)]  # every digit of a float32
    confidences, indices = adapter.probabilities(images, site).max(1)
    pairs = zip(indices.tolist(), confidences.tolist(), strict=True)
    return [(as_text(adapter.classes[index]), f"{confidence:.6f}") for index, confidence in pairs]
