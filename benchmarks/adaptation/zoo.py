"""Classifiers for a task, made in plain PyTorch as users make them. Each is trained once, and then cached."""

from itertools import pairwise

import timm
import torch
from sklearn.linear_model import LogisticRegression
from tasks import source_images
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.transforms import v2

from mabn_fast.data.episodes import EPISODE_NOISE, episodes

STEPS, BATCH = 160, 32
RESNET = "resnet18.tv_in1k"
# By kind: timm's model, the side of its images, and its peak rate, which is None for a frozen backbone.
KINDS = {
    "resnet": (RESNET, 64, 1e-3),
    "mobile": ("mobilenetv3_large_100.ra_in1k", 64, 1e-3),
    "frozen": (RESNET, 64, None),
    "vit": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 64, 2e-4),
    "convnext": ("convnext_atto.d2_in1k", 64, 3e-4),
    "folded": (RESNET, 64, 1e-3),
    "augmented": (RESNET, 64, 1e-3),
    "shift-augmented": (RESNET, 64, 1e-3),
    "frozen-mobile": ("mobilenetv3_large_100.ra_in1k", 64, None),
    "frozen-efficient": ("efficientnet_b0.ra_in1k", 64, None),
}


def trained(kind, task, data, cache):
    if kind == "folded":
        return _without_norms(trained("resnet", task, data, cache))
    (name, side, rate), images = KINDS[kind], source_images(data, task)[0]
    path, labels = cache / f"{task} {kind}.pt", torch.from_numpy(images.labels)
    torch.manual_seed(0)
    options = {"img_size": side} if kind == "vit" else {}
    model = timm.create_model(name, not path.exists(), num_classes=int(labels.max()) + 1, **options)
    if not path.exists():
        if rate:
            _fine_tune(model, images.pixels(side), labels, rate, AUGMENTATIONS.get(kind, torch.clone))
        else:
            _fit_head(model.eval(), images.pixels(side), labels)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval().to(memory_format=torch.channels_last)


@torch.enable_grad()
def _fine_tune(model, images, labels, rate, augmented):
    optimizer = torch.optim.AdamW(model.to(memory_format=torch.channels_last).parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=STEPS)
    for step in range(STEPS):
        chosen = torch.randint(len(images), (BATCH,))
        batch = augmented(images[chosen])
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch.flip([-1] * (step % 2))), labels[chosen]).backward()
        optimizer.step()
        schedule.step()


def _recoloured(images):
    mean, std = torch.tensor([timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD])[
        ..., None, None
    ]
    jitter = v2.Compose([v2.ColorJitter(0.5, 0.5, 0.5, 0.5), v2.RandomGrayscale(0.1)])
    return (torch.stack([*map(jitter, (images * std + mean).clamp(0, 1))]) - mean) / std


def _shifted(images):
    """Each under one of the shifts that `fit` simulates."""
    return episodes(images[:, None], torch.rand(len(images), EPISODE_NOISE), 0, 1.5).query


AUGMENTATIONS = {"augmented": _recoloured, "shift-augmented": _shifted}


@torch.no_grad()
def _fit_head(model, images, labels):
    features = [
        model.forward_head(model.forward_features(part), pre_logits=True) for part in images.split(50)
    ]
    fitted = LogisticRegression(max_iter=1000).fit(torch.cat(features), labels)
    weight, bias = (torch.from_numpy(each).float() for each in (fitted.coef_, fitted.intercept_))
    if len(weight) == 1:  # of two classes, it scores the second
        weight, bias = torch.cat([0 * weight, weight]), torch.cat([0 * bias, bias])
    model.get_classifier().load_state_dict({"weight": weight, "bias": bias})


def _without_norms(model):
    """As for an accelerator: each batch norm is folded into the convolution before it."""
    for parent in list(model.modules()):
        for (name, first), (other, second) in pairwise(list(parent.named_children())):
            if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(first, second))
                setattr(parent, other, nn.Identity())
    return model
