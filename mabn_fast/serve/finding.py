"""From a segmenter's outputs to masks, and from a detector's to boxes, in each picture's own pixels.

The model is taken to see the whole picture, however it was resized.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from mabn_fast.adaptation.logits import scores_in
from mabn_fast.errors import UserError

Size = tuple[int, int]  # height and width
Kind = Literal["masks", "boxes"]


@dataclass(frozen=True)
class Finder:
    kind: Kind
    names: Sequence[str]  # by label. A detector's own may be unknown
    processor: Any = None  # a transformers model's, which knows its outputs
    crops: bool = False  # the model sees only the middle of a picture

    def __call__(self, outputs: Any, shown: Size, sizes: list[Size], are_shares: bool = False) -> list[Any]:
        """For each image, a mask, or a dict of `boxes`, `labels` and `scores`. The model saw the images at
        the size `shown`. One channel is a logit, unless its scores `are_shares`."""
        if self.processor and self.kind == "boxes":
            return self.processor.post_process_object_detection(outputs, threshold=0, target_sizes=sizes)
        if self.processor and getattr(outputs, "logits", None) is None:  # it has a mask for each query
            return self.processor.post_process_semantic_segmentation(outputs, target_sizes=sizes)
        if self.kind == "boxes":
            return [_stretched(each, shown, size) for each, size in zip(outputs, sizes, strict=True)]
        scores = scores_in(outputs)
        assert scores is not None
        return [_mask(each, size, are_shares) for each, size in zip(scores, sizes, strict=True)]


def finder_of(outputs: Any, classes: Sequence[str]) -> Finder | None:
    """Of a user's own model, by what it returns: torchvision's detections, or scores for each pixel."""
    if isinstance(outputs, Mapping) and {"pred_boxes", "masks_queries_logits"} & outputs.keys():
        raise UserError(
            "Only this model's image processor can read its outputs. Save both in one folder, with "
            "save_pretrained, and give that to mabn_fast.load."
        )
    if isinstance(outputs, list) and all(isinstance(each, Mapping) and "boxes" in each for each in outputs):
        return Finder("boxes", classes)
    if (scores := scores_in(outputs)) is None or scores.dim() != 4:
        return None
    count = max(scores.shape[1], 2)
    if classes and len(classes) not in (count, scores.shape[1]):
        raise UserError(f"There are {len(classes)} class names for {scores.shape[1]} outputs.")
    return Finder("masks", names_of_masks(classes or [*map(str, range(count))]))


def names_of_masks(classes: Sequence[str]) -> list[str]:
    """One channel tells its class from the rest."""
    return ["background", *classes] if len(classes) == 1 else [*classes]


def _mask(scores: Tensor, size: Size, are_shares: bool) -> Tensor:
    """A class at a time, as all of them at a photo's size could take gigabytes."""
    planes = scores.float()
    if len(planes) == 1:
        planes = torch.cat([torch.full_like(planes, 0.5 * are_shares), planes])
    best, mask = planes.new_full(size, -torch.inf), planes.new_zeros(size, dtype=torch.int32)
    for label, plane in enumerate(planes):
        values = F.interpolate(plane[None, None], size, mode="bilinear")[0, 0]
        mask.masked_fill_(values > best, label)
        best = best.fmax(values)
    return mask


def _stretched(found: Mapping[str, Tensor], shown: Size, size: Size) -> dict[str, Tensor]:
    scale = found["boxes"].new_tensor([size[1] / shown[1], size[0] / shown[0]] * 2)
    return {**found, "boxes": found["boxes"] * scale}
