"""A user's targets, from a manifest's cell or from Python, in the form of the model's answers."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, default_collate

from mabn_fast.errors import UnreadableImage, UserError
from mabn_fast.scoring.detections import Box
from mabn_fast.serve.comparing import boxes_in
from mabn_fast.serve.inputs import Samples, each_image, entry_of, of_sample, parts_of
from mabn_fast.serve.readers import OneImage, Reader
from mabn_fast.serve.served import Served
from mabn_fast.serve.spellings import Spellings
from mabn_fast.text import some

UNNAMED = "images"  # the site of those that name none


class Targets:
    """Called with a target and the model's answer for its image, whose shape the target must have."""

    def __init__(self, task: str, names: Sequence[str], synonyms: Mapping[str, Sequence[str]]) -> None:
        self._task, self._names, self._spellings = task, names, Spellings(names, synonyms)
        self._numbers = {name: n for n, name in enumerate(names)}

    def __call__(self, target: Any, answer: Any) -> Any:
        target = target.numpy(force=True) if isinstance(target, Tensor) else target
        match self._task:
            case "classification":
                return self._class(target)
            case "multi-label":
                return self._labels(_parsed(target))
            case "regression":
                return _values(_parsed(target), len(answer))
            case "segmentation":
                return _mask(target, answer.shape)
        return self._boxes(target)

    def _class(self, target: Any) -> str:
        if isinstance(target, str):
            return self._spellings.class_of(target) or self._lacking(target)
        values, count = np.asarray(target), len(self._names)
        if values.dtype.kind in "biuf" and values.size == 1 and values.item() in range(count):
            return self._names[int(values.item())]
        raise UserError(f"A label is a class's name or its index below {count}, or None, not {target!r:.60}.")

    def _labels(self, target: Any) -> set[str]:
        members = [target] if np.ndim(target) == 0 and not isinstance(target, set) else [*target]
        if all(isinstance(each, str) for each in members):
            return {*map(self._class, members)}
        if len(members) != len(self._names) or not np.isin(members, (0, 1)).all():
            raise UserError(
                f"Labels are a list of names, or {len(self._names)} zeros and ones: {target!r:.60}."
            )
        return {name for name, is_on in zip(self._names, members, strict=True) if is_on}

    def _boxes(self, target: Any) -> list[Box]:
        """torchvision's dict, which may leave out its empty lists, or COCO's annotations."""
        if isinstance(target, Mapping) and (
            {"boxes", "labels"} <= target.keys() or target.keys() == {"image_id"}
        ):
            return boxes_in(target) if "boxes" in target else []
        keys = {"bbox", "category_id"}
        if not (
            isinstance(target, list) and all(isinstance(a, Mapping) and keys <= a.keys() for a in target)
        ):
            raise UserError(
                "A detector's target is a dict of boxes and labels, or a list of COCO's annotations."
            )
        return [Box(self._label_of(each), [*each["bbox"]], iscrowd=each.get("iscrowd", 0)) for each in target]

    def _label_of(self, annotation: Mapping[str, Any]) -> int:
        """By name where both have names, as sets number their categories in their own ways."""
        if not (self._names and "name" in annotation):
            return int(annotation["category_id"])
        return self._numbers[self._class(annotation["name"])]

    def _lacking(self, name: str) -> str:
        if name not in self._numbers:
            self._numbers[name] = len(self._names) + len(self._numbers)
            message = f"The model lacks the class {name}, which counts as missed. It has {some(self._names)}."
            warnings.warn(message, stacklevel=1)
        return name


def each_item(labelled: Any, served: Served) -> Iterator[tuple[str, OneImage, Any]]:
    """Each one's site, image and target, or None."""
    names = _names_to_go_by(_classes_of(labelled), served)
    for image, target, domain in _parts(labelled, served.reader):
        target, domain = _plain(target), _plain(domain)
        if isinstance(target, int) and target in range(len(names)):
            target = names[target]
        if not isinstance(domain, str | int | None):
            raise UserError(f"An item's third part is the name of its site, not {domain!r:.60}.")
        yield UNNAMED if domain is None else str(domain), image, target


def _plain(value: Any) -> Any:
    """A lone number as Python's, and None for a gap."""
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim < 2:
        members = value.reshape(-1).tolist()
        if not value.ndim or (members and all(each != each for each in members)):
            value = members[0]
    return None if isinstance(value, str | float) and (value == "" or value != value) else value


