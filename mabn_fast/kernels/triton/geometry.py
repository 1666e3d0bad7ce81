"""How a problem is cut into programs, in the terms of csrc/cuda/geometry.h.

A program takes one chunk of a slab, for one group of channels, as `steps` tiles. It steps along the
lines, or with channels last, across them. Nothing is autotuned, so sums repeat bit for bit.
"""

from dataclasses import dataclass
from functools import lru_cache

WARPS, GATHER_WARPS = 4, 8
ENOUGH_PROGRAMS = 2048  # fills 132 multiprocessors a few times over


@dataclass(frozen=True)
class Tiling:
    """What a kernel is compiled for."""

    slab: str  # "image", "batch" or "domain"
    channels_last: bool
    pack: int  # divides the line length. Told so, the compiler moves that many elements at once
    height: int
    width: int


@dataclass(frozen=True)
class Geometry:
    tiling: Tiling
    lines: int  # in each slab
    packs: int  # in each line
    steps: int
    slabs: int
    chunks: int
    groups: int

    @property
    def rows(self) -> int:
        """Of partial sums: each chunk leaves one."""
        return self.slabs * self.chunks

    @property
    def is_final(self) -> bool:
        """Whether each domain has just one row, which is then its total."""
        return self.tiling.slab != "image" and self.chunks == 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@lru_cache(maxsize=1024)
def cut(shape: tuple[int, int, int], domains: int | None, channels_last: bool, itemsize: int) -> Geometry:
    """For [images, channels, positions], none of them 0. `domains` is None if there are no indices."""
    images, channels, positions = shape
    lines, length = (positions, channels) if channels_last else (channels, positions)
    slab, slabs = "image", images
    if channels_last and domains is None:
        slab, slabs, lines = "batch", 1, images * positions
    elif channels_last and domains is not None and positions == 1:
        slab, slabs, lines = "domain", domains, images

    pack = min(length & -length, 16 // itemsize)
    # Two packs a thread, or four elements. More would cost registers, and so threads, in proportion.
    tile = 32 * WARPS * max(2 * pack, 4)
    # A warp for each line, so that sums along it need no barrier. At least a mask byte.
    width = max(min(_power_of_two(length), 32 * pack), 8)
    while channels_last and width > max(8 * pack, 32) and length % width:  # idle lanes
        width //= 2
    width = max(width, min(tile // _power_of_two(lines), _power_of_two(length)))  # few lines
    if tile // width * length >= 2**31:  # offsets in a tile are 32-bit
        width = tile
    height = tile // width

    # Long walks repay a program's set-up and leave fewer partial sums. Short ones fill the card.
    down, along = ceil_div(lines, height), ceil_div(length, width)
    walk, groups = (down, along) if channels_last else (along, down)
    steps = min(max(slabs * down * along // ENOUGH_PROGRAMS, 4), 64)
    if slab != "image" and walk <= 8:  # saves the second launch
        steps = walk
    chunks = ceil_div(walk, steps)
    tiling = Tiling(slab, channels_last, pack, height, width)
    return Geometry(tiling, lines, length // pack, ceil_div(walk, chunks), slabs, chunks, groups)


def gather_tile(rows: int) -> tuple[int, int]:
    """The height and width of the tile that adds up rows of partial sums."""
    return (32, 16) if rows <= 128 else (512, 8)
