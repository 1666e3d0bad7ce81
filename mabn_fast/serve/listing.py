"""The image files that a path stands for. Any that is known to be unreadable is there as a LeftOut."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

from mabn_fast.data.files import index_folder, is_document
from mabn_fast.data.formats.ome import count_sets_once
from mabn_fast.data.index import Index
from mabn_fast.data.layout import USUAL, Layout
from mabn_fast.data.manifest import index_list, index_manifest, is_manifest
from mabn_fast.errors import UserError
from mabn_fast.serve.readers import Reader


def index_of(
    given: str | os.PathLike[str],
    reader: Reader,
    layout: Layout,
    *required: str,
    optional: tuple[str, ...] = (),
    partly_labelled: bool = False,
) -> Index:
    """Of a folder, a manifest, a .txt list or one image. `required` and `optional` are roles of columns.

    Where the domain is required, a subfolder with no images is there too, as a fault.
    """
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        index = index_folder(path, reader.reads)
        if reader.joins_sets:
            count_sets_once(index)
    elif path.lower().endswith(".txt"):
        index = index_list(path)
    elif is_manifest(path):
        index = index_manifest(Path(path), layout, required, optional, partly_labelled=partly_labelled)
    elif reader.reads(path) or os.path.exists(path):
        index = Index(path, "", [path])
    else:
        raise UserError(f"There is no folder or file '{path}'.")
    if not index.files:
        raise UserError(f"There are no images in {path}.")
    if "domain" in required:
        _add_empty_sites(index)
    for note in index.notes:
        warnings.warn(note.removeprefix("Warning: "), stacklevel=1)
    return index


def list_files(given: str | os.PathLike[str], reader: Reader, layout: Layout = USUAL) -> list[str]:
    return index_of(given, reader, layout).paths()


def list_sites(given: str, reader: Reader, layout: Layout) -> Mapping[str, list[str]]:
    """By name: a manifest's domains, or a folder's subfolders. Images beside those are one more site."""
    path, sites = os.path.expanduser(given), dict[str, list[str]]()
    if not (is_manifest(path) or os.path.isdir(path)):
        raise UserError(f"--each-site takes folders or manifests, and {path} is neither.")
    index = index_of(path, reader, layout, "domain")
    names = index.domains if is_manifest(path) else [_folder_of(file, index) for file in index.files]
    for name, file in zip(names, index.paths(), strict=True):
        sites.setdefault(name, []).append(file)
    return sites


def _folder_of(file: str, index: Index) -> str:
    folder, is_inside, _ = file.partition("/")
    is_a_site = is_inside or index.may_be_a_folder(file)
    return os.path.join(index.root, folder) if is_a_site else os.path.normpath(index.root)


def _add_empty_sites(index: Index) -> None:
    used = {file.partition("/")[0] for file in index.files}
    for folder in (name for name in index.subfolders if name not in used):
        own = [file for file in index.side_files if file.startswith(f"{folder}/")]
        if own and all(map(is_document, own)):
            index.notes.append(f"{index.path(folder)} holds only documents, so it is not a site.")
        else:
            index.add(folder, "it holds no images. Add them, or remove it")
