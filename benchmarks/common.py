"""The models, images and checks that several benchmarks share.

Our convolutions skip zeros, so their speed depends on the weights and the images. ResNets are pretrained
where timm can get their weights, and images are photos where there are any. `USED` says what was found.
"""

import copy
import os
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torchvision
from PIL import Image

from mabn_fast.adaptation.subject import Subject

LAYOUTS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}
PRETRAINED = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
USED = {}


def model(name, device, layout="channels-last"):
    """One of torchvision's, frozen and in eval mode, with the same weights at every call."""
    return copy.deepcopy(_built(name)).eval().requires_grad_(False).to(device, memory_format=LAYOUTS[layout])


@cache
@torch.no_grad()
@torch.random.fork_rng([])  # or a caller's later draws would depend on whether this was cached
def _built(name):
    torch.manual_seed(0)
    options = {"aux_logits": False, "init_weights": True} if name == "googlenet" else {}
    built = torchvision.models.get_model(name, **options)
    if name in PRETRAINED:
        try:
            import timm

            built.load_state_dict(timm.create_model(PRETRAINED[name], pretrained=True).state_dict())
            USED[name] = f"{name} is timm's {PRETRAINED[name]}"
            return built
        except (ImportError, OSError) as error:
            USED[name] = f"{name} has RANDOM weights ({type(error).__name__})"
    else:
        USED["others"] = "other models have random weights, with statistics measured on the images"
    for module_name, module in built.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            if module_name.endswith(("bn2" if name == "resnet18" else "bn3", "f.c.1")):
                module.weight.fill_(0.2)  # a block's last, as after training
    built(images(8, 96, "cpu"))
    return built


def pixels(count, size, seed=0):
    """[count, 3, size, size] bytes: random square crops of the photos, each of half their side or more."""
    rng, photos, crops = np.random.default_rng(seed), _photos(), []
    for index in np.resize(rng.permutation(len(photos)), count):
        photo = photos[index]
        side = min(photo.size) * rng.uniform(0.5, 1)
        left, top = (rng.uniform(0, extent - side) for extent in photo.size)
        crops.append(photo.resize((size, size), box=(left, top, left + side, top + side)))
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2)


def images(count, size, device, layout="channels-last", seed=0):
    normalised = (pixels(count, size, seed) / 255 - MEAN) / STD
    return normalised.to(device).contiguous(memory_format=LAYOUTS[layout])


@cache
def _photos():
    if folder := os.environ.get("BENCHMARK_PHOTOS"):  # how --photos reaches other processes too
        paths = sorted(p for p in Path(folder).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
        photos = [Image.open(path).convert("RGB") for path in paths[:: len(paths) // 64 + 1]]
        if not photos:
            raise ValueError(f"--photos {folder} has no JPEG or PNG files")
        USED["images"] = f"images are crops of {len(photos)} photos"
        return photos
    try:
        from sklearn.datasets import load_sample_images
    except ImportError:
        USED["images"] = "images are NOISE"
        return [Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8))]
    USED["images"] = "images are crops of scikit-learn's two photos"
    return [Image.fromarray(photo) for photo in load_sample_images().images]


def replaying(adapter, x):
    """As it is after many calls like this one. On a CPU, it then runs none of the model's Python."""
    with mock.patch.multiple("mabn_fast.engine.tapes", _FEWEST_CALLS=2, _VALUES_A_CALL=2**62):
        adapter.outputs(x), adapter.outputs(x)
    with mock.patch.object(Subject, "__call__", autospec=True, side_effect=Subject.__call__) as ordinary:
        adapter.outputs(x)
    assert ordinary.called != x.is_cpu, "its tape was refused"
    return adapter


def affine_names(model):
    """The names of gamma and beta, in the order of the flattened affine table."""
    kinds = torch.nn.BatchNorm1d | torch.nn.BatchNorm2d
    layers = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    return [f"{layer}.{kind}" for kind in ("weight", "bias") for layer in layers]


def assert_same(ours, theirs, tolerance):
    """By norm: among millions of ReLUs a few flip with rounding, so single entries may differ."""
    error = (ours.double() - theirs.double()).norm() / theirs.double().norm()
    assert error < tolerance, f"the two sides differ by {error:.2e}"


class Seconds(float):
    """The median of several timings, which it keeps."""

    def __new__(cls, timings):
        seconds = super().__new__(cls, np.median(timings))
        seconds.timings = np.array(timings)
        return seconds


def ratio(slower, faster):
    """Of the medians, with the quartiles of the ratios within each turn."""
    low, high = np.quantile(slower.timings / faster.timings, [0.25, 0.75])
    return f"{slower / faster:.2f}x ({low:.2f} to {high:.2f})"


def listed(seconds):
    return ", ".join(
        f"{name} {value:.2f} s" if value >= 1 else f"{name} {value * 1e3:.3g} ms"
        for name, value in seconds.items()
    )
