"""The data that a run's settings name, and the runs that --all-targets makes of it."""

from dataclasses import replace
from pathlib import Path

from mabn_fast.data import DATASETS, Dataset, list_domains, open_dataset
from mabn_fast.errors import UserError
from mabn_fast.experiment.settings import Settings


def open_data(settings: Settings) -> Dataset:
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


def one_for_each_target(settings: Settings, out: Path) -> list[Settings]:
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
