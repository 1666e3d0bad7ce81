"""The files in which a person types labels. Each round has its own, which is never written again."""

import csv
import difflib
import io
import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from mabn_fast.data.layout import USUAL
from mabn_fast.data.manifest import read_table
from mabn_fast.data.names import clean_name
from mabn_fast.errors import UserError
from mabn_fast.serve.served import Served
from mabn_fast.serve.spellings import Spellings
from mabn_fast.text import counted, legible, one_a_line, some

COLUMNS = "path", "site", "label", "number", "sheet"
_IN_ONE_COLUMN = "sheet;"  # the last heading, as saved by a spreadsheet that expected semicolons
OTHER = "other"  # for an image of none of the model's classes


def file_name(round_: int) -> str:
    return "labels.csv" if round_ == 1 else f"labels-{round_}.csv"


def key_of(path: str) -> str:
    """A path as a spreadsheet gives it back."""
    return clean_name(legible(path))


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Excel takes a file for UTF-8 only if it starts with a byte-order mark, which plain ASCII can spare."""
    csv.writer(text := io.StringIO()).writerows([header, *rows])
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def read_labels(files: Iterable[Path], asked: Collection[str], served: Served) -> dict[str, str]:
    """By `key_of` each path. A label that fits no class is refused: were one class misspelt throughout, only
    the others would count, and the verdict could be wrong."""
    spellings, labels = Spellings(served.classes, served.synonyms), dict[str, str]()
    faults, strangers = list[str](), list[str]()
    other = next((name for name in served.classes if name.casefold() == OTHER), OTHER)
    for file in files:
        table = read_table(file, USUAL, ("path", "label"), (_IN_ONE_COLUMN,), partly_labelled=True)
        if _IN_ONE_COLUMN in table.columns:
            raise UserError(
                f"{file} was opened as one column, and its labels were typed beside that. In the "
                "spreadsheet, split the first column at its commas, move the labels under label, and save."
            )
        for row, path, typed in zip(table.places, table.columns["path"], table.columns["label"], strict=True):
            if not (typed := clean_name(typed)):
                continue
            label = other if typed.casefold() == OTHER else spellings.class_of(typed)
            if key_of(path) not in asked:
                strangers.append(f"{file.name}, row {row}")
            elif label is None:
                close = difflib.get_close_matches(typed, served.classes, 1)
                faults.append(f"{file}, row {row}: '{typed}'" + "".join(f". Is it {name}?" for name in close))
            elif labels.setdefault(key_of(path), label) != label:
                raise UserError(
                    f"{file}, row {row}: {path} has two labels, {labels[key_of(path)]} and {label}."
                )
    if faults:
        raise UserError(
            f"A label is a name in classes.txt, or {OTHER}, or blank. These are not:\n{one_a_line(faults)}"
        )
    if strangers:
        warnings.warn(
            f"Left out {counted(len(strangers), 'label')} whose path wasn't asked for, as only images that "
            f"were drawn at random can count: {some(strangers, 3)}.",
            stacklevel=1,
        )
    return labels
