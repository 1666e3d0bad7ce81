"""Our method, not the paper's. It keeps MABN's contract, but adapts by a meta-learned blend of statistics.

Each channel's mean and variance move toward the support set's by a weight

    w = sigmoid(strength) * n / (n + exp(patience))

for n images. Both numbers are meta-learned, on episodes of every size, restyled so that they hold a
shift which the backbone has not memorised. The result is folded into gamma and beta.
"""

import math

import torch
from torch import Tensor, nn

from mabn_fast.methods.base import Method, Site, Task, Update, group_means
from mabn_fast.methods.options import Options
from mabn_fast.methods.statistics import with_blended_statistics
from mabn_fast.models.auxiliary import Batch
from mabn_fast.models.network import Network
from mabn_fast.nn.affine import affine_call, affine_table


class MabnPlus(Method):
    adapts_on = "support"
    needs_batch_norm = True
    selects_meta_step = False  # validation images from source domains would reward not adapting
    meta_schedule = "cosine"

    def __init__(self, network: Network, task: Task, options: Options) -> None:
        super().__init__(network, task, options)
        self.strength, self.patience = (nn.Parameter(affine_table(network).detach()) for _ in range(2))
        self.start_meta_stage()

    @torch.no_grad()
    def start_meta_stage(self) -> None:
        self.strength.fill_(self.options.blend).logit_(eps=1e-6)
        self.patience.fill_(math.log(2))

    def meta_loss(self, episodes: Batch) -> Tensor:
        support, query = episodes.restyled(self.options.restyle).split(self.options.support)
        # Each episode uses a log-uniform number of its support images; a spare domain takes the others.
        counts = ((support.size + 1) ** support.uniform(1)[:: support.size, 0]).floor()
        position = torch.arange(support.size, device=counts.device)
        domain = torch.where((position < counts[:, None]).flatten(), support.group, support.groups)
        tables = self._blend(support.plain(), domain, nn.functional.pad(counts, (0, 1)))[1]
        outputs = affine_call(self.network, tables, query.group, query.augmented())
        return group_means(self.task.losses(outputs, query.labels), query).sum()

    def adapt(self, support: Batch) -> Site:
        images = support.plain()
        counts = images.new_full((support.groups,), support.size)
        return {"table": self._blend(images, support.group, counts)[1]}

    def _blend(self, images: Tensor, domain: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        n = counts[:, None, None]
        weights = self.strength.sigmoid() * n / (n + self.patience.exp())
        return with_blended_statistics(self.network, weights, domain, images)

    def joint_updates(self) -> list[Update]:
        return [self.joint_update(self.joint_loss, self.network.parameters())]

    def meta_updates(self) -> list[Update]:
        return [self.meta_update(self.meta_loss, [self.strength, self.patience], self.options.blend_lr)]
