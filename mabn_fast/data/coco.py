"""COCO Camera Traps JSON as a manifest: `images` with their location, `annotations` and `categories`."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from mabn_fast.data.dataset import counted, some
from mabn_fast.data.layout import Table
from mabn_fast.errors import UserError

_KEYS = {"path": "file_name", "domain": "location"}


def read_coco(
    path: Path, named: dict[str, str], required: tuple[str, ...], optional: tuple[str, ...]
) -> Table:
    """`named` gives other keys of an image. Where labels are required, an image needs exactly one class."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    images, keys = _entries(path, content, "images"), _KEYS | named
    present = [role for role in optional if any(keys.get(role, role) in image for image in images)]
    table = Table({}, list(range(1, len(images) + 1)), "image")
    for role in (*required, *present):
        if role != "label" or role in named:
            table.columns[role] = _column(path, images, "image", keys.get(role, role), f"--{role}-column")
    if "label" not in required or "label" in named:
        return table
    classes = _classes(path, content)
    return _labelled(path, table, [classes[key] for key in _column(path, images, "image", "id")])


def _labelled(path: Path, table: Table, classes: list[set[str]]) -> Table:
    kept = [i for i, own in enumerate(classes) if len(own) == 1]
    if not kept:
        raise UserError(f"{path} has no image whose annotations name one class")
    left_out = defaultdict(list)
    for file, own in zip(table.columns["path"], classes, strict=True):
        if len(own) != 1:
            left_out["several classes" if own else "no annotation"].append(file)
    notes = [
        f"Warning: skipped {counted(len(files), 'image')} with {fault}: {some(files, 3)}"
        for fault, files in left_out.items()
    ]
    columns = table.columns | {"label": [min(own, default="") for own in classes]}
    columns = {role: [cells[i] for i in kept] for role, cells in columns.items()}
    return Table(columns, [table.places[i] for i in kept], table.unit, tuple(notes))


def _classes(path: Path, content: Any) -> defaultdict[str, set[str]]:
    """By an image's id. An image with several animals has an annotation for each."""
    categories, annotations = (_entries(path, content, name) for name in ("categories", "annotations"))
    names = dict(zip(*(_column(path, categories, "category", key) for key in ("id", "name")), strict=True))
    pairs = zip(
        *(_column(path, annotations, "annotation", k) for k in ("image_id", "category_id")), strict=True
    )
    classes = defaultdict(set)
    for place, (image, category) in enumerate(pairs, start=1):
        if category not in names:
            raise UserError(f"{path}, annotation {place}: no category has the id {category}")
        classes[image].add(names[category])
    return classes


def _entries(path: Path, content: Any, name: str) -> list[dict[str, Any]]:
    entries = content.get(name) if isinstance(content, dict) else None
    if not (entries and isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise UserError(f"{path} lists no {name}. A manifest in JSON is in the COCO Camera Traps format")
    return entries


def _column(path: Path, entries: list[dict[str, Any]], unit: str, key: str, flag: str = "") -> list[str]:
    """As text: one file's ids and locations are numbers, and another's are strings."""
    cells = []
    for place, entry in enumerate(entries, start=1):
        value = entry.get(key)
        if key not in entry:
            hint = f". Name another key with {flag}" * bool(flag)
            raise UserError(f"{path}, {unit} {place} has no {key}; its keys are {some([*entry], 10)}{hint}")
        if not isinstance(value, str | int | float) or not str(value).strip():
            raise UserError(f"{path}, {unit} {place}: the {key} is empty, or neither text nor a number")
        cells.append(str(int(value) if isinstance(value, float) and value.is_integer() else value).strip())
    return cells
