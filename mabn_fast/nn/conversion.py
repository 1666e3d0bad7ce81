"""From stock modules to fused ones, and back. Both work on a model's twin, and no layer changes its class."""

from collections.abc import Callable
from typing import Any

from torch import nn

from mabn_fast.nn.batch_norm import FusedBatchNorm1d, FusedBatchNorm2d, FusedBatchNorm3d
from mabn_fast.nn.foreign import FusedFrozenNorm, FusedNormAct
from mabn_fast.nn.fusable import Fusable, adopt, disown, fused_class, has_own_forward
from mabn_fast.nn.fusion.activations import kind_of
from mabn_fast.nn.fusion.class_tests import tested_names
from mabn_fast.nn.fusion.layers import CONVOLUTIONS, POOLS, is_norm, is_sequence, is_unit, may_be_transparent
from mabn_fast.nn.fusion.syntax import Roles
from mabn_fast.nn.fusion.variants import Variant, can_vary, variant
from mabn_fast.nn.twin import Model, is_sealed, open_modules, twin

# By exact class, since a subclass may compute anything, and by name, so that no library is imported.
FUSED_NORMS: dict[str, type[Fusable]] = {
    "torch.nn.modules.batchnorm.BatchNorm1d": FusedBatchNorm1d,
    "torch.nn.modules.batchnorm.BatchNorm2d": FusedBatchNorm2d,
    "torch.nn.modules.batchnorm.BatchNorm3d": FusedBatchNorm3d,
    "timm.layers.norm_act.BatchNormAct2d": FusedNormAct,
    "torchvision.ops.misc.FrozenBatchNorm2d": FusedFrozenNorm,
}
_STOCK: dict[type, type[nn.Module]] = {
    FusedBatchNorm1d: nn.BatchNorm1d,
    FusedBatchNorm2d: nn.BatchNorm2d,
    FusedBatchNorm3d: nn.BatchNorm3d,
}


def convert(model: Model, *, fast_convolutions: bool = True) -> Model:
    """The same model on fused layers. It shares `model`'s parameters and buffers, and `model` still works.

    `fast_convolutions=False` leaves every convolution to torch. `explain` tells what was fused.

    Every layer keeps its class. A container becomes a subclass of the same name, which runs its layers as
    chains. In an `nn.Sequential` they are found at each call, and in other modules in the source of their
    methods, which are recompiled. Nothing is traced. A chain goes on through branches, through stochastic
    depth while it drops nothing, and out of a module that returns the norm's result. It ends at dropout.

    A frozen convolution saves no input, and a max pool only narrow indices. `SyncBatchNorm`, lazy and
    parametrised layers and other subclasses are unchanged, so run a lazy model once first. A layer is simply
    called, with the same result, in these cases:

    - The layer, its activation, or a module between or around them has a hook, a `forward` of its own or a
      patched class, or was replaced by another kind.

    - A convolution has `padding="same"`, or pads with anything but zeros.

    - A norm's shortcut holds anything but convolutions, linear layers, pools and batch norms.

    - A norm's residual broadcasts, or has another dtype.

    - The layer isn't called as `self.name(x)`, or a norm's activation is in a method that it is passed to.

    - Some `forward` in the model tests for the container's exact class, as in `type(m) is nn.Sequential`. The
      container then keeps it.

    - The method is decorated, is reached through `super()`, or has no source file.

    Training, loading weights, `.to()` and assigning another tensor act on both models, but deleting one does
    not. Each has its own `train()` mode, children, later hooks, pruning and parametrisations, though making
    one of those permanent, as `prune.remove` does, may write to the shared weight. Hooks from before the
    conversion run in both, and their handles remove them from both. Attributes and closures that lead to the
    model's modules, through any depth of objects and collections, lead to the new ones, as do a hook's fields
    while it runs there. Other attribute values, such as lists, are shared. The rest of your program is left
    alone, so a global variable or a trainer that holds the original still holds it.

    `del model` frees the norms' tensors at the next garbage collection. `resize_` raises if it would grow a
    CPU gradient of 1 MB or more, or such a result that was detached, so clone that first.
    """
    fused = _stock_twin(model)
    modules = open_modules(fused)
    tested = set().union(*map(tested_names, modules))
    for module in modules:
        if (kind := fused_form(module)) and not has_own_forward(module):
            adopt(module, kind)
    for module in reversed(modules):  # a chain may start in a child
        fusing = fusing_class(module, fast_convolutions)
        if fusing and fusing.__name__ not in tested and (is_sequence(module) or fusing._mabn_outlines):
            module.__class__ = fusing
    return fused


def revert(model: Model) -> Model:
    """The same model on stock modules alone. It shares `model`'s parameters and buffers."""
    plain = _stock_twin(model)
    for name, module in plain.named_modules():
        if isinstance(module, Variant | Fusable):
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
        disown(module)
        kind: Any = type(module)
        module.__class__ = kind._mabn_recipe[0] if Variant in kind.__bases__ else _STOCK.get(kind, kind)
    return plain


def fused_form(module: nn.Module) -> type[Fusable] | None:
    return FUSED_NORMS.get(f"{type(module).__module__}.{type(module).__qualname__}")


def fusing_class(module: nn.Module, convolves: bool = True) -> type[Any] | None:
    """The class under which a module would run its children as chains, or None if it has none to run."""
    callables = {name: value for name, value in (vars(module) | module._modules).items() if callable(value)}

    def named(test: Callable[[Any], object]) -> frozenset[str]:
        return frozenset(name for name, value in callables.items() if test(value))

    def gains(layer: Any) -> bool:
        return type(layer) in CONVOLUTIONS or type(layer) in POOLS or fused_class(layer) or is_unit(layer)

    layers = named(lambda child: gains(last := _last_layer(child)) or is_norm(last))
    activations = named(kind_of)
    roles = Roles(layers, activations, named(lambda c: not may_be_transparent(c)) - layers - activations)
    kind: type = type(module)
    if not (named(lambda child: gains(_last_layer(child))) and can_vary(kind)):
        return None
    return variant(kind, None if is_sequence(module) else roles, convolves)


def _last_layer(module: Any) -> Any:
    """What gives a module's result: itself, or the end of a sequence."""
    layers = [child for child in module if not may_be_transparent(child)] if is_sequence(module) else []
    return _last_layer(layers[-1]) if layers else module
