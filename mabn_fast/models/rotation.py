"""Rotation prediction (Gidaris et al., 2018): which of four quarter turns was applied?"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mabn_fast.models.auxiliary import Auxiliary, Views


class Rotation(Auxiliary):
    copies = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, self.copies)

    def forward(self, backbone: nn.Module, batch: Views) -> tuple[Tensor, Tensor]:
        upright = batch.augmented()
        turned = torch.cat([upright.rot90(turns, (2, 3)) for turns in range(self.copies)])
        features = backbone(turned.contiguous(memory_format=torch.channels_last))
        turns = torch.arange(len(turned), device=turned.device) // len(upright)
        losses = F.cross_entropy(self.head(features), turns, reduction="none")
        return features[: len(upright)], losses.view(self.copies, -1).mean(0)
