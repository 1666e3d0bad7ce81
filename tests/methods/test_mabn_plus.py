"""mabn-plus. tests/adaptation/test_learned.py checks the adaptation itself."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from adapting import blended_table
from torch import nn
from torch.testing import assert_close

import mabn_fast
from mabn_fast.data import Batch, Preprocessing
from mabn_fast.data.batch import draw_noise
from mabn_fast.methods.base import Problem
from mabn_fast.methods.mabn_plus import MabnPlus, MabnPlusOptions
from mabn_fast.models.network import Network


def method_for(classes, **options):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = mabn_fast.convert(Network(nn.Sequential(*layers, nn.Linear(4, max(classes, 1)))))
    return MabnPlus(network, Problem(classes, 2), MabnPlusOptions(support=4, **options)).eval()


@pytest.mark.parametrize("classes", [3, 0])
def test_untrained_its_loss_is_that_of_the_blend_on_each_episode(classes):
    method, labels = method_for(classes), torch.randint(3, (8, 6)) if classes else torch.randn(8, 6)
    images, noise = torch.randint(256, (8, 6, 3, 8, 8)).byte(), draw_noise(np.random.default_rng(0), 8, 6)
    groups = Batch({"images": images, "labels": labels, "noise": noise}, Preprocessing(8))
    expected = 0
    for group in groups.each_group():
        support, counts, query = group.as_episodes(4, method.options.restyle)
        if counts == 3:  # which doesn't divide the support set, so that its first image counts twice
            expected += method.meta_loss(group)
            continue
        outputs = method.predict(query, {"table": blended_table(method.norms, [support[: int(counts)]])})
        own = group.labels[4:]
        expected += F.cross_entropy(outputs, own) if classes else F.mse_loss(outputs[:, 0], own)
    assert_close(method.meta_loss(groups), expected)
    (update,) = method.meta_updates()
    assert not set(update.parameters[0][0]) & set(method.network.parameters())
    assert bool(update.draw.skewed) == bool(classes)
