"""Serving a model of which nothing is known but its layers."""

from collections.abc import Iterable
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from mabn_fast.adaptation.logits import Task, stated_task
from mabn_fast.adaptation.subject import Subject
from mabn_fast.engine.storage import checksum
from mabn_fast.errors import UserError
from mabn_fast.nn.conversion import convert
from mabn_fast.nn.copying import copied
from mabn_fast.nn.norms import Norms
from mabn_fast.serve.readers import ModelReader, Preprocess
from mabn_fast.serve.served import Found, Served


def open_module(
    model: Any, preprocess: Preprocess | None, classes: Iterable[str] | None, task: Task | None
) -> Served:
    """A user's own, which is copied."""
    if not isinstance(model, nn.Module):
        raise UserError(
            f"Adapter takes a torch.nn.Module, not a {type(model).__name__}. "
            "For a run or a hub id, use mabn_fast.load."
        )
    if preprocess is not None and not callable(preprocess):
        raise UserError(f"preprocess must be a function of a PIL image, not a {type(preprocess).__name__}.")
    if classes is not None and (isinstance(classes, str | dict | set) or not isinstance(classes, Iterable)):
        raise UserError("classes must be a list of names, in the order of the model's outputs.")
    return serve_module(_own_copy(model), preprocess, () if classes is None else classes, task)


def serve_module(
    model: nn.Module, preprocess: Preprocess | None, classes: Iterable[str], task: Task | None
) -> Served:
    if task is not None and task not in get_args(Task):
        raise UserError(f"Unknown task {task!r}. Choose {', '.join(get_args(Task))}, or none.")
    model = convert(model.eval())
    state = {key: t for key, t in model.state_dict().items() if isinstance(t, Tensor)}
    return Served(
        name="the model",
        identity=checksum({key: t.dequantize() if t.is_quantized else t for key, t in state.items()}, {}),
        model=model,
        subject_of=partial(_subject, task or stated_task(model)),
        reader=ModelReader(model, preprocess),
        classes=tuple(classes),
        found=Found(gives_probabilities=None, sees_neighbours=None),
    )


def _subject(task: Task | None, model: nn.Module) -> Subject:
    return Subject(Norms.every(model), task)


def _own_copy(model: Any) -> nn.Module:
    while (
        isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
        or "_orig_mod" in model._modules
    ):
        model = model._modules.get("_orig_mod", model._modules.get("module"))
    if isinstance(model, torch.jit.ScriptModule):
        raise UserError(
            "A TorchScript model's layers can't be reached. Give the model that it was made from."
        )
    try:
        return copied(model)
    except (TypeError, RuntimeError) as error:
        raise UserError(
            f"An adapter works on a copy, and copy.deepcopy fails on this model: {error}"
        ) from error
