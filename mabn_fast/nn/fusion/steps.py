"""Fusion at call time. A layer joins a chain only while nobody could tell, and is otherwise called."""

from typing import Any, ClassVar

from torch import Tensor, nn

from mabn_fast.functional.arguments import NAMED
from mabn_fast.functional.modes import is_eager
from mabn_fast.functional.pooling import max_pool2d
from mabn_fast.nn.fusion import layers
from mabn_fast.nn.fusion.activations import METHODS, fusable_kind
from mabn_fast.nn.fusion.chain import Chain, settled

# The children that are called while a result waits for its reader. None if that reader needs a tensor.
Past = tuple[str, ...] | None


def _may_add(value: Any) -> bool:
    return isinstance(value, Chain) and value.norm is not None and value.residual is None


class Steps:
    """What a rewritten method calls. Each does what the source said, though it may return a `Chain`."""

    _mabn_convolves: ClassVar[bool]  # False leaves every convolution to its module

    def _mabn_feed(self, module: Any, value: Any) -> Any:
        """`module(value)`, left as a chain where a later layer might join it."""
        is_chain = isinstance(value, Chain)
        if is_chain and value.norm is not None and (activation := fusable_kind(module)):
            return value.run(activation)
        role = layers.role(module) if is_chain or isinstance(value, Tensor) else None
        if role == "sequence" and isinstance(module, FusedSequence):
            return module._mabn_feed_all(value)
        if role == "identity":
            return value
        if is_chain:
            if value.norm is None and role == "norm":
                value.norm, value.meets_norm = module, True
                return value
            if value.norm is None:
                value.meets_norm = layers.is_norm(module)
            value = value.run()
        if role == "unit":
            return module._mabn_unsettled(value)
        if role == "norm":
            return Chain(value, norm=module)
        if role == "convolution" and self._mabn_convolves and is_eager():
            return Chain(value, conv=module)
        if role == "pool" and is_eager():
            options = module.kernel_size, module.stride, module.padding, module.dilation, module.ceil_mode
            return max_pool2d(value, *options)
        return module(value)

    def _mabn_call(self, module: Any, value: Any, past: Past) -> Any:
        return self._mabn_hold(self._mabn_feed(module, value), past)

    def _mabn_hold(self, value: Any, past: Past) -> Any:
        if isinstance(value, Chain) and (past is None or (past and layers.obstacle(self, value.norm, past))):
            return value.run()
        return value

    def _mabn_add(self, left: Any, right: Any, inplace: bool, past: Past) -> Any:
        if _may_add(left) and left.add(right := settled(right), keeps_its_layout=False):
            return self._mabn_hold(left, past)
        left = settled(left)
        if _may_add(right) and right.add(left, keeps_its_layout=True):  # a sum has its left's layout
            return self._mabn_hold(right, past)
        if not inplace:
            return left + settled(right)
        left += right
        return left

    def _mabn_activate(self, function: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        """`function` may be the name of a tensor's method."""
        is_method = isinstance(function, str)
        activation = NAMED[METHODS[function]] if is_method else fusable_kind(function, *args, **kwargs)
        if activation and isinstance(value, Chain) and value.norm is not None:
            return value.run(activation)
        return getattr(settled(value), function)() if is_method else function(settled(value), *args, **kwargs)


class FusedSequence(Steps, nn.Sequential):
    def forward(self, input: Any) -> Any:
        return settled(self._mabn_feed_all(input))

    _mabn_forward = forward  # by which `is_sequence` tells that no subclass has replaced it

    def _mabn_feed_all(self, value: Any) -> Any:
        for module in self:
            value = self._mabn_feed(module, value)
        return value
