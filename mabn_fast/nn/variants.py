"""Subclasses, made on demand, of classes that this package can't know or won't import."""

import inspect
from abc import ABCMeta
from collections.abc import Callable
from functools import cache, partial, wraps
from types import FunctionType
from typing import Any, ClassVar, Generic

from torch import nn

from mabn_fast.nn.batch_norm import Fusable
from mabn_fast.nn.chains import Chain, Roles, rewrite
from mabn_fast.nn.source import edited


class Variant:
    """Holds no state of its own, so a module enters and leaves it by a change of `__class__`."""

    _mabn_recipe: ClassVar[tuple[type[nn.Module], type, Roles | None]]
    _mabn_chains: ClassVar[tuple[Chain, ...]]
    _mabn_unread: ClassVar[tuple[str, ...]]  # methods whose source could not be had

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle finds a class by its name, which here is the original's."""
        return _blank, self._mabn_recipe, self.__getstate__()


def can_vary(cls: type) -> bool:
    """False if a class would notice a subclass, or copies itself in a way of its own."""
    special = {"__init_subclass__", "__reduce__", "__reduce_ex__", "__deepcopy__"}
    return type(cls) in (type, ABCMeta) and all(
        base in (object, Generic, Fusable) or special.isdisjoint(vars(base)) for base in cls.__mro__
    )


def _blank(*recipe: Any) -> nn.Module:
    return object.__new__(variant(*recipe))


@cache
def variant(original: type[nn.Module], mixin: type, roles: Roles | None) -> type[Any]:
    """`original` under `mixin`, and given `roles`, with the chains in its methods rewritten."""
    namespace: dict[str, Any] = {"__module__": original.__module__, "__doc__": original.__doc__}
    chains, unread = [], []
    if roles is not None:
        for name, method in _methods(original):
            if roles.norms.isdisjoint(method.__code__.co_names) or name == "__init__":
                continue
            result = edited(method, partial(rewrite, roles=roles))
            if result is None:
                unread.append(name)
            elif result[1]:
                namespace[name] = _unless_patched(original, name, method, result[0])
                chains += result[1]
    namespace.update(
        _mabn_recipe=(original, mixin, roles), _mabn_chains=tuple(chains), _mabn_unread=tuple(unread)
    )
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
