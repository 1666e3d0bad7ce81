"""One protocol for the norms of a model: their gamma and beta as table columns, and calls with others.

    norms = Norms.every(model)
    with norms.lend(norms.columns(tables, domain)):
        model(images)

A fused layer applies what it is lent in its kernel. A stock layer or group norm serves all domains in
one call. Any other norm runs its own `forward`, once a domain.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from mabn_fast.functional import domain_batch_norm, frozen_batch_norm
from mabn_fast.functional.arguments import ActivationLike
from mabn_fast.functional.convolution_norm import FrozenNorm, HandedOver, MeasuringNorm
from mabn_fast.functional.modes import current_checkpoint
from mabn_fast.functional.statistics import Measurable
from mabn_fast.nn.batch_norm import FusedBatchNorm
from mabn_fast.nn.domain_affine import by_domain, ends_in_affine
from mabn_fast.nn.fusable import Fusable
from mabn_fast.nn.fusion.layers import NORMS

Pair = tuple[Tensor, Tensor]

_NEGLIGIBLE = 1e-12  # a gamma whose inverse square fp32 still holds


class Columns(NamedTuple):
    """What one norm is lent. Each table is [C], or [D, C] with image n in row `domain[n]`."""

    gamma: Tensor
    beta: Tensor
    domain: Tensor | None = None
    statistics: Pair | Literal["batch"] | None = None
    """A mean and a variance, or each domain's own. None leaves the choice to the layer's mode."""


class Measuring(NamedTuple):
    """Columns that depend on no more of a norm's input than each image's moments, which a convolution may
    then give in its place. They leave the statistics to the layer."""

    columns: Callable[[int, Measurable], Columns]
    are_its_own: bool = False  # always, so the convolution can apply them at once


class Norm:
    """A module that normalises each channel, then scales and shifts it."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def eps(self) -> float:
        return getattr(self.module, "eps", 1e-5)  # transformers' frozen norms have it only in their code

    @property
    def stored(self) -> Pair | None:
        """The running mean and variance. Layer and group norm have none."""
        mean, var = getattr(self.module, "running_mean", None), getattr(self.module, "running_var", None)
        return (mean, var) if isinstance(mean, Tensor) and isinstance(var, Tensor) else None

    @property
    def width(self) -> int:
        return self._like.numel()

    @property
    def affine(self) -> Pair:
        """A missing gamma reads as 1, and a missing beta as 0."""
        gamma, beta = getattr(self.module, "weight", None), getattr(self.module, "bias", None)
        return (
            torch.ones_like(self._like) if gamma is None else gamma.flatten(),
            torch.zeros_like(self._like).flatten() if beta is None else beta.flatten(),
        )

    @property
    def _like(self) -> Tensor:
        gamma = getattr(self.module, "weight", None)
        return self.module.running_var if gamma is None else gamma

    def state_for(self, gamma: Tensor, beta: Tensor) -> dict[str, Tensor]:
        """By name, the module's tensors with which it computes this affine. Statistics stand in for what
        it lacks. No variance can stand in for a negative gamma, so that gives NaN."""
        own = {name: getattr(self.module, name, None) for name in ("weight", "bias")}
        state = {"weight": gamma, "bias": beta}
        if (stored := self.stored) and any(tensor is None for tensor in own.values()):
            # Statistics act through gamma. Where they must and it is 0, a negligible one takes its place.
            scale = torch.where(
                gamma == 0, _NEGLIGIBLE, gamma.to(torch.promote_types(gamma.dtype, torch.float32))
            )
            deviation = (stored[1].to(scale.dtype) + self.eps).sqrt() / scale
            if own["weight"] is None:
                variance = torch.where(scale > 0, deviation.square() - self.eps, torch.nan)
                own["running_var"], state["running_var"] = stored[1], variance
            if own["bias"] is None:
                own["running_mean"], state["running_mean"] = stored[0], stored[0] - beta * deviation
                state["weight"] = torch.where(beta == 0, gamma, scale)
        return {name: state[name].to(t.dtype).view_as(t) for name, t in own.items() if t is not None}


