"""Turns groups of source images into what deployment will meet: a shift or none, and many images or few."""

from typing import NamedTuple

import torch
from torch import Tensor

from mabn_fast.data.preprocessing import to_float
from mabn_fast.data.shifts import SHIFT_NOISE, shifted

EPISODE_NOISE = SHIFT_NOISE + 2
FEW = 0.3  # the share of episodes with a log-uniform number of support images, and not all
SKEWED = 0.3  # and of those whose support set has a skewed mix of classes, for `Draw`


class Episodes(NamedTuple):
    support: Tensor  # [domains * size, ...]: each domain's `counts` images, over and over
    counts: Tensor
    query: Tensor


def episodes(images: Tensor, noise: Tensor, support: int, strength: float = 1.0) -> Episodes:
    """`images` are [domains, size, C, ...], and `noise` is uniform, [domains, EPISODE_NOISE].

    Bytes come out from 0 to 1. Floats may have any scale, so each channel's range stands for black and white.
    """
    if images.dtype == torch.uint8:
        images = shifted(to_float(images), noise[:, 2:], strength)
    else:
        low, high = images.transpose(1, 2).flatten(2).aminmax(dim=2)
        low, span = (t.view(len(images), 1, -1, *[1] * (images.dim() - 3)) for t in (low, high - low))
        pixels = (images - low) / torch.where(span > 0, span, 1)
        images = low.addcmul(shifted(pixels, noise[:, 2:], strength), span)
    counts = torch.where(noise[:, 0] < FEW, ((support + 1) ** noise[:, 1]).floor(), support)
    place = torch.arange(support, device=images.device) % counts.long()[:, None]
    domain = torch.arange(len(images), device=images.device)[:, None]
    return Episodes(images[domain, place].flatten(0, 1), counts, images[:, support:].flatten(0, 1))
