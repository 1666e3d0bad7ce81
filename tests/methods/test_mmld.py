"""MMLD, against its algorithm on stock modules."""

import math
from copy import deepcopy

import numpy as np
import torch
import torch.nn.functional as F
from literal import (
    SGD,
    assert_close,
    assert_same_parameters,
    block_outputs,
    descend,
    method_and_stock,
    risk,
    sgd,
    side_by_side,
    staged_resnet,
)


def test_mmld():
    method, stock = method_and_stock("mmld", staged_resnet(), **SGD)
    adversary = deepcopy(method.adversary).train()
    optimizer = sgd([*stock.train().parameters(), *adversary.parameters()])
    history, used = [], set()  # of each step: the styles given to each cluster

    def cluster(k):
        """Its size and its centre, where each step counts 0.9 times as much as the next."""
        given = [(0.9**age, style) for age, step in enumerate(reversed(history)) for style in step[k]]
        size = sum(weight for weight, _ in given)
        return size, sum(weight * style for weight, style in given) / (size or 1)

    def step(batch):
        strength = 2 / (1 + math.exp(-10 * len(history) / 4)) - 1
        maps = block_outputs(stock.backbone, batch.augmented())
        early = [(m.mean((2, 3)), (m.var((2, 3), correction=0) + 1e-5).sqrt()) for m in maps[1:3]]
        styles = torch.cat([*early[0], *early[1]], 1).detach()
        sizes, centres = zip(*map(cluster, range(3)), strict=True)
        domains = torch.tensor([np.argmin([(style - c).norm() for c in centres]) for style in styles])
        seeded = [size <= 0.1 * np.mean(sizes) for size in sizes]
        history.append(
            [[s for n, s in enumerate(styles) if domains[n] == k or (seeded[k] and n == k)] for k in range(3)]
        )
        used.update(domains.tolist())

        features = maps[-1].mean((2, 3))
        logits, opposed = stock.classifier(features), features.clone()
        opposed.register_hook(lambda slope: -strength * slope)
        weights = 1 / torch.tensor([cluster(k)[0] for k in range(3)], dtype=torch.float64)
        loss = risk(logits, batch.labels) + F.cross_entropy(adversary(opposed), domains, weights)
        return descend(
            optimizer, loss + strength * torch.distributions.Categorical(logits=logits).entropy().mean()
        )

    side_by_side(method, method.joint_updates(), step)
    assert len(used) > 1
    assert_close(method.network.state_dict(), stock.state_dict())
    assert_same_parameters(method.adversary, adversary)
