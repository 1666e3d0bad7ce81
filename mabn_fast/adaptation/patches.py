"""The patch map: a linear map of each patch of an image, which gives patches the reference's covariance.

    map = (reference + softening)^1/2 (site + softening)^-1/2

It is for a model that starts by cutting the image into patches, as a transformer does. It undoes a change of
colour and contrast, and some blur and noise, and it folds exactly into the embedding's weights.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mabn_fast.adaptation.precision import widened

SOFTENING = 0.1  # of the mean variance: what the site has lost altogether isn't amplified without end
MOST_VALUES = 768  # of a patch, as in ViT/16. A larger one's covariance would outweigh the rest of a file
SAMPLED = 400  # patches of an image


def cuts_patches(layer: Any) -> bool:
    """Only a stock layer is known not to pad in a way of its own."""
    if type(layer) is not nn.Conv2d or (side := layer.kernel_size[0]) == 1 or layer.in_channels > MOST_VALUES:
        return False
    is_dense = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding in ((0, 0), "valid")
    return is_dense and layer.kernel_size == layer.stride == (side, side)


class Covariance:
    """Of the patches that a layer is given, batch by batch. If those are too large, of the pixels."""

    def __init__(self, layer: Any) -> None:
        self.side = layer.kernel_size[0] if layer.weight[0].numel() <= MOST_VALUES else 1
        self.count = 0

    def add(self, images: Tensor) -> None:
        stride = math.ceil(math.sqrt(images[0, 0].numel() / SAMPLED))
        rows = F.unfold(widened(images), self.side, stride=stride).mT.flatten(0, 1)
        mean = rows.mean(0)
        value = (rows - mean).T @ (rows - mean) / len(rows)
        self.count += len(rows)
        if (share := len(rows) / self.count) < 1:
            apart = mean - self.mean
            mean, value = self.mean.lerp(mean, share), self.value.lerp(value, share)
            value += share * (1 - share) * apart.outer(apart)
        self.mean: Tensor = mean
        self.value: Tensor = value


@contextmanager
def matching(model: nn.Module, name: str | None, target: Tensor | None) -> Iterator[dict[str, Tensor]]:
    """While it lasts, that layer's input is mapped to the target. Yields the latest map, under its name."""
    maps = dict[str, Tensor]()
    if name is None or target is None:
        yield maps
        return
    layer = model.get_submodule(name)
    seen, softening = Covariance(layer), SOFTENING * target.diagonal().mean().item() + 1e-12
    colouring = _power(target, 0.5, softening)

    def match(_: Any, inputs: tuple[Tensor]) -> Tensor:
        seen.add(inputs[0])
        maps[name] = (colouring @ _power(seen.value, -0.5, softening)).to(seen.value)
        return mapped(inputs[0], maps[name])

    with layer.register_forward_pre_hook(match):
        yield maps


def mapped(images: Tensor, maps: Tensor) -> Tensor:
    """`maps` are [values, values], or one such for each image."""
    side = math.isqrt(maps.shape[-1] // images.shape[1])
    whole = images[..., : images.shape[2] // side * side, : images.shape[3] // side * side]
    patches = F.pixel_unshuffle(whole, side)
    values = maps @ patches.flatten(2).to(maps.dtype)
    return F.pixel_shuffle(values.view(patches.shape), side).to(images.dtype)


def folded_into(weight: Tensor, map_: Tensor) -> Tensor:
    return (map_.T @ weight.to(map_.dtype).reshape(len(weight), len(map_), -1)).view(weight.shape)


def _power(covariance: Tensor, exponent: float, softening: float) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance.cpu().double().nan_to_num(0, 0, 0))
    return vectors * (values.clamp(min=0) + softening) ** exponent @ vectors.T
