"""The image files that a path stands for."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from mabn_fast.data.images import visible_files
from mabn_fast.data.layout import USUAL, Layout
from mabn_fast.data.manifest import is_manifest, read_manifest
from mabn_fast.deploy.readers import Reader
from mabn_fast.errors import UserError


def list_files(given: str | os.PathLike[str], reader: Reader, layout: Layout = USUAL) -> list[str]:
    """The images under a folder, those that a .txt file or a manifest lists, or the one image named."""
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        files = [os.path.join(path, name) for name in visible_files(path) if reader.reads(name)]
    elif path.lower().endswith(".txt"):
        files = list(_listed(path))
    elif is_manifest(path):
        files = read_manifest(Path(path), layout).columns["path"]
    elif reader.reads(path) or os.path.exists(path):
        files = [path]
    else:
        raise UserError(f"There is no folder or file '{path}'.")
    if not files:
        raise UserError(f"There are no images in {path}.")
    return files


def list_sites(given: str, reader: Reader, layout: Layout) -> Mapping[str, list[str]]:
    """By name: a manifest's domains, or a folder's subfolders. Images beside those are one more site."""
    path, sites = os.path.expanduser(given), dict[str, list[str]]()
    if is_manifest(path):
        columns = read_manifest(Path(path), layout, "domain").columns
        for domain, file in zip(columns["domain"], columns["path"], strict=True):
            sites.setdefault(domain, []).append(file)
        return sites
    files = list_files(path, reader)
    if not os.path.isdir(path):
        raise UserError(f"--each-site takes folders or manifests, and {path} is neither.")
    root = os.path.join(path, "")
    for file in files:
        folder, is_inside, _ = file.removeprefix(root).partition("/")
        sites.setdefault(root + folder if is_inside else os.path.normpath(path), []).append(file)
    return sites


def _listed(listing: str) -> Iterator[str]:
    """As in a manifest, paths are relative to the list's own folder."""
    try:
        with open(listing, encoding="utf-8-sig") as lines:
            for line in lines:
                if name := line.strip().strip('"').replace("\\", "/"):
                    yield os.path.join(os.path.dirname(listing), os.path.expanduser(name))
    except UnicodeDecodeError:
        raise UserError(f"{listing} is not UTF-8 text. Save it as UTF-8, with one path a line.") from None
    except OSError as error:
        raise UserError(f"Can't read {listing}: {error.strerror}.") from None
