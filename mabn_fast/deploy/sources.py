"""The images that `fit` learns from, with their targets and domains if they have any."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from mabn_fast.data.episodes import EPISODE_NOISE, SKEWED
from mabn_fast.data.sampling import Draw, Sampler
from mabn_fast.deploy.inputs import each_image, of_sample
from mabn_fast.deploy.readers import Reader
from mabn_fast.errors import UserError

MOST = 10_000  # items, drawn at random: each is read once beforehand, for its domain and class
FEWEST = 4
_TARGET_KEYS = "target", "label", "labels"


class Sources:
    """Items are fetched as episodes need them. `stacked` makes the model's input of images that were read."""

    def __init__(
        self, dataset: Any, reader: Reader, stacked: Callable[[list[Tensor]], Iterable[Tensor]], seed: int
    ) -> None:
        self._items, self._reader, self._stacked, self._seed = (
            _indexed(dataset, reader),
            reader,
            stacked,
            seed,
        )
        count = len(self._items)
        if count < FEWEST:
            raise UserError(f"fit needs at least {FEWEST} images, and got {count}.")
        self._chosen = np.sort(np.random.default_rng(seed).permutation(count)[:MOST]).tolist()
        domains: dict[Hashable, list[int]] = {}
        classes, kinds = [], set()
        for row in range(len(self._chosen)):
            _, target, domain = self._parts(row)
            domains.setdefault(_key(domain), []).append(row)
            classes.append(_class_of(target))
            kinds.add(target is None)
        if len(kinds) > 1:
            raise UserError("Some of the dataset's items have a target, and some have none.")
        self._domains, self._has_classes = [*map(torch.tensor, domains.values())], None not in classes
        self._classes = torch.tensor([each or 0 for each in classes])
        self.classes = range(int(self._classes.min()), int(self._classes.max()) + self._has_classes)

    def batches(
        self, domains: int, support: int, query: int, steps: range
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each step's rows [domains, support + query] and noise, which depend on its number alone."""
        draw = Draw(domains, support + query, support=support, skewed=SKEWED * self._has_classes)
        sampler = Sampler(self._domains, self._classes, draw, "the dataset")
        for step in steps:
            rng = np.random.default_rng([self._seed, step])
            yield sampler.rows(rng), torch.from_numpy(rng.random((domains, EPISODE_NOISE), dtype=np.float32))

    def fetch(self, rows: Tensor, support: int) -> tuple[Tensor, Any]:
        """The images [domains, size, ...], and the collated targets of those after `support`."""
        parts = [self._parts(row) for row in rows.flatten().tolist()]
        images, *others = self._stacked([self._reader(of_sample(each[0], self._reader)) for each in parts])
        if others:
            shapes = f"{list(images.shape[1:])} and {list(others[0].shape[1:])}"
            raise UserError(f"fit needs images of one shape, but these are {shapes}. Resize or crop them.")
        if not images.is_floating_point():
            raise UserError(f"fit shifts its images, so it needs floating-point ones, not {images.dtype}.")
        targets = [each[1] for place, each in enumerate(parts) if place % rows.shape[1] >= support]
        return images.unflatten(0, rows.shape), None if targets[0] is None else _collated(targets)

    def _parts(self, row: int) -> tuple[Any, Any, Any]:
        item = self._items[self._chosen[row]]
        if isinstance(item, Mapping):
            return item, next((item[key] for key in _TARGET_KEYS if key in item), None), item.get("domain")
        parts = [*item] if isinstance(item, tuple | list) else [item]
        if not 1 <= len(parts) <= 3:
            raise UserError(
                f"An item is an image, (image, target) or (image, target, domain), not {len(parts)} things."
            )
        image, target, domain, *_ = *parts, None, None
        return image, target, domain


def _indexed(dataset: Any, reader: Reader) -> Any:
    if isinstance(dataset, DataLoader):  # episodes choose their own batches
        dataset = dataset.dataset
    if isinstance(dataset, str | os.PathLike | Tensor | np.ndarray):
        return each_image(dataset, reader)
    if isinstance(dataset, tuple) and len(dataset) in (2, 3):
        raise UserError("fit takes a dataset of items. For columns, give it TensorDataset(images, targets).")
    if isinstance(dataset, Mapping) or not isinstance(dataset, Iterable | Dataset):
        raise UserError(f"fit takes a dataset, a list, a tensor or a folder, not a {type(dataset).__name__}.")
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if is_indexed and not isinstance(dataset, IterableDataset):
        return dataset
    return list(islice(iter(dataset), MOST))


def _key(domain: Any) -> Hashable:
    """Tensors hash by their address."""
    return tuple(domain.reshape(-1).tolist()) if isinstance(domain, Tensor | np.ndarray) else repr(domain)


def _class_of(target: Any) -> int | None:
    value = (
        target.tolist()
        if isinstance(target, Tensor | np.ndarray | np.generic) and not target.ndim
        else target
    )
    return value if isinstance(value, int) else None


def _collated(targets: Sequence[Any]) -> Any:
    leaves = pytree.tree_leaves(targets[0])
    if strange := [
        leaf for leaf in leaves if not isinstance(leaf, Tensor | np.ndarray | np.generic | Number)
    ]:
        raise UserError(
            f"A target is numbers or tensors, not a {type(strange[0]).__name__}. Name a class by its index."
        )
    try:
        return default_collate([*targets])
    except (RuntimeError, TypeError, KeyError) as error:
        raise UserError(f"fit needs targets of one shape, so pad them or leave them out: {error}") from error
