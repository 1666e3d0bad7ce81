"""From what a model returns to its answer for each image: a class, some labels or some values."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mabn_fast.adaptation.logits import Task, candidates_in, scores_in, sum_to_one
from mabn_fast.adaptation.modes import own_modes
from mabn_fast.adaptation.precision import widened
from mabn_fast.errors import UserError
from mabn_fast.serve.served import Served
from mabn_fast.text import as_text

Cells = tuple[str, str]  # of a CSV file: an answer, and its confidence
_EMPTY = "", ""
_SIGMOIDS = torch.sigmoid, torch.sigmoid_, torch.special.expit, Tensor.sigmoid, Tensor.sigmoid_


def task_of(served: Served, outputs: int) -> Task:
    """The one that is stated, or else what this number of outputs suggests."""
    if served.task == "classification" and outputs == 1:
        raise UserError('One output is no choice of classes. Its task is "multi-label" or "regression".')
    return served.task or ("regression" if outputs == 1 else "classification")


def scores(served: Served, outputs: Any, count: int) -> Tensor:
    """[count, outputs], on the CPU in fp32 or better."""
    return widened(_chosen(served, outputs, count).cpu())


def predictions(served: Served, scores: Tensor) -> list[Any]:
    if not len(scores):
        return []
    task, names = task_of(served, scores.shape[1]), served.classes or range(scores.shape[1])
    if task == "regression":
        return scores.squeeze(1).tolist()
    if task == "classification":
        return [names[index] for index in scores.argmax(1).tolist()]
    return [[names[index] for index in _likely(row)] for row in probabilities(served, scores)]


def probabilities(served: Served, scores: Tensor) -> Tensor:
    if not len(scores) or (served.task != "regression" and _are_probabilities(served, scores)):
        return scores
    if (task := task_of(served, scores.shape[1])) == "regression":
        raise UserError(
            f"{served.name} gives values, as for regression, and has no classes. Use predict(). "
            'If its outputs are the logits of separate labels, say so with task="multi-label".'
        )
    return scores.softmax(1) if task == "classification" else scores.sigmoid()


def is_one_share(served: Served, outputs: Any) -> bool:
    """Whether a segmenter's one channel is a probability, and not a logit."""
    scores = scores_in(outputs)
    return scores is not None and scores.shape[1] == 1 and _are_probabilities(served, scores)


def cells(served: Served, scores: Tensor) -> list[tuple[Cells, Cells]]:
    """Each image's answer and its runner-up. Several labels or values are a list, in JSON."""
    task = task_of(served, scores.shape[1])
    if task == "regression":
        values = ([f"{value:.9g}" for value in row] for row in scores.tolist())  # a float32's digits
        return [((row[0] if len(row) == 1 else _listed(row), ""), _EMPTY) for row in values]
    # By score, as a sure prediction leaves the other probabilities 0. Of a tie the first wins, as in argmax.
    ranks, rows = scores.argsort(dim=1, descending=True, stable=True), []
    for ranked, shares in zip(ranks, probabilities(served, scores), strict=True):
        count = 1 if task == "classification" else len(_likely(shares))
        pairs = [(served.classes[index], f"{shares[index]:.6f}") for index in ranked[: count + 1].tolist()]
        singly = [*((as_text(name), share) for name, share in pairs), _EMPTY]
        if task == "classification":
            rows.append((singly[0], singly[1]))
        else:
            labels = json.dumps([name for name, _ in pairs[:count]], ensure_ascii=False)
            rows.append(((labels, _listed(share for _, share in pairs[:count])), singly[count]))
    return rows


def _listed(numbers: Iterable[str]) -> str:
    return f"[{', '.join(numbers)}]"


def _likely(shares: Tensor) -> list[int]:
    """The labels that are more likely than not, the surest first."""
    return shares.argsort(descending=True, stable=True)[: int((shares > 0.5).sum())].tolist()


def _chosen(served: Served, outputs: Any, count: int) -> Tensor:
    """Beside its scores, a model may return features. The number of classes tells them apart."""
    members, classes = candidates_in(outputs), len(served.classes)
    if len(members) == 1 and members[0].dim() < 2 and members[0].numel() == count:
        members = [members[0].reshape(count, 1)]
    rows = [member for member in members if member.dim() == 2 and len(member) == count]
    if not rows or not (classes or rows[0] is members[0]):
        raise UserError(f"There is no one class for each image from {served.name}. Use outputs().")
    widths = list(dict.fromkeys(each.shape[1] for each in rows))
    if classes and classes not in widths:
        raise UserError(f"There are {classes} class names for {' or '.join(map(str, widths))} outputs.")
    if not classes and len(widths) > 1:
        raise UserError(
            f"There are {' and '.join(map(str, widths))} outputs for each image from {served.name}, and "
            "nothing says which are its scores. Name them, with Adapter(..., classes=), or use outputs()."
        )
    return next(each for each in rows if each.shape[1] == (classes or widths[0]))


@own_modes()
def _are_probabilities(served: Served, scores: Tensor) -> bool:
    """Logits may lie between 0 and 1 by chance. So the model is asked, once: whether its scores sum to 1
    for other images too, or come straight from a sigmoid."""
    if not ((scores >= 0) & (scores <= 1 + 1e-2)).all():
        return False
    if served.found.gives_probabilities is None:
        image, model = served.found.latest[0], served.unfused()
        images = next(served.batches([image, image.flip(-1), image.roll(1, 0), image // 2], 4))
        with _Sigmoids() as seen, torch.autocast(images.device.type, enabled=False):
            outputs = model(images)
        own = _chosen(served, outputs, len(images)) if scores.dim() == 2 else candidates_in(outputs)[0]
        served.found.gives_probabilities = seen.gave(own) or (
            own.is_floating_point() and bool(sum_to_one(own))
        )
    return served.found.gives_probabilities


class _Sigmoids(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.results: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SIGMOIDS:
            self.results.append(result.flatten().clone())
        return result

    def gave(self, scores: Tensor) -> bool:
        return any(torch.equal(result.to(scores), scores.flatten()) for result in self.results)
