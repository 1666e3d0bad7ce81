"""Whether a model's outputs, with and without a site, speak for the site. It needs no labels.

Stored statistics needn't be those of the images on which the model works: a frozen backbone's are those of
its pretraining. Every site then looks shifted, and "correcting" it wrecks the model. Only the outputs tell.

    any task     the change is smaller than the differences between the images' outputs afterwards
    classes      the answers are no less sure, and no less varied

The second line checks where scores' average goes, so the first leaves that out of their change. Nothing
can tell where values' average belongs, so it counts, unless the adaptation was trained on targets.
Each is a paired test over the images.

A gross shift may have left the model sure of one wrong class, so its answers then need only be half as sure.
With a reference as well, the statistics aren't in doubt, and what the model saw before needn't survive.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from mabn_fast.adaptation.logits import Task, logits_of, scores_in, tensors_in
from mabn_fast.adaptation.precision import widened

CHANCE = 2  # standard errors: what the draw of the images explains
POSITIONS = 1024  # of a mask or a feature map, which stand for it
MOST_VALUES = 2**18  # of one output for one image, so a very wide one has fewer positions
RULED_OUT = -100.0  # the logit that stands for -inf: about the log of the least probability in fp32
LABELS = 1024  # among which a detector's are counted

_REFERENCE = "A reference, of images on which the model works, would let it adapt."
_OVERRIDE = 'A method that you name, such as "adabn", is applied anyway: check it on labelled images.'


class Answers(NamedTuple):
    """The part of a batch's outputs that is compared, on the CPU."""

    values: list[Tensor]  # each [images, ...]
    task: Task  # unless it is regression, the one value is the scores, [images, classes or labels, ...]


def objection(
    before: Sequence[Answers],
    after: Sequence[Answers],
    trained: bool = False,
    shifted: bool = False,
    measured: bool = False,
) -> str | None:
    """Why to keep the model as it was, unless the evidence is for the site. Each has an entry a batch.

    The site is `shifted` beyond what content explains, and the change was `measured` against a reference.
    """
    is_certain = shifted and measured
    both = [*before, *after]
    members = [_halves(parts) for parts in zip(*(each.values for each in both), strict=False)]
    if not all(part.isfinite().all() for member in members for part in member):
        return "The model's activations overflow on some of these images."
    if (tasks := {each.task for each in both}) == {"classification"}:
        members = [(old - old.mean(1, keepdim=True), new - new.mean(1, keepdim=True)) for old, new in members]
    if not (members := [(old, new) for old, new in members if (old != old[0]).any()]):
        return (
            "Nothing in the model's outputs tells these images apart, so adapting can't be checked. "
            f"If the model rounds or filters its scores, give the part before that. {_OVERRIDE}"
        )
    if not is_certain and not all(_survives(*member) for member in members):
        return (
            "Adapting would replace much of what the model now sees in these images. That happens if its "
            "batch norms were frozen in training, or if the images show a single class. "
            f"{_OVERRIDE if measured else _REFERENCE}"
        )
    if tasks in ({"classification"}, {"multi-label"}):
        return _objection_to_shares(_shares(torch.cat(members[0]).double(), *tasks).chunk(2), shifted)
    if not (trained or is_certain) and not all(_survives(*member, counts_average=True) for member in members):
        return (
            "Adapting would move the model's values by more than they differ between these images. If they "
            f'are the logits of labels, say so with task="multi-label". Or fit with targets. {_OVERRIDE}'
        )
    return None


def _shares(scores: Tensor, task: Task) -> Tensor:
    """Each label is a choice of two classes. The model may have applied the sigmoid itself, which only
    all the images together can show."""
    if task == "classification":
        return scores.softmax(1)
    present = scores if ((scores >= 0) & (scores <= 1)).all() else scores.sigmoid()
    return torch.stack([1 - present, present], 1)


def _objection_to_shares(shares: Sequence[Tensor], shifted: bool) -> str | None:
    old, new = (part.movedim(1, -1).reshape(len(part), -1, part.shape[1]) for part in shares)
    # Where one class prevails, a shift and a lopsided mix look alike, so the model gets the benefit of doubt.
    lowest = 0 if old.mean((0, 1)).max() > 0.5 else -CHANCE
    chance, was, now = 1 / old.shape[2], old.amax(2).mean(1), new.amax(2).mean(1)
    if 2 * (now.mean() - chance) < was.mean() - chance if shifted else _significance(now - was) < lowest:
        return (
            "Adapting would make the model less sure of these images, as it does where most are of one "
            f"class. Adapt to a more varied set. {_OVERRIDE}"
        )
    if _significance(_variety(new) - _variety(old)) < -CHANCE:
        return f"Adapting would push the model's answers for these images toward one class. {_OVERRIDE}"
    return None


def averaged(answers: Sequence[Answers]) -> list[Answers]:
    """With only what `class_shares` needs, so that those of many images stay small."""
    return [
        each._replace(values=[] if (own := class_shares([each])) is None else [own.log()]) for each in answers
    ]


