"""Simulated shifts for meta-training: a random filter, texture, colour mix, tone curve and coarse levels.

Each is drawn from a broad family, so that what is learned doesn't fit one known corruption. They suit any
number of channels and of axes, move nothing, and depend on the noise alone: fixed shapes, no host sync.
"""

import math

import torch
from torch import Tensor

KNOTS = 6  # of a spectrum, from 4 waves across an image to the finest that it can hold
CHANCE = 0.4  # of each shift, in a domain that is shifted at all
UNSHIFTED = 0.15  # the share of such domains that aren't
_WIDTHS = {"filter": KNOTS + 5, "texture": KNOTS + 10, "colour": 4, "curve": 5, "levels": 2, "any": 1}
SHIFT_NOISE = sum(_WIDTHS.values())
_PRIME = 2**31 - 1


def shifted(pixels: Tensor, noise: Tensor, strength: float = 1.0) -> Tensor:
    """`pixels` are [domains, images, C, ...], from 0 to 1. `noise` is uniform, [domains, SHIFT_NOISE]."""
    *draws, any_at_all = noise.split(list(_WIDTHS.values()), dim=1)
    shifts = _filtered, _textured, _recoloured, _curved, _coarsened
    for shift, draw in zip(shifts, draws, strict=True):
        # One number says both whether and how much, so severities are uniform.
        amount = strength * (1 - draw[:, 0] / CHANCE).clamp(min=0) * (any_at_all[:, 0] >= UNSHIFTED)
        amount = _for(pixels, amount)
        pixels = torch.where(amount > 0, shift(pixels, amount, draw[:, 1:]).clamp(0, 1), pixels)
    return pixels


def _filtered(pixels: Tensor, amount: Tensor, noise: Tensor) -> Tensor:
    """Each octave gains or, more often, loses on the one below it."""
    slopes = (1 - 4 * noise[:, :KNOTS]) * torch.linspace(0, 2, KNOTS, device=noise.device)
    return _with_spectrum(pixels, amount.flatten(1) * slopes.cumsum(1), noise[:, KNOTS:])


def _textured(pixels: Tensor, amount: Tensor, noise: Tensor) -> Tensor:
    """Adds a pattern with a random spectrum. Images, and channels, share a random part of it."""
    spectrum, direction, seed, tilt, still, grey, rectified = noise.split([KNOTS, 4, 1, 1, 1, 1, 1], dim=1)
    field = _hashed(seed, pixels.shape[1:])
    field = field.lerp(field[:, :1], _for(pixels, (3 * still - 1.5).clamp(0, 1)))
    field = field.lerp(field[:, :, :1], _for(pixels, (3 * grey - 1).clamp(0, 1)))
    octaves = torch.arange(KNOTS, device=noise.device)
    field = _with_spectrum(field, 2 * spectrum + (0.5 - 2 * tilt) * octaves, direction)
    field = field / field.flatten(1).square().mean(1).sqrt().view_as(amount)
    field = torch.where(_for(pixels, rectified < 0.25), 2 * (field - 1).clamp(min=0), field)  # blotches
    return pixels.addcmul(field, amount, value=0.35)


def _recoloured(pixels: Tensor, amount: Tensor, noise: Tensor) -> Tensor:
    """Channels leak into their neighbours, and each gets its own black and white."""
    own = _hashed(noise[:, :1], torch.Size([3, pixels.shape[2]]))
    leak, gain, offset = (each.view(len(own), 1, -1, *amount.shape[3:]) for each in own.unbind(1))
    shared_gain, shared_offset = (_for(pixels, 2 * noise[:, i] - 1) for i in (1, 2))
    pixels = pixels.lerp(pixels.roll(1, 2), 0.8 * amount * leak)
    slope = (amount * (0.4 * gain + 1.5 * shared_gain - 1)).exp()
    return (pixels - 0.5) * slope + 0.5 + amount * (0.1 * offset + 0.3 * shared_offset)


def _curved(pixels: Tensor, amount: Tensor, noise: Tensor) -> Tensor:
    """Black and white stay, and the tones between them bend."""
    curved = pixels
    for waves, weight in enumerate((2 * noise - 1).unbind(1), start=1):
        curved = curved.addcmul((math.pi * waves * pixels).sin(), 0.3 / waves * amount * _for(pixels, weight))
    return curved


def _coarsened(pixels: Tensor, amount: Tensor, noise: Tensor) -> Tensor:
    step, phase = (0.3 * amount.square()).clamp(min=1e-3), _for(pixels, noise)
    return ((pixels / step + phase).round() - phase) * step


def _with_spectrum(signals: Tensor, log_gains: Tensor, direction: Tensor) -> Tensor:
    """`log_gains` [domains, KNOTS] run from coarse to fine. `direction` [domains, 4] favours one."""
    shape, axes = signals.shape[3:], list(range(3, signals.dim()))
    if not axes:  # rows of features
        return signals
    each = [torch.fft.fftfreq(size, device=signals.device) for size in shape[:-1]]
    grid = torch.stack(
        torch.meshgrid(*each, torch.fft.rfftfreq(shape[-1], device=signals.device), indexing="ij"), dim=-1
    ).to(signals.dtype)
    heading = torch.nn.functional.normalize(direction[:, : len(axes)] - 0.5, dim=1)
    along = (grid.flatten(0, -2) * heading[:, None]).sum(-1).square()
    radius = grid.flatten(0, -2).square().sum(-1).lerp(along, direction[:, 3:].sqrt()).sqrt()
    octaves = math.log2(max(*shape, 16) / 8) / (KNOTS - 1)  # from one knot to the next
    place = ((2 * radius).log2() / octaves + KNOTS - 1).clamp(0, KNOTS - 1)
    nearness = (1 - (place[:, :, None] - torch.arange(KNOTS, device=place.device)).abs()).clamp(min=0)
    gains = (nearness * octaves * log_gains[:, None]).sum(-1).exp().view(-1, 1, 1, *grid.shape[:-1])
    return torch.fft.irfftn(torch.fft.rfftn(signals, dim=axes) * gains, shape, axes)


def _hashed(seeds: Tensor, shape: torch.Size) -> Tensor:
    """[domains, *shape], uniform from -1 to 1. A generator's draws would depend on the domains beside it."""
    state = torch.arange(shape.numel(), device=seeds.device) * 48271 + (seeds * 2**24).long() * 127
    for _ in range(2):
        state = state & _PRIME
        state = state * (state + 40692) >> 12
    return ((state & 0xFFFF).to(seeds.dtype) / 2**15 - 1).view(-1, *shape)


def _for(pixels: Tensor, values: Tensor) -> Tensor:
    """One value a domain, shaped to broadcast."""
    return values.reshape(-1, *[1] * (pixels.dim() - 1))
