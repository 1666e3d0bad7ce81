"""An adapter's answer for each image, without a site and with it, whatever the model's task."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from torch import Tensor

from mabn_fast.adaptation.modes import own_modes
from mabn_fast.adaptation.site import Site
from mabn_fast.data.layout import Layout
from mabn_fast.data.stream import readable
from mabn_fast.errors import UnreadableImage, UserError
from mabn_fast.scoring.detections import Box, Boxes
from mabn_fast.scoring.measures import Classes, Labels, Masks, Measure, Values
from mabn_fast.serve import answers
from mabn_fast.serve.checking import FRAMES
from mabn_fast.serve.finding import Finder, Size, finder_of
from mabn_fast.serve.listing import list_files
from mabn_fast.serve.readers import OneImage

if TYPE_CHECKING:
    from mabn_fast.serve.adapter import Adapter


class Compared(NamedTuple):
    before: Any
    after: Any  # the same object, if the site isn't applied
    changed: bool


class Comparer:
    """The model's task shows in its outputs, so it is made from one `example`, as the reader gave that.

    An answer is a class's name, a set of labels, a list of values, a mask, or a list of boxes.
    """

    def __init__(self, adapter: "Adapter", example: Tensor) -> None:
        self.adapter, served = adapter, adapter.served
        with own_modes():
            ((outputs, _),) = adapter.each_batch([example], None)
        is_unknown = served.origin is None and served.task != "regression"
        self.finder: Finder | None = finder_of(outputs, served.classes) if is_unknown else served.finder
        if self.finder and self.finder.crops:
            raise UserError(
                f"This model's preprocessing crops each image, so its {self.finder.kind} wouldn't fit the "
                "whole one. Give --keep-shape, or keep_shape=True."
            )
        self.names: Sequence[str]
        self.measure: Measure
        if self.finder:
            self.names = self.finder.names
            self.measure = Masks(self.names) if self.finder.kind == "masks" else Boxes()
        else:
            width = answers.scores(served, outputs, 1).shape[1]
            self.names = served.classes or [*map(str, range(width))]
            kinds = {kind.task: kind for kind in (Classes, Labels, Values)}
            self.measure = kinds[answers.task_of(served, width)]()

    @classmethod
    def for_files(cls, adapter: "Adapter", given: str, layout: Layout) -> Self:
        """Where nothing else says what the model takes, the first readable file is the example."""
        served, faults = adapter.served, list[UnreadableImage]()
        if served.origin:
            return cls(adapter, served.reader(served.origin.example(*FRAMES[0], 0)))
        for _, image in readable(
            list_files(given, served.reader, layout), served.reader, faults.append, most=1
        ):
            return cls(adapter, image)
        raise faults[0]

    def compare(self, read: Sequence[tuple[OneImage, Tensor]], site: Site | None) -> list[Compared]:
        """Of a batch of sources, each with its image."""
        sizes, images = self.sizes(read), [image for _, image in read]
        before = self.answers(images, sizes, None)
        after = self.answers(images, sizes, site) if self.adapter.change_of(site) else before
        return [Compared(a, b, self.measure.differ(a, b)) for a, b in zip(before, after, strict=True)]

    def sizes(self, read: Sequence[tuple[OneImage, Tensor]]) -> list[Size]:
        """Those of the pictures, where the answers depend on them."""
        reader = self.adapter.served.reader
        return [reader.size_of(source) for source, _ in read] if self.finder else []

    @own_modes()
    def answers(self, images: list[Tensor], sizes: list[Size], site: Site | None) -> list[Any]:
        served = self.adapter.served
        if self.finder:
            return [*self._found(self.finder, images, sizes, site)]
        scores = self.adapter.scores_of(images, site)
        if isinstance(self.measure, Values):
            return scores.tolist()
        given = answers.predictions(served, scores)
        return [{*map(str, each)} if isinstance(each, list) else str(each) for each in given]

    def _found(
        self, finder: Finder, images: list[Tensor], sizes: list[Size], site: Site | None
    ) -> Iterator[Any]:
        done = 0
        for outputs, count in self.adapter.each_batch(images, site):
            height, width = images[done].shape[-2:]
            are_shares = finder.kind == "masks" and answers.is_one_share(self.adapter.served, outputs)
            for each in finder(outputs, (height, width), sizes[done : done + count], are_shares):
                yield each.numpy(force=True) if finder.kind == "masks" else boxes_in(each)
            done += count


def boxes_in(found: Any) -> list[Box]:
    """From torchvision's form, whose boxes are two corners."""
    count, corners = len(found["labels"]), found["boxes"]
    if hasattr(corners, "format"):  # one of its BoundingBoxes, which may be in another
        from torchvision.ops import box_convert

        corners = box_convert(corners.as_subclass(Tensor), corners.format.name.lower(), "xyxy")
    columns = (
        found["labels"],
        corners,
        found.get("scores", [1] * count),
        found.get("iscrowd", [0] * count),
    )
    boxes = []
    for label, box, score, crowd in zip(*columns, strict=True):
        left, top, right, bottom = map(float, box)
        boxes.append(Box(int(label), [left, top, right - left, bottom - top], float(score), int(crowd)))
    return boxes
