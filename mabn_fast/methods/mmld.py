"""MMLD (Matsuura and Harada, 2020): find pseudo-domains by clustering the images' styles, and hide them from
an adversary. An entropy loss keeps the classes apart meanwhile. It reads no domain labels.

As in the authors' code: Styles are the means and deviations of the first two stages. Both further losses rise
to weight 1 along DANN's ramp. The adversary weighs a cluster by its inverse size.

Our own: Online k-means at every step, with decay 0.9 and no PCA, where the authors cluster the whole set each
epoch. An all but empty cluster is given a new image.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mabn_fast.adaptation.online import entropy
from mabn_fast.data import Batch
from mabn_fast.engine import Update
from mabn_fast.methods.base import Method, Problem
from mabn_fast.methods.elapsed import Elapsed
from mabn_fast.methods.options import WeightedOptions
from mabn_fast.models.blocks import outputs_of, stages_of
from mabn_fast.models.network import Network
from mabn_fast.options import between, option

WIDTH, DECAY, EPS = 1024, 0.9, 1e-5
STARVED = 0.1  # of an even share of the images


@dataclass(frozen=True, kw_only=True)
class MmldOptions(WeightedOptions):
    clusters: int = option(3, "Pseudo-domains.", "joint", between(2, 1000))


class Mmld(Method):
    options: MmldOptions
    needs = ("classes",)
    totals: Tensor  # for each cluster, a moving sum of its images' styles, and last of their number

    def __init__(self, network: Network, task: Problem, options: MmldOptions) -> None:
        super().__init__(network, task, options)
        self.early = [stage[-1] for stage in stages_of(network.backbone)[:2]]
        self.register_buffer(
            "totals", torch.zeros(options.clusters, 2 * sum(b.width for b in self.early) + 1)
        )
        self.progress = Elapsed(options.joint_steps)
        self.adversary = nn.Sequential(
            *(nn.Linear(network.width, WIDTH), nn.ReLU(), nn.Dropout()),
            *(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Dropout()),
            nn.Linear(WIDTH, options.clusters),
        )

    def joint_updates(self) -> list[Update]:
        return [replace(self.joint_update(self.joint_loss), after=self.progress.advance)]

    def joint_loss(self, batch: Batch) -> Tensor:
        with outputs_of(self.early) as maps:
            features = self.network.backbone(batch.augmented())
        domains, sizes = self._cluster(maps)
        weight = self.penalty(1.0) * torch.tanh(5 * self.progress())  # 2 / (1 + exp(-10 p)) - 1
        opposed = features.detach() - weight * (features - features.detach())  # reverses the gradient
        logits = self.network.classifier(features)
        adversarial = F.cross_entropy(self.adversary(opposed), domains, weight=1 / sizes)
        return self.task.losses(logits, batch.labels).mean() + adversarial + weight * entropy(logits).mean()

    @torch.no_grad()
    def _cluster(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """A step of online k-means. Returns each image's cluster, and the clusters' sizes."""
        moments = [torch.var_mean(each.to(self.totals.dtype), (2, 3), correction=0) for each in maps]
        styles = torch.cat([part for var, mean in moments for part in (mean, (var + EPS).sqrt())], dim=1)
        sums, sizes = self.totals[:, :-1], self.totals[:, -1]
        domains = (styles[:, None] - sums / sizes.clamp(min=EPS)[:, None]).square().sum(2).argmin(1)
        # Cluster k, if it is all but empty, is also given image k. At the first step, they all are.
        starved = sizes <= STARVED * sizes.mean()
        seeds = torch.eye(len(styles), len(sizes), device=styles.device) * starved
        members = (F.one_hot(domains, len(sizes)) + seeds).clamp(max=1).to(styles.dtype)
        added = (members[..., None] * F.pad(styles, (0, 1), value=1.0)[:, None]).sum(0)
        self.add_up(added)
        self.totals.mul_(DECAY).add_(added)
        return domains, sizes.clamp(min=EPS)
