"""MABN, as published: Wu et al., "Test-Time Domain Adaptation by Learning Domain-Aware Batch
Normalization", arXiv:2312.10165. Equation and line numbers are the paper's."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from mabn_fast import convert
from mabn_fast.methods.base import Method, Site, Task, Update, group_means
from mabn_fast.methods.options import Options
from mabn_fast.methods.scopes import SCOPES, Finish, Losses, Scope
from mabn_fast.models.auxiliary import Auxiliary, Batch
from mabn_fast.models.byol import Byol
from mabn_fast.models.mae import MaskedAutoencoder
from mabn_fast.models.network import Network
from mabn_fast.models.rotation import Rotation


class Mabn(Method):
    adapts_on = "support"

    def __init__(self, network: Network, task: Task, options: Options) -> None:
        super().__init__(network, task, options)
        self.auxiliary = convert(_auxiliary(network, options))
        self.scope: Scope = SCOPES[options.scope](_Branches(network, self.auxiliary, task))
        self.serves_tables = options.scope in ("affine", "bn")

    def joint_loss(self, batch: Batch) -> Tensor:
        features, self_supervised = self.auxiliary(self.network.backbone, batch)
        main = self.task.losses(self.network.classifier(features), batch.labels)
        return (main + self.options.auxiliary_weight * self_supervised).mean()  # Eq. 2

    def meta_loss(self, episodes: Batch) -> Tensor:
        support, query = episodes.split(self.options.support)
        start = self.scope.start(episodes.groups)
        adapted, finish = self._inner_loop(start, support, second_order=not self.options.first_order)
        adapted = finish(adapted)
        halves = query.split(query.size // 2) if query.size > 1 else [query]
        return torch.stack([self._query_loss(adapted, half) for half in halves]).sum() / query.size  # Eq. 4

    def _query_loss(self, values: list[Tensor], query: Batch) -> Tensor:
        """It is differentiated here and now, so that its activations are freed before the next are made."""
        leaves = [value.detach().requires_grad_() for value in values]
        main, self_supervised = self.scope.on_query(leaves, query)
        loss = (main + self.options.auxiliary_weight * self_supervised).sum()
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        return loss.detach() + sum(
            ((v - v.detach()) * g).sum() for v, g in zip(values, gradients, strict=True)
        )

    def adapt(self, support: Batch) -> Site:
        values, finish = self._adapted(support)
        return self.scope.site([value.detach() for value in finish(values)])

    def adapt_for_batch_statistics(self, support: Batch) -> Site:
        """With no statistics folded in, as whoever normalises each batch would correct for them twice."""
        return self.scope.site([value.detach() for value in self._adapted(support)[0]])

    @torch.enable_grad()
    def _adapted(self, support: Batch) -> tuple[list[Tensor], Finish]:
        start = [value.detach().requires_grad_() for value in self.scope.start(support.groups)]
        return self._inner_loop(start, support, second_order=False)

    def _inner_loop(
        self, values: list[Tensor], support: Batch, second_order: bool
    ) -> tuple[list[Tensor], Finish]:
        for _ in range(self.options.inner_steps):
            (_, self_supervised), finish = self.scope.on_support(values, support)
            # A domain's loss depends on its own values alone, so the sum's gradient holds every domain's.
            loss = group_means(self_supervised, support).sum()
            gradients = torch.autograd.grad(
                loss, values, create_graph=second_order, retain_graph=True, materialize_grads=True
            )
            values = [v - self.options.inner_lr * g for v, g in zip(values, gradients, strict=True)]  # Eq. 3
        return values, finish

    def observe(self, batch: Batch) -> None:
        self.joint_loss(batch)

    def joint_updates(self) -> list[Update]:
        trained = [*self.network.parameters(), *self.auxiliary.head.parameters()]
        return [replace(self.joint_update(self.joint_loss, trained), after=self._follow)]

    def head_updates(self) -> list[Update]:
        def loss(batch: Batch) -> Tensor:
            self.network.eval()
            return self.auxiliary(self.network.backbone, batch)[1].mean()

        self.auxiliary.catch_up(self.network.backbone)
        return [replace(self.joint_update(loss, self.auxiliary.head.parameters()), after=self._follow)]

    def meta_updates(self) -> list[Update]:
        return [self.meta_update(self.meta_loss, self.scope.parameters(), self.options.meta_lr)]

    def _follow(self) -> None:
        self.auxiliary.follow(self.network.backbone)


class _Branches(nn.Module):
    """Both losses of Eq. 2, as a module that holds all that may adapt: BYOL's target is left out."""

    def __init__(self, network: Network, auxiliary: Auxiliary, task: Task) -> None:
        super().__init__()
        self.network, self.head, self.copies = network, auxiliary.head, auxiliary.copies
        self.self_supervise, self.task = auxiliary.forward, task

    def forward(self, batch: Batch) -> Losses:
        features, self_supervised = self.self_supervise(self.network.backbone, batch)
        return self.task.losses(self.network.classifier(features), batch.labels), self_supervised


def _auxiliary(network: Network, options: Options) -> Auxiliary:
    if options.auxiliary == "rotation":
        return Rotation(network.width)
    if options.auxiliary == "mae":
        return MaskedAutoencoder(network.backbone, options.head_output)
    widths = network.width, options.head_hidden, options.head_output
    return Byol(network.backbone, *widths, options.ema, options.byol_target == "own")
