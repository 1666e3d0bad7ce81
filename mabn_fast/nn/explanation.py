"""What a converted model fuses, what it doesn't, and why."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torch import nn
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin

from mabn_fast.nn.batch_norm import Fusable
from mabn_fast.nn.chains import Chain
from mabn_fast.nn.conversion import rewritten_class
from mabn_fast.nn.foreign import FusedNormAct
from mabn_fast.nn.fusion import FusedSequence, final_layer, is_relu, is_sequence, is_transparent, obstacle
from mabn_fast.nn.twin import open_modules
from mabn_fast.nn.variants import Variant, can_vary

_NO_CHAIN = "no ReLU was found that is the only reader of its output"


class Finding(NamedTuple):
    layer: str
    kernel: str  # "bn+add+relu", "bn+relu", "bn", or "stock" for a layer that was left as it is
    reason: str = ""  # why no more was fused


class Explanation(list[Finding]):
    def __repr__(self) -> str:
        width = max((len(finding.layer) for finding in self), default=0)
        lines = [f"{layer:{width}}  {kernel:11}  {reason}".rstrip() for layer, kernel, reason in self]
        return "\n".join(lines) or "the model has no batch norm"


def explain(model: nn.Module) -> Explanation:
    """A finding for each batch norm, as the model's hooks and children now stand. It prints as a table.

    A layer that is fused in several ways has a finding for each.
    """
    uses: dict[nn.Module, list[tuple[str, str]]] = defaultdict(list)
    for owner in model.modules():
        for child, kernel, reason in _uses(owner):
            while isinstance(child, nn.Sequential) and len(child) > 0:
                child = child[-1]
            uses[child].append((kernel, reason))

    unsealed = set(open_modules(model))
    findings = Explanation()
    for name, module in model.named_modules():
        if isinstance(module, FusedNormAct) and not (
            is_transparent(module.act) and is_transparent(module.drop)
        ):
            reason = "" if module._fuses_act() else "its own `drop` or `act` runs separately"
            findings.append(Finding(name, "bn" if reason else "bn+relu", reason))
        elif isinstance(module, Fusable):
            findings += [Finding(name, *use) for use in dict.fromkeys(uses[module] or [("bn", _NO_CHAIN)])]
        elif hasattr(module, "running_mean") and not isinstance(module, _InstanceNorm):
            findings.append(Finding(name, "stock", _why_stock(module, module in unsealed)))
    return findings


def _uses(owner: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
    child: nn.Module | None
    if isinstance(owner, FusedSequence):
        for (name, child), (relu, following) in pairwise(owner._modules.items()):
            if type(following) is nn.ReLU and child is not None:
                yield child, *_verdict(owner, Chain(name, relu))
        return
    if isinstance(owner, Variant):
        unread = owner._mabn_unread
        for chain in owner._mabn_chains:
            if (child := owner._modules.get(chain.norm)) is not None:
                yield child, *_verdict(owner, chain)
    elif can_vary(type(owner)) and not is_sequence(owner) and (candidate := rewritten_class(owner)):
        unread = candidate._mabn_unread
    else:
        unread = ()
    for method in unread:
        for name in getattr(owner, method).__code__.co_names:
            if (child := owner._modules.get(name)) is not None:
                yield child, "bn", f"the source of {type(owner).__name__}.{method} is missing or has changed"


def _verdict(owner: nn.Module, chain: Chain) -> tuple[str, str]:
    layer = final_layer(getattr(owner, chain.norm))
    if layer is None:
        return "bn", f"`{chain.norm}` has a hook, or a forward of its own"
    if name := obstacle(owner, layer, chain.through, chain.past):
        return "bn", f"`{name}` runs between it and the ReLU"
    if chain.relu is not None and not is_relu(getattr(owner, chain.relu, None)):
        return "bn", f"`{chain.relu}` has a hook, or is no longer a ReLU"
    return "bn+add+relu" if chain.adds else "bn+relu", ""


def _why_stock(module: nn.Module, is_open: bool) -> str:
    if not is_open:
        return "it is inside a scripted, compiled or distributed wrapper"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy: run the model once, then convert it"
    if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
        return "it has not been through convert()"
    return f"{type(module).__name__} may compute something other than torch's batch norm"
