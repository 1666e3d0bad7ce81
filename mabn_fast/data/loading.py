"""Streams of batches. Rows and noise are chosen in the calling process; workers only decode."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mabn_fast.data.batch import draw_noise
from mabn_fast.data.dataset import Dataset
from mabn_fast.data.readers import InMemory
from mabn_fast.data.sampling import Draw, Sampler
from mabn_fast.data.workers import decode_in_workers


def training_batches(
    dataset: Dataset,
    draws: Sequence[Draw],
    *,
    seed: int,
    stage: str,
    start: int,
    stop: int,
    workers: int,
    pin: bool,
    share: Callable[[int, Tensor], Tensor] | None = None,
) -> Iterator[list[dict[str, Tensor]]]:
    """For each step, one dict a draw: "images", "labels", "domains" and "noise", each [groups, size, ...].

    A step's batch depends on `seed`, `stage` and the step alone, so resuming needs no other state.
    "domains" are positions among the train split's domains.
    `share(draw index, tensor)` picks this process's slice, before anything is decoded.
    """
    domains = dataset.by_domain("train").values()
    samplers = [Sampler(domains, dataset.labels, draw, dataset.name) for draw in draws]
    sources = dataset.domain_of[dataset.splits["train"]].unique()

    def plan(step: int, index: int) -> tuple[Tensor, Tensor]:
        rng = _generator(seed, zlib.crc32(stage.encode()), step, index)
        rows = samplers[index].rows(rng)
        noise = draw_noise(rng, *rows.shape)
        return (share(index, rows), share(index, noise).contiguous()) if share else (rows, noise)

    def assemble(rows: Tensor, noise: Tensor, images: Tensor) -> dict[str, Tensor]:
        tensors = {
            "images": images.unflatten(0, rows.shape),
            "labels": dataset.labels[rows],
            "domains": torch.searchsorted(sources, dataset.domain_of[rows]),
            "noise": noise,
        }
        return {name: tensor.pin_memory() for name, tensor in tensors.items()} if pin else tensors

    def batches() -> Iterator[list[dict[str, Tensor]]]:
        plans, ahead = itertools.tee(plan(step, i) for step in range(start, stop) for i in range(len(draws)))
        images = row_batches(dataset, (rows.flatten() for rows, _ in ahead), workers=workers, pin=pin)
        for _ in range(start, stop):
            yield [assemble(*next(plans), next(images)) for _ in draws]

    return batches()


def row_batches(dataset: Dataset, chunks: Iterable[Tensor], *, workers: int, pin: bool) -> Iterator[Tensor]:
    """The images [n, C, size, size] of each chunk of rows, in order."""
    if not isinstance(dataset.read, InMemory):
        return decode_in_workers(dataset.read, dataset.preprocessing, chunks, workers=workers, pin=pin)
    batches = map(dataset.read.take, chunks)  # a gather is cheaper than a trip through a worker
    return (images.pin_memory() if pin else images for images in batches)


def unlabeled(images: Tensor, seed: int) -> dict[str, Tensor]:
    """A draw's dict for support images [groups, size, C, H, W], on their device.

    Every group gets the same noise, so a domain's adaptation doesn't depend on those beside it.
    """
    groups, size = images.shape[:2]
    noise = draw_noise(_generator(seed), 1, size).to(images.device).repeat(groups, 1, 1)
    zeros = torch.zeros(groups, size, dtype=torch.int64, device=images.device)
    return {"images": images, "labels": zeros, "domains": zeros.clone(), "noise": noise}


def _generator(seed: int, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=key))
