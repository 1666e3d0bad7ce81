"""A user's image files, site by site, with the targets of any that have one."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mabn_fast.data.coco import read_boxes
from mabn_fast.data.index import Index
from mabn_fast.data.layout import Layout
from mabn_fast.data.manifest import is_manifest
from mabn_fast.data.names import clean_name
from mabn_fast.errors import UserError
from mabn_fast.serve.listing import index_of
from mabn_fast.serve.served import Served
from mabn_fast.serve.spellings import Spellings
from mabn_fast.text import some

_Entry = tuple[str, Any, str]  # the site, the target or "", and the file


@dataclass
class Labelled:
    task: str
    sites: dict[str, list[str]]  # each one's files
    targets: dict[str, Any]  # by file, as the user gave them, but with classes as the model spells them


def list_labelled(
    given: str | os.PathLike[str],
    served: Served,
    task: str,
    names: Sequence[str],
    layout: Layout,
    needs_sites: bool = False,
) -> Labelled:
    path, spellings = os.path.expanduser(given), Spellings(names, served.synonyms)
    if not (is_manifest(path) or os.path.isdir(path)):
        raise UserError(f"There is no folder or manifest at {path}.")
    if task == "detection" and not path.lower().endswith(".json"):
        raise UserError(f"A detector is scored on boxes in COCO JSON, and {path} is not such a file.")
    if task != "classification" and not is_manifest(path):
        raise UserError(f"Folders name one class an image. For {task}, list the targets in a manifest.")
    required = [*["label"] * (task != "detection"), *["domain"] * needs_sites]
    index = index_of(path, served.reader, layout, *required, optional=("domain",), partly_labelled=True)
    if is_manifest(path):
        sites = index.domains or [Path(path).stem] * len(index.files)
        entries = list(zip(sites, _targets_in(index, task), index.paths(), strict=True))
    else:
        entries = _from_folders(index, spellings, needs_sites)
    if all(target == "" for _, target, _ in entries):
        raise UserError(f"No image in {path} has a label.")
    if task == "classification":
        entries = _as_classes(entries, path, spellings, names, needs_sites)
    labelled, listed = Labelled(task, {}, {}), set()
    for site, target, file in entries:
        if file not in listed:  # one that is listed again counts once
            labelled.sites.setdefault(site, []).append(file)
            listed.add(file)
        if target != "" and labelled.targets.setdefault(file, target) != target:
            raise UserError(f"{path} gives {file} two labels: {labelled.targets[file]} and {target}.")
    return labelled


def _targets_in(index: Index, task: str) -> list[Any]:
    if task == "detection":
        return read_boxes(Path(index.source))
    if task == "segmentation":
        return [label and os.path.join(index.root, label.replace("\\", "/")) for label in index.labels]
    return index.labels


def _as_classes(
    entries: list[_Entry], path: str, spellings: Spellings, classes: Sequence[str], needs_sites: bool
) -> list[_Entry]:
    names = {label: spellings.class_of(label) for _, label, _ in entries if label}
    unknown = sorted(label for label, name in names.items() if name is None)
    if len(unknown) == len(names):
        raise UserError(
            f"No label in {path} is one of the model's classes. "
            f"The labels are {some(unknown)}, and the classes {some(classes)}."
        )
    if needs_sites and all(spellings.fitting(site) == [names[label]] for site, label, _ in entries if label):
        raise UserError(
            f"The sites of {path} are its classes, so adapting to each would use the labels. "
            "Give each image the camera or place that it is from, or leave --each-site out."
        )
    return [(site, names.get(label) or label, file) for site, label, file in entries]


def _from_folders(index: Index, spellings: Spellings, needs_sites: bool) -> list[_Entry]:
    """SITE/CLASS/IMAGE or, for one site, CLASS/IMAGE: the model's class names tell which. An image outside
    any class folder has no label."""
    root, name = index.root, clean_name(os.path.basename(os.path.abspath(index.root)))
    rows = list(zip(index.domains, index.labels, index.paths(), strict=True))
    by_site = [(site or name, label, file) for site, label, file in rows]
    as_one = [(name, folder, file) for folder, _, file in rows]

    def fit(entries: list[_Entry]) -> tuple[int, int]:
        labels = [label for _, label, _ in entries if label]
        return sum(bool(spellings.fitting(label)) for label in labels), len(labels)

    if not fit(entries := max(by_site, as_one, key=fit))[1]:
        raise UserError(f"No images laid out as {root}/SITE/CLASS/IMAGE or {root}/CLASS/IMAGE.")
    if needs_sites and entries is as_one and all(index.labels) and _recur(by_site):
        raise UserError(
            f"The folders in {root} are classes, and --each-site would take them for sites. "
            "Lay the images out as SITE/CLASS/IMAGE, list them in a manifest, or leave --each-site out."
        )
    return entries


def _recur(entries: list[_Entry]) -> bool:
    """Whether the inner folders recur in the outer ones, as the sites of CLASS/SITE/IMAGE do."""
    places = Counter(inner for _, inner in {entry[:2] for entry in entries})
    return len(places) > 1 and max(places.values()) > 1
