"""PAIR's steps on stock modules, with their weights from a solver."""

import math

import numpy as np
import pytest
import torch
from literal import (
    CLASSES,
    assert_close,
    descend,
    method_and_stock,
    risk,
    sgd,
    side_by_side,
)
from scipy.optimize import linprog

from mabn_fast.methods.pair import pareto_weights


def solved(values, products, preference):
    """EPO's two programmes, by a solver. Returns the weights, and which programme it was."""
    shares = preference * values / (preference @ values)
    non_uniformity = shares @ np.log(3 * shares)
    balancing = products @ (preference * (np.log(3 * shares) - non_uniformity))
    if non_uniformity > 1e-4:
        kind, gain = "balance", balancing
        bounds = [(products[j], balancing[j]) for j in range(3) if balancing[j] <= 0 and j != shares.argmax()]
        bounds.append((products[shares.argmax()], 0))
    else:
        kind, gain = "descent", products.sum(1)
        bounds = [(balancing, min(balancing.max(), 0)), *((row, 0) for row in products)]
    rows, limits = zip(
        *((-row / abs(row).max(), -least / abs(row).max()) for row, least in bounds), strict=True
    )
    result = linprog(-gain / abs(gain).max(), rows, limits, np.ones((1, 3)), [1])
    return (result.x, kind) if result.success else (preference, "infeasible")


def test_pairs_weights_are_those_of_a_linear_programme():
    rng, kinds, mixed = np.random.default_rng(0), set(), 0
    for case in range(60):
        slopes, preference = rng.normal(size=(3, 4)) * rng.lognormal(size=(3, 1)), rng.dirichlet([1, 1, 1])
        values = (1 + rng.normal(size=3) * 1e-3) / preference if case % 3 == 0 else rng.lognormal(size=3)
        expected, kind = solved(values, slopes @ slopes.T, preference)
        found = pareto_weights(*map(torch.tensor, (values, slopes @ slopes.T, preference)))
        assert_close(found, torch.tensor(expected))
        kinds, mixed = kinds | {kind}, mixed + (expected.max() < 0.99)
    assert kinds >= {"balance", "descent"} and mixed > 10


@pytest.mark.parametrize(("classes", "preference"), [(CLASSES, (1e-12, 1e-2, 0.99)), (0, (0.1, 0.5, 0.4))])
def test_pair(classes, preference):
    method, stock = method_and_stock("pair", classes=classes, meta_lr=0.05, preference=preference)
    weights = list(stock.train().parameters())
    optimizer, scale = sgd(weights, decay=0), torch.ones((), dtype=torch.float64, requires_grad=True)

    def step(batch):
        risks, irm = [], 0
        for own, outputs in zip(batch.each_group(), stock(batch.augmented()).chunk(3), strict=True):
            halves = [risk(outputs[start::2] * scale, own.labels[start::2]) for start in (0, 1)]
            irm += math.prod(torch.autograd.grad(half, scale, create_graph=True)[0] for half in halves) / 3
            risks.append(risk(outputs, own.labels))
        losses = torch.stack([sum(risks) / 3, irm if irm > 0 else -0.01 * irm, torch.stack(risks).var()])
        slopes = [torch.autograd.grad(loss, weights, retain_graph=True) for loss in losses]
        slopes = np.stack([torch.cat([each.flatten() for each in own]) for own in slopes])
        shares, _ = solved(losses.detach().numpy(), slopes @ slopes.T, np.array(preference) / sum(preference))
        return descend(optimizer, losses @ torch.tensor(shares))

    side_by_side(method, method.meta_updates(), step, classes=classes)
    assert_close(method.network.state_dict(), stock.state_dict())