class Norms(list[Norm]):
    """Some of a model's norms, in `modules()` order. Side by side, their channels are a table's columns."""

    def __init__(self, model: nn.Module, chosen: Callable[[Any], bool]) -> None:
        super().__init__([Norm(module) for module in model.modules() if chosen(module)])
        self.model = model

    @classmethod
    def fused(cls, model: nn.Module) -> Self:
        """The columns of `affine_table`, and of the sites that trained runs make."""
        return cls(model, lambda module: isinstance(module, FusedBatchNorm) and module.weight is not None)

    @classmethod
    def every(cls, model: nn.Module) -> Self:
        """Batch, frozen, layer, group and instance norms, converted or not. The model is in eval mode."""
        return cls(model, _is_norm)

    def table(self) -> Tensor:
        """[2, channels]: a copy of gamma and beta, through which gradients reach them."""
        return joined([norm.affine for norm in self])

    def stored(self) -> Tensor:
        """[2, channels]: running means and variances, or 0 and 1 where a norm has none."""
        return joined([n.stored or (n.affine[1] * 0, torch.ones_like(n.affine[1])) for n in self])

    def split(self, tables: Tensor) -> list[Pair]:
        """Each norm's two [D, C] slices. One split, so that the backward pass is one concatenation."""
        widths = [norm.width for norm in self]
        if tables.shape[1:] != (2, sum(widths)):
            raise ValueError(f"tables must be [D, 2, {sum(widths)}] for this model, not {list(tables.shape)}")
        pieces = tables.flatten(1).split(widths * 2, dim=1)
        return list(zip(pieces[: len(self)], pieces[len(self) :], strict=True))

    def columns(
        self, tables: Tensor, domain: Tensor | None, statistics: Literal["batch"] | None = None
    ) -> list[Columns]:
        return [Columns(*affine, domain, statistics) for affine in self.split(tables)]

    @contextmanager
    def lend(
        self,
        columns: Sequence[Columns] | Callable[[int, Tensor], Columns] | Measuring,
        thread: int | None = None,
    ) -> Iterator[dict[int, Pair]]:
        """Norm i computes with `columns[i]` or, if they depend on its input, with `columns(i, x)`.

        Yields the statistics that each norm has last used, by its index. Like `torch.func.functional_call`,
        this changes the modules while it lasts. Given a `thread`, they refuse any other.
        """
        seen: dict[int, Pair] = {}
        has_backward = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        allowed = (None, current_checkpoint()) if has_backward else None
        measuring = columns if isinstance(columns, Measuring) else None
        source: Any = measuring.columns if measuring else columns
        with ExitStack() as stack:
            for i, norm in enumerate(self):
                lent = partial(source, i) if callable(source) else source[i]
                loan = Loan(norm, lent, seen, i, allowed, thread, measuring)
                if isinstance(norm.module, Fusable):
                    stack.enter_context(_shadowed(norm.module, {"_loan": loan}))
                else:
                    forward = partial(loan.through, norm.module.forward)
                    stack.enter_context(_shadowed(norm.module, {"forward": forward}))
                    # torch's transformer layers skip the calls of their norms, unless these have a hook.
                    stack.enter_context(norm.module.register_forward_pre_hook(lambda *_: None))
            yield seen


