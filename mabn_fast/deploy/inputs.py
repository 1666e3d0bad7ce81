"""The forms in which users hand over images, taken apart into single ones. Nothing is decoded here."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from mabn_fast.data.dataset import some
from mabn_fast.data.images import visible_files
from mabn_fast.data.manifest import files_by_domain
from mabn_fast.deploy.readers import OneImage, Reader
from mabn_fast.errors import UserError

Item = TypeVar("Item")

_PICTURES = str, os.PathLike, bytes, bytearray, memoryview, PIL.Image.Image
_IMAGE_KEYS = "pixel_values", "image", "images", "img"


def each_image(images: Any, reader: Reader) -> Iterable[OneImage]:
    """In order. Streams, such as loaders and generators, are read as needed. The rest gives a list."""
    if isinstance(images, Dataset):
        items = images if isinstance(images, IterableDataset) else _by_index(images)
        return _flattened((item[0] if isinstance(item, tuple | list) else item for item in items), reader)
    if isinstance(images, Tensor | np.ndarray):
        return list(_rows(images, reader, is_batch=not reader.takes_pictures))
    if isinstance(images, (*_PICTURES, Mapping)) or not isinstance(images, Iterable):
        images = [images]
    sources = _flattened(images, reader)
    return list(sources) if isinstance(images, Sequence) else sources


def draw(sources: Iterable[Item], count: int | None, seed: int) -> Iterable[Item]:
    """Up to `count`, in their order. They are random, as a site's first images tend to be alike."""
    rng = np.random.default_rng(seed)
    if count is None or (isinstance(sources, list) and len(sources) <= count):
        return sources
    if isinstance(sources, list):
        return [sources[index] for index in sorted(rng.choice(len(sources), count, replace=False))]
    # Reservoir sampling, for a stream of unknown length. A row would keep its whole batch alive.
    numbered: Iterator[Any] = enumerate(x.clone() if isinstance(x, Tensor) else x for x in sources)
    kept = list(islice(numbered, count))
    for number, source in numbered:
        if (slot := rng.integers(number + 1)) < count:
            kept[slot] = number, source
    return [source for _, source in sorted(kept)]


def list_files(given: str | os.PathLike[str], reader: Reader) -> list[str]:
    """The images under a folder, those that a .txt file or a manifest lists, or the one image named."""
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        files = [os.path.join(path, name) for name in visible_files(path) if reader.reads(name)]
    elif path.lower().endswith(".txt"):
        files = list(_listed(path))
    elif _is_manifest(path):
        files = files_by_domain(Path(path), needs_domains=False)[""]
    elif reader.reads(path) or os.path.exists(path):
        files = [path]
    else:
        raise UserError(f"There is no folder or file '{path}'.")
    if not files:
        raise UserError(f"There are no images in {path}.")
    return files


def list_sites(given: str, reader: Reader) -> Mapping[str, list[str]]:
    """By name: a manifest's domains, or a folder's subfolders. Images beside those are one more site."""
    path = os.path.expanduser(given)
    if _is_manifest(path):
        return files_by_domain(Path(path), needs_domains=True)
    files, sites = list_files(path, reader), dict[str, list[str]]()
    if not os.path.isdir(path):
        raise UserError(f"--each-site takes folders or manifests, and {path} is neither.")
    root = os.path.join(path, "")
    for file in files:
        folder, is_inside, _ = file.removeprefix(root).partition("/")
        sites.setdefault(root + folder if is_inside else os.path.normpath(path), []).append(file)
    return sites


def _flattened(items: Iterable[Any], reader: Reader) -> Iterator[OneImage]:
    for item in items:
        if isinstance(item, str | os.PathLike):
            yield from list_files(item, reader)
        elif isinstance(item, bytes | bytearray | memoryview):
            yield bytes(item)
        elif isinstance(item, PIL.Image.Image):
            yield item
        elif isinstance(item, Tensor | np.ndarray):
            yield from _rows(item, reader)
        elif isinstance(item, Mapping):
            if not (keys := [key for key in _IMAGE_KEYS if key in item]):
                raise UserError(f"A dict holds images under 'image', not {some(list(map(str, item)))}.")
            yield from _flattened([item[keys[0]]], reader)
        elif isinstance(item, tuple | list):  # images of any sizes, or else a pair of images and labels
            are_alike = len(set(map(_kind, item))) == 1
            is_batch = are_alike and isinstance(item[0], Tensor) and not reader.is_one(item[0])
            yield from _flattened(item if are_alike and not is_batch else item[:1], reader)
        else:
            raise UserError(
                f"Images must be paths, bytes, PIL images, arrays or tensors, not {type(item).__name__}."
            )


def _kind(item: Any) -> object:
    if isinstance(item, tuple | list):
        return tuple(map(_kind, item[:1]))
    return "picture" if isinstance(item, _PICTURES) else (type(item), getattr(item, "ndim", 0))


def _rows(values: Tensor | np.ndarray, reader: Reader, is_batch: bool = False) -> Iterator[OneImage]:
    if isinstance(values, np.ndarray):
        if values.dtype.kind in "OU":  # a table's column of paths or of images
            yield from _flattened(values.flat, reader)
            return
        is_picture = values.ndim == 2 or (values.ndim in (3, 4) and values.shape[-1] in (1, 3, 4))
        if reader.takes_pictures and is_picture:
            yield from values if values.ndim == 4 else [values]
            return
        # torch takes no negative strides, as of a flipped array, and warns of an array that is read-only.
        values = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    if not values.dim():
        raise UserError("A single number is not an image.")
    yield from [values] if reader.is_one(values) and not is_batch else values.unbind()


def _by_index(dataset: Any) -> Iterator[Any]:
    return (dataset[index] for index in range(len(dataset)))


def _is_manifest(path: str) -> bool:
    return path.lower().endswith((".csv", ".tsv")) and not os.path.isdir(path)


def _listed(listing: str) -> Iterator[str]:
    """As in a manifest, paths are relative to the list's own folder."""
    try:
        with open(listing, encoding="utf-8-sig") as lines:
            for line in lines:
                if name := line.strip().strip('"').replace("\\", "/"):
                    yield os.path.join(os.path.dirname(listing), os.path.expanduser(name))
    except UnicodeDecodeError:
        raise UserError(f"{listing} is not UTF-8 text. Save it as UTF-8, with one path a line.") from None
    except OSError as error:
        raise UserError(f"Can't read {listing}: {error.strerror}.") from None
