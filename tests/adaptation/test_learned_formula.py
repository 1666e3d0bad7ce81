"""The trained formula of docs/meta-training.md, a channel at a time in float64, on stock layers."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from adapting import support_of
from small_models import two_norms
from torch import nn

import mabn_fast
from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.adaptation.subject import Subject
from mabn_fast.nn.norms import Norms


def literal_layer(x, layer, learned, depth, pace, heed):
    """The scale and shift of each channel's normalised input. `x` is [images, channels, positions]."""
    unit, n = np.sqrt(layer.running_var.numpy() + layer.eps), len(x)
    z = (x - layer.running_mean.numpy()[:, None]) / unit[:, None]
    mean, variance = z.mean((0, 2)), z.var((0, 2)) + layer.eps / unit**2
    deviation, between = np.sqrt(variance), [z.mean(2).var(0), z.std(2).var(0)]

    gap = max((mean**2 + (deviation - 1) ** 2).mean() - sum(between).mean() / (n - 1), 0)
    weight = gap / (gap + ((1 - depth) ** 2 + 1 / n) * (sum(between) / variance).mean())
    distance = n * (mean**2 + (deviation - 1) ** 2).mean()
    evidence = distance / (distance + math.exp(learned["log_threshold"]))
    summary = np.arcsinh(np.concatenate([mean, np.log(deviation)]))
    mixed = (summary @ learned["down"] @ learned["up"] * pace / math.sqrt(len(summary))).reshape(2, -1)

    for c in range(len(mean)):
        own = weight**2 if depth and variance[c] < 1 else weight
        scale = (1 + own * (variance[c] - 1)) ** -0.5
        blended = deviation[c] * scale
        mean_left = mean[c] * (1 - (blended - deviation[c]) / (1 - deviation[c]))
        left = math.log(blended)
        findings = [max(left, 0), min(left, 0), math.log(scale), mean_left, mean[c] - mean_left]
        findings += [between[0][c] / variance[c], between[1][c] / variance[c], 1]
        to_scale, to_mean = evidence * np.tanh(
            heed * np.arcsinh(findings) @ learned["coefficients"][..., 0] + mixed[:, c]
        )
        scale *= math.exp(to_scale)
        yield scale, mean_left + to_mean - scale * mean[c]


def literal(model, learned, images):
    """A stock copy, with each norm adapted in turn to what the layers before it now give."""
    model = deepcopy(model)
    places = [place for place, layer in enumerate(model) if isinstance(layer, nn.BatchNorm2d)]
    for i, place in enumerate(places):
        layer, depth = model[place], i / (len(places) - 1)
        own = {name: tensor.numpy() for name, tensor in learned.corrections[str(i)].state_dict().items()}
        pace, heed = 0.3 * (1 - i / len(places)) ** 2, (1 - depth) ** 2 if learned.imitates else 1
        x = model[:place](images).flatten(2).numpy()
        scale, shift = torch.tensor([*literal_layer(x, layer, own, depth, pace, heed)]).T
        layer.bias += layer.weight * shift
        layer.weight *= scale
    return model


@pytest.mark.parametrize("imitates", [False, True])
@pytest.mark.parametrize("contrast", [0.3, 2])
@torch.no_grad()
def test_a_site_and_a_training_episode_follow_it(imitates, contrast):
    model = two_norms(nn.Tanh()).requires_grad_(False)
    images, others = contrast * torch.randn(2, 6, 3, 7, 7).double() + 0.5 * torch.rand(2, 6, 3, 1, 1)
    norms = Norms.every(mabn_fast.convert(deepcopy(model)))
    learned = LearnedAdaptation(norms, rank=2).double()
    untrained = learned.adapt(norms, support_of([images])).table
    learned.imitates = imitates
    for parameter in learned.parameters():
        parameter.normal_(0, 0.3)
    change = learned.adapt(norms, support_of([images]))
    assert (change.table - untrained).abs().max() > 0.03
    torch.testing.assert_close(Subject(norms)(others, change), literal(model, learned, images)(others))
    torch.testing.assert_close(learned(norms, images, torch.tensor([6.0]).double())[0], change.table)
