"""Which of a site's images are adapted to, and in what order. Both follow from the images' content.

Folders list one class after another, and the first batches of a pass set the tone for the rest. So the
images are ranked by a hash, which shuffles them in the same way however they came.
"""

import hashlib
import heapq
import io
import os
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from mabn_fast.data.index import LeftOut
from mabn_fast.engine.storage import checksum
from mabn_fast.serve.readers import is_numpy, is_pil

Item = TypeVar("Item")

HELD_BYTES = 2**29  # 890 photos of 224 px. More add nothing, and a stream may have no end in sight
TENSOR_BYTES = 2**10  # what holding an image takes besides its values: most of it, for a table's row
FEWEST_HELD = 32  # however large they are
CANDIDATES = 2048  # of a longer list or dataset, only so many are fetched and ranked
FILE_BYTES = 2**16  # from the middle of a file, past any header. They stand for it, so that drawing is quick


def draw(images: Iterable[Item], count: int | None, seed: int) -> Iterator[Item]:
    """`count` of them, at random. Of a list, all the others follow, to stand in for any that are unreadable.

    Each is ranked once, when it is needed, and a file isn't decoded for that.
    """
    if count is None or (isinstance(images, Sequence) and len(images) <= count):
        yield from images
    elif isinstance(images, list):
        yield from in_random_order(images, seed, count)
    else:
        if isinstance(images, Sequence):
            images = map(images.__getitem__, _candidates(len(images), count, seed))
        yield from (image for _, image in heapq.nsmallest(count, _ranked(map(_own, images), seed)))


def in_random_order(images: list[Item], seed: int, count: int = 0) -> Iterator[Item]:
    """All of them, ranked as they are needed: `count` at a time, or more."""
    yield from filter(_is_left_out, images)  # to be named, drawn or not
    yield from _in_rounds([*filterfalse(_is_left_out, images)], count, seed)


def shuffled(images: Iterable[Tensor], seed: int) -> list[Tensor]:
    """On the CPU: all of them, or a random part that fits in memory. Those of one shape are together."""
    held: list[tuple[int, Tensor]] = []  # a heap, with the last in rank on top
    size, limit = 0, None
    for rank, image in _ranked((image.cpu() for image in images), seed):
        if limit is None or rank < limit:
            heapq.heappush(held, (-rank, image))
            size += image.nbytes + TENSOR_BYTES
        while size > HELD_BYTES and len(held) > FEWEST_HELD:
            last, dropped = heapq.heappop(held)
            size, limit = size - dropped.nbytes - TENSOR_BYTES, -last
    by_shape: dict[object, list[Tensor]] = {}
    for _, image in sorted(held, reverse=True):
        by_shape.setdefault(image.shape, []).append(image)
    return [image for alike in by_shape.values() for image in alike]


def distinct(images: Iterable[Tensor]) -> int:
    return len({*map(_content, images)})


def _is_left_out(image: object) -> bool:
    return isinstance(image, LeftOut)


def _in_rounds(images: list[Item], count: int, seed: int) -> Iterator[Item]:
    if len(images) > max(count, CANDIDATES) and all(isinstance(image, str) for image in images):
        images = sorted(images, key=str)
    while images:
        places = _candidates(len(images), count, seed)
        yield from (image for _, image in sorted(_ranked(map(images.__getitem__, places), seed)))
        tried = set(places)
        images = [image for place, image in enumerate(images) if place not in tried]


def _candidates(length: int, count: int, seed: int) -> list[int]:
    return sorted(random.Random(seed).sample(range(length), min(max(count, CANDIDATES), length)))


def _ranked(images: Iterable[Item], seed: int) -> Iterator[tuple[int, Item]]:
    """No two ranks are equal. Copies get ranks of their own, or they would be drawn all or none."""
    copies = Counter[bytes]()
    for image in images:
        digest = hashlib.sha256(_content(image)).digest()
        copies[digest] += 1
        yield int.from_bytes(hashlib.sha256(digest + b"%d %d" % (seed, copies[digest])).digest()), image


def _content(image: Any) -> bytes:
    if isinstance(image, Tensor):
        return checksum({"": image}, {}).encode()
    if is_pil(image) and (content := _content(os.fsdecode(getattr(image, "filename", "")))):
        return content + bytes(image.tell())  # its file and page. It would stay decoded after tobytes()
    try:
        if is_numpy(image) or is_pil(image):
            return image.tobytes()
        with io.BytesIO(image) if isinstance(image, bytes) else Path(image).open("rb") as file:
            size = file.seek(0, io.SEEK_END)
            file.seek(max(size - FILE_BYTES, 0) // 2)
            return b"%d " % size + file.read(FILE_BYTES)
    except (OSError, TypeError, ValueError):  # the reader will name it, if it is drawn
        return b""


def _own(image: Any) -> Any:
    """A row would keep its whole batch alive, and a stream may reuse its buffer."""
    return image.clone() if isinstance(image, Tensor) else image.copy() if is_numpy(image) else image
