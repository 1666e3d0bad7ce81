"""Opening a review for a command: its model must see images as it did when the review was made."""

import json
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mabn_fast.adaptation.site import Site
from mabn_fast.cli.flags import Reading
from mabn_fast.data.manifest import is_manifest
from mabn_fast.data.names import check_sites, clean_name
from mabn_fast.errors import UserError
from mabn_fast.review.folder import RECORD, REFERENCE, VERDICTS, Review, record_in
from mabn_fast.serve.learning import reference_in
from mabn_fast.serve.listing import list_files, list_sites
from mabn_fast.serve.served import Served
from mabn_fast.text import flag, some

_SEEING = "keep_shape", "value_range", "stack", "task"


def how_it_sees(reading: Reading) -> dict[str, Any]:
    return json.loads(json.dumps({name: getattr(reading, name) for name in _SEEING}))


def open_review(folder: str, model: str, device: str, reading: Reading) -> tuple[Review, list[str]]:
    """Also gives the files of the model and of the review, which no output may overwrite."""
    record = record_in(path := Path(folder).expanduser())
    for name, value in how_it_sees(reading).items():
        if value and value != record.reading[name]:
            raise UserError(f"{folder} was made with another {flag(name)}, which it brings. Leave that out.")
    adapter, files = replace(reading, **record.reading).load(model, device)
    if record.model != adapter.served.identity:
        raise UserError(f"{folder} is a review of another model than {model}.")
    if reading.reference is None and (path / REFERENCE).exists():
        adapter.reference = reference_in(adapter.served, path / REFERENCE)
    review, files = Review(path, record, adapter), [*files, str(path / REFERENCE)]
    own = (
        path / RECORD,
        path / VERDICTS,
        *review.label_files,
        *map(review.site_file, range(len(record.trials))),
    )
    return review, [*files, *map(str, own)]


def sites_in(
    given: str, served: Served, reading: Reading, each_site: bool
) -> dict[str, tuple[str, list[str]]]:
    """Each one's name and files, by its name in a review: a domain, or its folder's, wherever that may be."""
    if not each_site:
        return {_bare(given): (given, list_files(given, served.reader, reading))}
    check_sites(sites := list_sites(given, served.reader, reading), served.classes)
    shorts = {name: name if is_manifest(given) else _bare(name) for name in sites}
    if len({*shorts.values()}) < len(sites):  # a subfolder is named as the folder, which holds images too
        shorts = {name: os.path.normpath(os.path.expanduser(name)) for name in sites}
    return {shorts[name]: (name, files) for name, files in sites.items()}


def checked_sites(
    review: Review, images: list[str], reading: Reading
) -> tuple[list[tuple[str, list[str]]], dict[str, Callable[[], Site]]]:
    """The sites among the images, and what loads each of those that the review has."""
    numbers, findings = {trial.name: n for n, trial in enumerate(review.record.trials)}, review.findings()
    sites, checked = list[tuple[str, list[str]]](), dict[str, Callable[[], Site]]()
    for given in images:
        own = sites_in(given, review.adapter.served, reading, review.record.each_site)
        sites += own.values()
        for short in own.keys() & numbers:
            checked[own[short][0]] = partial(review.site, numbers[short], findings[numbers[short]])
    if not checked:
        raise UserError(
            f"No site in {some(images)} is one of {review.folder}'s, which are {some([*numbers])}. Give the "
            "folder that holds them. To use one of them on other images, give its file with --site."
        )
    if review.label_files and not any(found.labelled for found in findings):
        warnings.warn(
            f"{review.label_files[0]} has no label yet, so every site follows its advice.", stacklevel=1
        )
    return sites, checked


def _bare(path: str) -> str:
    return clean_name(os.path.basename(os.path.abspath(os.path.expanduser(path))))
