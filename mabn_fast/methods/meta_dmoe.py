"""Meta-DMoE (Zhong et al., 2022): a student adapts to a domain by distilling a mixture of experts.

The student, the experts and their aggregator are trained in turn, and then the student and the aggregator
are meta-trained through the distillation step.

As in the authors' code: One transformer layer of 16 heads, without the episode's own expert. One SGD step on
all of the student's features, differentiated through. Each benchmark's settings.

Our own: The experts, and then the aggregator, train for `--joint-steps` over the number of experts, at
`--joint-lr`. The outer loss sums over `--meta-batch` domains, whose images are not augmented.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from mabn_fast.data import Batch
from mabn_fast.engine import Stage, Tensors, Update
from mabn_fast.methods.base import Problem, from_pools
from mabn_fast.methods.experts import ExpertOptions, WithExperts
from mabn_fast.methods.options import MamlOptions
from mabn_fast.models.network import Network
from mabn_fast.nn.inner_step import inner_gradients, refusing_checkpoints
from mabn_fast.options import FRACTION, option

HEADS, DROPOUT = 16, 0.1


@dataclass(frozen=True, kw_only=True)
class MetaDmoeOptions(ExpertOptions, MamlOptions):
    inner_limit: float = option(
        0.0,
        "Shorten an inner step that would remove more than this share of its loss, to first order. 0 for "
        "no limit, as in the presets and with --inner-lr. The demo and your own --data choose 0.01.",
        "test",
        FRACTION,
    )
    aggregator_share: float = option(
        1 / 30, "The aggregator's rate in the meta stage, as a multiple of --meta-lr.", "meta"
    )


class MetaDmoe(WithExperts):
    options: MetaDmoeOptions

    def __init__(self, network: Network, task: Problem, options: MetaDmoeOptions) -> None:
        super().__init__(network, task, options)
        width = network.width
        self.experts = nn.ModuleList(deepcopy(network) for _ in range(self.count))
        self.aggregator = nn.TransformerEncoderLayer(
            width, math.gcd(HEADS, width), 2 * width, DROPOUT, "gelu", batch_first=True, norm_first=True
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, network.classifier.out_features))

    @classmethod
    def follows_any_training(cls) -> bool:
        """Experts made from a trained network would all know every source domain."""
        return False

    def stages(self) -> list[Stage]:
        student, meta = super().stages()
        steps = math.ceil(student.steps / self.count)  # together they see as much as the student
        experts = [
            from_pools(self.joint_update(partial(self.expert_loss, expert), expert.parameters(), 1), pool)
            for expert, pool in zip(self.experts, self.pools, strict=True)
        ]
        aggregator = self.joint_update(
            self.aggregator_loss, [*self.aggregator.parameters(), *self.head.parameters()]
        )
        return [
            student,
            Stage("experts", steps, self, experts, "cosine"),
            Stage("aggregator", steps, self, [aggregator], "cosine"),
            meta,
        ]

    def joint_updates(self) -> list[Update]:
        return [self.joint_update(self.joint_loss, self.network.parameters())]

    def expert_loss(self, expert: nn.Module, batch: Batch) -> Tensor:
        return self.task.losses(expert(batch.augmented()), batch.labels).mean()

    def aggregator_loss(self, batch: Batch) -> Tensor:
        return self.task.losses(self.head(self._knowledge(batch.augmented())), batch.labels).mean()

    def meta_updates(self) -> list[Update]:
        rate = self.options.meta_lr
        update = self.meta_update(self.meta_loss, self.network.parameters(), rate)
        update.parameters.append(([*self.aggregator.parameters()], self.options.aggregator_share * rate))
        return [update]

    @refusing_checkpoints()
    def meta_loss(self, episodes: Batch) -> Tensor:
        """With no augmentation: the frozen statistics are those of plain images, and weights that made up
        for the difference would be wrong at test time."""
        losses = []
        for episode in episodes.each_group():
            support, query = episode.split(self.options.support)
            images, own = support.plain(), episode.domains[:1] % self.count
            adapted = self._distilled(self._weights(), images, self._knowledge(images, without=own), True)
            losses.append(self.task.losses(self.predict(query.plain(), adapted), query.labels).mean())
        return torch.stack(losses).sum()

    def adapt(self, support: Batch) -> Tensors:
        weights = {name: weight.detach().requires_grad_() for name, weight in self._weights().items()}
        chunks = support.plain().split(support.size)
        sites = [self._distilled(weights, images, self._knowledge(images), False) for images in chunks]
        return {name: torch.stack([site[name].detach() for site in sites]) for name in weights}

    def _weights(self) -> Tensors:
        """The student's feature extractor adapts, and its classifier doesn't."""
        return dict(self.network.backbone.named_parameters("backbone"))

    def _knowledge(self, images: Tensor, without: Tensor | None = None) -> Tensor:
        """The experts' features, aggregated. Without its own expert, a source is like an unseen domain."""
        with torch.no_grad():
            backbones = (expert.get_submodule("backbone").eval() for expert in self.experts)
            features = torch.stack([backbone(images) for backbone in backbones], dim=1)
        if without is not None:
            others = (without + torch.arange(1, self.count, device=without.device)) % self.count
            features = features.index_select(1, others)
        return self.aggregator(features).mean(1)

    @torch.enable_grad()
    def _distilled(self, weights: Tensors, images: Tensor, knowledge: Tensor, create_graph: bool) -> Tensors:
        own = {name.removeprefix("backbone."): weight for name, weight in weights.items()}
        with sdpa_kernel(SDPBackend.MATH):  # the fused attention kernels have no second derivative
            loss = F.mse_loss(functional_call(self.network.backbone, own, images), knowledge)
        gradients = inner_gradients(loss, list(weights.values()), create_graph)
        rate = self._inner_rate(loss, gradients)
        return {name: w - rate * g for (name, w), g in zip(weights.items(), gradients, strict=True)}

    @torch.no_grad()
    def _inner_rate(self, loss: Tensor, gradients: Sequence[Tensor]) -> Tensor | float:
        """Polyak's bound. With statistics frozen, a loss can be thousands of times steeper in one network
        than in another, so no one rate suits them all."""
        rate, limit = self.options.inner_lr, self.options.inner_limit
        if not limit:
            return rate
        slope = torch.nn.utils.get_total_norm(gradients).square()
        return (limit * loss / slope).nan_to_num().clamp(max=rate)
