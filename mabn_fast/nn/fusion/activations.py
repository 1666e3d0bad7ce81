"""The activations that the norm's kernels apply, and every way in which a model may write them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mabn_fast.nn.fusion.layers import is_watched


class Forms(NamedTuple):
    """Arguments and attributes are ignored, so none but `inplace` may exist."""

    module: type[nn.Module]
    functions: tuple[Callable[..., Tensor], ...]  # a tensor's methods of the same names count too


# By the names in `functional.arguments.ACTIVATIONS`.
FORMS = {
    "relu": Forms(nn.ReLU, (F.relu, F.relu_, torch.relu, torch.relu_)),
}
SPELLINGS = {function.__name__: name for name, kind in FORMS.items() for function in kind.functions}


def kind_of(function: Any) -> str | None:
    """The table's name for a module or a function."""
    for name, kind in FORMS.items():
        if type(function) is kind.module or any(function is known for known in kind.functions):
            return name
    return None


def fusable_kind(function: Any) -> str | None:
    """The same, if nobody would notice that it wasn't called."""
    name = kind_of(function)
    return None if name and isinstance(function, nn.Module) and is_watched(function) else name