def class_shares(answers: Sequence[Answers]) -> Tensor | None:
    """[images, classes]: each one's probabilities, averaged over any positions. None for other tasks."""
    if any(each.task != "classification" for each in answers):
        return None
    scores = [each.values[0] for each in answers]
    if len({each.shape[1] for each in scores}) != 1:
        return None
    return torch.cat([each.softmax(1).reshape(*each.shape[:2], -1).mean(2) for each in scores])


def skew(shares: Tensor, usual: Tensor | None) -> float:
    """The squared distance of their mix from the usual one, or else from an even one, over that of a single
    image. So it is 1 for one of even classes, and more for a rare class."""
    even = torch.full_like(shares[0], 1 / shares.shape[1])
    usual = usual.to(shares) if usual is not None and usual.shape == even.shape else even
    distance = (shares.mean(0) - usual).square().sum() - shares.var(0).sum() / len(shares)
    return float((distance / (1 - usual.square().sum())).nan_to_num().clamp(min=0))


def answers(outputs: Any, count: int, task: Task | None) -> list[Answers]:
    """Of `count` images: together or, where the model returns an entry for each, one by one."""
    if count == 1 and not isinstance(outputs, list) and all(1 not in x.shape for x in tensors_in(outputs)):
        outputs = _as_batch(outputs)  # they were squeezed
    if isinstance(outputs, list) and len(outputs) == count:
        if all(isinstance(each, Mapping) and {"labels", "scores"} <= each.keys() for each in outputs):
            return [Answers([torch.stack([*map(_surest_of_each_label, outputs)])], "multi-label")]
        if any(tensor.shape[:1] != (count,) for tensor in tensors_in(outputs)):
            return [_together(_as_batch(each), 1, task) for each in outputs]
    return [_together(outputs, count, task)]


def _as_batch(outputs: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor[None], outputs)


def _together(outputs: Any, count: int, task: Task | None) -> Answers:
    if isinstance(outputs, Tensor) and outputs.dim() < 2 and outputs.numel() % count == 0:
        outputs = outputs.reshape(count, -1)  # it was squeezed
    scores = logits_of(outputs) if task in (None, "classification") else scores_in(outputs)
    if scores is None or len(scores) != count or not scores.is_floating_point():
        floats = (each for each in tensors_in(outputs) if each.is_floating_point() and count in each.shape)
        return Answers([_thinned(each.movedim(each.shape.index(count), 0)) for each in floats], "regression")
    scores = _thinned(scores)
    if task == "regression" or (task != "multi-label" and scores.shape[1] < 2):
        return Answers([scores], "regression")
    return Answers([scores.masked_fill(scores.isneginf(), RULED_OUT)], task or "classification")


def _surest_of_each_label(detections: Mapping[str, Tensor]) -> Tensor:
    scores = widened(detections["scores"]).cpu()
    return scores.new_zeros(LABELS).scatter_reduce(
        0, detections["labels"].long().cpu() % LABELS, scores, "amax"
    )


def _thinned(values: Tensor) -> Tensor:
    positions = min(POSITIONS, MOST_VALUES // max(values.shape[1:2].numel(), 1)) or 1
    side = round(positions ** (1 / max(values.dim() - 2, 1)))
    shape = *values.shape[1:2], *(min(size, side) for size in values.shape[2:])
    return widened(_resampled(values.detach(), shape)).cpu()


def _resampled(values: Tensor, shape: Sequence[int]) -> Tensor:
    """To this shape an image, by evenly spaced positions."""
    for axis, size in reversed([*enumerate(shape, 1)]):  # the channels last, as they stay whole
        places = torch.arange(size, device=values.device) * values.shape[axis] // max(size, 1)
        values = values.index_select(axis, places)
    return values


def _halves(parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Before and after, each for all the images. Larger images' outputs shrink to the smallest's shape."""
    if len({part.dim() for part in parts}) > 1:
        parts = [part.reshape(len(part), -1) for part in parts]
    shape = [min(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    return torch.cat([_resampled(part, shape) for part in parts]).chunk(2)


def _survives(old: Tensor, new: Tensor, counts_average: bool = False) -> bool:
    new = new.double()
    change = new - old
    gains = (new - new.mean(0)).square() - (change if counts_average else change - change.mean(0)).square()
    return _significance(gains.reshape(len(gains), -1).sum(1)) > CHANCE


def _variety(shares: Tensor) -> Tensor:
    """Each image's part of the nuclear norm of their answers, which grows as those become surer and more
    varied (Cui et al., 2020)."""
    rows = shares.flatten(1)
    squares, left = torch.linalg.eigh(rows @ rows.T)  # far smaller than a mask's, or many classes', SVD
    return left.square() @ squares.clamp(min=0).sqrt()


def _significance(gains: Tensor) -> float:
    """The mean of the images' gains, in standard errors."""
    return float((gains.mean() / gains.std() * len(gains) ** 0.5).nan_to_num())
