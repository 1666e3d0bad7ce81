"""MABN, as published: Wu et al., "Test-Time Domain Adaptation by Learning Domain-Aware Batch
Normalization", arXiv:2312.10165. Equation and line numbers are the paper's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from mabn_fast import convert
from mabn_fast.data import Batch
from mabn_fast.engine import Stage, Tensors, Update
from mabn_fast.engine.stage import Schedule
from mabn_fast.errors import UserError
from mabn_fast.functional.packed import private_graph
from mabn_fast.methods.base import Method, Problem, group_means
from mabn_fast.methods.options import MamlOptions
from mabn_fast.methods.own_adaptation import OwnAdaptation
from mabn_fast.methods.scopes import SCOPES, Carry, Losses, Scope, Weights
from mabn_fast.models.auxiliary import Auxiliary
from mabn_fast.models.byol import Byol
from mabn_fast.models.mae import MaskedAutoencoder
from mabn_fast.models.network import Network
from mabn_fast.models.rotation import Rotation
from mabn_fast.nn.inner_step import inner_gradients, refusing_checkpoints
from mabn_fast.options import FRACTION, between, option

_PASS_PIXELS = 4 * 224**2  # in one pass over the query, on a CPU. Fewer would be slower


@dataclass(frozen=True, kw_only=True)
class MabnOptions(MamlOptions):
    schedule: Schedule = "plateau"
    inner_steps: int = option(1, "Gradient steps in one adaptation.", "test", between(1, 1000))
    first_order: bool = option(False, "Drop the second-order term of the meta-gradient.", "meta")
    scope: Literal["affine", "bn", "all", "last-block", "last-norm"] = option(
        "affine",
        "Adapt gamma and beta; those and the statistics; every weight; a ViT's last block; or the last norm.",
        "meta",
    )
    auxiliary: Literal["byol", "rotation", "mae"] = option("byol", "The self-supervised task.", "head shape")
    auxiliary_weight: float = option(0.1, "Lambda in Eq. 2.", "both stages", risk="overflow")
    head_hidden: int = option(4096, "Hidden width of BYOL's two heads.", "head shape", between(1, 2**16))
    head_output: int = option(
        256,
        "Output width of BYOL's two heads, and the width of MAE's decoder.",
        "head shape",
        between(1, 2**13),
    )
    head_steps: int = option(
        200, "Steps that train the heads, if the network was trained without them.", "heads"
    )
    ema: float = option(0.99, "Decay of BYOL's target network.", "heads", FRACTION)
    byol_target: Literal["ema", "own"] = option(
        "ema",
        "After the joint stage, BYOL's targets come from the frozen average or from the model itself.",
        "both stages",
    )
    predictor: bool = option(True, "BYOL keeps its predictor after the joint stage.", "meta")
    learned_head: bool = option(
        False, "The meta stage trains the self-supervised head to give a better step.", "meta"
    )


class Mabn(Method):
    options: MabnOptions

    def __init__(self, network: Network, task: Problem, options: MabnOptions) -> None:
        super().__init__(network, task, options)
        self.auxiliary = convert(_auxiliary(network, options))
        self.scope: Scope = SCOPES[options.scope](_Branches(network, self.auxiliary, task))

    @classmethod
    def check(cls, options: MabnOptions) -> None:
        if options.learned_head and options.first_order:
            raise UserError("--learned-head learns by the second order, which --first-order drops.")
        if not options.predictor and options.auxiliary != "byol":
            raise UserError("--no-predictor is for --auxiliary byol.")

    def joint_loss(self, batch: Batch) -> Tensor:
        features, self_supervised = self.auxiliary(self.network.backbone, batch)
        main = self.task.losses(self.network.classifier(features), batch.labels)
        return (main + self.options.auxiliary_weight * self_supervised).mean()  # Eq. 2

    def meta_loss(self, episodes: Batch) -> Tensor:
        support, query = self.auxiliary.prepared(episodes).split(self.options.support)
        start = self.scope.start(episodes.groups)
        adapted, carry = self._inner_loop(start, support, second_order=not self.options.first_order)
        adapted = carry(adapted)
        # Linearised, the query's loss reaches a learned head only through the step, as is meant.
        if len(parts := self.query_parts(query)) == 1 and not self.options.learned_head:
            return self._query_loss(adapted, query) / query.size  # Eq. 4
        losses = [_linearised(partial(self._query_loss, query=part), adapted) for part in parts]
        return torch.stack(losses).sum() / query.size

    @staticmethod
    def query_parts(query: Batch) -> list[Batch]:
        """Several passes need less memory than one, and a CPU pays little for their launches."""
        images = query.tensors["images"]
        if not images.is_cpu or query.size == 1:
            return [query]
        count = max(1, min(query.size // 2, _PASS_PIXELS // images[:, 0, 0].numel()))
        parts = []
        while query.size >= 2 * count:
            part, query = query.split(count)
            parts.append(part)
        return [*parts, query]

    def _query_loss(self, values: list[Tensor], query: Batch) -> Tensor:
        with private_graph():
            main, self_supervised = self.scope.on_query(values, query)
        return (main + self.options.auxiliary_weight * self_supervised).sum()

    def adapt(self, support: Batch) -> Tensors:
        values, carry = self._adapted(support)
        return self.scope.site([value.detach() for value in carry(values)])

    def before_batch_statistics(self) -> OwnAdaptation:
        """With no statistics folded in, as whoever normalises each batch would correct for them twice."""
        return OwnAdaptation(self._adapt_unfolded, self.task.preprocessing, self.task.seed)

    def _adapt_unfolded(self, support: Batch) -> Tensors:
        return self.scope.site([value.detach() for value in self._adapted(support)[0]])

    @torch.enable_grad()
    def _adapted(self, support: Batch) -> tuple[list[Tensor], Carry]:
        start = [value.detach().requires_grad_() for value in self.scope.start(support.groups)]
        return self._inner_loop(start, self.auxiliary.prepared(support), second_order=False)

    def _inner_loop(
        self, values: list[Tensor], support: Batch, second_order: bool
    ) -> tuple[list[Tensor], Carry]:
        for _ in range(self.options.inner_steps):
            with private_graph():
                (_, self_supervised), carry = self.scope.on_support(values, support)
            # A domain's loss depends on its own values alone, so the sum's gradient holds every domain's.
            loss = group_means(self_supervised, support).sum()
            gradients = inner_gradients(loss, values, second_order, retain_graph=True, materialize_grads=True)
            values = [v - self.options.inner_lr * g for v, g in zip(values, gradients, strict=True)]  # Eq. 3
        return values, carry

    def observe(self, batch: Batch) -> None:
        self.joint_loss(batch)

    def joint_updates(self) -> list[Update]:
        trained = [*self.network.parameters(), *self.auxiliary.head.parameters()]
        return [replace(self.joint_update(self.joint_loss, trained), after=self._follow)]

    def stages(self) -> list[Stage]:
        joint, meta = super().stages()
        return [joint, head_stage(self, self.auxiliary, self.options.head_steps), meta]

    def meta_updates(self) -> list[Update]:
        head = self.auxiliary.head.parameters() if self.options.learned_head else ()
        trained = dict.fromkeys([*self.scope.parameters(), *head])
        loss = refusing_checkpoints()(self.meta_loss) if isinstance(self.scope, Weights) else self.meta_loss
        return [self.meta_update(loss, trained, self.options.meta_lr)]

    def _follow(self) -> None:
        self.auxiliary.follow(self.network.backbone)


def _linearised(loss: Callable[[list[Tensor]], Tensor], values: list[Tensor]) -> Tensor:
    """`loss(values)`, with the same value and gradient, but with its activations already freed.

    The gradient g is taken now. What is returned is the tangent L(v0) + g . (v - v0), at v0 = v. Its own
    gradient is g, which a later backward pass carries on through whatever made `values`.
    """
    fixed = [value.detach().requires_grad_() for value in values]
    result = loss(fixed)
    gradients = torch.autograd.grad(result, fixed, materialize_grads=True)
    return result.detach() + sum(((v - v.detach()) * g).sum() for v, g in zip(values, gradients, strict=True))


def head_stage(method: Method, auxiliary: Auxiliary, steps: int) -> Stage:
    """Trains the self-supervised heads of a network that came without, and leaves the network as it is."""
    backbone = method.network.backbone

    def loss(batch: Batch) -> Tensor:
        method.network.eval()
        return auxiliary(backbone, batch)[1].mean()

    update = replace(
        method.joint_update(loss, auxiliary.head.parameters()), after=lambda: auxiliary.follow(backbone)
    )
    return Stage("heads", steps, method, [update], prepare=lambda: auxiliary.catch_up(backbone))


class _Branches(nn.Module):
    """Both losses of Eq. 2, as a module that holds all that may adapt: BYOL's target is left out."""

    def __init__(self, network: Network, auxiliary: Auxiliary, task: Problem) -> None:
        super().__init__()
        self.network, self.head, self.copies = network, auxiliary.head, auxiliary.copies
        self.self_supervise, self.task = auxiliary.forward, task

    def forward(self, batch: Batch) -> Losses:
        features, self_supervised = self.self_supervise(self.network.backbone, batch)
        return self.task.losses(self.network.classifier(features), batch.labels), self_supervised


def _auxiliary(network: Network, options: MabnOptions) -> Auxiliary:
    if options.auxiliary == "rotation":
        return Rotation(network.width)
    if options.auxiliary == "mae":
        return MaskedAutoencoder(network.backbone, options.head_output)
    widths = network.width, options.head_hidden, options.head_output
    return Byol(network.backbone, *widths, options.ema, options.byol_target == "own", options.predictor)
