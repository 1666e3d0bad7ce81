"""One site's adaptation, tied to the model that it was made for."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from torch import Tensor

from mabn_fast.deploy.destination import check_destination
from mabn_fast.engine import load_tensors, save_tensors
from mabn_fast.errors import UserError


@dataclass(frozen=True, eq=False)
class Site:
    tensors: dict[str, Tensor] = field(repr=False)
    model: str
    """The SHA-256 of the model's file."""
    support: int
    """The number of images that it was adapted from."""

    def save(self, path: str | Path) -> None:
        metadata = {"model": self.model, "support": self.support}
        save_tensors(check_destination(path), self.tensors, "site", metadata)

    @classmethod
    def load(cls, path: str | Path, model_file: Path, model: str) -> Self:
        tensors, metadata = load_tensors(Path(path).expanduser(), "site")
        if metadata["model"] != model:
            raise UserError(f"{path} was adapted from another model than {model_file}. Adapt this one anew.")
        return cls(tensors, model, metadata["support"])


def model_hash(model_file: Path) -> str:
    with model_file.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
