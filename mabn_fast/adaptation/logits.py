"""Finding the class scores in what a model returns, and judging them without labels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mabn_fast.adaptation.screening import FEWEST


def logits_of(outputs: Any) -> Tensor | None:
    """[N, classes, ...]: the output, the first of several, or transformers' or torchvision's entry."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits", outputs.get("out"))
    elif isinstance(outputs, tuple | list) and outputs:
        outputs = outputs[0]
    return outputs if isinstance(outputs, Tensor) and outputs.dim() > 1 else None


def blurs(before: Tensor, after: Tensor) -> bool:
    """Whether predictions [N, classes] lose over 1% of their nuclear norm, which grows as they become both
    surer and more varied (Cui et al., 2020). A few images can't tell."""
    if len(before) < FEWEST or not (before.isfinite().all() and after.isfinite().all()):
        return False
    old, new = (torch.linalg.matrix_norm(logits.softmax(1).cpu(), "nuc") for logits in (before, after))
    return bool(new < 0.99 * old)
