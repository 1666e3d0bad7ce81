"""What adapting gives."""

from typing import Literal, NamedTuple

from torch import Tensor

Advice = Literal["use", "unneeded", "unusable"]


class Adaptation(NamedTuple):
    table: Tensor  # [2, channels], for the norms that were adapted
    advice: Advice
    reason: str  # one sentence
