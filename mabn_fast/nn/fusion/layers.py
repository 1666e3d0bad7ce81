"""Which modules a chain may stand in for: those of known classes, while nobody watches their calls."""

from typing import Any, Literal, TypeGuard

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


def role(module: Any) -> Literal["convolution", "norm", "pool", "sequence", "identity"] | None:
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
    if kind is nn.Identity or is_sequence(module):
        return None if is_watched(module) else "identity" if kind is nn.Identity else "sequence"
    return None


def is_norm(module: Any) -> bool:
    """Fused or not."""
    return isinstance(module, NORMS) or "running_var" in getattr(module, "_buffers", ())


def is_fused_norm(module: Any) -> bool:
    kind = fused_class(module)
    return kind is not None and kind._takes_residual and not is_watched(module)


def is_transparent(module: Any) -> bool:
    return module is None or (type(module) is nn.Identity and not is_watched(module))


def is_sequence(module: Any) -> TypeGuard[nn.Sequential]:
    """Whether a module calls its children in turn, as `nn.Sequential` does."""
    kind = type(module)
    return (
        isinstance(module, nn.Sequential)
        and kind.forward is getattr(kind, "_mabn_forward", nn.Sequential.forward)
        and kind.__call__ is nn.Module.__call__
    )


def obstacle(owner: Any, norm: Any, through: tuple[str, ...], past: tuple[str, ...]) -> str | None:
    """The name of a child of `owner` that keeps a chain from waiting, as described in `Link`."""
    for name in through:
        if not is_transparent(getattr(owner, name, None)):
            return name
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
    if is_fused_norm(module):
        return all(is_transparent(child) for child in module._modules.values())
    return type(module) in _HARMLESS
