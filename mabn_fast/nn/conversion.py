"""From stock modules to fused ones, and back. Both change only the classes of a model's twin."""

from typing import Any

from torch import nn

from mabn_fast.nn.batch_norm import Fusable, FusedBatchNorm1d, FusedBatchNorm2d, FusedBatchNorm3d
from mabn_fast.nn.chains import Roles
from mabn_fast.nn.convolution import FreezableConv1d, FreezableConv2d, FreezableConv3d
from mabn_fast.nn.foreign import MIXINS
from mabn_fast.nn.fusion import FusedSequence, Steps, is_relu, is_sequence
from mabn_fast.nn.pooling import LeanMaxPool2d
from mabn_fast.nn.twin import Model, is_sealed, open_modules, twin
from mabn_fast.nn.variants import Variant, can_vary, variant

# By exact class: a subclass may compute anything.
_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.BatchNorm1d: FusedBatchNorm1d,
    nn.BatchNorm2d: FusedBatchNorm2d,
    nn.BatchNorm3d: FusedBatchNorm3d,
    nn.Conv1d: FreezableConv1d,
    nn.Conv2d: FreezableConv2d,
    nn.Conv3d: FreezableConv3d,
    nn.MaxPool2d: LeanMaxPool2d,
}
_STOCK = {ours: stock for stock, ours in _REPLACEMENTS.items()}


def convert(model: Model) -> Model:
    """The same model on fused layers. It shares `model`'s parameters and buffers, and `model` still works.

    `explain` tells what was fused.
    """
    fused = _stock_twin(model)
    modules = open_modules(fused)
    for module in modules:
        module.__class__ = _layer_class(type(module))
    for module in modules:
        module.__class__ = _container_class(module)
    return fused


def revert(model: Model) -> Model:
    """The same model on stock modules alone. It shares `model`'s parameters and buffers."""
    plain = _stock_twin(model)
    for name, module in plain.named_modules():
        if isinstance(module, (Variant, *_STOCK)):
            raise ValueError(
                f"can't revert {name or 'the model'}: it subclasses a fused layer, or is inside a wrapper"
            )
    return plain


def _stock_twin(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if is_sealed(model):
        raise ValueError(
            f"can't change the layers inside a {type(model).__name__}: pass the model that it was made from"
        )
    plain = twin(model)
    for module in open_modules(plain):
        kind = type(module)
        module.__class__ = (
            vars(kind)["_mabn_recipe"][0] if "_mabn_recipe" in vars(kind) else _STOCK.get(kind, kind)
        )
    return plain


def _layer_class(kind: type) -> type[nn.Module]:
    mixin: type | None = MIXINS.get((kind.__module__, kind.__qualname__))
    return variant(kind, mixin, None) if mixin else _REPLACEMENTS.get(kind, kind)


def _container_class(module: nn.Module) -> type[nn.Module]:
    kind = type(module)
    candidate = rewritten_class(module) if can_vary(kind) else None
    return candidate if candidate and (is_sequence(module) or candidate._mabn_chains) else kind


def rewritten_class(module: nn.Module) -> type[Any] | None:
    """The class under which a module would fuse its children, or None if it has none to fuse."""
    kind: type = type(module)
    children = module._modules
    norms = frozenset(name for name, child in children.items() if _ends_in_norm(child))
    if not norms:
        return None
    if is_sequence(module):
        has_relu = any(type(child) is nn.ReLU for child in children.values())
        return variant(kind, FusedSequence, None) if has_relu else None
    callables = {name: value for name, value in (vars(module) | children).items() if callable(value)}
    relus = frozenset(name for name, value in callables.items() if type(value) is nn.ReLU or is_relu(value))
    busy = frozenset(name for name, value in callables.items() if type(value) is not nn.Identity)
    return variant(kind, Steps, Roles(norms, relus, busy))


def _ends_in_norm(module: nn.Module | None) -> bool:
    if is_sequence(module) and len(module) > 0:
        return _ends_in_norm(module[-1])
    return isinstance(module, Fusable)
