"""Real sets with many sites. A task trains on some of a set's sites, and meets the others."""

import csv
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2.functional import normalize

SUPPORT, SKEW, REFERENCE, TRAINING, SCORED = 32, 0.85, 256, 1000, 160
SLIDES = "C100P61ThinF", "C116P77ThinF", "C132P93ThinF", "C172P133ThinF", "C66P27N_ThinF"
MOST_SITES, NO_SHIFT = 8, "no shift"


class Task(NamedTuple):
    dataset: str
    sources: tuple[str, ...]

    def __str__(self):
        return f"{self.dataset}-{self.sources[0]}"


TASKS = (
    Task("malaria", SLIDES),
    Task("bloodcells", ("bccd",)),
    Task("bloodcells", ("jiangxi_tecom",)),
    Task("aerial", ("rsscn7_scale1",)),
    Task("office31", ("amazon",)),
    Task("pacs", ("photo",)),
    Task("handwriting", tuple(f"writer{number:03}" for number in range(1, 7))),
)


class Images(NamedTuple):
    paths: np.ndarray
    labels: np.ndarray

    def at(self, rows):
        return Images(self.paths[rows], self.labels[rows])

    def pixels(self, side):
        return pixels(tuple(self.paths), (side, side))


@cache
def pixels(paths, size):
    images = np.stack([Image.open(path).convert("RGB").resize(size) for path in paths])
    return normalised(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)


def normalised(images):
    return normalize(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@cache
def listed(folder):
    """Each site's images, shuffled: from SITE/CLASS/FILE, or from manifest.csv."""
    if (manifest := folder / "manifest.csv").exists():
        rows = csv.DictReader(manifest.read_text("utf-8").splitlines())
        entries = [(row["domain"], row["label"], folder / row["path"]) for row in rows]
    else:
        entries = [(*path.parts[-3:-1], path) for path in folder.glob("*/*/*")]
    classes, sites = sorted({label for _, label, _ in entries}), defaultdict(list)
    for site, label, path in sorted(entries):
        sites[site].append((path, classes.index(label)))
    whole = {site: Images(*map(np.array, zip(*own, strict=True))) for site, own in sites.items()}
    return {site: own.at(np.random.default_rng(0).permutation(len(own.paths))) for site, own in whole.items()}


def site_by_path(data, task):
    return {path: name for name, own in listed(data / task.dataset).items() for path in own.paths}


def source_images(data, task):
    """Those to train on, and those held out, which stand for a site with no shift."""
    parts = [listed(data / task.dataset)[name] for name in task.sources]
    pooled = Images(*map(np.concatenate, zip(*parts, strict=True)))
    order = np.random.default_rng(1).permutation(len(pooled.paths))
    held = min(len(order) * 2 // 5, SCORED + 100)
    return pooled.at(order[held : held + TRAINING]), pooled.at(order[:held])


def sites(data, task):
    """The held-out source images, and then new sites, evenly spaced where there are many."""
    yield _site(NO_SHIFT, source_images(data, task)[1])
    others = [each for each in listed(data / task.dataset).items() if each[0] not in task.sources]
    most = MOST_SITES // 2 if task.dataset == "handwriting" else MOST_SITES
    for name, images in others[:: -(-len(others) // most)]:
        yield _site(name, images)


def _site(name, images):
    """Its name, the images to adapt to by their mix of classes, and others to score."""
    count = len(images.labels)
    scored = min(count - SUPPORT - count // 8, SCORED)
    pool, labels = np.arange(count - scored), images.labels[: count - scored]
    is_common = labels == np.bincount(labels).argmax()
    common = pool[is_common][: round(SKEW * SUPPORT)]
    skewed = np.concatenate([common, pool[~is_common][: round(len(common) * (1 - SKEW) / SKEW)]])
    supports = {"natural": images.at(pool[:SUPPORT])}
    if len(skewed) >= SUPPORT // 2:  # a site of many classes may have too few of any one
        supports["skewed"] = images.at(skewed)
    return name, supports, images.at(np.arange(count - scored, count))
