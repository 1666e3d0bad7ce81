"""The files of a run. docs/formats.md describes them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mabn_fast.config.settings import Settings, Training, affecting, declared
from mabn_fast.engine import write_atomically
from mabn_fast.engine.storage import strict_json
from mabn_fast.errors import UserError
from mabn_fast.methods import METHODS
from mabn_fast.methods.options import flag

FORMAT = 1


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.joint = self.path / "joint.safetensors"
        self.model = self.path / "model.safetensors"
        self.features = self.path / "features.safetensors"

    @property
    def started(self) -> bool:
        return (self.path / "settings.json").exists()

    @property
    def finished(self) -> bool:
        return (self.path / "results.json").exists()

    @property
    def holds_targets(self) -> bool:
        """Whether --all-targets made this folder, which then has a run in it for each target."""
        return (self.path / "all-targets.json").exists()

    @property
    def holds_grid(self) -> bool:
        """Whether --seeds or --grid made this folder."""
        return (self.path / "grid.json").exists()

    def grid(self) -> dict[str, Any]:
        """The settings that were asked for."""
        values = self._read("grid.json", "settings")["settings"]
        from_stored(values | {"method": Training.method})  # refuses those of a newer release
        return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

    def write_grid(self, asked: dict[str, Any]) -> None:
        self._write("grid.json", {"settings": asked})

    def costs(self) -> dict[str, Any]:
        """An older run has none."""
        return self._read("costs.json", "format") if (self.path / "costs.json").exists() else {}

    def add_costs(self, kind: str, costs: dict[str, Any]) -> None:
        known = self.costs()
        self._write("costs.json", known | {kind: known.get(kind, {}) | costs})

    def blueprint(self) -> dict[str, Any] | None:
        """Only where a model file is shared with another run, and so holds that run's."""
        own = (self.path / "blueprint.json").exists()
        return self._read("blueprint.json", "blueprint")["blueprint"] if own else None

    def write_blueprint(self, blueprint: dict[str, Any]) -> None:
        self._write("blueprint.json", {"blueprint": blueprint})

    def shared_settings(self) -> Settings:
        return from_stored(self._read("all-targets.json", "settings")["settings"])

    def write_shared_settings(self, settings: Settings) -> None:
        if not self.holds_targets:
            self._write("all-targets.json", {"settings": settings.values()})

    def drop_checkpoints(self) -> None:
        for checkpoint in self.path.glob("checkpoint-*"):
            checkpoint.unlink()

    def checkpoint(self, stage: str) -> Path:
        return self.path / f"checkpoint-{stage}.safetensors"

    def settings(self) -> Settings:
        return from_stored(self._read("settings.json", "settings")["settings"])

    def fingerprint(self) -> str:
        """Of the data that the run was started on."""
        return str(self._read("settings.json", "data")["data"])

    def results(self) -> dict[str, Any]:
        return self._read("results.json", "method")

    def write_results(self, results: dict[str, Any]) -> None:
        self._write("results.json", results)

    def write_text(self, name: str, text: str) -> None:
        write_atomically(self.path / name, text.encode(errors="backslashreplace"))

    def check_free(self, resume: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--out {self.path} is a file, not a folder.")
        if self.started and not resume:
            raise UserError(f"{self.path} is already in use by a run. Add --resume, or choose another --out.")
        if not self.started and any(not entry.name.startswith(".") for entry in self.path.glob("*")):
            raise UserError(f"{self.path} is already in use: it holds other files. Choose another --out.")

    @contextmanager
    def claimed(self, settings: Settings, fingerprint: str) -> Iterator[None]:
        """Be this run's only writer. Records the settings of a new run, and checks those of an old one."""
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise UserError(f"{self.path} is in use: another process is writing it.") from error
        except OSError as error:
            raise UserError(f"Can't write to {self.path}: {error.strerror}.") from error
        try:
            self.check_free(settings.process.resume)
            if self.started:
                self._check_same(settings, fingerprint)
            else:
                self._write("settings.json", {"settings": settings.values(), "data": fingerprint})
            for leftover in self.path.glob(".*.safetensors.*.partial"):  # of a write that was killed
                leftover.unlink()
            yield
        finally:
            lock.release()

    def check_settings(self, settings: Settings, stored: Settings) -> None:
        old, free = stored.values(), affecting("process") | {"data", "image_root"}  # they may have moved
        for name, value in settings.values().items():
            if name not in free and value != old[name]:
                raise UserError(f"Can't resume with {flag(name)} {value}: {self.path} has {old[name]}.")

    def _check_same(self, settings: Settings, fingerprint: str) -> None:
        self.check_settings(settings, self.settings())
        if fingerprint != self.fingerprint():
            raise UserError(f"Can't resume {self.path}: its images, labels or splits have changed.")

    def _write(self, name: str, content: dict[str, Any]) -> None:
        self.write_text(name, strict_json({"format": FORMAT} | content, indent=2, ensure_ascii=False) + "\n")

    def _read(self, name: str, required: str) -> dict[str, Any]:
        path = self.path / name
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > FORMAT:
                raise UserError(
                    f"{path} has format {content['format']}, from a newer release. Upgrade mabn_fast."
                )
            content[required]
        except OSError as error:
            state = "has not finished" if self.started else "is not a run folder"
            raise UserError(f"{self.path} {state}: can't read {name} ({error.strerror}).") from error
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged: {error}.") from error
        return dict(content)


def from_stored(values: dict[str, Any]) -> Settings:
    unknown = sorted(values.keys() - declared(*METHODS).keys())
    if unknown and values.get("method") in METHODS:  # or else they are the options of someone's own method
        raise UserError(
            f"The run has the setting '{unknown[0]}', which this release lacks. Upgrade mabn_fast."
        )
    return Settings.from_values(values)


def unused_folder(name: str) -> Path:
    path, number = Path("runs", name), 1
    while path.exists():
        number += 1
        path = Path("runs", f"{name}-{number}")
    return path
