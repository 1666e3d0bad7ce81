"""The flags that adapt, predict, check and score share, and the checks of their values."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from mabn_fast.adaptation.logits import Task
from mabn_fast.adaptation.registry import ADAPTATIONS
from mabn_fast.data.layout import Layout
from mabn_fast.engine.storage import is_stream
from mabn_fast.errors import UserError
from mabn_fast.loading import open_model
from mabn_fast.serve.adapter import Adapter
from mabn_fast.serve.learning import is_saved
from mabn_fast.serve.listing import list_files

IMPORT_HELP = "The modules of your own backbone or method. A stored run imports none that isn't named here."
Imports = Annotated[tuple[str, ...], tyro.conf.arg(name="import", help=IMPORT_HELP)]
_METHOD_HELP = f"Adapt by {', '.join(ADAPTATIONS)} or a run's own, whatever the advice."
NamedMethod = Annotated[str | None, tyro.conf.arg(help=_METHOD_HELP)]


@dataclass(frozen=True, kw_only=True)
class Reading(Layout):
    """How the images are listed and read."""

    reference: str | None = None
    """A folder or manifest of images on which the model works, or a file that adapter.save wrote. With it,
    any model adapts. Default: a run's own."""
    keep_shape: bool = False
    """Show a hub model the whole frame, in its own shape, where its preprocessing would crop the middle."""
    value_range: tuple[float, float] | None = None
    """Black and white in images of more than 8 bits, such as: 0 4095. Default: a run's own."""
    stack: str | None = None
    """How a stack in depth or time is read: max, min or mean to project it, or first, middle, last or a
    plane's number, counted from 1. Default: a run's own."""
    task: Task | None = None
    """What a hub model's outputs mean, where its config doesn't say."""
    imports: Imports = ()

    def load(self, model: str, device: str) -> tuple[Adapter, list[str]]:
        """Also gives the files that it came from, which no output may overwrite."""
        served = open_model(model, device, self.keep_shape, self.task, self.imports)
        reference: str | list[str] | None = self.reference
        files = [*map(str, served.files), *filter(None, [self.reference])]
        if self.reference is not None and not is_saved(self.reference):
            files += (reference := list_files(self.reference, served.reader, self))
        return Adapter(served, reference=reference, value_range=self.value_range, stack=self.stack), files


PLAINLY = Reading()


def check_site_flags(site: str | None, each_site: bool, *how: object) -> None:
    if each_site and site is not None:
        raise UserError("Give --site or --each-site, not both.")
    if not each_site and any(each is not None for each in how):
        raise UserError(
            "--reference, --support and --method say how --each-site adapts. Add it, or leave them out."
        )


def check_suffix(out: str, *honoured: str) -> str:
    """Refuse a name that may promise another format. Returns the suffix, in lower case."""
    suffix = Path(out).suffix.lower()
    if suffix not in (*honoured, "", ".tmp") and not (suffix[1:].isdigit() or is_stream(Path(out))):
        raise UserError(
            f"--out {out}: this command can't write {suffix}. End the name in {' or '.join(honoured)}."
        )
    return suffix


def unrepeated(argv: list[str] | None) -> list[str]:
    """Refuses a second of these flags, of which the parser would silently keep the last."""
    words = sys.argv[1:] if argv is None else argv
    for flag in "--site", "--sites", "--out", "--reference":
        if sum(word.partition("=")[0] == flag for word in words) > 1:
            raise UserError(f"{flag} is given more than once, and takes one. Run the command for each.")
    return words
