"""Small models that really work, on simulated images, so that harm and help can be measured."""

from copy import deepcopy
from functools import cache

import torch
from torch import nn
from torch.nn import functional

CLASSES, SIDE, WIDTH = 4, 12, 16


def textures(labels):
    """A class is a direction of stripes. They lie on a smooth ground, so that no two images are alike."""
    angle, places = torch.pi * labels.view(-1, 1, 1, 1) / CLASSES, torch.arange(SIDE)
    phase = 1.2 * (angle.cos() * places + angle.sin() * places[:, None]) + 7 * torch.rand(angle.shape)
    ground = functional.interpolate(torch.randn(len(labels), 3, 3, 3), SIDE, mode="bilinear")
    return phase.sin() + 0.7 * ground


def labelled(count):
    labels = torch.arange(count) % CLASSES
    return textures(labels), labels


def faded(images):
    return 0.25 * images + 0.5


def accuracy(model, images, labels):
    return float((model(images).argmax(1) == labels).float().mean())


def classifier():
    """Trained whole, so its statistics are those of `textures`."""
    return deepcopy(_classifier())


def frozen():
    """The same backbone under a new head, which tells by colour which of four stains a faded image has."""
    return deepcopy(_frozen())


def stained(count):
    labels, stains = torch.arange(count) % 4, torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]])
    return faded(textures(torch.zeros(count))) + stains[labels, :, None, None], labels


@cache
@torch.random.fork_rng([])
def _classifier():
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(c, WIDTH, 3), nn.BatchNorm2d(WIDTH), nn.ReLU()) for c in (3, WIDTH, WIDTH)]
    backbone = nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = nn.Sequential(backbone, nn.Linear(WIDTH, CLASSES))
    _train(model, lambda: labelled(32), 60, 0.02)
    return model.eval()


@cache
@torch.random.fork_rng([])
def _frozen():
    torch.manual_seed(0)
    (backbone, head), (images, labels) = classifier(), stained(256)
    features = backbone(images).detach()
    _train(head, lambda: (features, labels), 300, 0.2)
    return nn.Sequential(backbone, head).eval()


def trained(model, steps=100):
    _train(model, lambda: labelled(32), steps, 0.01)
    return model.eval()


def _train(model, batch, steps, rate):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        images, labels = batch()
        functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
