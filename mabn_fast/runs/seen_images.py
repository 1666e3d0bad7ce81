"""The images that a served model has already seen, which can't test it."""

import warnings
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from mabn_fast.data.layout import Layout
from mabn_fast.engine import World
from mabn_fast.errors import UnreadableImage, UserError
from mabn_fast.runs.folder import RunFolder
from mabn_fast.runs.model import seen_by
from mabn_fast.runs.seen import Seen
from mabn_fast.runs.watcher import Watcher
from mabn_fast.serve.pictures import RunReader
from mabn_fast.serve.readers import OneImage
from mabn_fast.serve.served import Served, UseOf


def uses_of_images(served: Served, labelled: str, layout: Layout) -> UseOf | None:
    """None where that can't be known."""
    assert isinstance(served.reader, RunReader)
    folder = RunFolder(served.files[0].parent)
    if (seen := seen_by(folder.model) or _from_its_data(folder, labelled, layout)) is None:
        warnings.warn(
            f"{folder.path} is from before runs noted their images, and its data is gone or changed. "
            "So any that it trained on are in the total. To tell them apart, score the copy from: "
            f"train --reuse {folder.path} --data ITS_DATA",
            stacklevel=2,
        )
        return None
    as_trained = RunReader(replace(served.reader.preprocessing, dimmest=None))
    if (served.reader.value_range, served.reader.stack) == (as_trained.value_range, as_trained.stack):
        return lambda _, image: seen.use_of(image)

    def use_of(file: OneImage, _: Tensor) -> str | None:
        try:
            return seen.use_of(as_trained(file))
        except UnreadableImage:  # so training never read it
            return None

    return use_of


def _from_its_data(folder: RunFolder, labelled: str, layout: Layout) -> Seen | None:
    """For an older run: where its data was or, if that has moved, the images being scored."""
    from mabn_fast.runs.datasets import open_data  # serving a newer run needs nothing of training
    from mabn_fast.runs.trainer import note_images, usual_workers

    if not folder.started:
        return None
    settings = folder.settings()
    if not settings.source.data:  # the demo
        return Seen({})
    listing = folder.fingerprint().listing
    moved = settings.changed(data=labelled, image_root=layout.image_root)
    for source in dict.fromkeys([settings.source, *[moved.source] * bool(labelled)]):
        with suppress(UserError, OSError):
            dataset = open_data(source, ("val",)).as_started(listing)
            if dataset.fingerprint() == listing:
                return note_images(dataset, World(), usual_workers(), Watcher())
    return None
