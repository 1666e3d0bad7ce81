"""MASF, against its algorithm on stock modules."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from literal import (
    CLASSES,
    SGD,
    assert_close,
    descend,
    method_and_stock,
    risk,
    sgd,
    side_by_side,
)
from torch import nn
from torch.func import functional_call


@pytest.mark.parametrize("kind", ["sgd", "adam"])
def test_masf(kind):
    method, stock = method_and_stock("masf", **SGD | {"optimizer": kind})
    for network in method.network, stock:
        network.classifier.weight.data *= 30  # so that some gradients are clipped
    metric, clipped = deepcopy(method.metric), set()
    optimizer = sgd([*stock.train().parameters(), *metric.parameters()])
    if kind == "adam":
        groups = [{"params": stock.parameters()}, {"params": metric.parameters(), "lr": 1e-5}]
        optimizer = torch.optim.Adam(groups, 0.05, weight_decay=0.01)

    def step(batch):
        groups, first = batch.each_group(), int(3 * batch.uniform(1)[0, 0])
        groups = groups[first:] + groups[:first]
        images, labels = torch.cat([g.augmented() for g in groups]), torch.cat([g.labels for g in groups])
        task, weights = risk(stock(images[:8]), labels[:8]), dict(stock.named_parameters())
        slopes = torch.autograd.grad(task, list(weights.values()), retain_graph=True)
        clipped.update(bool(slope.norm() > 2) for slope in slopes)
        stepped = {
            n: w - 0.05 * g * min(1, 2 / g.norm()) for (n, w), g in zip(weights.items(), slopes, strict=True)
        }
        seen = []
        with stock.classifier.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
            logits = functional_call(stock, stepped, images).view(3, 4, -1)

        alignment = 0
        for group, label in np.ndindex(2, CLASSES):
            ours, theirs = (logits[g][groups[g].labels == label] for g in (group, 2))
            if len(ours) and len(theirs):
                p, q = (ours.mean(0) / 2).softmax(0), (theirs.mean(0) / 2).softmax(0)
                alignment += (p @ (p / q).log() + q @ (q / p).log()) / 2 / (2 * CLASSES)
        embeddings, triplets = metric(seen[0]), []
        for anchor, label in enumerate(labels):
            distances = (embeddings - embeddings[anchor]).square().sum(1)
            negatives = distances[labels != label]
            for positive in distances[(labels == label) & (torch.arange(12) != anchor)]:
                beyond = negatives[negatives > positive]
                triplets.append(F.relu(10 + positive - (beyond.min() if len(beyond) else negatives.max())))
        return descend(optimizer, task + alignment + 0.005 * torch.stack(triplets).mean())

    side_by_side(method, method.joint_updates(), step)
    assert clipped == {False, True}
    assert_close(
        nn.Sequential(method.network, method.metric).state_dict(), nn.Sequential(stock, metric).state_dict()
    )
