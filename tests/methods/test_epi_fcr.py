"""Epi-FCR, against its algorithm on stock modules."""

from copy import deepcopy

import pytest
from literal import (
    CLASSES,
    SGD,
    assert_close,
    assert_same_parameters,
    descend,
    method_and_stock,
    risk,
    sgd,
    side_by_side,
)
from torch import nn


@pytest.mark.parametrize("classes", [CLASSES, 0])
def test_epi_fcr(classes):
    method, stock = method_and_stock("epi-fcr", classes=classes, **SGD, experts=3)
    experts, random = nn.ModuleList(deepcopy(stock) for _ in range(3)).train(), deepcopy(method.random)
    own, shared, steps = sgd(experts.parameters()), sgd(stock.train().parameters()), []

    def step(first, batch):
        pairs = zip(experts, first.each_group(), strict=True)
        total = descend(own, sum(risk(expert(g.augmented()), g.labels) for expert, g in pairs) / 3)
        groups, features = batch.each_group(), stock.backbone(batch.augmented()).chunk(3)
        loss = sum(risk(stock.classifier(x), g.labels) for x, g in zip(features, groups, strict=True))
        episodes = sum(0.1 * risk(random(x), g.labels) for x, g in zip(features, groups, strict=True))
        for j, expert in enumerate(experts):
            i = (j + 1 + int(2 * batch.uniform(1)[0, 0])) % 3
            episodes += 2 * risk(expert.classifier(features[i]), groups[i].labels) / 3
            episodes += (
                0.05 * risk(stock.classifier(expert.backbone(groups[i].augmented())), groups[i].labels) / 3
            )
        steps.append(loss + episodes if steps else loss)  # of four steps, the first is the warm-up
        return total + descend(shared, steps[-1] / 3)

    side_by_side(method, method.joint_updates(), step, classes=classes)
    assert_close(method.network.state_dict(), stock.state_dict())
    assert_close(method.experts.state_dict(), experts.state_dict())
    assert_same_parameters(method.random, random)
