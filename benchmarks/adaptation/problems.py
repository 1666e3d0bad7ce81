"""What is adapted, where, and how it is scored: for each kind of model, its problems."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import camvid
import numpy as np
import photos
import tasks
import torch
import zoo
from sklearn.metrics import balanced_accuracy_score
from tasks import NO_SHIFT, REFERENCE, SUPPORT

PHOTOS, SCORED_PHOTOS = 128, 96  # of ImageNet's: for the reference, and scored at each site


class Site(NamedTuple):
    name: str
    supports: dict[str, torch.Tensor]  # by the mix of classes
    scored: torch.Tensor  # none of which is adapted to
    score: Callable  # from the outputs to two figures: for a classifier, balanced and plain accuracy


class Problem(NamedTuple):
    task: str
    model: torch.nn.Module
    sources: torch.Tensor
    sites: Iterable[Site]


def accuracies(labels, logits):
    predicted = logits.argmax(1).numpy()
    return 100 * balanced_accuracy_score(labels, predicted), 100 * np.mean(predicted == np.asarray(labels))


def classifiers(kind, data, cache, chosen=tasks.TASKS):
    side = zoo.KINDS[kind][1]
    for task in chosen:
        sites = (
            Site(
                name,
                {mix: each.pixels(side) for mix, each in supports.items()},
                scored.pixels(side),
                partial(accuracies, scored.labels),
            )
            for name, supports, scored in tasks.sites(data, task)
        )
        sources = tasks.source_images(data, task)[0].at(slice(REFERENCE)).pixels(side)
        yield Problem(str(task), zoo.trained(kind, task, data, cache), sources, sites)


def imagenet_c(name, data, cache):
    """Simulated shifts. Clean photos are also scored after adapting to photos of one animal."""
    (model, normalise), (pixels, labels) = photos.pretrained(name), photos.read(data / "imagenet500")
    known, others = np.split(np.random.default_rng(0).permutation(len(pixels)), [PHOTOS])

    def site(number, corruption):
        rows = np.random.default_rng(number).permutation(others)[: SUPPORT + SCORED_PHOTOS]
        if not (path := cache / f"imagenet-c {corruption}.npy").exists():
            np.save(
                path, pixels[rows] if corruption == NO_SHIFT else photos.corrupted(pixels[rows], corruption)
            )
        support, scored = normalise(photos.as_tensor(np.load(path))).tensor_split([SUPPORT])
        animals = ("dog", "giraffe", "horse") if corruption == NO_SHIFT else ()
        supports = {"natural": support} | {a: normalise(photos.one_class(data / "pacs", a)) for a in animals}
        return Site(corruption, supports, scored, partial(accuracies, labels[rows[SUPPORT:]]))

    sites = (site(*each) for each in enumerate([NO_SHIFT, *photos.corruptions()]))
    yield Problem("imagenet-c", model, normalise(photos.as_tensor(pixels[known])), sites)


def drives(model, score, prepare, count, data):
    """It adapts to the first frames of a drive, and is scored on `count` from across the rest."""

    def site(name, sequence):
        frames, labels = camvid.read(data / "camvid", sequence)
        rows = np.linspace(SUPPORT, len(frames) - 1, count).round().astype(int)
        return Site(
            name, {"natural": prepare(frames[:SUPPORT])}, prepare(frames[rows]), partial(score, labels[rows])
        )

    sources = torch.cat([camvid.read(data / "camvid", name)[0][::8] for name in camvid.TRAINING])
    yield Problem("camvid", model, prepare(sources), map(site, (NO_SHIFT, "dusk"), (camvid.DAY, camvid.DUSK)))


def segmenter(data, cache):
    model = camvid.trained(data / "camvid", cache / "segmenter.pt")
    return drives(model, camvid.overlaps, lambda frames: frames, 92, data)


def detector(data, cache):
    return drives(camvid.detector(), camvid.objects, tasks.normalised, 24, data)


PROBLEMS = {kind: partial(classifiers, kind) for kind in zoo.KINDS} | {
    "imagenet-resnet18": partial(imagenet_c, "resnet18.a1_in1k"),
    "imagenet-resnet50": partial(imagenet_c, "resnet50.a1_in1k"),
    "imagenet-vit": partial(imagenet_c, "vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
    "imagenet-convnext": partial(imagenet_c, "convnext_atto.d2_in1k"),
    "segmenter": segmenter,
    "detr": detector,
}
