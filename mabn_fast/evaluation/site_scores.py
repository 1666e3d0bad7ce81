"""Scoring a model on labelled files, before and after adapting: the content of scores.json."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from rich.table import Table

from mabn_fast.data.dataset import class_scores
from mabn_fast.deploy.adapter import Adapter
from mabn_fast.deploy.destination import legible
from mabn_fast.deploy.predictions import SiteFiles, readable_batches
from mabn_fast.errors import UserError

FORMAT = 1
ROWS = {"no_adapt": "before", "matched": "after"}
ALL = "all sites"

Pairs = Counter[tuple[str, str]]  # images, by their label and their prediction


def score_sites(
    adapter: Adapter, groups: Iterable[SiteFiles], labels: Mapping[str, str], advance: Callable[[int], None]
) -> dict[str, Any]:
    """An unreadable file is named on stderr, and left out."""
    total, sites = {row: Pairs() for row in ROWS}, {}
    for group in groups:
        pairs = {row: Pairs() for row in ROWS}
        for files, images in readable_batches(adapter, group.files):
            before = adapter.scores_of(images, None)
            after = adapter.scores_of(images, group.site) if group.site and group.site.applies else before
            for row, scores in zip(ROWS, (before, after), strict=True):
                predicted = (adapter.classes[index] for index in scores.argmax(1).tolist())
                pairs[row].update(zip(map(labels.__getitem__, files), predicted, strict=True))
            advance(len(files))
        if pairs["matched"]:
            advice = {"advice": group.advice or None, "reason": group.site.reason if group.site else None}
            sites[legible(group.name)] = advice | _rows(pairs)
            total = {row: total[row] + pairs[row] for row in ROWS}
    if not sites:
        raise UserError("No image could be read, so there is nothing to score.")
    return {"format": FORMAT, **_rows(total), "sites": sites}


def _rows(pairs: dict[str, Pairs]) -> dict[str, Any]:
    return {"images": pairs["matched"].total(), **{row: _scores(own) for row, own in pairs.items()}}


def _scores(pairs: Pairs) -> dict[str, Any]:
    number = {name: index for index, name in enumerate(sorted({name for pair in pairs for name in pair}))}
    labels, predictions = torch.tensor([[number[name] for name in pair] for pair in pairs.elements()]).T
    confusions: dict[str, dict[str, int]] = {}
    for (label, prediction), count in sorted(pairs.items()):
        confusions.setdefault(legible(label), {})[legible(prediction)] = count
    recall = {label: own.get(label, 0) / sum(own.values()) for label, own in confusions.items()}
    return class_scores(labels, predictions, len(number)) | {"recall": recall, "confusions": confusions}


def tables(scores: dict[str, Any], adapted: bool) -> list[Table]:
    """By site, and by class."""
    rows = ROWS if adapted else {"no_adapt": "unadapted"}
    metrics = {"accuracy": "accuracy", "macro_f1": "macro F1"}
    heads = [f"{metric}\n{when}" for metric in metrics.values() for when in rows.values()]
    by_site = Table("site", "images", *heads, *["advice"] * adapted)
    for name, own in [*scores["sites"].items(), *[(ALL, scores)] * (len(scores["sites"]) > 1)]:
        cells = [f"{own[row][metric]:.4f}" for metric in metrics for row in rows]
        by_site.add_row(name, f"{own['images']:,}", *cells, *[own.get("advice")] * adapted)
    by_class = Table("class", "images", *(f"recall\n{when}" for when in rows.values()))
    for label, own in scores["no_adapt"]["confusions"].items():
        by_class.add_row(
            label, f"{sum(own.values()):,}", *(f"{scores[r]['recall'][label]:.4f}" for r in rows)
        )
    for table in by_site, by_class:
        table.columns[0].overflow = "fold"  # names often differ only at the end
    return [by_site, by_class]
