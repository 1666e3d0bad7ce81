"""What a converted model fuses, what it doesn't, and why."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from torch import nn
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin

from mabn_fast.nn.conversion import fused_form, fusing_class, last_layer
from mabn_fast.nn.foreign import FusedNormAct, own_activation
from mabn_fast.nn.fusable import Fusable, has_own_forward
from mabn_fast.nn.fusion.activations import SPELLINGS, fusable_kind, kind_of
from mabn_fast.nn.fusion.layers import is_fused_norm, is_transparent, is_watched, obstacle
from mabn_fast.nn.fusion.steps import FusedSequence
from mabn_fast.nn.fusion.syntax import Link
from mabn_fast.nn.fusion.variants import Variant
from mabn_fast.nn.twin import open_modules

_NO_CHAIN = "no activation was found that is the only reader of its output"


class Finding(NamedTuple):
    layer: str
    kernel: str  # such as "bn+add+relu", "bn+silu" or "bn", or "stock" for a layer that was left as it is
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
            uses[last_layer(child)].append((kernel, reason))

    unsealed = set(open_modules(model))
    findings = Explanation()
    for name, module in model.named_modules():
        if isinstance(module, FusedNormAct) and not (
            is_transparent(module.act) and is_transparent(module.drop)
        ):
            activation = own_activation(module)
            use = (
                (f"bn+{activation.kind}", "")
                if activation
                else ("bn", "its own `drop` or `act` runs separately")
            )
            findings.append(Finding(name, *use))
        elif isinstance(module, Fusable):
            findings += [Finding(name, *use) for use in dict.fromkeys(uses[module] or [("bn", _NO_CHAIN)])]
        elif hasattr(module, "running_mean") and not isinstance(module, _InstanceNorm):
            findings.append(Finding(name, "stock", _why_stock(module, module in unsealed)))
    return findings


def _uses(owner: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
    child: nn.Module | None
    if isinstance(owner, FusedSequence):
        busy = [(name, child) for name, child in owner._modules.items() if not is_transparent(child)]
        for (name, child), (reader, following) in pairwise(busy):
            if kind_of(last_layer(following, 0)) and child is not None:
                yield child, *_verdict(owner, Link(reader, name))
        return
    if isinstance(owner, Variant):
        unread = owner._mabn_unread
        for link in chain.from_iterable(owner._mabn_links.values()):
            if (child := owner._modules.get(link.source)) is not None:
                yield child, *_verdict(owner, link)
    else:
        unread = getattr(fusing_class(owner), "_mabn_unread", ())
    for method in unread:
        for name in getattr(owner, method).__code__.co_names:
            if (child := owner._modules.get(name)) is not None:
                yield child, "bn", f"the source of {type(owner).__name__}.{method} is missing or has changed"


def _verdict(owner: nn.Module, link: Link) -> tuple[str, str]:
    source = getattr(owner, link.source)
    if not is_fused_norm(norm := last_layer(source)) or _hides(source, norm):
        return "bn", f"`{link.source}` has a hook, or a forward of its own"
    if name := obstacle(owner, norm, link.through, link.past):
        return "bn", f"`{name}` runs between it and the activation"
    if link.reader.startswith("."):
        activation = SPELLINGS.get(link.reader[1:])
    else:
        found = fusable_kind(last_layer(getattr(owner, link.reader, None), 0))
        activation = found.kind if found else None
    if activation is None:
        return "bn", f"`{link.reader}` has a hook, or is no longer an activation that is fused"
    return "bn" + "+add" * link.adds + f"+{activation}", ""


def _hides(source: nn.Module, norm: nn.Module) -> bool:
    """Whether a chain can't enter one of the sequences around a norm."""
    around = [module for module in source.modules() if module is not norm and last_layer(module) is norm]
    return any(is_watched(module) or not isinstance(module, FusedSequence) for module in around)


def _why_stock(module: nn.Module, is_open: bool) -> str:
    if not is_open:
        return "it is inside a scripted, compiled or distributed wrapper"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy: run the model once, then convert it"
    if fused_form(module):
        return (
            "it has a forward of its own" if has_own_forward(module) else "it has not been through convert()"
        )
    return f"{type(module).__name__} may compute something other than torch's batch norm"
