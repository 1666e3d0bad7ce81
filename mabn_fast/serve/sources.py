"""The images that `fit` learns from, with their targets and domains if they have any."""

import math
import os
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    default_convert,
)

from mabn_fast.adaptation import screening
from mabn_fast.data.episodes import EPISODE_NOISE, SKEWED
from mabn_fast.data.sampling import Draw, Sampler
from mabn_fast.data.stream import readable, warn_of
from mabn_fast.engine.storage import checksum
from mabn_fast.errors import UnreadableImage, UserError
from mabn_fast.serve.inputs import each_image, of_sample, parts_of
from mabn_fast.serve.readers import Reader

MOST = 10_000  # items, drawn at random: each is read once beforehand, for its domain, class and faults
FEWEST = 4
HELD_OUT, MOST_HELD_OUT = 0.2, 200  # the share that the fit is checked on, and doesn't learn from
_READ_TWICE = 16  # so many that a random flip shows
_MARKED = 1000  # of an image's values, which stand for it in the fingerprint
_NUMERIC = Tensor, np.ndarray, np.generic, Number


class Sources:
    """Items are fetched as episodes need them. `stacked` makes the model's input of images that were read."""

    def __init__(
        self, dataset: Any, reader: Reader, stacked: Callable[[list[Tensor]], Iterable[Tensor]], seed: int
    ) -> None:
        self._items, self._reader = _indexed(dataset, reader), reader
        self._stacked, self._seed = stacked, seed
        self._chosen: list[int] = []
        domains: dict[Hashable, list[int]] = {}
        classes, kinds, marks, self.are_binary = [], set(), [], True
        for row, (index, mark, target, domain) in enumerate(self._survey()):
            self._chosen.append(index)
            marks.append(mark)
            domains.setdefault(_key(domain), []).append(row)
            classes.append(_class_of(target))
            kinds.add(target is None)
            self.are_binary = self.are_binary and _is_binary(target)
        if len(classes) < FEWEST:
            raise UserError(f"fit needs at least {FEWEST} images, and got {len(classes)}.")
        if len(kinds) > 1:
            raise UserError("Some of the dataset's items have a target, and some have none.")
        self._domains, self._has_classes = [*map(torch.tensor, domains.values())], None not in classes
        self._classes = torch.tensor([each or 0 for each in classes])
        self.classes = range(int(self._classes.min()), int(self._classes.max()) + self._has_classes)
        self._is_held = _held_out(self._domains, len(classes), np.random.default_rng(seed))
        # A transform may draw from a generator of its own. The content then tells nothing.
        again = (self._marked(index)[1] for index in self._chosen[:_READ_TWICE])
        self.repeats = all(map(str.__eq__, marks, again))
        self.fingerprint = checksum({}, {"": [[*domains.values()], classes, [*kinds], marks * self.repeats]})

    def batches(
        self, domains: int, support: int, query: int, steps: range
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each step's rows [domains, support + query] and noise, which depend on its number alone."""
        draw = Draw(domains, support + query, support=support, skewed=SKEWED * self._has_classes)
        pools = [rows[~self._is_held[rows]] for rows in self._domains]
        sampler = Sampler(pools, self._classes, draw, "the dataset")
        for step in steps:
            rng = np.random.default_rng([self._seed, step])
            yield sampler.rows(rng), torch.from_numpy(rng.random((domains, EPISODE_NOISE), dtype=np.float32))

    def held_out(self, support: int, query: int, count: int) -> Iterator[tuple[Tensor, int, Tensor]]:
        """Episodes whose query images were never learned from: rows [1, size], the support's size, noise."""
        rng = np.random.default_rng([self._seed, 0, 0])
        groups = [rows for rows in self._domains if self._can_check(rows)]
        small = [rows for rows in self._domains if not self._can_check(rows)]
        if small and (self._can_check(pooled := torch.cat(small)) or not groups):
            groups.append(pooled)
        for place in np.resize(rng.permutation(len(groups)), count):
            own = torch.from_numpy(rng.permutation(groups[place].numpy()))
            others, held = own[~self._is_held[own]], own[self._is_held[own]]
            if not len(others):  # a whole domain is held out
                others, held = held.tensor_split([min(support, len(held) // 2)])
            first = others[:support]
            rows = np.concatenate([first, np.resize(held.numpy(), query)])
            noise = rng.random((1, EPISODE_NOISE), dtype=np.float32)
            noise[:, 0] = 1  # never an episode of few images
            yield torch.from_numpy(rows)[None], len(first), torch.from_numpy(noise)

    def _can_check(self, rows: Tensor) -> bool:
        """With fewer images, the guard would adapt neither with the fit nor without, and any would pass."""
        held = int(self._is_held[rows].sum())
        return held >= 2 and (len(rows) - held or held // 2) >= screening.FEWEST

    def fetch(self, rows: Tensor, support: int) -> tuple[Tensor, Any]:
        """The images [domains, size, ...], and the collated targets of those after `support`."""
        parts = [self._parts(self._chosen[row]) for row in rows.flatten().tolist()]
        images, *others = self._stacked([self._read(each[0]) for each in parts])
        if others:  # a random transform's
            raise _one_shape(images.shape[1:], others[0].shape[1:])
        if not images.is_floating_point():
            raise UserError(f"fit shifts its images, so it needs floating-point ones, not {images.dtype}.")
        targets = [each[1] for place, each in enumerate(parts) if place % rows.shape[1] >= support]
        return images.unflatten(0, rows.shape), None if targets[0] is None else _collated(targets)

    def _survey(self) -> Iterator[tuple[int, str, Any, Any]]:
        """Each usable item's index, mark, target and domain. A bad file would else end a fit part way."""
        chosen = np.sort(np.random.default_rng(self._seed).permutation(len(self._items))[:MOST]).tolist()
        faults, shapes = list[UnreadableImage](), set()
        for index, (shape, mark, target, domain) in readable(chosen, self._marked, faults.append):
            shapes.add(shape)
            if len(shapes) > 1:
                raise _one_shape(*shapes)
            yield index, mark, target, domain
        warn_of(faults, any_left=bool(shapes))

    def _marked(self, index: int) -> tuple[torch.Size, str, Any, Any]:
        """An item's shape, a digest of its content, its target and its domain."""
        with seeded(index):
            source, target, domain = self._parts(index)
            image = self._read(source)
        leaves = (_values(leaf) for leaf in pytree.tree_leaves(target))
        parts = image.flatten(), *(torch.from_numpy(leaf.flatten()) for leaf in leaves if leaf is not None)
        few = {str(i): part[:: len(part) // _MARKED + 1] for i, part in enumerate(parts)}
        return image.shape, checksum(few, {}), target, domain

    def _read(self, image: Any) -> Tensor:
        return self._reader(of_sample(image, self._reader))

    def _parts(self, index: int) -> tuple[Any, Any, Any]:
        try:
            item = self._items[index]
        except OSError as error:  # from a dataset that opens its own files
            raise UnreadableImage(f"Can't read item {index} of the dataset: {error}") from error
        return parts_of(item)


def _held_out(domains: list[Tensor], count: int, rng: np.random.Generator) -> Tensor:
    """Whole domains, if those are enough to judge by and leave some to learn from. Or else images."""
    wanted = min(math.ceil(HELD_OUT * count), MOST_HELD_OUT)
    if spare := [rows for rows in domains if 2 * screening.FEWEST <= len(rows) <= count / 3]:
        chosen = rng.permutation(len(spare))[: max(round(HELD_OUT * len(spare)), 1)]
        is_held = torch.isin(torch.arange(count), torch.cat([spare[place] for place in chosen]))
        if is_held.sum() >= wanted / 2 and any(len(rows) > 1 and not is_held[rows[0]] for rows in domains):
            return is_held
    return torch.from_numpy(rng.permutation(count) < wanted)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For a dataset's random transforms, whichever of the global generators they draw from."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            for sow in torch.default_generator.manual_seed, random.seed, np.random.seed:
                sow(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _indexed(dataset: Any, reader: Reader) -> Any:
    if isinstance(dataset, DataLoader):
        dataset = _served_by(dataset)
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


def _served_by(loader: DataLoader[Any]) -> Any:
    """Episodes choose their own batches, but only of the items that the loader would give."""
    if loader.collate_fn not in (default_collate, default_convert):
        raise UserError("fit forms its own batches, without a collate_fn. Give it a dataset of ready items.")
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler) or loader.sampler
    if isinstance(loader.dataset, IterableDataset) or isinstance(sampler, DistributedSampler):
        return loader.dataset  # every process needs them all: the processes divide episodes
    return Subset(loader.dataset, sorted({*_indices(sampler, len(loader.dataset))}))  # type: ignore[arg-type]


def _indices(sampler: Any, items: int) -> Iterable[int]:
    """All that it could give, where one pass would be a random part of them."""
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero().flatten().tolist()
    if isinstance(sampler, RandomSampler):
        return range(len(sampler.data_source))
    given = (int(index) for each in sampler for index in np.ravel(each))
    return islice(given, max(items, MOST))  # it may never end


def _one_shape(*shapes: torch.Size) -> UserError:
    found = " and ".join(str(list(shape)) for shape in shapes)
    return UserError(f"fit needs images of one shape, but these are {found}. Resize or crop them.")


def _key(domain: Any) -> Hashable:
    """Tensors hash by their address."""
    return tuple(domain.reshape(-1).tolist()) if isinstance(domain, Tensor | np.ndarray) else repr(domain)


def _values(target: Any) -> np.ndarray | None:
    if isinstance(target, Tensor):
        return (target.float() if target.is_floating_point() else target).numpy(force=True)
    values = np.asarray(target) if isinstance(target, _NUMERIC) else None
    return values if values is not None and values.dtype.kind in "biufc" else None


def _class_of(target: Any) -> int | None:
    values = _values(target)
    return (
        int(values.item()) if values is not None and values.size == 1 and values.dtype.kind in "biu" else None
    )


def _is_binary(target: Any) -> bool:
    values = _values(target)
    return values is not None and bool(((values == 0) | (values == 1)).all())


def _collated(targets: Sequence[Any]) -> Any:
    leaves = pytree.tree_leaves(targets[0])
    if strange := [leaf for leaf in leaves if not isinstance(leaf, _NUMERIC)]:
        raise UserError(
            f"A target is numbers or tensors, not a {type(strange[0]).__name__}. Name a class by its index."
        )
    try:
        return default_collate([*targets])
    except (RuntimeError, TypeError, KeyError) as error:
        raise UserError(f"fit needs targets of one shape, so pad them or leave them out: {error}") from error
