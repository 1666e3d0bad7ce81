"""Every way in which a model may write the activations that the norm's kernels apply."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from mabn_fast.functional.arguments import NAMED
from mabn_fast.kernels.activations import Activation
from mabn_fast.nn.fusion.layers import is_watched


def _leaky_relu(negative_slope: Any = 0.01, inplace: bool = False) -> Activation | None:
    return Activation("leaky_relu", float(negative_slope)) if type(negative_slope) in (int, float) else None


def _gelu(*, approximate: str = "none") -> Activation | None:
    return NAMED["gelu"] if approximate == "none" else NAMED["gelu_tanh"] if approximate == "tanh" else None


def _clamp(module: nn.Hardtanh) -> Activation | None:
    return NAMED["relu6"] if (module.min_val, module.max_val) == (0, 6) else None


# torch's, each with its kind, or what reads that from the module or from the function's other arguments.
FORMS: dict[Any, str | Callable[..., Activation | None]] = {
    **dict.fromkeys((nn.ReLU, F.relu, F.relu_, torch.relu, torch.relu_), "relu"),
    **dict.fromkeys((nn.SiLU, F.silu), "silu"),
    **dict.fromkeys((nn.Hardswish, F.hardswish), "hardswish"),
    **dict.fromkeys((nn.ReLU6, nn.Hardtanh), _clamp),
    **dict.fromkeys((F.leaky_relu, F.leaky_relu_), _leaky_relu),
    F.relu6: "relu6",
    F.gelu: _gelu,
    nn.LeakyReLU: lambda module: _leaky_relu(module.negative_slope),
    nn.GELU: lambda module: _gelu(approximate=module.approximate),
}
_FORWARDS = {kind: kind.forward for kind in FORMS if hasattr(kind, "forward")}  # as they came
# Other libraries' classes and functions, by name, so that none is imported.
FOREIGN_FORMS = {
    "timm.layers.activations": {
        **dict.fromkeys(("Swish", "swish"), "silu"),
        **dict.fromkeys(("HardSwish", "hard_swish"), "hardswish"),
        **dict.fromkeys(("GELU", "gelu"), "gelu"),
        **dict.fromkeys(("GELUTanh", "gelu_tanh"), "gelu_tanh"),
    },
    "transformers.activations": {
        "SiLUActivation": "silu",
        "GELUActivation": "gelu",
        **dict.fromkeys(("GELUTanh", "PytorchGELUTanh", "NewGELUActivation"), "gelu_tanh"),
        **dict.fromkeys(("FastGELUActivation", "AccurateGELUActivation"), "gelu_tanh"),
    },
}
METHODS = {"relu": "relu", "relu_": "relu"}  # a tensor's
# The names in a method's source that may mean an activation.
SPELLINGS = METHODS | {kind: kind for kind in NAMED} | {"leaky_relu_": "leaky_relu"}
SPELLINGS |= {"swish": "silu", "hard_swish": "hardswish"}


def kind_of(function: Any, *args: Any, **kwargs: Any) -> Activation | None:
    """What a module applies, or a function does, given these arguments after its first."""
    key: Any
    if isinstance(function, nn.Module):
        key, args = type(function), (function, *args)
    elif isinstance(function, FunctionType | BuiltinFunctionType):
        key = function
    else:
        return None
    if (form := FORMS.get(key)) is None and key.__module__ in FOREIGN_FORMS:
        form = FOREIGN_FORMS[key.__module__].get(key.__name__)
    if form is None or (isinstance(function, nn.Module) and _is_patched(key)):
        return None
    return NAMED[form] if isinstance(form, str) else form(*args, **kwargs)


def _is_patched(kind: Any) -> bool:
    if kind in _FORWARDS:
        return kind.forward is not _FORWARDS[kind]
    return getattr(kind.forward, "__module__", None) != kind.__module__


def fusable_kind(function: Any, *args: Any, **kwargs: Any) -> Activation | None:
    """The same, if nobody would notice that it wasn't called."""
    kind = kind_of(function, *args, **kwargs)
    return None if kind and isinstance(function, nn.Module) and is_watched(function) else kind
