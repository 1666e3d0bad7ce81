"""A user's labelled images, site by site, with their labels spelt as a model spells its classes."""

import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mabn_fast.data.dataset import counted, some
from mabn_fast.data.layout import Layout
from mabn_fast.data.listing import clean_name
from mabn_fast.data.manifest import is_manifest, read_manifest
from mabn_fast.deploy.listing import list_files
from mabn_fast.deploy.served import Served
from mabn_fast.errors import UserError

_Entry = tuple[str, str, str]  # the site, the label and the file


@dataclass
class Labelled:
    sites: dict[str, list[str]]  # each one's files
    labels: dict[str, str]  # by file


def list_labelled(given: str, served: Served, layout: Layout, needs_sites: bool) -> Labelled:
    path, spellings = os.path.expanduser(given), _Spellings(served.classes)
    if is_manifest(path):
        entries = _from_manifest(Path(path), layout, needs_sites)
    elif os.path.isdir(path):
        entries = _from_folders(path, list_files(path, served.reader, layout), spellings)
    else:
        raise UserError(f"There is no folder or manifest at {path}.")
    names = {label: spellings.class_of(label) for _, label, _ in entries}
    unknown = sorted(label for label, name in names.items() if name is None)
    if len(unknown) == len(names):
        raise UserError(
            f"No label in {path} is one of the model's classes. "
            f"The labels are {some(unknown)}, and the classes {some(served.classes)}."
        )
    if unknown:
        _warn(
            f"The model lacks {counted(len(unknown), 'class')}, whose images count as wrong: {some(unknown)}"
        )
    labelled = Labelled({}, {})
    for site, label, file in entries:
        name = names[label] or label
        if labelled.labels.setdefault(file, name) != name:
            raise UserError(f"{path} gives {file} two labels: {labelled.labels[file]} and {name}.")
        labelled.sites.setdefault(site, []).append(file)
    return labelled


def _from_manifest(manifest: Path, layout: Layout, needs_sites: bool) -> list[_Entry]:
    table = read_manifest(manifest, layout, "label", *["domain"] * needs_sites, optional=("domain",))
    for note in table.notes:
        _warn(note.removeprefix("Warning: "))
    columns = table.columns
    sites = columns.get("domain", [manifest.stem] * len(table.places))
    return list(zip(sites, columns["label"], columns["path"], strict=True))


def _from_folders(root: str, files: list[str], spellings: "_Spellings") -> list[_Entry]:
    """SITE/CLASS/IMAGE or, for one site, CLASS/IMAGE: the model's class names tell which."""
    name = os.path.basename(os.path.abspath(root))
    folders = [[name, *file.removeprefix(os.path.join(root, "")).split("/")[:-1]] for file in files]
    placed = [
        [
            (clean_name(own[depth]), clean_name(own[depth + 1]), file)
            for own, file in zip(folders, files, strict=True)
            if len(own) > depth + 1
        ]
        for depth in (1, 0)
    ]
    entries = max(placed, key=lambda own: (sum(bool(spellings.class_of(e[1])) for e in own), len(own)))
    if not entries:
        raise UserError(f"No images laid out as {root}/SITE/CLASS/IMAGE or {root}/CLASS/IMAGE.")
    if stray := sorted(set(files) - {file for _, _, file in entries}):
        _warn(f"skipped {counted(len(stray), 'image')} outside any class folder: {some(stray, 3)}")
    return entries


class _Spellings:
    """A class in any case, or by one of the synonyms that ImageNet lists, where no other class has it."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._exact, self._loose = {clean_name(name): name for name in classes}, defaultdict(set)
        for name in classes:
            for synonym in (name, *name.split(",")):
                self._loose[self._plain(synonym)].add(name)

    def class_of(self, label: str) -> str | None:
        alike = self._loose.get(self._plain(label), ())
        return self._exact.get(label, min(alike) if len(alike) == 1 else None)

    @staticmethod
    def _plain(name: str) -> str:
        return clean_name(name).casefold().replace("_", " ")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
