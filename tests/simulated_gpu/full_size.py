"""The train command at a preset's full size, with blank images, on a simulated GPU that follows shapes alone.

Run in tests/, `python -m simulated_gpu.full_size PRESET [FLAG ...]` prints its memory and launches.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import torch

from mabn_fast import train
from mabn_fast.data import DATASETS, Dataset, Preprocessing
from mabn_fast.engine.state import State
from mabn_fast.runs import results, trainer
from mabn_fast.runs.config import resolve
from simulated_gpu import simulated_gpu

CLASSES = 1139  # RxRx1's, the most of any


class Usage(NamedTuple):
    live: int  # bytes, at the peak
    reserved: int
    steps: list[Counter]  # each stage's launches, by operator


def trained(preset, *flags):
    """One step and one validation of each stage, then scoring, on a card with no limit."""
    usual = "--weights none --joint-steps 1 --meta-steps 1 --workers 0 --splits val --device cuda"
    with (
        TemporaryDirectory() as out,
        mock.patch.dict(DATASETS, {preset: _Blank(preset)}),
        # These only move or read values, which is slow and means nothing here.
        mock.patch.multiple(State, save=mock.DEFAULT, _settle=mock.DEFAULT),
        mock.patch.multiple(trainer, save_model=mock.DEFAULT, load_into=lambda *_: ({}, True)),
        mock.patch.object(trainer, "reference_of", lambda *_: None),
        mock.patch.object(results, "load_into", lambda *_: ({}, True)),
        simulated_gpu(values=False) as gpu,
    ):
        status = train.main(
            ["--dataset", preset, "--data", out, "--out", f"{out}/run", *usual.split(), *flags]
        )
    assert status == 0
    steps = [graph for graph in gpu.graphs if graph["_fused_adam_"] or graph["_fused_sgd_"]]
    return Usage(gpu.memory.peak_live, gpu.memory.peak_reserved, steps)


@dataclass
class _Blank:
    preset: str
    targets = ()

    def __post_init__(self):
        self.preprocessing = getattr(DATASETS[self.preset], "preprocessing", {})

    def open(self, root, *, size, flip, **_):
        """Four sources. To validate on, a domain that fills a batch, and one too small for a graph."""
        preprocessing = Preprocessing(size, **{"flip": flip} | self.preprocessing)
        options = resolve({"dataset": self.preset}).options
        sizes = torch.tensor([80] * 4 + [max(options.batch_size, options.support), options.support - 1])
        domain_of = torch.arange(len(sizes)).repeat_interleave(sizes)
        rows, has_bands = torch.arange(len(domain_of)), preprocessing.channels != 3
        image = torch.zeros(
            preprocessing.channels, size, size, dtype=torch.float32 if has_bands else torch.uint8
        )
        return Dataset(
            name="blank",
            classes=tuple(map(str, range(CLASSES))),
            domains=tuple(map(str, range(len(sizes)))),
            labels=rows,
            domain_of=domain_of,
            splits={"train": rows[domain_of < 4], "val": rows[domain_of >= 4]},
            preprocessing=preprocessing,
            read=lambda row: image,
        )


if __name__ == "__main__":
    live, reserved, steps = trained(*sys.argv[1:])
    print(f"Simulated peaks: {live / 2**30:.1f} GiB live, {reserved / 2**30:.1f} GiB reserved")
    print("Simulated launches in a step of each stage:", *(step.total() for step in steps))
