"""SAR (Niu et al., 2023). See adaptation/sar.py."""

from mabn_fast.adaptation.sar import RATE, SarStream
from mabn_fast.methods.online import Online
from mabn_fast.nn.norms import Norms


class Sar(Online):
    def stream(self, norms: Norms) -> SarStream:
        return SarStream(norms, self.rate(RATE))
