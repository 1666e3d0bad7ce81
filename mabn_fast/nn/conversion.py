"""From stock modules to fused ones, and back."""

from torch import nn

from mabn_fast.nn.batch_norm import Fusable, FusedBatchNorm1d, FusedBatchNorm2d, FusedBatchNorm3d
from mabn_fast.nn.chains import Roles
from mabn_fast.nn.convolution import FreezableConv1d, FreezableConv2d, FreezableConv3d
from mabn_fast.nn.fusion import FusedSequence, Steps, is_relu, is_sequence
from mabn_fast.nn.twin import Model, open_modules, twin
from mabn_fast.nn.variants import Variant, variant

# By exact class: a subclass may compute anything.
_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.BatchNorm1d: FusedBatchNorm1d,
    nn.BatchNorm2d: FusedBatchNorm2d,
    nn.BatchNorm3d: FusedBatchNorm3d,
    nn.Conv1d: FreezableConv1d,
    nn.Conv2d: FreezableConv2d,
    nn.Conv3d: FreezableConv3d,
}
_STOCK = {ours: stock for stock, ours in _REPLACEMENTS.items()}


def convert(model: Model) -> Model:
    """The same model on fused layers. It shares `model`'s parameters and buffers, and `model` still works."""
    fused = revert(model)
    modules = open_modules(fused)
    for module in modules:
        module.__class__ = _REPLACEMENTS.get(type(module), type(module))
    for module in modules:
        module.__class__ = _container_class(module)
    return fused


def revert(model: Model) -> Model:
    """The same model on stock modules alone. It shares `model`'s parameters and buffers."""
    plain = twin(model)
    for module in open_modules(plain):
        kind = type(module)
        module.__class__ = module._mabn_recipe[0] if isinstance(module, Variant) else _STOCK.get(kind, kind)
    return plain


def _container_class(module: nn.Module) -> type[nn.Module]:
    kind, children = type(module), module._modules
    norms = frozenset(name for name, child in children.items() if _ends_in_norm(child))
    if not norms:
        return kind
    if is_sequence(module):
        has_relu = any(type(child) is nn.ReLU for child in children.values())
        return variant(kind, FusedSequence, None) if has_relu else kind
    attributes = {**vars(module), **children}
    relus = frozenset(name for name, value in attributes.items() if type(value) is nn.ReLU or is_relu(value))
    busy = frozenset(
        name for name, value in attributes.items() if callable(value) and type(value) is not nn.Identity
    )
    rewritten = variant(kind, Steps, Roles(norms, relus, busy))
    return rewritten if rewritten._mabn_chains else kind


def _ends_in_norm(module: nn.Module | None) -> bool:
    if isinstance(module, nn.Sequential) and is_sequence(module) and len(module) > 0:
        return _ends_in_norm(module[-1])
    return isinstance(module, Fusable)
