"""Sites made of ImageNet photos. Each has images to adapt to, and other images with labels to score."""

import csv
import zlib
from functools import cache
from typing import NamedTuple

import imagecorruptions
import numpy as np
import torch
from PIL import Image

SUPPORT = 32
CORRUPTIONS = imagecorruptions.get_corruption_names("common")


class Site(NamedTuple):
    support: torch.Tensor  # [N, 3, H, W], from 0 to 1
    scored: torch.Tensor
    labels: torch.Tensor


def corrupted(folder, name, count, corruption=None, severity=None):
    """Each name draws its own photos, so that a mean over sites covers the whole folder."""
    pixels, labels = read(folder)
    np.random.seed(zlib.crc32(name.encode()))  # the corruptions too, but for glass blur and impulse noise
    chosen = np.random.permutation(len(pixels))[: SUPPORT + count]
    photos = pixels[chosen]
    if corruption:
        photos = [imagecorruptions.corrupt(photo, severity, corruption) for photo in photos]
    images = as_tensor(photos)
    return Site(images[:SUPPORT], images[SUPPORT:], labels[chosen[SUPPORT:]])


def one_class(pacs, name):
    paths = sorted((pacs / "photo" / name).iterdir())[:SUPPORT]
    return as_tensor([Image.open(path).convert("RGB").resize((224, 224)) for path in paths])


@cache
def read(folder):
    with open(folder / "labels.csv") as file:
        rows = list(csv.DictReader(file))
    pixels = np.stack([Image.open(folder / row["path"]).convert("RGB") for row in rows])
    return pixels, torch.tensor([int(row["label"]) for row in rows])


def as_tensor(photos):
    return torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2) / 255
