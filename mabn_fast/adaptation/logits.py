"""Finding the class scores in what a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def logits_of(outputs: Any) -> Tensor | None:
    """[N, classes, ...]: the output, the first of several, or transformers' or torchvision's entry."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits", outputs.get("out"))
    elif isinstance(outputs, tuple | list) and outputs:
        outputs = outputs[0]
    return outputs if isinstance(outputs, Tensor) and outputs.dim() > 1 else None
