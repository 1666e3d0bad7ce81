"""Boxes, and their mean average precision as COCO defines it, by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np

from mabn_fast.errors import imported
from mabn_fast.scoring.measures import Measure

SURE = 0.5  # the score from which a detection is shown, and counts as a prediction


class Box(NamedTuple):
    label: int
    bbox: list[float]  # left, top, width and height, in the picture's own pixels
    score: float = 1.0
    iscrowd: int = 0

    def in_coco(self, number: int, image: int) -> dict[str, Any]:
        own = {"category_id": self.label, "bbox": self.bbox, "area": self.bbox[2] * self.bbox[3]}
        return {"id": number, "image_id": image, **own, "score": self.score, "iscrowd": self.iscrowd}


class Boxes(Measure):
    """The mean is over the classes that occur among the targets."""

    task = "detection"

    def differ(self, before: list[Box], after: list[Box]) -> bool:
        """In the number of sure detections of any class. Boxes always move a little."""
        old, new = (sorted(box.label for box in boxes if box.score >= SURE) for boxes in (before, after))
        return old != new

    def pair(self, target: list[Box], answer: list[Box]) -> tuple[list[Box], list[Box]]:
        _library("coco")  # if it is missing, better now than after all the work
        return target, answer

    def figures(self, pairs: Sequence[tuple[list[Box], list[Box]]]) -> dict[str, float]:
        if not (labels := {box.label for target, _ in pairs for box in target if not box.iscrowd}):
            return dict.fromkeys(["map", "map_50"], np.nan)
        with redirect_stdout(io.StringIO()):  # it reports each step
            scorer = _library("cocoeval").COCOeval(
                *(_as_coco(own, labels) for own in zip(*pairs, strict=True)), "bbox"
            )
            scorer.params.areaRng, scorer.params.maxDets = (
                scorer.params.areaRng[:1],
                [100],
            )  # all sizes as one
            scorer.evaluate()
            scorer.accumulate()
        precision = scorer.eval["precision"]  # by the overlap that is asked for, from 0.5 up
        return {"map": float(precision.mean()), "map_50": float(precision[0].mean())}


def _library(part: str) -> Any:
    return imported(f"pycocotools.{part}", "Scoring a detector", "pycocotools")


def _as_coco(images: Sequence[list[Box]], labels: set[int]) -> Any:
    boxes, coco = [(box, image) for image, own in enumerate(images) for box in own], _library("coco").COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": label} for label in labels],
        "annotations": [box.in_coco(number, image) for number, (box, image) in enumerate(boxes, 1)],
    }
    coco.createIndex()
    return coco
