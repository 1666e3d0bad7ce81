"""IRMv1 (Arjovsky et al., 2019), as WILDS runs it: no domain should gain from rescaling the outputs."""

import torch
from torch import Tensor

from mabn_fast.data import Batch
from mabn_fast.methods.base import Method, Objective
from mabn_fast.methods.options import PenaltyOptions


class Irm(Method):
    options: PenaltyOptions

    def joint_updates(self) -> list[Objective]:
        return [self.joint_update(self.joint_loss, domains=self.batch_domains)]

    def joint_loss(self, batch: Batch) -> Tensor:
        outputs = self.network(batch.augmented())
        scales = outputs.new_ones(len(outputs), 1, requires_grad=True)  # one an image: all slopes at once
        losses = self.task.losses(outputs * scales, batch.labels)
        slopes = torch.autograd.grad(losses.sum(), scales, create_graph=True)[0].view(batch.groups, -1)
        # Two disjoint halves give an unbiased estimate of the squared slope.
        return losses.mean() + self.penalty(1.0) * (slopes[:, 0::2].mean(1) * slopes[:, 1::2].mean(1)).mean()
