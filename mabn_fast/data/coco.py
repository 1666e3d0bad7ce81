"""COCO Camera Traps JSON as a manifest: `images` with their location, `annotations` and `categories`."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mabn_fast.data.layout import SEQUENCE, Table
from mabn_fast.errors import UserError
from mabn_fast.text import counted, some

_KEYS = {"path": "file_name", "domain": "location"}

Entries = dict[int, dict[str, Any]]  # by their place in the file


def read_coco(
    path: Path,
    named: dict[str, str],
    required: tuple[str, ...],
    optional: tuple[str, ...],
    partly_labelled: bool,
) -> Table:
    """`named` gives other keys of an image. Where labels are required, an image needs exactly one class."""
    content = _content(path)
    listed, keys = _entries(path, content, "images"), _KEYS | named
    images = {place: image for place, image in listed.items() if not _is_corrupt(image)}
    if not images:
        raise UserError(f"{path} marks every image as corrupt")
    corrupt = [str(image.get(keys["path"])) for image in listed.values() if _is_corrupt(image)]
    present = [role for role in optional if any(keys.get(role, role) in image for image in images.values())]
    table = Table({}, list(images), "image", _skipped({"marked as corrupt": corrupt}))
    for role in (*required, *present):
        if role in SEQUENCE or (role == "label" and role in named and partly_labelled):
            table.columns[role] = [
                _text(image.get(keys[role] if role == "label" else role)) for image in images.values()
            ]
        elif role != "label" or role in named:
            table.columns[role] = _column(path, images, "image", keys.get(role, role), f"--{role}-column")
    if "label" not in required or "label" in named:
        return table
    ids, classes = _column(path, images, "image", "id"), _classes(path, content)
    _by_id(path, "images", ids, table.columns["path"])
    return _labelled(path, table, [classes[key] for key in ids], partly_labelled)


def read_boxes(path: Path) -> list[list[dict[str, Any]]]:
    """Those of each image that `read_coco` lists, each with its category's id and name, bbox and iscrowd."""
    content = _content(path)
    images = {
        place: image for place, image in _entries(path, content, "images").items() if not _is_corrupt(image)
    }
    ids, boxes = _column(path, images, "image", "id"), defaultdict(list)
    _by_id(path, "images", ids, [str(image.get("file_name")) for image in images.values()])
    for place, image, name, annotation in _annotated(path, content):
        match annotation.get("bbox"):
            case [*bbox] if len(bbox) == 4 and all(isinstance(n, int | float) and n == n for n in bbox):
                own = {"name": name, "bbox": bbox, "iscrowd": int(bool(annotation.get("iscrowd")))}
                boxes[image].append(own | {"category_id": annotation["category_id"]})
            case None if name == "empty":  # as camera traps mark a frame with no animal
                pass
            case _:
                raise UserError(f"{path}, annotation {place} has no bbox of left, top, width and height")
    return [boxes[key] for key in ids]


def _content(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def _is_corrupt(image: dict[str, Any]) -> bool:
    return _text(image.get("corrupt")).lower() in ("true", "1")  # files made from tables have it as text


def _skipped(files_by_fault: dict[str, list[str]]) -> tuple[str, ...]:
    return tuple(
        f"Warning: skipped {counted(len(files), 'image')} {fault}: {some(files, 3)}"
        for fault, files in files_by_fault.items()
        if files
    )


def _labelled(path: Path, table: Table, classes: list[set[str]], keeps_all: bool) -> Table:
    if all(len(own) != 1 for own in classes):
        raise UserError(f"{path} has no image whose annotations name one class")
    kept, left_out = list[int](), defaultdict(list)
    for place, (file, own) in enumerate(zip(table.columns["path"], classes, strict=True)):
        if len(own) == 1 or (keeps_all and not own):
            kept.append(place)
        else:
            left_out["with several classes" if own else "with no annotation"].append(file)
    columns = table.columns | {"label": [min(own, default="") for own in classes]}
    columns = {role: [cells[i] for i in kept] for role, cells in columns.items()}
    return Table(columns, [table.places[i] for i in kept], table.unit, table.notes + _skipped(left_out))


def _classes(path: Path, content: Any) -> defaultdict[str, set[str]]:
    """By an image's id. An image with several animals has an annotation for each."""
    classes = defaultdict(set)
    for _, image, name, _ in _annotated(path, content):
        classes[image].add(name)
    return classes


def _annotated(path: Path, content: Any) -> Iterator[tuple[int, str, str, dict[str, Any]]]:
    """Each annotation's place, its image's id, its category's name, and itself."""
    categories, annotations = (_entries(path, content, name) for name in ("categories", "annotations"))
    names = _by_id(
        path, "categories", *(_column(path, categories, "category", key) for key in ("id", "name"))
    )
    columns = (_column(path, annotations, "annotation", key) for key in ("image_id", "category_id"))
    for (place, annotation), image, category in zip(annotations.items(), *columns, strict=True):
        if category not in names:
            raise UserError(f"{path}, annotation {place}: no category has the id {category}")
        yield place, image, names[category], annotation


def _by_id(path: Path, kind: str, ids: list[str], names: list[str]) -> dict[str, str]:
    """Files that were joined often repeat their ids, and labels would then go astray."""
    name_of: dict[str, str] = {}
    for key, name in zip(ids, names, strict=True):
        if name_of.setdefault(key, name) != name:
            raise UserError(
                f"{path}: the {kind} {name_of[key]} and {name} share the id {key}. Give each its own"
            )
    return name_of


def _entries(path: Path, content: Any, name: str) -> Entries:
    entries = content.get(name) if isinstance(content, dict) else None
    if not (entries and isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise UserError(f"{path} lists no {name}. A manifest in JSON is in the COCO Camera Traps format")
    return dict(enumerate(entries, start=1))


def _column(path: Path, entries: Entries, unit: str, key: str, flag: str = "") -> list[str]:
    cells = []
    for place, entry in entries.items():
        if key not in entry:
            hint = f". Name another key with {flag}" * bool(flag)
            raise UserError(f"{path}, {unit} {place} has no {key}; its keys are {some([*entry], 10)}{hint}")
        if not (cell := _text(entry[key])):
            raise UserError(f"{path}, {unit} {place}: the {key} is empty, or neither text nor a number")
        cells.append(cell)
    return cells


def _text(value: Any) -> str:
    """One file's ids and locations are numbers, and another's are strings. Anything else is empty."""
    if not isinstance(value, str | int | float) or value != value:  # pandas writes a gap as NaN
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
