"""BYOL (Grill et al., 2020): predict one view's target projection from the other view."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mabn_fast.models.auxiliary import Auxiliary, SomeViews, Views


class Byol(Auxiliary):
    copies = 2

    def __init__(
        self,
        backbone: nn.Module,
        width: int,
        hidden: int,
        output: int,
        decay: float,
        own_target: bool,
        predicts: bool,
    ) -> None:
        super().__init__()
        self.head = nn.Sequential(_mlp(width, hidden, output), _mlp(output, hidden, output))
        self.target = deepcopy(nn.Sequential(backbone, self.projector)).requires_grad_(False)
        self.decay, self.own_target, self.predicts = decay, own_target, predicts

    @property
    def projector(self) -> nn.Module:
        return self.head.get_submodule("0")

    def forward(self, backbone: nn.Module, batch: Views) -> tuple[Tensor, Tensor]:
        views = _both_views(batch)
        features = backbone(views)
        projections = self.projector(features)
        if self.own_target and not self.training:
            targets = projections.detach()
        elif (kept := batch.kept("targets")) is not None:
            targets = torch.cat(kept.unbind(1))
        else:
            with torch.no_grad():
                targets = self.target(views)
        predictions = self.head.get_submodule("1")(projections)  # even if unused, as its norm is measured
        if not (self.predicts or self.training):  # it leaves an error that averages zero: a gradient of noise
            predictions = projections
        count = len(views) // 2
        distances = 2 - 2 * F.cosine_similarity(predictions, targets.roll(count, 0))
        return features[:count], distances.view(2, count).sum(0)

    @torch.no_grad()
    def prepared(self, batch: SomeViews) -> SomeViews:
        batch = batch.keeping(augmented=batch.augmented(), distorted=batch.distorted())
        if self.own_target:
            return batch
        return batch.keeping(targets=self.target(_both_views(batch)).unflatten(0, (2, -1)).transpose(0, 1))

    @torch.no_grad()
    def follow(self, backbone: nn.Module) -> None:
        online: list[Tensor] = [*backbone.parameters(), *self.projector.parameters()]
        torch._foreach_lerp_(list(self.target.parameters()), online, 1 - self.decay)

    def catch_up(self, backbone: nn.Module) -> None:
        self.target.load_state_dict(nn.Sequential(backbone, self.projector).state_dict())


def _both_views(batch: Views) -> Tensor:
    return torch.cat([batch.augmented(), batch.distorted()])  # the mild view also serves the main task


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(True),
        nn.Linear(hidden, outputs),
    )
