"""Epi-FCR (Li et al., 2019): each half of the network trains with a partner that doesn't know the domain.

Its features meet another domain's classifier (F) and a random one (R), and its classifier meets another
domain's features (C).

As in the authors' code: Weights 2, 0.05 and 0.1, after a warm-up of a sixth of the steps.

Our own: Every expert meets another's domain at each step, where the code draws one pair. Batch norm trains,
as in the other methods.
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.data import Batch
from mabn_fast.engine import Update
from mabn_fast.methods.base import Problem
from mabn_fast.methods.elapsed import Elapsed
from mabn_fast.methods.experts import ExpertOptions, WithExperts, other_groups, regrouped
from mabn_fast.methods.options import WeightedOptions
from mabn_fast.models.network import Network

FEATURES, CLASSIFIER, RANDOM = 2.0, 0.05, 0.1  # the authors' weights for ResNet-18
WARM_UP = 1 / 6  # of the steps, with no episodes


@dataclass(frozen=True, kw_only=True)
class EpiFcrOptions(ExpertOptions, WeightedOptions):
    pass


class EpiFcr(WithExperts):
    options: EpiFcrOptions

    def __init__(self, network: Network, task: Problem, options: EpiFcrOptions) -> None:
        super().__init__(network, task, options)
        self.experts: Any = nn.ModuleList(deepcopy(network) for _ in range(self.count))
        self.random = nn.Linear(network.width, network.classifier.out_features)  # never trained
        self.progress = Elapsed(options.joint_steps)

    def joint_updates(self) -> list[Update]:
        shared = self.update_by_expert(self.joint_loss, self.network.parameters())
        experts = self.update_by_expert(self.experts_loss, self.experts.parameters())
        return [experts, replace(shared, after=self.progress.advance)]

    def experts_loss(self, batch: Batch) -> Tensor:
        return self._risk(_each(self.experts, batch.augmented()), batch.labels)

    def joint_loss(self, batch: Batch) -> Tensor:
        images, classify = batch.augmented(), self.network.classifier
        features = self.network.backbone(images)
        others = other_groups(batch)  # expert e meets the images of group others[e]
        labels = regrouped(batch.labels, others)
        their_outputs = _each([expert.classifier for expert in self.experts], regrouped(features, others))
        their_features = _each([expert.backbone for expert in self.experts], regrouped(images, others))
        # The authors add one pair of domains to the sum over all domains. This is the mean of that.
        pairs = FEATURES * self._risk(their_outputs, labels)
        pairs += CLASSIFIER * self._risk(classify(their_features), labels)
        episodes = pairs / self.count + RANDOM * self._risk(self.random(features), batch.labels)
        weight = self.penalty(1.0) * (self.progress() >= WARM_UP)
        return self._risk(classify(features), batch.labels) + weight * episodes

    def _risk(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.task.losses(outputs, labels).mean()


def _each(modules: list[nn.Module], values: Tensor) -> Tensor:
    """Module e on group e."""
    return torch.cat([module(own) for module, own in zip(modules, values.chunk(len(modules)), strict=True)])
