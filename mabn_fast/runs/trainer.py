"""One run, from settings to results: the data, the method's stages, and scoring."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mabn_fast import engine
from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.data import Dataset
from mabn_fast.engine import Stage, World
from mabn_fast.errors import UserError, imported
from mabn_fast.kernels.selection import backend_for
from mabn_fast.methods.base import Method
from mabn_fast.nn.norms import Norms
from mabn_fast.options import likely_cause
from mabn_fast.runs.config import Settings
from mabn_fast.runs.datasets import OpenData
from mabn_fast.runs.folder import Fingerprint, RunFolder
from mabn_fast.runs.given_classifier import check_classifier
from mabn_fast.runs.harm_check import adapting_hurt
from mabn_fast.runs.learning_check import learned_nothing
from mabn_fast.runs.meta_check import is_worth_keeping
from mabn_fast.runs.model import Blueprint, load_into, reference_of, save_model, seen_by
from mabn_fast.runs.refresh import source_epoch
from mabn_fast.runs.results import check_scoring, score_run
from mabn_fast.runs.reuse import check_reuse
from mabn_fast.runs.seen import USES, Seen, pixel_fingerprint
from mabn_fast.runs.stages import check_fits, train_stage
from mabn_fast.runs.watcher import Watcher
from mabn_fast.scoring.costs import clock
from mabn_fast.scoring.evaluator import Evaluator


class Trainer:
    """Building one finds every mistake that can be known in advance, and writes nothing.

    `twin` is a finished run whose joint stage this one would only repeat.
    """

    def __init__(
        self,
        settings: Settings,
        world: World,
        display: Watcher,
        data: OpenData,
        twin: RunFolder | None = None,
    ) -> None:
        self.data = data
        self.training, self.process = settings.training, settings.process
        self.world, self.display, self.folder = world, display, RunFolder(self.process.out or "")
        world.on_main(lambda: self.folder.check_free(self.process.resume))
        if self.process.tensorboard:
            imported("tensorboard", "--tensorboard")
        self.backend = backend_for(world.device)
        dataset = self.dataset = self._open(settings, twin)
        display.say(*dataset.summary())
        if self.training.balanced and not dataset.classes:
            raise UserError("--balanced evens out classes, and regression has none.")
        steps = settings.steps_from_epochs(len(dataset.splits["train"]))
        self.settings = settings.changed(**{name: steps[name] for name in settings.open_steps})
        workers = usual_workers() if self.process.workers is None else self.process.workers
        self.fingerprint = Fingerprint(dataset.fingerprint(), pixel_fingerprint(dataset, world, workers))
        if world.on_main(lambda: self.folder.started):
            self.folder.check_same(self.settings, self.fingerprint)
        is_retired = self.training.light_form or (
            self.training.method == "mabn-plus" and settings.options.reframe
        )
        if is_retired and not (self.training.reuse or self.folder.model.exists()):
            raise UserError(
                f"{self.folder.path} is of mabn-plus's light form or --reframe, which this release can't "
                "train. Finish it with the release that began it, or go on from its joint stage with "
                "--reuse-joint."
            )
        self.reused = self._run_to_reuse(twin)
        sources = len(dataset.by_domain("train"))
        self.blueprint = Blueprint(self.settings, dataset.classes, sources, dataset.preprocessing)
        is_new = not (self.folder.has_weights or self.reused)
        self.method = self._build_method(pretrained=is_new)
        self.history, self.has_heads = self._starting_point()
        self.evaluator = Evaluator(
            self.method, dataset, world, self.training.seed, workers, self.process.graphs
        )
        with engine.explain_out_of_memory("--image-size"):
            check_scoring(self.evaluator, settings.scoring, self.training.method)
        if is_new and self.settings.options.joint_steps == 0:
            world.on_main(lambda: check_classifier(self.evaluator, self.settings))
        self._announce()

    def execute(self) -> dict[str, Any]:
        """Returns the results."""
        folder, world = self.folder, self.world
        with ExitStack() as stack:
            world.on_main(lambda: stack.enter_context(folder.claimed(self.settings, self.fingerprint)))
            if not world.on_main(lambda: folder.finished):
                self._ensure(folder.joint, is_meta=False)
                self._ensure(folder.model, is_meta=True)
                world.on_main(folder.drop_checkpoints)  # any that a kill left beside the saved model
                self.evaluator.reference = reference_of(folder.model, world.device)
                try:
                    if own := self.evaluator.subject.own:
                        own.calibrate(Norms.every(self.method.eval().network), source_epoch(self.evaluator))
                    scoring = self.settings.scoring
                    scores = score_run(
                        self.evaluator, self.data.corrupted(scoring), scoring, folder, self.display.counter
                    )
                    harm = adapting_hurt(self.evaluator)
                    fault = learned_nothing(self.evaluator, folder)
                except KeyboardInterrupt:
                    self.display.say(f"The model is saved. Score it with --out {folder.path} --resume.")
                    raise
                results = {"method": self.training.method, "backend": self.backend.name} | scores
                results |= {"adapting_hurt": harm} if harm else {}
                results |= {"learned_nothing": fault} if fault else {}
                world.on_main(lambda: folder.write_results(results))
            self.display.results(stored := world.on_main(folder.results))
        self.display.say(f"The run is in {folder.path}")
        return stored

    def _open(self, settings: Settings, twin: RunFolder | None) -> Dataset:
        """With the splits of the run that this one carries on or takes from."""
        dataset = self.data.clean(settings.source, settings.scoring)
        path = self.training.reuse or self.training.reuse_joint
        earlier = (run for run in (self.folder, RunFolder(path) if path else twin) if run and run.started)
        run = self.world.on_main(lambda: next(earlier, None))
        return dataset.as_started(run.fingerprint().listing) if run else dataset

    def _run_to_reuse(self, twin: RunFolder | None) -> RunFolder | None:
        """None once this run holds all that it takes, so that the other may be moved or deleted."""
        folder, path = self.folder, self.training.reuse or self.training.reuse_joint
        last_taken = [folder.model] if self.training.reuse else [folder.borrowed, folder.joint]
        if any(file.exists() for file in last_taken):
            return None
        if not path:
            return twin
        check_reuse(self.settings, source := RunFolder(path), self.fingerprint)
        return source

    def _build_method(self, pretrained: bool) -> Method:
        training, images = self.training, self.dataset.preprocessing
        cause = likely_cause("memory", self.settings.source, self.settings.options)
        torch.manual_seed(training.seed)
        with engine.explain_out_of_memory(cause):
            method = self.blueprint.build(pretrained)
        for stage in [] if training.reuse else method.stages():
            check_fits(stage, images, self.world, cause)
        try:
            method.predict(torch.zeros(1, images.channels, *images.shape))
        except (RuntimeError, AssertionError) as error:
            reason = str(error).partition("\n")[0]
            size = f"--image-size {images.size}{' with --keep-shape' * bool(images.frame)}"
            raise UserError(f"{training.backbone} can't take {size}: {reason}") from error
        method.add_up = self.world.add_up
        return method.to(self.world.device)

    def _starting_point(self) -> tuple[dict[str, Any], bool]:
        """The history so far, and whether the joint stage leaves the method's own heads trained."""
        if self.folder.borrowed.exists():
            return load_into(self.method, self.folder.borrowed)[0], False
        if not self.reused:
            return {}, self.settings.options.joint_steps != 0
        start = load_into(self.method, self.reused.joint)
        if self.training.reuse and not load_into(self.method, self.reused.model)[1]:
            raise UserError(
                f"{self.reused.path} lacks parts that these settings need. Use --reuse-joint to train them."
            )
        return start

    def _announce(self) -> None:
        training, backend = self.training, self.backend
        weights = "random weights" if training.weights == "none" else training.weights
        start = training.reuse or training.reuse_joint or (self.reused.path if self.reused else weights)
        variant = getattr(backend, "variant", backend.name)
        kernels = backend.name if variant == backend.name else f"{backend.name} ({variant})"
        size = " x ".join(map(str, dict.fromkeys(reversed(self.dataset.preprocessing.shape))))
        self.display.say(
            f"{training.method} on {training.backbone} at {size} px, from {start}",
            f"Back end: {kernels}, on {self.world.device}",
            f"Run folder: {self.folder.path}",
        )

    def _ensure(self, path: Path, is_meta: bool) -> None:
        """Make the joint or the final model, unless an earlier attempt got that far."""
        folder, world = self.folder, self.world
        if not world.on_main(path.exists):
            taken = self.reused if self.training.reuse or not is_meta else None
            if taken:
                self._take(taken, path.name)
            is_trained = taken or (not is_meta and world.on_main(folder.borrowed.exists))
            # Heads are for a network that was trained without them.
            stages = [
                stage
                for stage in self.method.stages()
                if (stage.name == "meta") == is_meta
                and not (self.has_heads if stage.name == "heads" else is_trained)
            ]
            if taken and stages:
                world.on_main(partial(save_model, folder.borrowed, self.method, self.blueprint, self.history))
            for stage in stages:
                if isinstance(own := self.evaluator.subject.own, LearnedAdaptation) and is_meta:
                    self._refine(own, stage)
                else:
                    self._train(stage)
            seen = self._seen(folder.joint if is_meta else taken.joint if taken else None)
            reference = self.evaluator.measure_reference() if is_meta else None
            world.on_main(
                partial(save_model, path, self.method, self.blueprint, self.history, seen, reference)
            )
            world.on_main(folder.drop_checkpoints)
        self.history, _ = load_into(self.method, path)

    def _take(self, source: RunFolder, name: str) -> None:
        self.history, _ = load_into(self.method, source.path / name)
        spent = source.costs().get("training", {})
        costs = {stage: spent[stage] for stage in self.history if stage in spent}
        self.world.on_main(lambda: self.folder.add_costs("training", costs))

    def _seen(self, earlier: Path | None) -> Seen:
        """The record of an earlier model on the same images spares reading them all again."""
        if earlier and earlier.exists() and (seen := seen_by(earlier)):
            return seen
        return note_images(self.dataset, self.world, self.evaluator.workers, self.display)

    def _refine(self, learned: LearnedAdaptation, stage: Stage) -> None:
        """It starts from the default rule, which stays unless it is beaten."""
        self.method.reference = self.evaluator.measure_reference()
        learned.referenced = self.method.reference is not None
        self._train(stage)
        self.method.eval()
        shift = getattr(self.method.options, "restyle", 0)
        learned.is_kept = self.world.on_main(
            partial(is_worth_keeping, learned, self.evaluator, stage.steps, shift)
        )
        if stage.steps and not learned.is_kept:
            self.display.say(
                "Meta-training didn't beat the default rule in validation, so the run keeps that rule."
            )

    def _train(self, stage: Stage) -> None:
        self.method.eval()
        stage.prepare()
        if not stage.steps:
            return
        board = self.folder.path / "tensorboard" if self.process.tensorboard else None
        steps, start = set[int](), clock(self.world.device)
        with self.display.stage(stage.name, stage.steps, board) as show:

            def report(record: dict[str, Any]) -> None:
                steps.add(record["step"])
                show(record)

            checkpoint = self.folder.checkpoint(stage.name)
            self.history[stage.name] = train_stage(stage, self.evaluator, self.settings, checkpoint, report)
        if steps:  # a resumed stage is taken to have had the same pace before
            seconds = (clock(self.world.device) - start) * stage.steps / len(steps)
            self.world.on_main(lambda: self.folder.add_costs("training", {stage.name: seconds}))


def note_images(dataset: Dataset, world: World, workers: int, display: Watcher) -> Seen:
    with display.counter("Noting its images", sum(len(dataset.splits[split]) for split in USES)) as advance:
        return Seen.of(dataset, world, workers, advance)


def usual_workers() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 8)
