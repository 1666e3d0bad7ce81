"""Scoring an adapter on a user's images, for `Adapter.score` and the command alike."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor

from mabn_fast.adaptation.site import Site
from mabn_fast.data.index import LeftOut
from mabn_fast.data.layout import USUAL, Layout
from mabn_fast.data.stream import Skip, batched, readable, warn_of
from mabn_fast.errors import UnreadableImage, UserError
from mabn_fast.scoring.sites import Scored, summary
from mabn_fast.serve.comparing import Compared, Comparer
from mabn_fast.serve.labelled import Labelled, list_labelled
from mabn_fast.serve.readers import OneImage, Reader
from mabn_fast.serve.served import UseOf
from mabn_fast.serve.targets import Targets, each_item
from mabn_fast.text import some

if TYPE_CHECKING:
    from mabn_fast.serve.adapter import Adapter


class Scorer:
    """Memory holds one batch of images, and a small record of each of the others."""

    def __init__(self, adapter: "Adapter", skip: Skip, given: str = "", layout: Layout = USUAL) -> None:
        self.adapter, self._skip, self._given, self._layout = adapter, skip, given, layout
        self._sites: dict[str, tuple[dict[str, Any], list[Scored]]] = {}
        self._comparer: Comparer | None = None
        self._use_of: UseOf | None = adapter.served.uses(adapter.served, given, layout)

    def listed(self, needs_sites: bool = False) -> Labelled:
        """The files of the folder or manifest that was given."""
        comparer = self._started(Comparer.for_files(self.adapter, self._given, self._layout))
        task, served = comparer.measure.task, self.adapter.served
        return list_labelled(self._given, served, task, comparer.names, self._layout, needs_sites)

    def add(
        self,
        name: str,
        items: Iterable[tuple[OneImage, Any]],
        site: Site | None,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Each item is an image and its target, or None."""
        self.adapter.change_of(site)  # refuses what is no site of this model
        advice = {"advice": site and site.advice, "reason": site and site.reason}
        scored, reader = self._sites.setdefault(name, (advice, []))[1], self.adapter.served.reader
        read = readable(items, lambda item: read_one(reader, item[0]), self._skip, threaded=bool(self._given))
        for batch in batched(read, self.adapter.batch_size):
            comparer = self._comparer or self._started(Comparer(self.adapter, batch[0][1]))
            compared = comparer.compare([(source, image) for (source, _), image in batch], site)
            for ((source, target), image), own in zip(batch, compared, strict=True):
                try:
                    scored.append(self._scored(comparer, source, image, target, own))
                except UnreadableImage as fault:
                    self._skip(fault)
            advance(len(batch))

    @property
    def has_images(self) -> bool:
        return any(scored for _, scored in self._sites.values())

    def summary(self) -> dict[str, Any]:
        measure = self._comparer.measure if self._comparer else None
        return summary(self._sites, measure, knows_uses=self._use_of is not None)

    def _started(self, comparer: Comparer) -> Comparer:
        self._comparer = comparer
        self._targets = Targets(comparer.measure.task, comparer.names, self.adapter.served.synonyms)
        return comparer

    def _scored(
        self, comparer: Comparer, source: OneImage, image: Tensor, target: Any, own: Compared
    ) -> Scored:
        if target is None:
            return Scored(own.changed)
        target = self._targets(target, own.before)
        before = comparer.measure.pair(target, own.before)
        after = before if own.after is own.before else comparer.measure.pair(target, own.after)
        return Scored(own.changed, self._use_of(source, image) if self._use_of else None, (before, after))


def score(
    adapter: "Adapter", labelled: Any, sites: Site | Mapping[str, Site | None] | None
) -> dict[str, Any]:
    faults, names = list[UnreadableImage](), dict[str, None]()
    is_listed = isinstance(labelled, str | os.PathLike)
    scorer = Scorer(adapter, faults.append, os.fspath(labelled) if is_listed else "")
    if is_listed:
        data = scorer.listed()
        items: Any = (
            (name, file, data.targets.get(file)) for name, own in data.sites.items() for file in own
        )
    else:
        items = each_item(labelled, adapter.served)
    by_name = {str(name): site for name, site in sites.items()} if isinstance(sites, Mapping) else None
    for name, own in groupby(items, itemgetter(0)):
        site: Any = sites if by_name is None else by_name.get(name)
        scorer.add(name, (item[1:] for item in own), site)
        names[name] = None
    if by_name and (strange := [name for name in by_name if name not in names]):
        raise UserError(f"No image is of the site {some(strange)}. Theirs are {some([*names])}.")
    warn_of(faults, any_left=scorer.has_images)
    return scorer.summary()


def read_one(reader: Reader, source: OneImage) -> Tensor:
    if isinstance(source, LeftOut):
        raise source.error
    return reader(source)


def changed(adapter: "Adapter", sources: Iterable[OneImage], site: Site) -> list[int | str]:
    comparer, found = None, list[int | str]()
    read = ((source, adapter.served.reader(source)) for source in sources)
    for start, batch in enumerate(batched(read, adapter.batch_size)):
        comparer = comparer or Comparer(adapter, batch[0][1])
        pairs = enumerate(zip(batch, comparer.compare(batch, site), strict=True), start * adapter.batch_size)
        found += [source if isinstance(source, str) else n for n, ((source, _), own) in pairs if own.changed]
    return found
