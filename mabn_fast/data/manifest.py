"""Images listed in a file: a CSV of path,label,domain[,split], COCO Camera Traps JSON, or plain paths."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from mabn_fast.data.coco import read_coco
from mabn_fast.data.csv_table import read_csv
from mabn_fast.data.index import Index
from mabn_fast.data.layout import Layout, Table
from mabn_fast.data.names import clean_name
from mabn_fast.errors import UserError

MAX_BYTES = 1_000_000_000

# Workbooks can't be read. They are listed so that they get a manifest's error, and not an image's.
_SUFFIXES = ".csv", ".tsv", ".json", ".xlsx", ".xls", ".ods"
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def is_manifest(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES) and not os.path.isdir(path)


def index_manifest(
    manifest: Path,
    layout: Layout,
    required: tuple[str, ...],
    optional: tuple[str, ...],
    must_exist: bool = False,
    partly_labelled: bool = False,
) -> Index:
    """With the columns of these roles. Unless every file `must_exist`, any one will do."""
    table = read_table(manifest, layout, ("path", *required), optional, partly_labelled)
    root, columns = _root(manifest, layout), table.columns
    index = Index(str(manifest), root, _locate(table, manifest, root, must_exist), notes=[*table.notes])
    index.domains = [*map(clean_name, columns.get("domain", ()))]
    index.labels = [*map(clean_name, columns.get("label", ()))]
    if "seq_id" in columns:  # some surveys number each camera's sequences from 1
        bursts = zip(columns.get("location", index.domains), columns["seq_id"], strict=True)
        index.sequences = [(camera, burst) if burst else None for camera, burst in bursts]
    for place, name in zip(table.places, columns.get("split", ()), strict=False):
        if name.lower() not in _SPLIT_NAMES:
            where = f"{manifest}, {table.unit} {place}"
            raise UserError(f"{where}: the split is '{name}'; expected train, val or test")
        index.splits.append(_SPLIT_NAMES[name.lower()])
    return index


def index_list(listing: str) -> Index:
    """One path a line. As in a manifest, they are relative to the list's own folder."""
    index = Index(listing, os.path.dirname(listing))
    with _named_faults(listing, "UTF-8, with one path a line"), open(listing, encoding="utf-8-sig") as lines:
        names = [line.strip().strip('"').replace("\\", "/") for line in lines]
    index.files = [os.path.expanduser(name) for name in names if name]
    for file in index.files:
        if PureWindowsPath(file).drive and not os.path.exists(index.path(file)):
            index.faults[file] = f"it is a Windows path. Make it relative to {listing}"
    return index


@contextmanager
def _named_faults(path: object, form: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as {form}") from None
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}") from None


def _root(manifest: Path, layout: Layout) -> str:
    if layout.image_root is None:
        return os.path.dirname(manifest)
    if not os.path.isdir(root := os.path.expanduser(layout.image_root)):
        raise UserError(f"--image-root: there is no folder {root}")
    return root


def read_table(
    manifest: Path,
    layout: Layout,
    required: tuple[str, ...],
    optional: tuple[str, ...],
    partly_labelled: bool,
) -> Table:
    """If it may be `partly_labelled`, an image with no label has an empty one."""
    named = layout.named()
    required += tuple(role for role in optional if role in named and role not in required)
    with _named_faults(manifest, "'CSV UTF-8'"):
        if manifest.stat().st_size > MAX_BYTES:
            raise UserError(f"{manifest} is past the limit of {MAX_BYTES:,} bytes for a manifest")
        read = read_coco if manifest.suffix.lower() == ".json" else read_csv
        return read(
            manifest,
            named,
            required,
            tuple(role for role in optional if role not in required),
            partly_labelled,
        )


def _locate(table: Table, manifest: Path, folder: str, must_exist: bool) -> list[str]:
    """Each path as it is spelt on disk, relative to `folder` where it lies inside."""
    root = os.path.join(os.path.abspath(folder), "")
    files, missing = [], []
    for place, path in zip(table.places, table.columns["path"], strict=True):
        plain = os.path.expanduser(path.replace("\\", "/"))
        if "/../" not in plain:  # which may follow a link, and then can't be simplified
            plain = os.path.normpath(plain)
        spellings = (plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain))
        found = next((name for name in spellings if os.path.isfile(os.path.join(root, name))), None)
        files.append((found or plain).removeprefix(root))
        if found is None:
            missing.append((place, path))
        if missing and (must_exist or len(missing) == len(table.places)):
            place, path = missing[0]
            cure = _how_to_find(path, table.columns["path"], root)
            raise UserError(f"{manifest}, {table.unit} {place}: there is no file '{path}'. {cure}")
    return files


def _how_to_find(path: str, paths: list[str], root: str) -> str:
    if "://" in path:
        return "Addresses are not fetched: download the images, and list their files"
    windows = PureWindowsPath(path)  # which takes either slash
    if not windows.anchor:
        return f"Paths start at {root}. If the images are under another folder, name that with --image-root"
    kind = "a Windows path" if windows.drive else "an absolute path"
    for start in range(1, len(windows.parts)):
        prefix = path[: -len("/".join(rest := windows.parts[start:]))]
        # Of all the paths, or the file that is found may be another camera's.
        if os.path.isfile(os.path.join(root, *rest)) and all(each.startswith(prefix) for each in paths):
            return f"It is {kind}. Remove '{prefix}' from the start of each path, and it is found in {root}"
    return f"It is {kind}, and --image-root serves only relative ones. Make the paths relative to {root}"
