"""Opening a dataset from what the user typed."""

from collections import defaultdict
from pathlib import Path

from mabn_fast.data import wilds_sets
from mabn_fast.data.dataset import Dataset
from mabn_fast.data.demo import open_demo
from mabn_fast.data.depth import ValueRange
from mabn_fast.data.folders import list_folders
from mabn_fast.data.formats.ome import count_sets_once
from mabn_fast.data.index import Index
from mabn_fast.data.layout import SEQUENCE, USUAL, Layout
from mabn_fast.data.listing import build_dataset, with_frame
from mabn_fast.data.manifest import index_manifest
from mabn_fast.data.measuring import with_measured_range
from mabn_fast.data.names import clean_name
from mabn_fast.data.preprocessing import Preprocessing
from mabn_fast.errors import UserError

DATASETS: dict[str, wilds_sets.Wilds | wilds_sets.DomainNet] = {
    "iwildcam": wilds_sets.IWILDCAM,
    "camelyon17": wilds_sets.CAMELYON17,
    "rxrx1": wilds_sets.RXRX1,
    "fmow": wilds_sets.FMOW,
    "poverty": wilds_sets.POVERTY,
    "domainnet": wilds_sets.DomainNet(),
}


def open_dataset(
    name: str | None,
    root: Path | None,
    *,
    target: str | None,
    size: int,
    val_fraction: float = 0.1,
    fold: str = "A",
    flip: bool = False,
    all_domains: bool = False,
    layout: Layout = USUAL,
    channels: int = 3,
    value_range: ValueRange = None,
    keep_shape: bool = False,
    stack: str | None = None,
    legacy_decoding: bool = False,
    reduced_jpeg: bool = True,
) -> Dataset:
    """A benchmark of DATASETS under `root`; with no name, a folder or manifest; with neither, the demo.

    The arguments after `flip` are for a folder or manifest.
    """
    if size < 1:
        raise UserError(f"The image size must be positive, not {size}")
    if name is not None:
        benchmark = _benchmark(name)
        if root is None:
            raise UserError(f"--dataset {name} needs --data, the folder that holds it")
        root = Path(root).expanduser()
        return benchmark.open(root, target=target, size=size, val_fraction=val_fraction, fold=fold, flip=flip)
    if root is None:
        if target is not None:
            raise UserError("--target needs --data: the demo has its own test cameras")
        return open_demo(size, flip)
    index = _index(root, layout)
    how = Preprocessing.for_channels(
        size,
        channels,
        flip=flip,
        value_range=value_range,
        stack=stack,
        legacy_decoding=legacy_decoding,
        reduced_jpeg=reduced_jpeg,
    )
    if not legacy_decoding:
        count_sets_once(index)
        how = how if value_range else _with_measured_range(how, index, target, all_domains)
    how = with_frame(how, index) if keep_shape else how
    return build_dataset(
        index, target=target, val_fraction=val_fraction, preprocessing=how, all_domains=all_domains
    )


def list_domains(root: Path, name: str | None = None, layout: Layout = USUAL) -> list[str]:
    """The values that `target` may take: none where the test split is fixed. Decodes nothing."""
    if name is not None:
        return list(_benchmark(name).targets)
    index = _index(root, layout)
    return [] if "test" in index.splits else sorted(set(index.domains))


def _with_measured_range(
    how: Preprocessing, index: Index, target: str | None, all_domains: bool
) -> Preprocessing:
    """The test images have no say in it."""
    rows = zip(index.files, index.domains, index.splits or [""] * len(index.files), strict=True)
    tested, training, domains = clean_name(target or ""), [], defaultdict(list)
    for file, domain, split in sorted(rows):
        domains[domain].append(path := index.path(file))
        if all_domains or (domain != tested and split != "test"):
            training.append(path)
    how = with_measured_range(how, training, domains)
    if found := how.measured_range:
        index.notes.append(f"Black is {found[0]:g} and white {found[1]:g}, by the training images")
    return how


def _benchmark(name: str) -> wilds_sets.Wilds | wilds_sets.DomainNet:
    if name not in DATASETS:
        raise UserError(f"Unknown dataset '{name}'. Choose from {', '.join(DATASETS)}")
    return DATASETS[name]


def _index(root: Path, layout: Layout) -> Index:
    root = Path(root).expanduser()
    if root.is_dir():
        if layout != USUAL:
            raise UserError(f"Columns and --image-root describe a manifest, and {root} is a folder")
        return list_folders(root)
    if root.is_file():
        return index_manifest(root, layout, ("label", "domain"), ("split", *SEQUENCE), must_exist=True)
    raise UserError(f"There is no folder or manifest at {root}")
