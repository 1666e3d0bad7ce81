"""Says without labels whether a set of images is fit to adapt to."""

from collections.abc import Iterable

from torch import Tensor

from mabn_fast.adaptation.outcome import Advice
from mabn_fast.adaptation.screening import Screening
from mabn_fast.nn.norms import Norms

FEWEST = 8


def advise(norms: Norms, batches: Iterable[Tensor], fewest: int = FEWEST) -> tuple[Advice, str]:
    """The advice, and one sentence why."""
    screening = Screening()
    for _ in screening.usable(batches):
        pass
    if objection := screening.objection(fewest):
        return "unusable", objection
    return "use", f"The {screening.passed} images are varied enough to adapt to."
