"""How a norm becomes fused and yet keeps its class.

Profilers, attribution and privacy tools look a layer up by its exact class, and pass over a subclass without
a word. So `convert` leaves a norm's class alone, and puts a fused class's `forward` on the instance.
`isinstance` then counts the norm as one of that fused class too.
"""

import copyreg
import sys
from abc import ABCMeta
from functools import partial
from inspect import signature
from typing import Any, NoReturn

import torch
from torch import nn

from mabn_fast.functional.convolution_norm import HandedOver
from mabn_fast.kernels.activations import Activation


class _CountsAdopted(ABCMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(fused_class(instance) or type(instance), cls)


class Fusable(nn.Module, metaclass=_CountsAdopted):
    """A layer whose `forward` is `(x, residual=None, activation=None)`.

    `self` may be an adopted norm, so that `forward` can use neither `super()` nor another method of ours.
    """

    _takes_residual = True
    _loan: Any = None  # see `Norms.lend`

    def as_frozen(self) -> HandedOver | None:
        """What a convolution's kernel may apply to its images, in place of a call of this layer."""
        return None

    def own_activation(self) -> Activation | None:
        """One that it applies before any residual, and that `as_frozen` leaves out."""
        return None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A user's subclass with a forward of its own is called as its author expects.
        cls._takes_residual = cls.forward.__module__.startswith("mabn_fast.nn.")


def adopt(norm: nn.Module, kind: type[Fusable]) -> None:
    forward: Any = partial(_forward, norm)
    forward.__signature__ = signature(partial(kind.forward, norm))  # `torch.export` names inputs by it
    vars(norm).update(_adopted=(kind, type(norm).forward), _loan=None, forward=forward)
    vars(norm).update(__prepare_scriptable__=refuse_torchscript)
    copyreg.pickle(type(norm), _reduce)


def _reduce(norm: Any) -> Any:
    """For `copy` and `pickle`: a copy of an adopted norm gets a forward of its own. Others go as ever."""
    if "_adopted" not in vars(norm) or not _is_adopted_forward(norm.forward, norm):
        return norm.__reduce_ex__(2)
    state = {name: value for name, value in norm.__getstate__().items() if name != "forward"}
    return _blank, (type(norm), norm._adopted[0]), state


def _blank(stock: type[nn.Module], kind: type[Fusable]) -> nn.Module:
    adopt(norm := object.__new__(stock), kind)
    return norm


def refuse_torchscript() -> NoReturn:
    raise TypeError("TorchScript can't compile a converted model: pass it through mabn_fast.revert first")


def disown(norm: nn.Module) -> None:
    if vars(norm).pop("_adopted", None):
        for name in "_loan", "__prepare_scriptable__", *([] if has_own_forward(norm) else ["forward"]):
            vars(norm).pop(name, None)


def fused_class(module: Any) -> Any:
    """The `Fusable` whose arithmetic a module has. An adoption lapses if its class's forward is replaced."""
    attributes = getattr(module, "__dict__", ())
    if "_adopted" in attributes:
        kind, stock_forward = module._adopted
        return kind if type(module).forward is stock_forward and "forward" in attributes else None
    return type(module) if Fusable in type(module).__mro__ else None


def has_own_forward(module: nn.Module) -> bool:
    """Whether someone else has put a forward on the instance."""
    return "forward" in module.__dict__ and not _is_adopted_forward(module.forward, module)


def _is_adopted_forward(forward: Any, module: nn.Module) -> bool:
    """False for a norm's forward that was lent to a module of another class."""
    return getattr(forward, "func", None) is _forward and isinstance(module, type(forward.args[0]))


def _forward(norm: Any, *args: Any, **kwargs: Any) -> Any:
    # `DataParallel` and MAML libraries copy `__dict__`, which leaves the original's partial beside tensors
    # of their own. Only the caller's frame knows which was called: `nn.Module.__call__`'s, or an ancestor's.
    if not torch.compiler.is_compiling():
        caller = sys._getframe(1).f_locals.get("self")
        if caller is not norm and isinstance(caller, nn.Module):
            holders = [module for module in caller.modules() if _runs(module, norm)]
            norm = holders[0] if holders else norm
    return (fused_class(norm) or type(norm)).forward(norm, *args, **kwargs)


def _runs(module: nn.Module, norm: nn.Module) -> bool:
    forward: Any = vars(module).get("forward")
    return _is_adopted_forward(forward, module) and forward.args[0] is norm
