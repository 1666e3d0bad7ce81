"""Joins a method's updates to the data and to the training loop."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from mabn_fast import engine
from mabn_fast.data import Batch, Dataset, Draw, training_batches
from mabn_fast.experiment.display import Display
from mabn_fast.experiment.evaluation import Condition, Evaluator
from mabn_fast.experiment.refresh import refresh_statistics
from mabn_fast.experiment.run_folder import RunFolder
from mabn_fast.experiment.scoring import validate
from mabn_fast.experiment.settings import Settings
from mabn_fast.methods.base import Method, Update

_LOG_LINES = 100


def with_steps(settings: Settings, dataset: Dataset) -> Settings:
    """Turn epochs into steps, where steps weren't given."""
    steps = steps_from_epochs(settings, len(dataset.splits["train"]))
    return replace(settings, **{name: n for name, n in steps.items() if getattr(settings, name) is None})


def steps_from_epochs(settings: Settings, images: int) -> dict[str, Any]:
    assert settings.joint_epochs is not None and settings.meta_epochs is not None
    episode = settings.support + settings.query
    return {
        "joint_steps": math.ceil(settings.joint_epochs * images / settings.batch_size),
        "meta_steps": math.ceil(settings.meta_epochs * images / (settings.meta_batch * episode)),
    }


def build_stage(name: str, updates: list[Update], steps: int, evaluator: Evaluator) -> engine.Stage:
    method, dataset = evaluator.method, evaluator.dataset
    settings, world = evaluator.settings, evaluator.world
    method.add_up = world.add_up
    draws = [Draw(u.groups, u.size, u.by_domain, support=u.support) for u in updates]
    joined = {update: _engine_update(update, method, dataset) for update in updates}

    def batches(done: int) -> Iterator[list[engine.Tensors]]:
        return training_batches(
            dataset,
            draws,
            seed=settings.seed,
            stage=name,
            start=done,
            stop=steps,
            workers=evaluator.workers,
            pin=world.device.type == "cuda",
            share=lambda index, tensor: world.share(tensor, updates[index].separable),
        )

    adapts = name == "meta" or method.adapts_on == "batch"
    condition = evaluator.matched(tent=False) if adapts else Condition()
    selects = name == "joint" or (name == "meta" and method.selects_meta_step)
    epochs = steps * updates[0].groups * updates[0].size // len(dataset.splits["train"])
    schedule = settings.schedule if name == "joint" else method.meta_schedule

    def validation() -> tuple[float, float]:
        if name == "joint":
            refresh_statistics(evaluator, draws[0])
        return validate(evaluator, condition)

    return engine.Stage(
        name,
        steps,
        method,
        [joined[update] for update in updates],
        batches,
        validate=validation if selects else None,
        validate_every=math.ceil(steps / (settings.validations or min(max(epochs, 4), 20))),
        halve_on_plateau=schedule == "plateau",
        decay=partial(_cosine, steps) if schedule == "cosine" else None,
    )


def run_stage(stage: engine.Stage, evaluator: Evaluator, folder: RunFolder, display: Display) -> list[Any]:
    """Train, from the stage's checkpoint if there is one. Returns its history."""
    settings = evaluator.settings
    with display.bar(stage.name, stage.steps) as bar, display.board(folder, stage.name, settings) as log:

        def report(record: dict[str, Any]) -> None:
            bar.show(record)
            log(record)

        return engine.train(
            stage,
            world=evaluator.world,
            checkpoint=folder.checkpoint(stage.name),
            seed=settings.seed,
            precision=settings.precision,
            graphs=settings.graphs,
            micro_batch=settings.micro_batch,
            checkpoint_every=settings.checkpoint_every,
            log_every=min(math.ceil(stage.steps / _LOG_LINES), 50),
            report=report,
        )


def _engine_update(update: Update, method: Method, dataset: Dataset) -> engine.Update:
    def loss(tensors: engine.Tensors) -> Tensor:
        method.train(update.training)
        return update.loss(Batch(tensors, dataset.preprocessing))

    parameters = [(update.parameters, update.lr)]
    return engine.Update(
        loss, parameters, update.optimizer, update.weight_decay, update.separable, update.after
    )


def _cosine(steps: int, done: int) -> float:
    warm_up = min((done + 1) / (0.05 * steps), 1)
    return warm_up * (1 + math.cos(math.pi * done / steps)) / 2
