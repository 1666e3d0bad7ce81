"""The data that a run's settings name, and the runs that --all-targets makes of it."""

from pathlib import Path

from mabn_fast.config.settings import Settings, Source
from mabn_fast.data import DATASETS, Dataset, list_domains, open_dataset
from mabn_fast.errors import UserError


def open_data(source: Source, splits: tuple[str, ...]) -> Dataset:
    if source.dataset and not source.data:
        raise UserError(f"--dataset {source.dataset} needs --data, the folder that holds it.")
    assert source.image_size is not None
    dataset = open_dataset(
        _benchmark(source),
        Path(source.data) if source.data else None,
        target=source.target,
        size=source.image_size,
        val_fraction=source.val_fraction,
        fold=source.fold,
        flip=source.flip,
    )
    if not splits or not set(splits) <= dataset.splits.keys():
        raise UserError(f"--splits takes some of {', '.join(dataset.splits)}, not '{' '.join(splits)}'.")
    return dataset


def one_for_each_target(settings: Settings, out: Path) -> list[Settings]:
    source, training = settings.source, settings.training
    targets = list_domains(Path(source.data), _benchmark(source)) if source.data else []
    if not targets or source.target or training.reuse or training.reuse_joint:
        raise UserError(
            "--all-targets needs --data that has no test split of its own, and no --target or --reuse."
        )
    folders = ["".join(c if c.isalnum() or c in " -_" else f"%{ord(c):02X}" for c in t) for t in targets]
    return [settings.changed(target=t, out=str(out / name)) for t, name in zip(targets, folders, strict=True)]


def _benchmark(source: Source) -> str | None:
    """The other presets are plain folders."""
    return source.dataset if source.dataset in DATASETS else None
