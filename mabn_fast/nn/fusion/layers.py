"""Which modules a chain may stand in for: those of known classes, while nobody watches their calls."""

from typing import Any, Literal, TypeGuard, cast

from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _NormBase

from mabn_fast.nn.fusable import fused_class, has_own_forward

# By exact class, with the methods that it came with: a subclass or a patch may compute anything.
CONVOLUTIONS: dict[type, Any] = {
    kind: (kind.forward, kind._conv_forward) for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
}
POOLS: dict[type, Any] = {nn.MaxPool2d: nn.MaxPool2d.forward}
# With their subclasses. Any other module that has running statistics is taken for a batch norm.
NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm)
# Stochastic depth, with the name of its rate. By name, so that no library is imported.
_DROP_PATHS = {
    ("torchvision.ops.stochastic_depth", "StochasticDepth"): "p",
    ("timm.layers.drop", "DropPath"): "drop_prob",
}
# Layers that write to no tensor but their own, and draw no random number.
_HARMLESS = (
    *(nn.Identity, nn.Linear, *CONVOLUTIONS),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
)


def is_watched(module: nn.Module) -> bool:
    """Whether calling a module does more than run its usual forward. torch has no public query."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or has_own_forward(module)
        or module._compiled_call_impl is not None
    )


def role(module: Any) -> Literal["convolution", "norm", "pool", "sequence", "unit", "identity"] | None:
    """What a chain may take a module for, as it now stands. None if it has to be called."""
    kind = type(module)
    if kind in CONVOLUTIONS:
        is_stock = CONVOLUTIONS[kind] == (kind.forward, getattr(module._conv_forward, "__func__", None))
        pads_as_ours = module.padding_mode == "zeros" and not isinstance(module.padding, str)
        return "convolution" if is_stock and pads_as_ours and not is_watched(module) else None
    if is_fused_norm(module):
        return "norm"
    if kind in POOLS:
        is_stock = POOLS[kind] is kind.forward
        return "pool" if is_stock and not module.return_indices and not is_watched(module) else None
    if is_sequence(module):
        return None if is_watched(module) else "sequence"
    if is_unit(module):
        return None if is_watched(module) else "unit"
    return "identity" if module is not None and is_transparent(module) else None


def is_norm(module: Any) -> bool:
    """Fused or not."""
    return isinstance(module, NORMS) or "running_var" in getattr(module, "_buffers", ())


def is_fused_norm(module: Any) -> bool:
    kind = fused_class(module)
    return kind is not None and kind._takes_residual and not is_watched(module)


def is_transparent(module: Any) -> bool:
    """Whether a module, as it now stands, gives back its input."""
    if module is None or not may_be_transparent(module):
        return module is None
    rate = _DROP_PATHS.get((type(module).__module__, type(module).__name__))
    return not (rate and module.training and getattr(module, rate)) and not is_watched(module)


def may_be_transparent(module: Any) -> bool:
    kind = type(module)
    return kind is nn.Identity or (kind.__module__, kind.__name__) in _DROP_PATHS


def is_unit(module: Any) -> bool:
    """Whether a module's rewritten forward can hand its last layers to its caller, as a chain."""
    kind = type(module)
    forward = getattr(kind, "_mabn_unit_forward", None)
    return forward is not None and kind.forward is forward and kind.__call__ is nn.Module.__call__


def is_sequence(module: Any) -> TypeGuard[nn.Sequential]:
    """Whether a module calls its children in turn, as `nn.Sequential` does."""
    kind = type(module)
    return (
        isinstance(module, nn.Sequential)
        and kind.forward is getattr(kind, "_mabn_forward", nn.Sequential.forward)
        and kind.__call__ is nn.Module.__call__
    )


def obstacle(owner: Any, norm: Any, past: tuple[str, ...]) -> str | None:
    """The name of a child of `owner`, among those in `past`, for which a chain can't wait."""
    for name in past:
        if not _can_overtake(getattr(owner, name, None), norm):
            return name
    return None


def _can_overtake(module: Any, norm: Any) -> bool:
    """Whether `module` may run before the chain that holds `norm`, instead of after it."""
    if module is None:
        return True
    if module is norm or not isinstance(module, nn.Module) or is_watched(module):
        return False
    if is_sequence(module):
        return all(_can_overtake(child, norm) for child in module)
    if is_unit(module):
        calls = cast(Any, module)._mabn_unit_calls()
        return calls is not None and obstacle(module, norm, calls) is None
    if is_fused_norm(module):
        return all(is_transparent(child) for child in module._modules.values())
    return type(module) in _HARMLESS or is_transparent(module)
