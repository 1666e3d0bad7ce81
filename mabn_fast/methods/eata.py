"""EATA (Niu et al., 2022), with its Fisher information from source images. See adaptation/eata.py."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from mabn_fast.adaptation.eata import FISHER_WEIGHT, RATE, EataStream
from mabn_fast.data import Batch
from mabn_fast.methods.online import Online, OnlineOptions
from mabn_fast.methods.options import option
from mabn_fast.nn.norms import Norms

FISHER_IMAGES = 2000


@dataclass(frozen=True, kw_only=True)
class EataOptions(OnlineOptions):
    fisher_weight: float = option(FISHER_WEIGHT, "Of the penalty on forgetting.", "test", risk="overflow")


class Eata(Online):
    options: EataOptions
    fisher: Tensor | None = None

    def calibrate(self, sources: Iterator[Batch]) -> None:
        batches = islice(sources, max(FISHER_IMAGES // self.options.batch_size, 1))
        self.fisher = EataStream(Norms.every(self.network)).measure_fisher(each.plain() for each in batches)

    def stream(self, norms: Norms) -> EataStream:
        return EataStream(norms, self.rate(RATE), self.options.fisher_weight, self.fisher)
