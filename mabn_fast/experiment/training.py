"""One run, from settings to results: data, the joint stage, the meta stage and scoring."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mabn_fast.engine import World
from mabn_fast.errors import UserError
from mabn_fast.experiment.datasets import one_for_each_target, open_data
from mabn_fast.experiment.display import Display, check_board
from mabn_fast.experiment.evaluation import Evaluator
from mabn_fast.experiment.model import Blueprint, load_into, save_model
from mabn_fast.experiment.refresh import source_epoch
from mabn_fast.experiment.results import check_comparisons, score_run
from mabn_fast.experiment.reuse import check_reuse
from mabn_fast.experiment.run_folder import RunFolder, unused_folder
from mabn_fast.experiment.settings import Settings
from mabn_fast.experiment.stages import build_stage, run_stage, with_steps
from mabn_fast.kernels.selection import backend_for
from mabn_fast.methods.base import Method, Update


def run(settings: Settings) -> None:
    with World.start(settings.device) as world:
        name = settings.dataset or (Path(settings.data).stem if settings.data else "demo")
        out = Path(settings.out or world.on_main(lambda: unused_folder(name)))
        display = Display(quiet=not world.is_main)
        if settings.all_targets:
            _run_each_target(settings, RunFolder(out), world, display)
        else:
            Run(replace(settings, out=str(out)), world, display).execute()


def _run_each_target(settings: Settings, parent: RunFolder, world: World, display: Display) -> None:
    runs = one_for_each_target(settings, parent.path)

    def check_folders() -> None:
        if parent.started:
            raise UserError(f"{parent.path} is already in use by a single run. Choose another --out.")
        for each in runs:
            RunFolder(each.out or "").check_free(settings.resume)
        if parent.holds_targets:
            parent.check_settings(settings, parent.shared_settings())

    world.on_main(check_folders)
    for each in runs:
        one = Run(each, world, display)
        world.on_main(lambda: parent.write_shared_settings(settings))  # so that --resume needs no flags
        one.execute()
        del one  # or its model and its cache of images would stay while the next ones are made


def _workers(settings: Settings) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 8) if settings.workers is None else settings.workers


class Run:
    """Building one finds every mistake that can be known in advance, and writes nothing."""

    def __init__(self, settings: Settings, world: World, display: Display) -> None:
        self.world, self.display, self.folder = world, display, RunFolder(settings.out or "")
        world.on_main(lambda: self.folder.check_free(settings.resume))
        check_board(settings)
        self.backend = backend_for(world.device)
        dataset = self.dataset = open_data(settings)
        display.say(*dataset.summary())
        self.settings = with_steps(settings, dataset)
        self.reused = self._run_to_reuse()
        sources = len(dataset.by_domain("train"))
        self.blueprint = Blueprint(self.settings, dataset.classes, sources, dataset.preprocessing)
        self.method = self._build_method()
        self.history, self.has_heads = self._starting_point()
        self.evaluator = Evaluator(self.method, dataset, self.settings, world, _workers(settings))
        self._announce()

    def execute(self) -> None:
        folder, world = self.folder, self.world
        with ExitStack() as stack:
            world.on_main(
                lambda: stack.enter_context(folder.claimed(self.settings, self.dataset.fingerprint()))
            )
            if not world.on_main(lambda: folder.finished):
                self._ensure(folder.joint, self._train_joint)
                self._ensure(folder.model, self._train_meta)
                world.on_main(folder.drop_checkpoints)  # any that a kill left beside the saved model
                try:
                    results = score_run(self.evaluator, folder, self.display, self.backend.name)
                except KeyboardInterrupt:
                    self.display.say(f"The model is saved. Score it with --out {folder.path} --resume.")
                    raise
                world.on_main(lambda: folder.write_results(results))
            self.display.results(world.on_main(folder.results))
        self.display.say(f"The run is in {folder.path}")

    def _run_to_reuse(self) -> RunFolder | None:
        """None once this run has its own model, so that the other may be deleted."""
        path = self.settings.reuse or self.settings.reuse_joint
        if not path or self.folder.model.exists():
            return None
        check_reuse(self.settings, source := RunFolder(path), self.dataset.fingerprint())
        return source

    def _build_method(self) -> Method:
        settings, folder = self.settings, self.folder
        started = folder.joint.exists() or folder.checkpoint("joint").exists()
        torch.manual_seed(settings.seed)
        method = self.blueprint.build(pretrained=not (started or settings.reuse or settings.reuse_joint))
        check_comparisons(method, settings)
        return method.to(self.world.device)

    def _starting_point(self) -> tuple[dict[str, Any], bool]:
        """The history so far, and whether the joint stage leaves the method's own heads trained."""
        if not self.reused:
            return {}, self.settings.joint_steps != 0
        start = load_into(self.method, self.reused.joint)
        if self.settings.reuse and not load_into(self.method, self.reused.model)[1]:
            raise UserError(
                f"{self.reused.path} lacks parts that these settings need. Use --reuse-joint to train them."
            )
        return start

    def _announce(self) -> None:
        settings, backend = self.settings, self.backend
        weights = "random weights" if settings.weights == "none" else settings.weights
        start = settings.reuse or settings.reuse_joint or weights
        variant = getattr(backend, "variant", backend.name)
        kernels = backend.name if variant == backend.name else f"{backend.name} ({variant})"
        self.display.say(
            f"{settings.method} on {settings.backbone} at {settings.image_size} px, from {start}",
            f"Back end: {kernels}, on {self.world.device}",
            f"Run folder: {self.folder.path}",
        )

    def _ensure(self, path: Path, train: Callable[[], None]) -> None:
        """Make a stage's model, unless an earlier attempt got that far."""

        def save() -> None:
            save_model(path, self.method, self.blueprint, self.history)
            self.folder.drop_checkpoints()

        if not self.world.on_main(path.exists):
            train()
            self.world.on_main(save)
        self.history, _ = load_into(self.method, path)

    def _train_joint(self) -> None:
        if self.reused:
            load_into(self.method, self.reused.joint)
        else:
            self._train("joint", self.method.joint_updates(), self.settings.joint_steps)
        if not self.has_heads:
            self._train("heads", self.method.head_updates(), self.settings.head_steps)

    def _train_meta(self) -> None:
        if self.reused and self.settings.reuse:
            self.history, _ = load_into(self.method, self.reused.model)
        else:
            self.method.eval().start_meta_stage(source_epoch(self.evaluator))
            self._train("meta", self.method.meta_updates(), self.settings.meta_steps)

    def _train(self, name: str, updates: list[Update], steps: int | None) -> None:
        if updates and steps:
            stage = build_stage(name, updates, steps, self.evaluator)
            self.history[name] = run_stage(stage, self.evaluator, self.folder, self.display)
