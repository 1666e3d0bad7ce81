"""JiGen (Carlucci et al., 2019): a second head names the order of an image's nine shuffled tiles.

As in the authors' code: 30 puzzles, a weight of 0.7, and 90% of the images whole.

Our own: Only whole images train the classifier, which is an option there. Tiles get no augmentation of their
own.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mabn_fast.data import Batch
from mabn_fast.methods.base import Method, Problem
from mabn_fast.methods.options import WeightedOptions
from mabn_fast.models.network import Network
from mabn_fast.options import FRACTION, option

PUZZLES = 30


@dataclass(frozen=True, kw_only=True)
class JigenOptions(WeightedOptions):
    whole_images: float = option(0.9, "The share of training images that stay unshuffled.", "joint", FRACTION)


class Jigen(Method):
    options: JigenOptions
    orders: Tensor

    def __init__(self, network: Network, task: Problem, options: JigenOptions) -> None:
        super().__init__(network, task, options)
        self.register_buffer("orders", _far_apart_orders())
        self.head = nn.Linear(network.width, len(self.orders))

    def joint_loss(self, batch: Batch) -> Tensor:
        chance, choice = batch.uniform(2).unbind(1)
        whole = chance < self.options.whole_images
        puzzles = torch.where(whole, 0, 1 + (choice * PUZZLES).long())
        features = self.network.backbone(_shuffled(batch.augmented(), self.orders.index_select(0, puzzles)))
        losses = self.task.losses(self.network.classifier(features), batch.labels)
        main = (losses * whole).sum() / whole.sum().clamp(min=1)  # shuffled images train only the puzzle
        return main + self.penalty(0.7) * F.cross_entropy(self.head(features), puzzles)


def _shuffled(images: Tensor, orders: Tensor) -> Tensor:
    """Place p of image n takes tile `orders[n, p]`. Up to two pixels of a side are in no tile."""
    high, wide = images.shape[2] // 3, images.shape[3] // 3
    shuffled = images.clone()
    board = shuffled[:, :, : 3 * high, : 3 * wide].unflatten(2, (3, high)).unflatten(4, (3, wide))
    board = board.permute(0, 2, 4, 1, 3, 5)  # image, row, column, and then a tile
    tiles = (orders + 9 * torch.arange(len(images), device=orders.device)[:, None]).flatten()
    board.copy_(board.flatten(0, 2).index_select(0, tiles).view(board.shape))
    return shuffled


def _far_apart_orders() -> Tensor:
    """The plain order, and then each time the candidate that differs most from its nearest chosen one."""
    candidates = np.random.default_rng(0).permuted(np.tile(np.arange(9), (5000, 1)), axis=1)
    orders, nearest = [np.arange(9)], np.full(len(candidates), 9)
    for _ in range(PUZZLES):
        nearest = np.minimum(nearest, (candidates != orders[-1]).sum(1))
        orders.append(candidates[nearest.argmax()])
    return torch.from_numpy(np.stack(orders))
