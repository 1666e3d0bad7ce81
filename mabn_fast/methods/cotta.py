"""CoTTA (Wang et al., 2022). See adaptation/cotta.py."""

from dataclasses import dataclass

from mabn_fast.adaptation.cotta import CottaStream
from mabn_fast.methods.online import Online, OnlineOptions
from mabn_fast.methods.options import between, option
from mabn_fast.nn.norms import Norms


@dataclass(frozen=True, kw_only=True)
class CottaOptions(OnlineOptions):
    augment_below: float | None = option(
        None,
        "The source model's confidence under which the teacher averages over augmentations. "
        "Default: from 0.92 for 10 classes to 0.1 for 1,000.",
        "test",
        between(0, 1),
    )


class Cotta(Online):
    options: CottaOptions

    def stream(self, norms: Norms) -> CottaStream:
        return CottaStream(norms, self.options.online_lr, self.options.augment_below)
