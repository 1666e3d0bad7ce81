"""The class that a label names, however a person or a spreadsheet has spelt it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from mabn_fast.data.names import clean_name
from mabn_fast.errors import UserError
from mabn_fast.text import some


class Spellings:
    """A class by its name, or else in any case, or by one of its synonyms."""

    def __init__(self, classes: Sequence[str], synonyms: Mapping[str, Sequence[str]]) -> None:
        self._exact, self._loose = defaultdict(list), defaultdict(list)
        for name in classes:
            self._exact[clean_name(name)].append(name)
            others = (part for each in (name, *synonyms.get(name, ())) for part in (each, *each.split(",")))
            for synonym in set(map(_plain, others)):
                self._loose[synonym].append(name)

    def fitting(self, label: str) -> list[str]:
        return self._exact.get(clean_name(label)) or self._loose.get(_plain(label), [])

    def class_of(self, label: str) -> str | None:
        if len(names := self.fitting(label)) > 1:
            choices = some([f"'{name}'" for name in names])
            raise UserError(
                f"The label '{label}' fits {len(names)} of the model's classes: {choices}. "
                "Spell it as only the one that you mean is spelt, or leave its images out."
            )
        return names[0] if names else None


def _plain(name: str) -> str:
    """A spreadsheet drops the zeros of 007, pandas writes 7.0, and '=cat is text and no formula."""
    name = clean_name(name).removeprefix("'").casefold().replace("_", " ")
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", name)
