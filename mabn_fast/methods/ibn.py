"""IBN-a (Pan et al., 2018): instance norm on half of the channels of each block's first norm, in all but the
last stage.

As in the authors' code: IBN-a.

Our own: `--weights` are a batch norm model's, where the authors pretrain with IBN. Stored variances are
biased.
"""

import torch

from mabn_fast.methods.base import Problem
from mabn_fast.methods.options import Options
from mabn_fast.methods.per_image import PerImageNorm
from mabn_fast.models.blocks import stages_of
from mabn_fast.models.network import Network
from mabn_fast.nn.norms import Pair


class Ibn(PerImageNorm):
    def __init__(self, network: Network, task: Problem, options: Options) -> None:
        layers = [block.first_norm for stage in stages_of(network.backbone)[:-1] for block in stage]
        super().__init__(network, task, options, layers)

    def mix(self, layer: int, instance: Pair, batch: Pair) -> Pair:
        channels = instance[0].shape[1]
        own = torch.arange(channels, device=instance[0].device) < channels // 2
        return torch.where(own, instance[0], batch[0]), torch.where(own, instance[1], batch[1])
