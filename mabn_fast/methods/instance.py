"""Normalising by a learned mix of batch and instance statistics, as in DSON (Seo et al., 2020)."""

import torch
from torch import Tensor

from mabn_fast.functional.statistics import domain_statistics
from mabn_fast.nn.norms import Columns, Pair


def with_instance_statistics(x: Tensor, batch: Pair, affine: Pair, scores: Tensor, group: Tensor) -> Columns:
    """Statistics and affines are [D, C].

    `scores` is [D, 2, 2]: for the mean and for the variance, the logits of batch against instance.
    Every image becomes a domain of its own, so the fused kernels do the rest.
    """
    image = torch.arange(len(x), device=x.device)
    shares = scores.softmax(2)[:, :, 1].index_select(0, group)
    own = domain_statistics(x, image, len(x))
    mean, var = (batch[i].index_select(0, group).lerp(own[i], shares[:, i, None]) for i in range(2))
    weight, bias = (table.index_select(0, group) for table in affine)
    return Columns(weight, bias, image, (mean, var))
