"""Batched augmentations, each a pure function of float images [N, C, H, W] and uniform noise [N, k].

They are elementwise or gathers, with no branch on data, so a CUDA graph can capture them and autocast
leaves them in float32. On a GPU each operator is a launch, hence `lerp` and `addcmul`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mabn_fast.data.preprocessing import Preprocessing, per_channel

# How many uniform numbers each augmentation consumes for an image.
CROP_NOISE = 6
JITTER_NOISE = 6

_LUMA = (0.299, 0.587, 0.114)
_OVERHANG = 0.08  # how far a crop may slide past the edge, in half-widths: even a full crop shifts


def crop(images: Tensor, noise: Tensor, min_area: float, preprocessing: Preprocessing) -> Tensor:
    """A random resized crop, with a flip and a quarter turn where allowed, in one resampling."""
    area, aspect, _, _, mirror, turn = noise[:, :, None, None].unbind(1)
    area = min_area + (1 - min_area) * area
    width = area ** aspect.mul(0.5).add(0.25)  # width * height = area, and neither exceeds 1
    height = area / width
    if preprocessing.frame:  # zoom out instead, and slide no further than keeps the whole frame in view
        width, height = 1 / width, 1 / height
    reach = 1 if preprocessing.frame else 1 + _OVERHANG

    x, y = _pixel_centres(images, 3)[None, None, :], _pixel_centres(images, 2)[None, :, None]
    if preprocessing.flip:
        x = torch.where(mirror < 0.5, -x, x)
    if preprocessing.quarter_turns:
        angle = (4 * turn).floor() * (math.pi / 2)
        cos, sin = angle.cos(), angle.sin()
        x, y = (cos * x).addcmul(sin, y, value=-1), (sin * x).addcmul(cos, y)
    across, down = _signed(noise[:, 2:4, None, None]).unbind(1)
    x = (across * (reach - width)).addcmul(width, x)
    y = (down * (reach - height)).addcmul(height, y)
    return _resample(images, x, y)


def jitter(images: Tensor, noise: Tensor) -> Tensor:
    """BYOL's colours: jitter four times in five (0.4, 0.4, 0.2, 0.1), greyscale one time in five."""
    noise = noise[:, :, None, None, None]
    brightness, contrast, saturation, hue = (_signed(noise[:, :4]) * (noise[:, 4:5] < 0.8)).unbind(1)
    saturation = (1 + 0.2 * saturation) * (noise[:, 5] >= 0.2)
    images = _mix_channels(images, saturation, 0.1 * hue)
    level = _grey(images.mean(dim=(2, 3), keepdim=True))
    return images.lerp_(level, -0.4 * contrast).mul_(1 + 0.4 * brightness).clamp_(0, 1)


def _resample(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=-1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _mix_channels(images: Tensor, saturation: Tensor, turns: Tensor) -> Tensor:
    """Rotate hue by `turns` about the grey axis, then scale saturation: one 3x3 matrix an image."""
    eye = torch.eye(3, device=images.device)[:, :, None]  # [out, in, 1]
    angle = 2 * math.pi * turns
    cross = (eye.roll(1, 0) - eye.roll(-1, 0)) / math.sqrt(3)
    rotation = torch.full_like(eye, 1 / 3).lerp(eye, angle.cos()).addcmul(angle.sin(), cross)
    matrix = _grey(rotation).lerp(rotation, saturation)
    mixed = matrix[:, :, :1] * images[:, :1]
    return mixed.addcmul_(matrix[:, :, 1:2], images[:, 1:2]).addcmul_(matrix[:, :, 2:], images[:, 2:])


def _grey(images: Tensor) -> Tensor:
    return (images * per_channel(_LUMA, images)).sum(dim=1, keepdim=True)


def _pixel_centres(images: Tensor, dim: int) -> Tensor:
    count = images.shape[dim]
    return torch.linspace(1 / count - 1, 1 - 1 / count, count, device=images.device)


def _signed(uniform: Tensor) -> Tensor:
    return 2 * uniform - 1
