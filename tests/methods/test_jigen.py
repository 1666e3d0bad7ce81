"""JiGen, against its algorithm on stock modules."""

from copy import deepcopy
from itertools import combinations

import numpy as np
import torch
import torch.nn.functional as F
from literal import (
    SGD,
    assert_close,
    descend,
    method_and_stock,
    risk,
    sgd,
    side_by_side,
)


def test_jigen():
    method, stock = method_and_stock("jigen", **SGD, whole_images=0.5)
    head, orders = deepcopy(method.head), method.orders.tolist()
    assert orders[0] == list(range(9)) and all(sorted(order) == orders[0] for order in orders)
    assert len(orders) == 31 and min(np.not_equal(a, b).sum() for a, b in combinations(orders, 2)) >= 7
    optimizer = sgd([*stock.train().parameters(), *head.parameters()])

    def tile(image, place):
        row, column = (2 * each for each in divmod(place, 3))
        return image[:, row : row + 2, column : column + 2]

    def step(batch):
        puzzles = torch.tensor([0 if u < 0.5 else 1 + int(30 * v) for u, v in batch.uniform(2)])
        images = batch.augmented().clone()
        for image, original, puzzle in zip(images, batch.augmented(), puzzles, strict=True):
            for place, source in enumerate(orders[puzzle]):
                tile(image, place).copy_(tile(original, source))
        features, whole = stock.backbone(images), puzzles == 0
        main = risk(stock.classifier(features[whole]), batch.labels[whole])
        return descend(optimizer, main + 0.7 * F.cross_entropy(head(features), puzzles))

    side_by_side(method, method.joint_updates(), step)
    assert_close(method.network.state_dict(), stock.state_dict())
