"""Writing a site into a copy of a model. Tensors are replaced, and not written to: layers may share them."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.adaptation.patches import folded_into
from mabn_fast.errors import UserError
from mabn_fast.nn.norms import Norms


@torch.no_grad()
def write_table(norms: Norms, table: Tensor) -> None:
    for norm, (gamma, beta) in zip(norms, norms.split(table[None].to(norms.table().device)), strict=True):
        for name, values in norm.state_for(gamma[0], beta[0]).items():
            if not values.isfinite().all():
                raise UserError(
                    f"This site can't be folded: the {name} of {norm.module} can't hold it. "
                    "Use outputs() with the site, or give the norm a gamma and beta, in float32."
                )
            setattr(norm.module, name, _like(getattr(norm.module, name), values))


def write_weights(model: nn.Module, site: Mapping[str, Tensor]) -> None:
    weights, written = by_holder(model, site), dict[int, Tensor]()
    for name, module, own, old in list(_holders(model)):
        if (values := weights.get(name)) is not None:
            setattr(module, own, written.setdefault(id(values), _like(old, values)))


@torch.no_grad()
def write_layers(model: nn.Module, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
    """Patch maps of layers' inputs, and scales and shifts of their outputs."""
    for name, map_ in inputs.items():
        layer: Any = model.get_submodule(name)
        layer.weight = _like(layer.weight, folded_into(layer.weight, map_.to(layer.weight.device)))
    for name, pair in outputs.items():
        layer = model.get_submodule(name)
        scale, shift = pair.to(layer.weight.device)
        layer.weight = _like(layer.weight, layer.weight * scale.view(-1, *[1] * (layer.weight.dim() - 1)))
        layer.bias = _like(layer.bias, layer.bias * scale + shift)


def by_holder(model: nn.Module, site: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A site names a tied weight once, for all its holders. But each norm has a gamma and beta to itself."""
    norms, holders = {norm.module for norm in Norms.every(model)}, list(_holders(model))
    tied = {old: site[name] for name, module, _, old in holders if name in site and module not in norms}
    return {name: tied[old] for name, _, _, old in holders if old in tied} | dict(site)


def _holders(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each place of a tensor: its full name, the module, and its name there."""
    for prefix, module in model.named_modules():
        for own, tensor in chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None:
                yield f"{prefix}.{own}".lstrip("."), module, own, tensor


def _like(old: Tensor, values: Tensor) -> Tensor:
    new = torch.empty_like(old, requires_grad=False).copy_(values)
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
