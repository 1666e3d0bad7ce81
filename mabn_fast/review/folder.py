"""A review's folder. Only the label files are a person's, and review.json says what is in it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from PIL import Image
from pydantic import TypeAdapter

from mabn_fast.adaptation.site import Site
from mabn_fast.engine.storage import filling, write_atomically
from mabn_fast.errors import UnreadableImage, UserError
from mabn_fast.review import contact_sheets, labels
from mabn_fast.review.trial import Finding, Trial
from mabn_fast.serve.adapter import Adapter
from mabn_fast.text import as_text, legible

FORMAT = 1
RECORD, VERDICTS, REFERENCE = "review.json", "verdicts.csv", "reference.safetensors"
_VERDICT_COLUMNS = (
    *("site", "verdict", "applied", "change", "low", "high", "images", "changed", "labelled"),
    *("gained", "lost", "advice", "reason", "file"),
)


@dataclass
class Record:
    model: str  # its identity
    each_site: bool  # if not, the one site is for all images
    reading: dict[str, Any]  # the flags that say how the model sees an image
    trials: list[Trial] = field(default_factory=list)
    rounds: int = 0
    format: int = FORMAT


@dataclass
class Review:
    folder: Path
    record: Record
    adapter: Adapter

    @classmethod
    @contextmanager
    def started(cls, out: str, record: Record, adapter: Adapter) -> Iterator[Self]:
        """An empty one, whose files reach `out` only if the block ends well."""
        if is_review(path := Path(out).expanduser()):
            raise UserError(
                f"{path} is a review already, and may hold labels. For its verdicts, give it in place of "
                "the images. To start again, name another --out."
            )
        with filling(path, "review", last=RECORD) as scratch:
            write_atomically(scratch / "classes.txt", "\n".join([*adapter.classes, ""]).encode())
            if adapter.reference:
                adapter.save(scratch / REFERENCE)
            yield (review := cls(scratch, record, adapter))
        review.folder = path

    def add(self, trial: Trial, site: Site) -> None:
        self.record.trials.append(trial)
        site.save(self.site_file(len(self.record.trials) - 1))

    def site_file(self, number: int) -> Path:
        return self.folder / "sites" / f"{self._stem(number)}.safetensors"

    def site(self, number: int, finding: Finding) -> Site:
        return replace(self.adapter.load_site(self.site_file(number)), verdict=finding.verdict)

    @property
    def label_files(self) -> list[Path]:
        return [self.folder / labels.file_name(number + 1) for number in range(self.record.rounds)]

    def ask(self, numbers: list[int], most: int) -> int:
        """For a further round of labels at these sites. Returns how many."""
        rows, file = list[Any](), self.folder / labels.file_name(self.record.rounds + 1)
        if os.path.lexists(file):
            raise UserError(f"{file} is in the way of the next round's labels. Move it.")
        for number in numbers:
            trial = self.record.trials[number]
            places = trial.ask(most)
            for start in places[:: contact_sheets.PER_SHEET]:
                own = {
                    n + 1: trial.queue[n].path for n in places if 0 <= n - start < contact_sheets.PER_SHEET
                }
                name = f"sheets/{self._stem(number)}{f'-from-{start + 1}' * bool(start)}.png"
                tiles = {n: self._tile(path) for n, path in own.items()}
                write_atomically(self.folder / name, contact_sheets.sheet(tiles))
                rows += [[legible(path), as_text(trial.name), "", n, name] for n, path in own.items()]
        if rows:
            self.record.rounds += 1
        if rows or not self.record.rounds:
            write_atomically(file, labels.as_csv(labels.COLUMNS, rows))
            write_atomically(self.folder / RECORD, json.dumps(asdict(self.record)).encode())
        return len(rows)

    def findings(self) -> list[Finding]:
        asked = {labels.key_of(each.path) for trial in self.record.trials for each in trial.asked}
        typed = labels.read_labels(self.label_files, asked, self.adapter.served)
        return [trial.finding(lambda path: typed.get(labels.key_of(path))) for trial in self.record.trials]

    def decide(self, findings: list[Finding]) -> list[dict[str, Any]]:
        """Writes each verdict into its site's file, and all into verdicts.csv, whose rows it returns."""
        rows = []
        for number, (trial, found) in enumerate(zip(self.record.trials, findings, strict=True)):
            (site := self.site(number, found)).save(file := self.site_file(number))
            figures = found.change, *found.interval, trial.images, trial.changed, found.labelled
            own = trial.name, found.verdict, site.applies, *figures, found.gained, found.lost
            cells = *own, site.advice, site.reason, file.relative_to(self.folder)
            rows.append(dict(zip(_VERDICT_COLUMNS, cells, strict=True)))
        content = labels.as_csv(_VERDICT_COLUMNS, ([*map(_cell, row.values())] for row in rows))
        write_atomically(self.folder / VERDICTS, content)
        return rows

    def _stem(self, number: int) -> str:
        """The site's name, if any file system can hold it and tell it from the others."""
        names = [trial.name.casefold() for trial in self.record.trials[:number]]
        name = self.record.trials[number].name
        if re.fullmatch(r"\w[\w-]{0,49}", name) and "-from-" not in name and name.casefold() not in names:
            return name
        return re.sub(r"\W+", "_", name)[:50] + f".{number + 1}"

    def _tile(self, path: str) -> Image.Image:
        try:
            return contact_sheets.tile(self.adapter.served.reader.picture(path))
        except UnreadableImage as error:
            raise UserError(f"{error}. It is to be labelled, so put it back where it was.") from None


def is_review(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def record_in(folder: Path) -> Record:
    if not is_review(folder):
        raise UserError(f"{folder} is not a folder that check wrote: it has no {RECORD}.")
    try:
        stored = json.loads((folder / RECORD).read_bytes())
        if stored["format"] == FORMAT:
            return TypeAdapter(Record).validate_python(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / RECORD} is damaged: {str(error).splitlines()[0]}") from None
    raise UserError(f"{folder} has format {stored['format']}. Upgrade mabn_fast to read a newer format.")


def _cell(value: object) -> object:
    match value:
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.4f}"
        case dict():
            return json.dumps(value, ensure_ascii=False)
    return as_text(value) if isinstance(value, str) else value
