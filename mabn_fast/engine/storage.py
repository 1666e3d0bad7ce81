"""Files that are whole or absent, and that run no code when read.

A tensor file is a safetensors file whose header has one entry, "mabn_fast", holding the JSON object
{"format": 1, "kind": ..., "metadata": {...}, "sha256": ...}.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from mabn_fast.engine.partials import partial_beside, partial_folder_beside, remove_abandoned
from mabn_fast.errors import UserError, imported

FORMAT = 1
HEADER_KEY = "mabn_fast"  # one key, as safetensors writes several in a random order


@contextmanager
def replacing(path: Path, text: bool = False) -> Iterator[IO[Any]]:
    """A file that takes `path`'s place once it is complete. A pipe or a device is written to directly."""
    how: dict[str, Any] = {"mode": "w", "encoding": "utf-8", "newline": ""} if text else {"mode": "wb"}
    real = Path(os.path.realpath(path))
    try:
        if is_stream(path):
            with path.open(**how) as file:
                yield file
            return
        real.parent.mkdir(parents=True, exist_ok=True)
        with partial_beside(real) as partial:
            with partial.open(**how) as file:
                if real.exists():
                    _take_permissions(real, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(real)
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror or error}.") from error


@contextmanager
def filling(folder: Path, job: str, last: str = "") -> Iterator[Path]:
    """A scratch folder, whose files move into a new or empty one if the block ends well, and `last` last."""
    real = Path(os.path.realpath(folder))
    remove_abandoned(real, job)
    require_empty(folder)
    is_new = not real.exists()
    real.mkdir(parents=True, exist_ok=True)
    try:
        with partial_folder_beside(real / job) as scratch:
            yield scratch
            for file in sorted(scratch.iterdir(), key=lambda file: file.name == last):
                file.rename(real / file.name)
    finally:
        if is_new and not any(real.iterdir()):
            real.rmdir()


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is already in use. Name a new or an empty folder.")


def is_stream(path: Path) -> bool:
    return path.exists() and not (path.is_file() or path.is_dir())


def _take_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in -1, status.st_uid:  # anyone may keep a group of theirs, but only root another's ownership
        with suppress(PermissionError):
            os.chown(new, owner, status.st_gid)
    with suppress(PermissionError):  # some file systems have no modes
        shutil.copymode(old, new)


def strict_json(content: Any, **options: Any) -> str:
    """JSON has no NaN or infinity, so a score that is undefined becomes null."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), **options)


def write_atomically(path: str | Path, data: bytes) -> None:
    with replacing(Path(path)) as file:
        file.write(data)


def save_tensors(
    path: str | Path, tensors: Mapping[str, Tensor], kind: str, metadata: Mapping[str, Any]
) -> None:
    """Write tensors of any device and layout, with JSON-able metadata."""
    # safetensors refuses tensors that share memory or aren't contiguous.
    copies = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        for name, tensor in tensors.items()
    }
    metadata = json.loads(strict_json(dict(metadata)))
    header = {"format": FORMAT, "kind": kind, "metadata": metadata, "sha256": checksum(copies, metadata)}
    write_atomically(path, _safetensors(".torch").save(copies, {HEADER_KEY: json.dumps(header)}))


def load_tensors(path: str | Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read what `save_tensors` wrote: contiguous CPU tensors, and the metadata."""
    safetensors = _safetensors()
    try:
        Path(path).open("rb").close()  # Python's errors name the cause; safetensors' don't
        with safetensors.safe_open(path, "pt") as file:
            header = _header(path, file.metadata() or {}, kind)
            # Cloned, or they would be views of the mapped file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["sha256"] != checksum(tensors, header["metadata"]):
            raise UserError(f"{path} is damaged: its checksum doesn't match its contents.")
    except OSError as error:
        raise UserError(f"Can't read the {kind} file {path}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or is not a {kind} file ({error}).") from error
    return tensors, header["metadata"]


def _safetensors(part: str = "") -> Any:
    """Imported late: an adapter that stores nothing needs torch alone."""
    return imported(f"safetensors{part}", "Saving and loading", "safetensors numpy packaging")


def _header(path: str | Path, entries: dict[str, str], kind: str) -> dict[str, Any]:
    if HEADER_KEY not in entries:
        raise UserError(f"{path} is not a {kind} file: mabn_fast didn't write it.")
    header = json.loads(entries[HEADER_KEY])
    if header["format"] != FORMAT:
        raise UserError(
            f"{path} has format {header['format']}, and this version reads format {FORMAT}. "
            "Upgrade mabn_fast to read a newer format."
        )
    if header["kind"] != kind:
        raise UserError(f"{path} is a {header['kind']} file, not a {kind} file.")
    return header


def checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(metadata).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            content = bytearray(tensor.numel() * tensor.element_size())
            torch.frombuffer(content, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
            digest.update(content)
    return digest.hexdigest()
