"""ImageNet's photos (Deng et al., 2009), their corruptions, and the models that were trained on them."""

import csv
from functools import cache

import numpy as np
import timm
import torch
from PIL import Image
from tasks import SUPPORT


def corruptions():
    import imagecorruptions  # an extra, which only these problems need

    return imagecorruptions.get_corruption_names("common")


@cache
def pretrained(name):
    """The model, and the function that normalises its images."""
    model = timm.create_model(name, pretrained=True)
    mean, std = torch.tensor([model.pretrained_cfg["mean"], model.pretrained_cfg["std"]])[..., None, None]
    return model.eval().to(memory_format=torch.channels_last), lambda images: (images - mean) / std


def corrupted(pixels, corruption, seed=0):
    import imagecorruptions

    np.random.seed(seed)  # glass blur and impulse noise ignore it
    return np.stack([imagecorruptions.corrupt(photo, 5, corruption) for photo in pixels]).astype(np.uint8)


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
