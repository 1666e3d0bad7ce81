"""One run, from settings to results: data, the joint stage, the meta stage and scoring."""

import os
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from mabn_fast.data import DATASETS, Dataset, list_domains, open_dataset
from mabn_fast.engine import World
from mabn_fast.errors import UserError
from mabn_fast.experiment import analyses
from mabn_fast.experiment.display import Display
from mabn_fast.experiment.evaluation import Evaluator
from mabn_fast.experiment.model import Blueprint, load_into, save_model
from mabn_fast.experiment.refresh import source_epoch
from mabn_fast.experiment.reuse import check_reuse
from mabn_fast.experiment.run_folder import RunFolder, unused_folder
from mabn_fast.experiment.scoring import Scores
from mabn_fast.experiment.settings import Settings, flag
from mabn_fast.experiment.stages import build_stage, run_stage, with_steps
from mabn_fast.kernels.selection import backend_for
from mabn_fast.methods.base import Update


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
    runs = _one_for_each_target(settings, parent.path)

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


def _one_for_each_target(settings: Settings, out: Path) -> list[Settings]:
    targets = list_domains(Path(settings.data), _benchmark(settings)) if settings.data else []
    if not targets or settings.target or settings.reuse or settings.reuse_joint:
        raise UserError(
            "--all-targets needs --data that has no test split of its own, and no --target or --reuse."
        )
    folders = ["".join(c if c.isalnum() or c in " -_" else f"%{ord(c):02X}" for c in t) for t in targets]
    return [
        replace(settings, target=t, out=str(out / name)) for t, name in zip(targets, folders, strict=True)
    ]


def _benchmark(settings: Settings) -> str | None:
    """The other presets are plain folders."""
    return settings.dataset if settings.dataset in DATASETS else None


def _open(settings: Settings) -> Dataset:
    if settings.dataset and not settings.data:
        raise UserError(f"--dataset {settings.dataset} needs --data, the folder that holds it.")
    assert settings.image_size is not None
    dataset = open_dataset(
        _benchmark(settings),
        Path(settings.data) if settings.data else None,
        target=settings.target,
        size=settings.image_size,
        val_fraction=settings.val_fraction,
        fold=settings.fold,
        flip=settings.flip,
    )
    if not settings.splits or not set(settings.splits) <= dataset.splits.keys():
        raise UserError(
            f"--splits takes some of {', '.join(dataset.splits)}, not '{' '.join(settings.splits)}'."
        )
    return dataset


class Run:
    """Building one finds every mistake that can be known in advance, and writes nothing."""

    def __init__(self, settings: Settings, world: World, display: Display) -> None:
        self.world, self.display, self.folder = world, display, RunFolder(settings.out or "")
        world.on_main(lambda: self.folder.check_free(settings.resume))
        if settings.tensorboard and not find_spec("tensorboard"):
            raise UserError("--tensorboard needs the tensorboard package: pip install tensorboard")
        backend = self.backend = backend_for(world.device)
        dataset = self.dataset = _open(settings)
        settings = self.settings = with_steps(settings, dataset)
        display.say(*dataset.summary())

        reused = settings.reuse or settings.reuse_joint
        self.reused = RunFolder(reused) if reused and not self.folder.model.exists() else None
        if self.reused:
            check_reuse(settings, self.reused, dataset.fingerprint())
        trained = reused or self.folder.joint.exists() or self.folder.checkpoint("joint").exists()
        self.blueprint = Blueprint(
            settings, dataset.classes, len(dataset.by_domain("train")), dataset.preprocessing
        )
        torch.manual_seed(settings.seed)
        self.method = self.blueprint.build(pretrained=not trained).to(world.device)
        if settings.tent != "off" and not (self.method.serves_tables and self.method.adapts_on != "batch"):
            raise UserError(f"--tent can't follow --method {settings.method} with these settings.")
        for name in "adabn", "sensitivity_steps":
            if getattr(settings, name) and not self.method.plain_network:
                raise UserError(f"{flag(name)} can't follow --method {settings.method} with these settings.")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(cores, 8) if settings.workers is None else settings.workers
        self.evaluator = Evaluator(self.method, dataset, settings, world, workers)
        self.history: dict[str, Any] = {}
        self.has_heads = settings.joint_steps != 0
        if self.reused:
            self.history, self.has_heads = load_into(self.method, self.reused.joint)
            if settings.reuse and not load_into(self.method, self.reused.model)[1]:
                raise UserError(
                    f"{reused} lacks parts that these settings need. Use --reuse-joint to train them."
                )
        start = "random weights" if settings.weights == "none" else settings.weights
        variant = getattr(backend, "variant", backend.name)
        kernels = backend.name if variant == backend.name else f"{backend.name} ({variant})"
        display.say(
            f"{settings.method} on {settings.backbone} at {settings.image_size} px, from {start}",
            f"Back end: {kernels}, on {world.device}",
        )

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
                    results = self._score()
                except KeyboardInterrupt:
                    self.display.say(f"The model is saved. Score it with --out {folder.path} --resume.")
                    raise
                world.on_main(lambda: folder.write_results(results))
            self.display.results(world.on_main(folder.results))
        self.display.say(f"The run is in {folder.path}")

    def _ensure(self, path: Path, train: Any) -> None:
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

    def _score(self) -> dict[str, Any]:
        settings, method, folder = self.settings, self.method, self.folder
        scores = {split: Scores(self.evaluator, split, self.display) for split in settings.splits}
        load_into(method, folder.joint)
        joint = {name: tensor.clone() for name, tensor in method.network.state_dict().items()}
        for each in scores.values():
            each.score_joint_model(bool(method.meta_updates()))
        load_into(method, folder.model)
        same = all(torch.equal(tensor, joint[name]) for name, tensor in method.network.state_dict().items())
        for split, each in scores.items():
            each.score_final_model(same)
            if settings.sensitivity_steps:
                each.score_sensitivity()
            if self.world.is_main and each.predictions is not None:
                self.dataset.write_predictions(folder.path, split, each.predictions, settings.seed)
        if settings.features:
            self.world.on_main(
                lambda: analyses.save_features(self.evaluator, settings.splits[-1], folder.features)
            )
        return {
            "method": settings.method,
            "backend": self.backend.name,
            "dataset": self.dataset.name,
            "metric": self.dataset.metric,
            "train_images": len(self.dataset.splits["train"]),
            "sees_test_batch": method.adapts_on == "batch" or settings.tent != "off",
            **{split: each.main for split, each in scores.items()},
            "details": {split: each.details() for split, each in scores.items()},
            "history": self.history,
        }
