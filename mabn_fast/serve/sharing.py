"""Adapting to many sites. Small ones share a pass, as each alone would leave most of its fixed cost unused.

The choice goes by the sites' order and sizes alone, so a command that is resumed repeats it, and with it
every rounding.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from mabn_fast.adaptation import guarded
from mabn_fast.adaptation.guard import KEPT
from mabn_fast.adaptation.protocol import Adaptation, Support
from mabn_fast.adaptation.site import Site
from mabn_fast.adaptation.subject import Subject
from mabn_fast.serve.checking import needs_passes_alone, sees_a_batch_once
from mabn_fast.serve.served import Served

Item = TypeVar("Item")

HELD = 128  # images of the sites that are read together: no more than a large site draws
PIXELS = 2**19  # in a pass that holds more than a batch: those of ten photos of 224 px


def read_together(
    sites: Iterable[Item], count: Callable[[Item], int], batch_size: int
) -> Iterator[list[Item]]:
    """Neighbours that may share a pass, by how many images each draws."""
    held, total = list[Item](), 0
    for site in sites:
        size = own if (own := count(site)) <= min(KEPT, batch_size) else HELD
        if held and total + size > HELD:
            yield held
            held, total = [], 0
        held.append(site)
        total += size
    if held:
        yield held


def adapted(
    served: Served,
    supports: Sequence[Support],
    choose: Callable[[Subject], Adaptation],
    named: str | None,
    on_trial: bool,
) -> list[Site]:
    """In their order. The last two are as for `guarded.adapt_together`."""
    sites = dict[int, Site]()
    for places in _passes(served, supports):
        with served.borrowed() as subject:
            own = [supports[place] for place in places]
            results = guarded.adapt_together(subject, own, choose(subject), named, on_trial)
        for place, site in zip(places, results, strict=True):
            served.require_finite(site.change.tensors, "Adapting {} gave")
            sites[place] = replace(site, change=site.change.to("cpu"), model=served.identity)
    return [sites[place] for place in range(len(supports))]


def _passes(served: Served, supports: Sequence[Support]) -> list[list[int]]:
    """The places of those that share each."""
    small = [each for each in supports if each.is_one_batch and 2 <= len(each.images) <= KEPT]
    if len(small) < 2 or not _keeps_sites_apart(served, small[0]):
        small = []
    shared, room, all_passes = dict[object, list[int]](), dict[object, int](), list[list[int]]()
    for place, support in enumerate(supports):
        first, count = support.images[0], len(support.images)
        key = (first.shape, first.dtype) if any(support is each for each in small) else place
        if room.get(key, 0) < count:
            shared[key], room[key] = [], max(support.batch_size, PIXELS // first.shape[1:].numel())
            all_passes.append(shared[key])
        shared[key].append(place)
        room[key] -= count
    return all_passes


def _keeps_sites_apart(served: Served, example: Support) -> bool:
    pair = served.prepare([*example.images[:2]])
    return (
        not needs_passes_alone(served, pair)
        and served.mixes_tables(example.reference)
        and sees_a_batch_once(served, pair)
    )