def _names_to_go_by(names: Sequence[str], served: Served) -> Sequence[str]:
    """A folder that lacks a class numbers the rest otherwise than the model does, so its names count. They
    needn't, if it has as many, and those that the model knows are in the same places."""
    spellings = Spellings(served.classes, served.synonyms)
    fits = {place: own for place, name in enumerate(names) if (own := spellings.fitting(name))}
    is_aligned = len(names) == len(served.classes) and all(served.classes[n] in fits[n] for n in fits)
    return names if fits and not is_aligned else ()


def _classes_of(labelled: Any) -> Sequence[str]:
    if isinstance(labelled, DataLoader | Subset):
        return _classes_of(labelled.dataset)
    if isinstance(labelled, ConcatDataset):
        first, *others = map(_classes_of, labelled.datasets)
        if any(each != first for each in others):
            raise UserError("These datasets number their classes in different ways. Score each by itself.")
        return first
    is_as_stored = getattr(labelled, "target_transform", None) is None
    return [*map(str, getattr(labelled, "classes", ()))] if is_as_stored else []


def _parts(labelled: Any, reader: Reader) -> Iterator[tuple[OneImage, Any, Any]]:
    if isinstance(labelled, DataLoader) and labelled.batch_sampler is not None:
        for batch in labelled:
            if labelled.collate_fn is not default_collate and _are_items(batch):
                yield from _parts(batch, reader)
                continue
            images, *others = parts_of(batch)
            yield from _rows(
                Samples(entry_of(images) if isinstance(images, Mapping) else images, reader), *others
            )
    elif isinstance(labelled, tuple):
        images, *others = parts_of(labelled)
        yield from _rows([*each_image(images, reader)], *others)
    elif isinstance(labelled, Iterable | Dataset) and not isinstance(labelled, Mapping | Tensor | np.ndarray):
        items: Any = labelled
        is_indexed = isinstance(labelled, Dataset) and not isinstance(labelled, IterableDataset)
        for item in map(items.__getitem__, range(len(items))) if is_indexed else items:
            image, target, domain = parts_of(item)
            yield of_sample(image, reader), target, domain
    else:
        raise UserError(
            "score takes a folder, a manifest, a dataset or a list of (image, target), or a tuple of "
            f"(images, targets), not a {type(labelled).__name__}."
        )


def _are_items(batch: Any) -> bool:
    """As opposed to columns, whose members are all of one type."""
    return isinstance(batch, list) and all(
        isinstance(item, Mapping) or (isinstance(item, tuple) and len({*map(type, item)}) > 1)
        for item in batch
    )


def _rows(images: Sequence[OneImage], *columns: Any) -> Iterator[tuple[OneImage, Any, Any]]:
    sizes = (len(own) if _has_length(own) else 1 for own in columns if own is not None)
    if wrong := [size for size in sizes if size != len(images)]:
        raise UserError(
            f"There are {wrong[0]} targets or sites for {len(images)} images. Use None for a gap."
        )
    targets, domains = (repeat(None) if column is None else column for column in columns)
    return zip(images, targets, domains, strict=False)


def _has_length(column: Any) -> bool:
    return isinstance(column, Sized) and getattr(column, "ndim", None) != 0


def _parsed(target: Any) -> Any:
    """A cell lists several in JSON, as `predict` writes them."""
    if isinstance(target, str) and target.startswith("["):
        try:
            return json.loads(target)
        except ValueError:
            raise UserError(
                f'A list in a cell is JSON, such as ["cat", "dog"] or [1.5, 2]: {target:.60}'
            ) from None
    return target


def _values(target: Any, count: int) -> list[float]:
    with suppress(TypeError, ValueError):
        if (values := np.asarray(target, float)).size == count and np.isfinite(values).all():
            return values.flatten().tolist()
    raise UserError(
        f"The model gives {count} for each image, so a target is as many numbers: {target!r:.60}."
    )


def _mask(target: Any, shape: tuple[int, ...]) -> np.ndarray:
    name = target if isinstance(target, str | os.PathLike) else "in memory"
    if name is target:
        try:
            with Image.open(target) as file:
                target = np.asarray(ImageOps.exif_transpose(file))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise UnreadableImage(
                f"Can't read the mask {name}: {getattr(error, 'strerror', 0) or error}"
            ) from None
    mask = np.asarray(target)
    mask = mask[0] if mask.shape == (1, *shape) else mask
    if mask.shape != shape or mask.dtype.kind not in "biuf" or (mask % 1).any():
        raise UserError(
            f"The mask {name} is {list(mask.shape)} of {mask.dtype}. It must hold a class's number for each "
            f"of its image's {list(shape)} pixels, and no colours."
        )
    return mask
