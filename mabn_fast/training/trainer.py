"""One run, from settings to results: the data, the method's stages, and scoring."""

import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from mabn_fast import engine
from mabn_fast.config import Settings
from mabn_fast.engine import World
from mabn_fast.errors import UserError, imported
from mabn_fast.evaluation.costs import clock
from mabn_fast.evaluation.evaluator import Evaluator
from mabn_fast.evaluation.results import check_comparisons, score_run
from mabn_fast.kernels.selection import backend_for
from mabn_fast.methods.base import Method, StagePlan
from mabn_fast.methods.options import likely_cause
from mabn_fast.runs.folder import RunFolder
from mabn_fast.runs.model import Blueprint, load_into, save_model
from mabn_fast.runs.reuse import check_reuse
from mabn_fast.training.datasets import OpenData
from mabn_fast.training.display import Display
from mabn_fast.training.refresh import source_epoch
from mabn_fast.training.stages import build_stage, check_fits

_LOG_LINES = 100


class Trainer:
    """Building one finds every mistake that can be known in advance, and writes nothing.

    `twin` is a finished run whose joint stage this one would only repeat.
    """

    def __init__(
        self,
        settings: Settings,
        world: World,
        display: Display,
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
        dataset = self.dataset = data.clean(settings.source, settings.scoring)
        display.say(*dataset.summary())
        if self.training.balanced and not dataset.classes:
            raise UserError("--balanced evens out classes, and regression has none.")
        steps = settings.steps_from_epochs(len(dataset.splits["train"]))
        self.settings = settings.changed(
            **{name: n for name, n in steps.items() if settings.all_options[name] is None}
        )
        self.reused = self._run_to_reuse(twin)
        sources = len(dataset.by_domain("train"))
        self.blueprint = Blueprint(self.settings, dataset.classes, sources, dataset.preprocessing)
        self.method = self._build_method()
        self.history, self.has_heads = self._starting_point()
        workers = min(_cores(), 8) if self.process.workers is None else self.process.workers
        self.evaluator = Evaluator(
            self.method, dataset, world, self.training.seed, workers, self.process.graphs
        )
        self._announce()

    def execute(self) -> None:
        folder, world = self.folder, self.world
        with ExitStack() as stack:
            world.on_main(
                lambda: stack.enter_context(folder.claimed(self.settings, self.dataset.fingerprint()))
            )
            if not world.on_main(lambda: folder.finished):
                self._ensure(folder.joint, is_meta=False)
                self._ensure(folder.model, is_meta=True)
                world.on_main(folder.drop_checkpoints)  # any that a kill left beside the saved model
                try:
                    self.method.eval().calibrate(source_epoch(self.evaluator))
                    scoring = self.settings.scoring
                    scores = score_run(
                        self.evaluator, self.data.corrupted(scoring), scoring, folder, self.display.counter
                    )
                except KeyboardInterrupt:
                    self.display.say(f"The model is saved. Score it with --out {folder.path} --resume.")
                    raise
                results = {"method": self.training.method, "backend": self.backend.name} | scores
                world.on_main(lambda: folder.write_results(results))
            self.display.results(world.on_main(folder.results))
        self.display.say(f"The run is in {folder.path}")

    def _run_to_reuse(self, twin: RunFolder | None) -> RunFolder | None:
        """None once this run has its own model, so that the other may be deleted."""
        path = self.training.reuse or self.training.reuse_joint
        if self.folder.model.exists():
            return None
        if not path:
            return twin
        check_reuse(self.settings, source := RunFolder(path), self.dataset.fingerprint())
        return source

    def _build_method(self) -> Method:
        folder, training, images = self.folder, self.training, self.dataset.preprocessing
        started = folder.joint.exists() or folder.checkpoint("joint").exists()
        cause = likely_cause("memory", self.settings.source, self.settings.options)
        torch.manual_seed(training.seed)
        with engine.explain_out_of_memory(cause):
            method = self.blueprint.build(
                pretrained=not (started or self.reused or training.reuse or training.reuse_joint)
            )
        check_comparisons(method, self.settings.scoring, training.method)
        for plan in [] if training.reuse else method.stages():
            check_fits(plan, images, self.world, cause)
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

        taken = self.reused if self.training.reuse or not is_meta else None
        start = taken.path / path.name if taken else self.folder.joint

        def save() -> None:
            if taken:
                spent = taken.costs().get("training", {})
                self.folder.add_costs(
                    "training", {name: spent[name] for name in self.history if name in spent}
                )
            save_model(path, self.method, self.blueprint, self.history, like=start)
            self.folder.drop_checkpoints()

        if not self.world.on_main(path.exists):
            if taken:
                self.history, _ = load_into(self.method, start)
            for plan in self.method.stages():
                if plan.is_meta == is_meta and not (self.has_heads if plan.fills_in else taken):
                    self._train(plan)
            self.world.on_main(save)
        self.history, _ = load_into(self.method, path)

    def _train(self, plan: StagePlan) -> None:
        """From the stage's checkpoint, if there is one."""
        training, process = self.training, self.process
        self.method.eval()
        if plan.prepare:
            plan.prepare(source_epoch(self.evaluator))
        if not plan.steps:
            return
        board = self.folder.path / "tensorboard" if process.tensorboard else None
        steps, start = set[int](), clock(self.world.device)
        with self.display.stage(plan.name, plan.steps, board) as show:

            def report(record: dict[str, Any]) -> None:
                steps.add(record["step"])
                show(record)

            self.history[plan.name] = engine.train(
                build_stage(
                    plan, self.evaluator, training.validations, training.refresh_batches, training.balanced
                ),
                world=self.world,
                checkpoint=self.folder.checkpoint(plan.name),
                seed=training.seed,
                precision=training.precision,
                graphs=process.graphs,
                micro_batch=process.micro_batch,
                checkpoint_every=process.checkpoint_every,
                log_every=min(math.ceil(plan.steps / _LOG_LINES), 50),
                report=report,
            )
        if steps:  # a resumed stage is taken to have had the same pace before
            seconds = (clock(self.world.device) - start) * plan.steps / len(steps)
            self.world.on_main(lambda: self.folder.add_costs("training", {plan.name: seconds}))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
