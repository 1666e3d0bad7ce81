"""Which rows make up a training step. Stateless: the caller seeds a generator for each step."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mabn_fast.errors import UserError

CONCENTRATION = 0.2  # of the Dirichlet that a skewed mix follows: a few classes have most of the images


@dataclass(frozen=True)
class Draw:
    """`groups` groups of `size` training images. Domains and images repeat only where there are too few."""

    groups: int
    size: int
    by_domain: bool = True
    """Each group is one domain, drawn uniformly; all of them in order where there are `groups` of them.
    False draws images uniformly from the whole pool."""
    support: int = 0
    """A group's first `support` images never recur in its rest. One-image domains are left out."""
    skewed: float = 0.0
    """The chance that a support set shows a skewed mix of classes. The rest of its group never does."""
    pools: tuple[tuple[int, ...], ...] = ()
    """Sets of domains, by their positions, which take the place of the domains."""
    balanced: bool = False
    """Each class of a pool is as likely as another. Not in a support set, which is as a site gives it."""


class Sampler:
    def __init__(self, domains: Iterable[Tensor], labels: Tensor, draw: Draw, name: str) -> None:
        """`domains` hold each one's rows. `labels` are every row's, for skewed and balanced draws."""
        self.draw, self.labels = draw, labels.numpy()
        self.disjoint = 0 < draw.support < draw.size
        pools = [rows.numpy() for rows in domains]
        if draw.pools:
            pools = [np.concatenate([pools[domain] for domain in own]) for own in draw.pools]
        if not draw.by_domain:
            pools = [np.concatenate(pools)]
        self.pools = [pool for pool in pools if len(pool) > self.disjoint]
        if not self.pools:
            raise UserError(f"No source domain of {name} has two images, one to adapt on and one to score")

    def rows(self, rng: np.random.Generator) -> Tensor:
        """[groups, size]"""
        groups, size, count = self.draw.groups, self.draw.size, len(self.pools)
        if not self.draw.by_domain and self.draw.balanced:
            return torch.from_numpy(self._balanced(self.pools[0], (groups, size), rng))
        if not self.draw.by_domain and len(self.pools[0]) >= groups * size:
            return torch.from_numpy(rng.choice(self.pools[0], (groups, size), replace=False))
        chosen = np.arange(count) if groups == count else rng.choice(count, min(groups, count), replace=False)
        return torch.from_numpy(
            np.stack([self._group(self.pools[i], rng) for i in np.resize(chosen, groups)])
        )

    def _group(self, pool: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        size, support = self.draw.size, self.draw.support
        rows = rng.choice(pool, min(size, len(pool)), replace=False)
        if not self.disjoint:
            return self._balanced(pool, (size,), rng) if self.draw.balanced else np.resize(rows, size)
        cut = min(max(round(len(rows) * support / size), 1), len(rows) - 1)
        first, rest = rows[:cut], rows[cut:]
        if self.draw.balanced:
            rest = self._balanced(np.setdiff1d(pool, first), (size - support,), rng)
        if self.draw.skewed and rng.random() < self.draw.skewed:
            first = self._skewed(np.setdiff1d(pool, rest), rng)
        return np.concatenate([np.resize(first, support), np.resize(rest, size - support)])

    def _balanced(self, pool: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        labels = self.labels[pool]
        weights = 1 / np.bincount(labels)[labels]
        return rng.choice(pool, shape, p=weights / weights.sum())

    def _skewed(self, pool: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """With replacement, as a class may have fewer images than its share."""
        classes, members = np.unique(self.labels[pool], return_inverse=True)
        weights = rng.dirichlet(np.full(len(classes), CONCENTRATION))[members]
        return rng.choice(pool, self.draw.support, p=weights / weights.sum())
