"""A model of torch's caching allocator with its default settings: what it reserves, and what it reuses.

Memory is reserved in segments, which are cut into blocks. A free block serves only its own pool and stream,
and a segment goes back to the card only when all of it is free and no graph holds its pool.
"""

import itertools
from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

import torch

MIB = 1 << 20


@dataclass(eq=False)
class Segment:
    number: int
    size: int
    owner: tuple  # pool, stream, and whether it is for small blocks
    storage: torch.UntypedStorage | None

    def __post_init__(self):
        self.gap_from, self.gap_to = {}, {}  # each free block's other end, by its start and by its end


class Block:
    """The tensors that use it hold it, and it is freed with the last of them."""

    def __init__(self, memory, segment, start, size):
        self.memory, self.segment, self.start, self.size = memory, segment, start, size

    def __del__(self):
        self.memory.freed.append((self.segment, self.start, self.size))  # may run amid an allocation


class Memory:
    def __init__(self, capacity, has_values):
        self.capacity, self.has_values = capacity, has_values
        self.live = self.peak_live = self.reserved = self.peak_reserved = 0
        self.pools = set()  # the numbers of those that a graph holds. The default pool is None
        self.segments, self.freed = [], []
        self._gaps, self._numbers = defaultdict(list), itertools.count()

    def allocate(self, wanted, pool, stream):
        self._collect()
        size = _round_up(wanted, 512)
        is_small = size <= MIB
        gaps = self._gaps[owner := (pool, stream, is_small)]
        if not gaps or gaps[-1][0] < size:
            self._reserve(owner, 2 * MIB if is_small else 20 * MIB if size < 10 * MIB else size)
        room, _, start, segment = gaps[bisect_left(gaps, (size,))]
        self._close_gap(segment, start)
        if room - size > (0 if is_small else MIB):
            self._open_gap(segment, start + size, start + room)
        else:
            size = room
        self.live += size
        self.peak_live = max(self.peak_live, self.live)
        return Block(self, segment, start, size)

    def empty_cache(self):
        self._collect()
        for segment in list(self.segments):
            if segment.gap_from.get(0) == segment.size and segment.owner[0] not in self.pools:
                self._close_gap(segment, 0)
                self.segments.remove(segment)
                self.reserved -= segment.size
                _spoil(segment.storage)

    def _reserve(self, owner, size):
        size = _round_up(size, 2 * MIB)
        if self.reserved + size > self.capacity and owner[0] is None:  # a capture can't give memory back
            self.empty_cache()
        if self.reserved + size > self.capacity:
            raise torch.OutOfMemoryError("the simulated GPU is out of memory")
        storage = _spoil(torch.UntypedStorage(size) if self.has_values else None)
        self.segments.append(Segment(next(self._numbers), size, owner, storage))
        self._open_gap(self.segments[-1], 0, size)
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def _collect(self):
        while self.freed:
            segment, start, size = self.freed.pop()
            self.live, end = self.live - size, start + size
            if start in segment.gap_to:
                start = segment.gap_to[start]
                self._close_gap(segment, start)
            if end in segment.gap_from:
                end = self._close_gap(segment, end)
            self._open_gap(segment, start, end)

    def _open_gap(self, segment, start, end):
        segment.gap_from[start], segment.gap_to[end] = end, start
        insort(self._gaps[segment.owner], (end - start, segment.number, start, segment))

    def _close_gap(self, segment, start):
        end, gaps = segment.gap_from.pop(start), self._gaps[segment.owner]
        del segment.gap_to[end], gaps[bisect_left(gaps, (end - start, segment.number, start))]
        return end


def _round_up(size, unit):
    return max(-(-size // unit), 1) * unit


def _spoil(storage):
    """All ones: NaN in every float type."""
    return storage if storage is None else storage.fill_(255)
