"""Switchable norm (Luo et al., 2019): each layer learns a mix of instance, layer and batch statistics.

As in the authors' code: Equal shares at first, and separate ones for mean and variance.

Our own: `--weights` are a batch norm model's. Stored variances are biased.
"""

import torch
from torch import nn

from mabn_fast.methods.base import Problem
from mabn_fast.methods.options import Options
from mabn_fast.methods.per_image import PerImageNorm, pooled
from mabn_fast.models.network import Network
from mabn_fast.nn.norms import Norms, Pair


class SwitchableNorm(PerImageNorm):
    def __init__(self, network: Network, task: Problem, options: Options) -> None:
        super().__init__(network, task, options, [norm.module for norm in Norms.fused(network)])
        self.scores = nn.Parameter(torch.zeros(len(self.layers), 2, 3))  # for the mean, and for the variance

    def mix(self, layer: int, instance: Pair, batch: Pair) -> Pair:
        kinds = zip(self.scores[layer].softmax(1), instance, pooled(instance, 1), batch, strict=True)
        mean, var = (
            w[0] * of_image + w[1] * of_layer + w[2] * of_batch for w, of_image, of_layer, of_batch in kinds
        )
        return mean, var
