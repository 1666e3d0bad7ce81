"""Reading images in order, past any that are unreadable."""

import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import TypeVar

import torch

from mabn_fast.data.index import LeftOut
from mabn_fast.errors import NoData, UnreadableImage

Source = TypeVar("Source")
Image = TypeVar("Image")
Skip = Callable[[UnreadableImage], object]

_MOST_THREADS = 8  # each may hold a full-size photo. Pillow decodes without the GIL
_AHEAD = 4  # images a thread, so that one slow file leaves no thread idle


def readable(
    sources: Iterable[Source],
    read: Callable[[Source], Image],
    skip: Skip,
    *,
    threaded: bool = False,
    most: int | None = None,
) -> Iterator[tuple[Source, Image]]:
    """Each source with its image, until there are `most`. No more than that takes are read.

    Unless `threaded`, a source is read before the next is fetched, so a stream may reuse its buffer.
    """

    def tried(source: Source) -> Image | UnreadableImage:
        try:
            return source.error if isinstance(source, LeftOut) else read(source)
        except UnreadableImage as error:
            return type(error)(str(error))  # without its frames, which hold the image

    threads = min(torch.get_num_threads(), _MOST_THREADS) if threaded else 1
    ahead, wanted = _AHEAD * threads if threads > 1 else 1, most or sys.maxsize
    rest, started = iter(sources), deque[tuple[Source, Callable[[], Image | UnreadableImage]]]()
    with ThreadPoolExecutor(threads) as pool:
        while True:
            for each in islice(rest, min(ahead, wanted) - len(started)):
                task = partial(tried, each)
                started.append((each, pool.submit(task).result if threads > 1 else task))
            if not started:
                return
            source, result = started.popleft()
            if isinstance(image := result(), UnreadableImage):
                skip(image)
            else:
                wanted -= 1
                yield source, image


def one_ahead(read: Callable[[Source], Image], sources: Iterable[Source]) -> Iterator[Image]:
    """Each is read while the one before it is in use."""
    with ThreadPoolExecutor(1) as pool:
        started = (pool.submit(read, source).result for source in sources)
        waiting = deque(islice(started, 1))
        while waiting:
            waiting.extend(islice(started, 1))
            yield waiting.popleft()()


def batched(items: Iterable[Source], size: int) -> Iterator[list[Source]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def warn_of(skipped: Sequence[UnreadableImage], any_left: bool) -> None:
    """With no image left, the first is the error."""
    if skipped and not any_left:
        raise skipped[0]
    for fault in skipped:
        if not isinstance(fault, NoData):
            warnings.warn(f"{fault}. It was skipped.", stacklevel=1)
