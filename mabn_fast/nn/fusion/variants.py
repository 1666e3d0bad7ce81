"""Subclasses, made on demand, in which a container's methods run its layers as chains."""

import inspect
from abc import ABCMeta
from collections.abc import Callable
from functools import cache, partial, wraps
from types import FunctionType
from typing import Any, ClassVar, Generic

from torch import nn

from mabn_fast.nn.fusion.source import edited
from mabn_fast.nn.fusion.steps import FusedSequence, Steps
from mabn_fast.nn.fusion.syntax import Link, Roles, rewrite


class Variant:
    """Holds no state of its own, so a module enters and leaves it by a change of `__class__`."""

    _mabn_recipe: ClassVar[tuple[Any, ...]]  # the arguments of `variant`
    _mabn_links: ClassVar[dict[str, list[Link]]]  # for each rewritten method
    _mabn_unread: ClassVar[tuple[str, ...]]  # methods whose source could not be had

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle finds a class by its name, which here is the original's."""
        return _blank, self._mabn_recipe, self.__getstate__()

    def __prepare_scriptable__(self) -> None:
        raise TypeError("TorchScript can't compile a converted model: pass it through mabn_fast.revert first")


def can_vary(cls: type) -> bool:
    """False if a class would notice a subclass, or copies itself in a way of its own."""
    special = {"__init_subclass__", "__reduce__", "__reduce_ex__", "__deepcopy__"}
    return type(cls) in (type, ABCMeta) and all(
        base in (object, Generic) or special.isdisjoint(vars(base)) for base in cls.__mro__
    )


def _blank(*recipe: Any) -> nn.Module:
    return object.__new__(variant(*recipe))


@cache
def variant(original: type[nn.Module], roles: Roles | None, convolves: bool) -> type[Any]:
    """`original` with its methods rewritten for these roles or, given none, as a fused sequence."""
    namespace: dict[str, Any] = {"__module__": original.__module__, "__doc__": original.__doc__}
    links, unread = {}, []
    for name, method in _methods(original):
        if roles and name != "__init__" and not roles.routed.isdisjoint(method.__code__.co_names):
            result = edited(method, partial(rewrite, roles=roles))
            if result is None:
                unread.append(name)
            elif result[1] is not None:
                namespace[name], links[name] = _unless_patched(original, name, method, result[0]), result[1]
    namespace.update(_mabn_recipe=(original, roles, convolves))
    namespace.update(_mabn_convolves=convolves, _mabn_links=links, _mabn_unread=tuple(unread))
    mixin = Steps if roles else FusedSequence
    bases = (mixin,) if issubclass(mixin, original) else (mixin, original)
    return type(original.__name__, (Variant, *bases), namespace)


def _unless_patched(cls: type, name: str, stock: FunctionType, rewritten: FunctionType) -> Callable[..., Any]:
    """The rewritten method, for as long as its class has the method that it came from."""

    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        current = getattr(cls, name)
        return (rewritten if current is stock else current)(*args, **kwargs)

    return method


def _methods(cls: type) -> list[tuple[str, FunctionType]]:
    members = ((name, inspect.getattr_static(cls, name, None)) for name in dir(cls))
    return [(name, member) for name, member in members if isinstance(member, FunctionType)]
