"""The forms in which users hand over images, taken apart into single ones. Nothing is decoded here.

A dataset's item is one image, and a loader's a batch. Of a tuple or a list among those, the first member
holds the images if the others are targets, which shows by their type. An array's type includes its dtype and
its number of axes.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from mabn_fast.errors import UserError
from mabn_fast.serve.readers import OneImage, Reader, for_files, is_numpy, is_pil

_IMAGE_KEYS = "pixel_values", "image", "images", "img"
_TARGET_KEYS = "target", "label", "labels", "mask"


@dataclass
class Samples(Sequence[OneImage]):
    """Items that are one image each, perhaps with its label. They are fetched as needed."""

    items: Any
    reader: Reader

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[OneImage]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return of_sample(self.items[index], self.reader)


def each_image(images: Any, reader: Reader) -> Iterable[OneImage]:
    """In order. A stream, such as a loader or a generator, is read as needed. The rest gives a sequence."""
    match images:
        case DataLoader() if images.batch_sampler is not None:
            is_stock = images.collate_fn is default_collate
            return (image for batch in images for image in _of_batch(batch, reader, is_stock))
        case IterableDataset():
            pass  # a stream
        case Dataset():
            return Samples(images, reader)
        case [first, second] if not _is_array(images) and _is_labelled_batch(first, second, reader):
            return each_image(first, reader)
        case array if _is_array(array) and not reader.takes_pictures and array.shape[:1] == (1,):
            return Samples(array, reader)  # and not one grey image
    if (
        _is_whole(images)
        or _is_array(images)
        or isinstance(images, Mapping)
        or not isinstance(images, Iterable)
    ):
        images = [images]
    found = (image for item in images for image in _of_item(item, reader))
    return list(found) if isinstance(images, Sequence) else found


def of_sample(sample: Any, reader: Reader) -> OneImage:
    match sample:
        case Mapping():
            return of_sample(entry_of(sample), reader)
        case str() | os.PathLike():
            return os.path.expanduser(sample)
        case bytes() | bytearray() | memoryview():
            return bytes(sample)
        case [first, *_] if not _is_array(sample):  # from numpy 2.6, an array matches too
            return of_sample(first, reader)
    if is_numpy(sample) and not _is_picture(sample, reader):
        # torch takes no negative strides, as of a flipped array, and warns of an array that is read-only.
        return torch.from_numpy(sample.copy())
    if _is_array(sample) or is_pil(sample):
        return sample
    raise UserError(
        f"Images must be paths, bytes, PIL images, arrays or tensors, not {type(sample).__name__}."
    )


def parts_of(item: Any) -> tuple[Any, Any, Any]:
    """Its image, and its target and its domain or None."""
    if isinstance(item, Mapping):
        return item, next((item[key] for key in _TARGET_KEYS if key in item), None), item.get("domain")
    parts = [*item] if isinstance(item, tuple | list) else [item]
    if not 1 <= len(parts) <= 3:
        raise UserError(
            f"An item is an image, (image, target) or (image, target, domain), not {len(parts)} things."
        )
    image, target, domain, *_ = *parts, None, None
    return image, target, domain


def _of_batch(batch: Any, reader: Reader, is_stock: bool = False) -> Samples:
    """A sequence of samples, or else columns: torch's own, a tuple of them, or a list with targets."""
    if isinstance(batch, tuple | list) and batch and not _is_whole(batch[0]):
        are_columns = isinstance(batch, tuple) or len(set(map(_kind, batch))) > 1
        if is_stock or (are_columns and not _is_one(batch[0], reader)):
            batch = batch[0]
    return Samples(entry_of(batch) if isinstance(batch, Mapping) else batch, reader)


def _of_item(item: Any, reader: Reader) -> Iterable[OneImage]:
    """A member of a list or of a stream, which may be one image or many."""
    match item:
        case str() | os.PathLike():
            return for_files("serve.listing").list_files(item, reader)
        case Mapping():
            return _of_item(entry_of(item), reader)
        case tuple() | list():
            return _of_group(item, reader) if item else ()
    if is_numpy(item) and item.dtype.kind in "OU":  # a table's column of paths or of images
        return each_image(list(item.flat), reader)
    return Samples(item if _is_array(item) and not _is_one(item, reader) else [item], reader)


def _of_group(group: Sequence[Any], reader: Reader) -> Iterable[OneImage]:
    first, *others = group
    if not _is_one(first, reader):
        if _is_array(first) and len(group) > 2 and len(set(map(_kind, group))) == 1:
            raise UserError("A group of batches may be images and masks. Give the images in one flat list.")
        return _of_batch(group, reader, is_stock=_is_array(first))
    if not all(_may_be_image(other, first, reader) for other in others):
        return _of_item(first, reader)  # the others are its targets
    if isinstance(group, tuple) and len(group) == 2:
        raise UserError("A pair of two images may be an image and its mask. Leave masks out, or use lists.")
    return each_image(group, reader)


def entry_of(item: Mapping[Any, Any]) -> Any:
    for key in _IMAGE_KEYS:
        if key in item:
            return item[key]
    raise UserError(f"A dict holds images under 'image', not {', '.join(map(str, [*item][:5]))}.")


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor) or is_numpy(item)


def _is_whole(item: Any) -> bool:
    """A file, its content or an open image, none of which is a batch."""
    return isinstance(item, str | os.PathLike | bytes | bytearray | memoryview) or is_pil(item)


def _is_picture(array: Any, reader: Reader) -> bool:
    return reader.takes_pictures and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4)))


def _is_one(item: Any, reader: Reader) -> bool:
    if not _is_array(item):
        return _is_whole(item)
    if not item.ndim:
        raise UserError("A single number is not an image.")
    return (is_numpy(item) and _is_picture(item, reader)) or reader.is_one(item)


def _kind(item: Any) -> object:
    """A batch's columns differ in it, and its samples don't."""
    if isinstance(item, tuple | list):
        return tuple(map(_kind, item[:1]))
    if _is_whole(item) or (is_numpy(item) and item.ndim in (2, 3)):
        return "picture"
    return (item.ndim, item.dtype) if _is_array(item) else type(item)


def _may_be_image(item: Any, first: Any, reader: Reader) -> bool:
    if _is_array(item):
        is_picture = is_numpy(item) and _is_picture(item, reader)
        return is_picture or _kind(item) == _kind(first) or (not _is_array(first) and item.ndim > 2)
    return reader.reads(item) if isinstance(item, str) else _is_whole(item)


def _is_labelled_batch(first: Any, second: Any, reader: Reader) -> bool:
    """(images, labels), as a loader gives them."""
    if not (_is_array(first) and _is_array(second)) or first.shape[:1] != second.shape[:1]:
        return False
    if (first.ndim, first.dtype) == (second.ndim, second.dtype) or _is_one(first, reader):
        return False
    if (first.shape[1:], first.dtype) == (second.shape, second.dtype):
        raise UserError("A batch is paired with its targets or with an image. Give only images, joined.")
    return True
