"""Opening a dataset from what the user typed."""

from collections.abc import Callable
from pathlib import Path

from mabn_fast.data.dataset import Dataset
from mabn_fast.data.demo import open_demo
from mabn_fast.data.folders import list_folders
from mabn_fast.data.listing import Listing, build_dataset
from mabn_fast.data.manifest import list_manifest
from mabn_fast.data.preprocessing import Preprocessing
from mabn_fast.errors import UserError

DATASETS: dict[str, Callable[..., Dataset]] = {}


def open_dataset(
    name: str | None,
    root: Path | None,
    *,
    target: str | None,
    size: int,
    val_fraction: float = 0.1,
    fold: str = "A",
    flip: bool = False,
) -> Dataset:
    """A benchmark of DATASETS under `root`; with no name, a folder or manifest; with neither, the demo."""
    if name is not None:
        raise UserError(f"Unknown dataset '{name}'. Choose from {', '.join(DATASETS)}")
    if root is None:
        if target is not None:
            raise UserError("--target needs --data: the demo has its own test cameras")
        return open_demo(size, flip)
    preprocessing = Preprocessing(size, flip=flip)
    return build_dataset(
        _listing(root), target=target, val_fraction=val_fraction, preprocessing=preprocessing
    )


def list_domains(root: Path) -> list[str]:
    """The names that `target` may take for a folder or manifest. Decodes nothing."""
    return sorted(set(_listing(root).domains))


def _listing(root: Path) -> Listing:
    root = Path(root).expanduser()
    if root.is_dir():
        return list_folders(root)
    if root.is_file():
        return list_manifest(root)
    raise UserError(f"There is no folder or manifest at {root}")
