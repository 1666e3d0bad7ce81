"""The data that a run's settings name, and the runs that --all-targets makes of it."""

from dataclasses import fields
from pathlib import Path

from mabn_fast.data import DATASETS, Dataset, list_domains, open_dataset
from mabn_fast.data.corruptions import corrupted, corruption_names
from mabn_fast.data.depth import checked_range
from mabn_fast.data.held_out import validate_on
from mabn_fast.data.layout import Layout
from mabn_fast.errors import UserError
from mabn_fast.runs.config.groups import Source
from mabn_fast.runs.config.settings import Settings
from mabn_fast.scoring.settings import Scoring
from mabn_fast.text import flag

_OF_A_MANIFEST = [each.name for each in fields(Layout)]
_OF_OWN_DATA = [*_OF_A_MANIFEST, "all_domains", "keep_shape", "channels", "value_range", "stack"]


class OpenData:
    """Keeps the latest run's images, for the next run to use if it names the same."""

    def __init__(self) -> None:
        self._clean: dict[object, Dataset] = {}
        self._corrupted: dict[object, list[Dataset]] = {}
        self._faults: dict[object, str] = {}  # finding one again could mean decoding every image

    def clean(self, source: Source, scoring: Scoring) -> Dataset:
        if (key := (source, scoring.splits)) in self._faults:
            raise UserError(self._faults[key])
        if key not in self._clean:
            self._clean, self._corrupted = {}, {}  # before the next are decoded
            try:
                self._clean[key] = open_data(*key)
            except UserError as error:
                self._faults[key] = str(error)
                raise
        if scoring.corruptions:
            corruption_names(scoring.corruptions, self._clean[key])
        return self._clean[key]

    def corrupted(self, scoring: Scoring) -> list[Dataset]:
        """One for each scored split of the latest data."""
        if not scoring.corruptions:
            return []
        (dataset,) = self._clean.values()
        how = (
            tuple(corruption_names(scoring.corruptions, dataset)),
            scoring.severity,
            scoring.corrupted_images,
        )
        if (key := (scoring.splits, how)) not in self._corrupted:
            self._corrupted = {}
            self._corrupted[key] = [corrupted(dataset, split, *how) for split in scoring.splits]
        return self._corrupted[key]


def open_data(source: Source, splits: tuple[str, ...]) -> Dataset:
    if source.dataset and not source.data:
        raise UserError(f"--dataset {source.dataset} needs --data, the folder that holds it.")
    fixed = [*_OF_OWN_DATA, "select_by"] if _benchmark(source) else [] if source.data else _OF_OWN_DATA
    if given := [name for name in fixed if getattr(source, name) != getattr(Source, name)]:
        raise UserError(f"{flag(given[0])} is for your own --data, not for {source.dataset or 'the demo'}.")
    assert source.image_size is not None
    dataset = open_dataset(
        _benchmark(source),
        Path(source.data) if source.data else None,
        target=source.target,
        size=source.image_size,
        val_fraction=source.val_fraction,
        fold=source.fold,
        flip=source.flip,
        all_domains=source.all_domains,
        layout=_layout(source),
        channels=source.channels,
        value_range=checked_range(source.value_range),
        keep_shape=source.keep_shape,
        stack=source.stack,
        legacy_decoding=source.legacy_decoding,
        reduced_jpeg=source.reduced_jpeg,
    )
    dataset.metric = source.select_by or dataset.metric
    if source.mean or source.std:
        channels = dataset.preprocessing.channels
        if not {len(source.mean), len(source.std)} <= {0, 1, channels}:
            raise UserError(f"--mean and --std take one value, or one for each channel: here, {channels}.")
        dataset.preprocessing = dataset.preprocessing.scaled(source.mean, source.std)
    if not splits or not set(splits) <= dataset.splits.keys():
        raise UserError(f"--splits takes some of {', '.join(dataset.splits)}, not '{' '.join(splits)}'.")
    if source.val_domains:
        validate_on(dataset, source.val_domains)
    return dataset


def one_for_each_target(settings: Settings, out: Path) -> list[Settings]:
    source, training = settings.source, settings.training
    targets = list_domains(Path(source.data), _benchmark(source), _layout(source)) if source.data else []
    if not targets or source.target or training.reuse or training.reuse_joint:
        raise UserError(
            "--all-targets needs --data that has no test split of its own, and no --target or --reuse."
        )
    targets = [target for target in targets if target not in source.val_domains] or targets
    return [settings.changed(target=target, out=str(out / as_folder(target))) for target in targets]


def as_folder(value: object, allowed: str = "") -> str:
    text = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return "".join(c if c.isalnum() or c in " -_" + allowed else f"%{ord(c):02X}" for c in text)


def _layout(source: Source) -> Layout:
    return Layout(**{name: getattr(source, name) for name in _OF_A_MANIFEST})


def _benchmark(source: Source) -> str | None:
    """The other presets are plain folders."""
    return source.dataset if source.dataset in DATASETS else None