@dataclass
class Loan:
    """One norm's part of `Norms.lend`."""

    norm: Norm
    columns: Columns | Callable[[Any], Columns]
    seen: dict[int, Pair]
    index: int
    checkpoints: tuple[object, ...] | None  # those that it may run in; None if no backward pass can follow
    thread: int | None
    measuring: Measuring | None

    def fused(self, x: Tensor, residual: Tensor | None, activation: ActivationLike) -> Tensor:
        gamma, beta, domain, statistics = self._columns_for(x)
        module, tail = self.norm.module, (residual, activation, self.norm.eps)
        if statistics is None and not (module.training and isinstance(module, FusedBatchNorm)):
            statistics = self.norm.stored
        if isinstance(statistics, tuple):
            self.seen[self.index] = statistics
            return frozen_batch_norm(x, statistics[0], statistics[1], gamma, beta, domain, *tail)
        y, mean, var = domain_batch_norm(x, gamma, beta, domain, _rows(gamma), *tail)
        self.seen[self.index] = mean, var
        return y

    def as_frozen(self) -> HandedOver | None:
        """None if the columns or the statistics depend on the norm's input, which doesn't exist yet."""
        if isinstance(self.columns, Columns):
            return self._frozen(self.columns)
        if (
            not self.measuring
            or torch.is_grad_enabled()
            or not (own := self._frozen(Columns(*self.norm.affine)))
        ):
            return None

        def given(moments: Measurable) -> FrozenNorm:
            return FrozenNorm(own.mean, own.var, *self._columns_for(moments)[:3], own.eps)

        return MeasuringNorm(given, own if self.measuring.are_its_own else None)

    def _frozen(self, columns: Columns) -> FrozenNorm | None:
        gamma, beta, domain, statistics = columns
        module = self.norm.module
        if statistics is None and not (module.training and isinstance(module, FusedBatchNorm)):
            statistics = self.norm.stored
        if not isinstance(statistics, tuple):
            return None
        self._check_caller()
        self.seen[self.index] = statistics
        return FrozenNorm(statistics[0], statistics[1], gamma, beta, domain, self.norm.eps)

    def through(self, forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A norm of any other class may compute anything, so it gets other tensors and runs as it is."""
        gamma, beta, domain, statistics = self._columns_for(x)
        if (stored := self.norm.stored) and statistics is not None:
            if not isinstance(statistics, tuple):
                statistics = domain_batch_norm(x, gamma, beta, domain, _rows(gamma))[1:]
            self.seen[self.index] = statistics
            gamma, beta = folded_affine((gamma, beta), statistics, stored, self.norm.eps)
        gamma, beta = torch.broadcast_tensors(*torch.atleast_2d(gamma, beta))

        def run(gamma: Tensor, beta: Tensor, images: Tensor) -> Tensor:
            with _shadowed(self.norm.module, self.norm.state_for(gamma, beta)):
                return forward(images, *args, **kwargs)

        if domain is None or len(gamma) == 1:
            return run(gamma[0], beta[0], x)
        if ends_in_affine(forward) and not (args or kwargs):
            one = gamma.new_ones(gamma.shape[1])
            beta = torch.zeros_like(beta) if self.norm.module.bias is None else beta
            return by_domain(forward, partial(run, one, one * 0), x, gamma, beta, domain)
        if not 0 <= domain.min() <= domain.max() < len(gamma):
            raise IndexError(f"a domain index is out of range for {len(gamma)} domains")
        parts = [run(gamma[row], beta[row], x[domain == row]) for row in domain.unique().tolist()]
        return torch.cat(parts)[domain.argsort(stable=True).argsort()]

    def _check_caller(self) -> None:
        check_thread(self.thread)
        if self.checkpoints and current_checkpoint() not in self.checkpoints:
            raise RuntimeError(
                "affine_call can't run a model that checkpoints its batch norms: they would be recomputed "
                "without the tables. Put the checkpoint around affine_call instead"
            )

    def _columns_for(self, x: Measurable) -> Columns:
        self._check_caller()
        columns = self.columns if isinstance(self.columns, Columns) else self.columns(x)
        domain = columns.domain
        if domain is None or domain.shape == x.shape[:1]:
            return columns
        # The first axis holds regions or tokens, whose images we can't tell. With one domain we needn't.
        if _rows(columns.gamma) == 1:
            return columns._replace(domain=None)
        if len(only := domain.unique()) != 1:
            raise ValueError(
                f"domain has one index an image, {len(domain)} in all, but a norm got {len(x)} rows. "
                "If those are regions or tokens, give the model one domain at a time"
            )
        return columns._replace(domain=only.expand(len(x)))


def check_thread(borrower: int | None) -> None:
    if borrower is not None and not torch.compiler.is_compiling() and borrower != threading.get_ident():
        raise RuntimeError(
            "another thread's affine_call is using this model. Give each thread its own convert(model), "
            "which shares the weights"
        )


def joined(pairs: Sequence[Sequence[Tensor]] | Mapping[int, Sequence[Tensor]]) -> Tensor:
    """Each norm's two [..., C] tensors, by its index, as one [..., 2, channels]. Undoes `Norms.split`."""
    first, second = zip(*(pairs[i] for i in range(len(pairs))), strict=True)
    return torch.stack([torch.cat(first, dim=-1), torch.cat(second, dim=-1)], dim=-2)


def folded_affine(
    affine: Sequence[Tensor], statistics: Sequence[Tensor], stored: Sequence[Tensor], eps: Tensor | float
) -> Pair:
    """The gamma and beta that do, with `stored`, what `affine` does with `statistics`."""
    (gamma, beta), (mean, var), (stored_mean, stored_var) = affine, statistics, stored
    scale = gamma * (var + eps).rsqrt()
    return scale * (stored_var.to(scale.dtype) + eps).sqrt(), beta + scale * (stored_mean - mean)


def _is_norm(module: nn.Module) -> bool:
    gamma = getattr(module, "weight", None)
    if gamma is not None and "weight" not in module._parameters | module._buffers:
        return False  # pruned or parametrised: it would work its gamma out again
    if stored := Norm(module).stored:
        return stored[0].dim() == 1 and (gamma is None or gamma.shape == stored[0].shape)
    return isinstance(module, NORMS) and gamma is not None


def _rows(table: Tensor) -> int:
    return len(table) if table.dim() == 2 else 1


@contextmanager
def _shadowed(module: nn.Module, values: dict[str, Any]) -> Iterator[None]:
    """Instance attributes hide parameters and buffers, which other modules may share, without a write."""
    own = module.__dict__
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)
