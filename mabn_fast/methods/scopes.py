"""What MABN's inner step changes. The paper's method is `Affine`; the rest are its ablations."""

import re
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mabn_fast.adaptation.statistics import fold, with_batch_statistics
from mabn_fast.data import Batch
from mabn_fast.engine import Tensors
from mabn_fast.errors import UserError
from mabn_fast.nn.affine import affine_call, affine_table
from mabn_fast.nn.norms import Norms

Losses = tuple[Tensor, Tensor]  # each image's main and self-supervised loss
Carry = Callable[[list[Tensor]], list[Tensor]]


class Scope(Protocol):
    """`values` hold one copy of the adapted tensors for each group of a batch."""

    def parameters(self) -> list[Tensor]: ...

    def start(self, groups: int) -> list[Tensor]: ...

    def on_support(self, values: list[Tensor], batch: Batch) -> tuple[Losses, Carry]:
        """The losses, and what turns adapted values into ones for other images of the same domains."""

    def on_query(self, values: list[Tensor], batch: Batch) -> Losses: ...

    def site(self, values: list[Tensor]) -> Tensors: ...


class Affine:
    """Gamma and beta, as one table for each domain, so all domains go through in one pass."""

    def __init__(self, model: Any) -> None:
        if not Norms.fused(model.network):
            raise UserError("This backbone has no batch norm to adapt. For a ViT, use --scope last-block.")
        self.model = model

    def parameters(self) -> list[Tensor]:
        return [
            tensor for norm in Norms.fused(self.model) for tensor in (norm.module.weight, norm.module.bias)
        ]

    def start(self, groups: int) -> list[Tensor]:
        return [affine_table(self.model).expand(groups, -1, -1)]

    def on_support(self, values: list[Tensor], batch: Batch) -> tuple[Losses, Carry]:
        return self.on_query(values, batch), list

    def on_query(self, values: list[Tensor], batch: Batch) -> Losses:
        return affine_call(self.model, values[0], batch.group.repeat(self.model.copies), batch)

    def site(self, values: list[Tensor]) -> Tensors:
        channels = sum(norm.width for norm in Norms.fused(self.model.network))
        return {"table": values[0][:, :, :channels]}  # the heads' channels come last


class WholeNorm(Affine):
    """Gamma and beta, with the support set's statistics in place of the stored ones."""

    def on_support(self, values: list[Tensor], batch: Batch) -> tuple[Losses, Carry]:
        norms = Norms.fused(self.model)
        losses, statistics = with_batch_statistics(
            norms, values[0], batch.group.repeat(self.model.copies), batch
        )
        return losses, lambda adapted: [fold(norms, adapted[0], statistics)]


class Weights:
    """Any named parameters. They can't be rows of a table, so domains go through one at a time."""

    def __init__(self, model: nn.Module, prefixes: tuple[str, ...]) -> None:
        self.model = model
        self.named = {name: p for name, p in model.named_parameters() if name.startswith(prefixes)}

    def parameters(self) -> list[Tensor]:
        return list(self.named.values())

    def start(self, groups: int) -> list[Tensor]:
        return [parameter.expand(groups, *parameter.shape) for parameter in self.named.values()]

    def on_support(self, values: list[Tensor], batch: Batch) -> tuple[Losses, Carry]:
        return self.on_query(values, batch), list

    def on_query(self, values: list[Tensor], batch: Batch) -> Losses:
        each = zip(*(value.unbind() for value in values), strict=True)
        with sdpa_kernel(SDPBackend.MATH):  # the fused attention kernels have no second derivative
            losses = [
                torch.func.functional_call(self.model, dict(zip(self.named, own, strict=True)), (group,))
                for own, group in zip(each, batch.each_group(), strict=True)
            ]
        main, auxiliary = zip(*losses, strict=True)
        return torch.cat(main), torch.cat(auxiliary)

    def site(self, values: list[Tensor]) -> Tensors:
        pairs = zip(self.named, values, strict=True)
        return {name.removeprefix("network."): value for name, value in pairs if name.startswith("network.")}


def last_block(model: Any) -> Weights:
    pattern = re.compile(r"(.*\.encoder_layer_|network\.backbone\.blocks\.)\d+")  # torchvision's and timm's
    blocks = [name for name, _ in model.named_modules() if pattern.fullmatch(name)]
    if not blocks:
        raise UserError("--scope last-block needs a ViT backbone, such as vit_b_16.")
    return Weights(model, (f"{blocks[-1]}.",))


def last_norm(model: Any) -> Weights:
    last = Affine(model).parameters()[2 * len(Norms.fused(model.network)) - 1]
    name = next(name for name, each in model.named_parameters() if each is last)
    return Weights(model, (name.removesuffix("bias"),))


SCOPES: dict[str, Callable[[Any], Scope]] = {
    "affine": Affine,
    "bn": WholeNorm,
    "all": lambda model: Weights(model, ("",)),
    "last-block": last_block,
    "last-norm": last_norm,
}
