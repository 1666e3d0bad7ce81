"""Fusion at call time. A batch norm waits for its addition and ReLU only while nobody could tell."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from mabn_fast.functional.arguments import can_fuse
from mabn_fast.nn.batch_norm import Fusable
from mabn_fast.nn.convolution import FreezableConv1d, FreezableConv2d, FreezableConv3d
from mabn_fast.nn.pooling import LeanMaxPool2d

_RELUS = (nn.functional.relu, nn.functional.relu_, torch.relu, torch.relu_)
# Layers that write to no tensor but their own, and draw no random number.
_HARMLESS = (
    *(FreezableConv1d, FreezableConv2d, FreezableConv3d, LeanMaxPool2d, nn.Identity, nn.Linear),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
)


def is_watched(module: nn.Module) -> bool:
    """Whether calling a module does more than run its class's forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_relu(function: Any) -> bool:
    if isinstance(function, nn.Module):
        return type(function) is nn.ReLU and not is_watched(function)
    return any(function is relu for relu in _RELUS)


def is_transparent(module: Any) -> bool:
    return module is None or (type(module) is nn.Identity and not is_watched(module))


def is_sequence(module: Any) -> TypeGuard[nn.Sequential]:
    """Whether a module calls its children in turn, as `nn.Sequential` does."""
    return isinstance(module, nn.Sequential) and (
        type(module).forward is nn.Sequential.forward or type(module).forward is FusedSequence.forward
    )


def final_layer(module: Any) -> Fusable | None:
    """The fused layer that gives a module's result: the module itself, or the last of a sequence."""
    if isinstance(module, Fusable):
        return module if module._takes_residual and not is_watched(module) else None
    if is_sequence(module) and len(module) > 0 and not is_watched(module):
        return final_layer(list(module)[-1])
    return None


def can_overtake(module: Any, layer: Fusable) -> bool:
    """Whether `module` may run before `layer` instead of after it."""
    if module is None:
        return True
    if module is layer or not isinstance(module, nn.Module) or is_watched(module):
        return False
    if is_sequence(module):
        return all(can_overtake(child, layer) for child in module)
    if isinstance(module, Fusable):
        return module._takes_residual and all(is_transparent(child) for child in module._modules.values())
    return type(module) in _HARMLESS


def obstacle(owner: Any, layer: Fusable, through: tuple[str, ...], past: tuple[str, ...]) -> str | None:
    """The name of a child of `owner` that keeps `layer` from waiting, as described in `Chain`."""
    for name in through:
        if not is_transparent(getattr(owner, name, None)):
            return name
    for name in past:
        if not can_overtake(getattr(owner, name, None), layer):
            return name
    return None


def run_sequence(modules: Sequence[Any], x: Any) -> Any:
    already_applied = False
    for index, module in enumerate(modules):
        if already_applied:
            already_applied = False
        elif index + 1 < len(modules) and is_relu(modules[index + 1]) and (layer := final_layer(module)):
            x, already_applied = layer.forward(_input_of(layer, module, x), None, "relu"), True
        else:
            x = module(x)
    return x


def _input_of(layer: Fusable, module: Any, x: Any) -> Any:
    """Runs all of `module` that comes before its final layer."""
    while module is not layer:
        *head, module = list(module)
        x = run_sequence(head, x)
    return x


class FusedSequence(nn.Sequential):
    def forward(self, input: Any) -> Any:
        return run_sequence(list(self), input)


class Deferred:
    """A batch norm that has yet to run. It lives only between the steps of one `Chain`."""

    def __init__(self, layer: Fusable, x: Tensor, residual: Tensor | None = None) -> None:
        self.layer, self.x, self.residual = layer, x, residual

    def run(self, activation: str | None = None) -> Tensor:
        return self.layer.forward(self.x, self.residual, activation)

    def accepts(self, residual: Any) -> bool:
        return isinstance(residual, Tensor) and can_fuse(residual, self.x)

    def relu(self) -> Tensor:
        return self.run("relu")

    relu_ = relu


class Steps:
    """What a rewritten method calls. Given anything but a `Deferred`, each does what the source said."""

    def _mabn_defer(self, module: Any, x: Any, through: tuple[str, ...], past: tuple[str, ...]) -> Any:
        layer = final_layer(module)
        if layer is None or obstacle(self, layer, through, past):
            return module(x)
        return Deferred(layer, _input_of(layer, module, x))

    def _mabn_add(self, left: Any, right: Any, inplace: bool) -> Any:
        if isinstance(left, Deferred):
            if left.accepts(right):
                return Deferred(left.layer, left.x, right)
            left = left.run()
        elif isinstance(right, Deferred):
            if right.accepts(left) and left.stride() == right.x.stride():  # a sum has its left's layout
                return Deferred(right.layer, right.x, left)
            right = right.run()
        if not inplace:
            return left + right
        left += right
        return left

    def _mabn_activate(self, function: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(value, Deferred):
            if is_relu(function):
                return value.relu()
            value = value.run()
        return function(value, *args, **kwargs)
