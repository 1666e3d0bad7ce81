"""A second tree of modules over a model's own tensors."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)

# `.to()` and `.half()` replace entries of these, so sharing the tensors alone would convert half a twin.
_SHARED = ("_parameters", "_buffers", "_non_persistent_buffers_set")
_OWN = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict) and name not in _SHARED]
_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_sealed(module: nn.Module) -> bool:
    """Whether a module runs something built from its children earlier, which a copy wouldn't reach."""
    wrappers = torch.jit.ScriptModule, nn.parallel.DistributedDataParallel
    return isinstance(module, wrappers) or "_orig_mod" in module._modules  # torch.compile's wrapper


def open_modules(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` without the sealed ones and their contents."""
    sealed = {id(inner) for module in model.modules() if is_sealed(module) for inner in module.modules()}
    return [module for module in model.modules() if id(module) not in sealed]


def twin(model: Model) -> Model:
    """New modules with the same attributes, in which whatever referred to a module refers to its twin.

    Unlike `deepcopy`, this shares all the rest, so a hook still writes to the list that its owner reads.
    """
    modules = open_modules(model)
    twins: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    redirect = _Redirect(twins)
    for module in modules:
        state = vars(twins[id(module)])
        for name, value in vars(module).items():
            if name in _OWN:
                state[name] = redirect.own(value)
            elif name != "_compiled_call_impl":  # compiled for the original
                state[name] = value if name in _SHARED else redirect(value)
        for name in _CALL_HOOKS:
            for key, hook in state[name].items():
                if not getattr(hook, "__module__", "").startswith("torch.nn."):  # torch looks its own up
                    state[name][key] = _InheritedHook(hook, vars(module)[name], key)
    return twins.get(id(model), model)


@dataclass
class _InheritedHook:
    """Falls silent when the handle from its registration, which knows only the original, removes it."""

    hook: Callable[..., Any]
    registry: dict[int, Any]
    key: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.hook(*args, **kwargs) if self.key in self.registry else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no handle, and must not drag the original model along."""
        return partial, (self.hook if self.key in self.registry else _do_nothing,)


def _do_nothing(*_: Any) -> None:
    pass


class _Redirect:
    """Maps a value to one that refers to the twins, or to itself if it refers to no module."""

    def __init__(self, twins: dict[int, Any]) -> None:
        self._done = dict(twins)
        self._visited: list[Any] = []  # keeps the ids in `_done` from being reused

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._visited.append(value)
            self._done[id(value)] = value  # ends a cycle
            self._done[id(value)] = self._rebuild(value)
        return self._done[id(value)]

    def own(self, registry: dict[Any, Any]) -> dict[Any, Any]:
        return type(registry)((key, self(value)) for key, value in registry.items())

    def _changed(self, parts: Any) -> list[Any] | None:
        old = list(parts)
        new = [self(part) for part in old]
        return new if any(a is not b for a, b in zip(old, new, strict=True)) else None

    def _rebuild(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, set) and (items := self._changed(value)):
            return kind(items)
        if kind in (dict, OrderedDict) and (items := self._changed(value.items())):
            return kind(items)
        if kind is MethodType and (parts := self._changed([value.__func__, value.__self__])):
            return MethodType(*parts)
        if kind is partial and (parts := self._changed([value.func, value.args, value.keywords])):
            return partial(parts[0], *parts[1], **parts[2])
        if kind is CellType and value != CellType() and (parts := self._changed([value.cell_contents])):
            return CellType(*parts)
        if kind is FunctionType and (parts := self._changed([value.__defaults__, value.__closure__])):
            function = FunctionType(value.__code__, value.__globals__, value.__name__, *parts)
            function.__kwdefaults__ = value.__kwdefaults__
            return function
        return value
