"""Inputs for the blend."""

import torch

from mabn_fast.kernels.blend import Affine, Learned, Rule, Site


def inputs(channels, images, domains, rank, depth, shift, is_norm, between, last, device, dtype):
    """The same values in any dtype. The first of several channels is dead, and tables are strided."""
    draw = torch.Generator().manual_seed(0)

    def random(*shape, low=-1.0):
        return (low + (1 - low) * torch.rand(*shape, 2, generator=draw)).to(device, dtype)[..., 0]

    x = random(images * (domains or 1), channels, 3, 2) * (1.7 + shift * random(channels, 1, 1) / 2) + shift
    x, variance = x.contiguous(memory_format=torch.channels_last) if last else x, random(channels, low=0.7)
    variance[: channels > 1] = 0
    distinct = domains and random(domains, low=0.3)
    site = Site(
        random(channels) / 9,
        variance,
        random(channels, low=0) if between else None,
        distinct,
        None,
        images,
        1e-2,
    )
    affine = Affine(*(random(channels, low=0.5) for _ in range(4 * is_norm)))
    parts = rank and [
        random(*shape) / 4 for shape in ((2 * channels, rank), (rank, 2 * channels), (8, 2, 1), ())
    ]
    learned = rank and Learned(*(part.requires_grad_() for part in parts), 0.3 / channels**0.5, 0.7)
    return x.requires_grad_(), site, Rule(affine, depth, learned)
