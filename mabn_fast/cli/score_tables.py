"""The tables that `score` prints."""

from typing import Any

from rich.table import Table

from mabn_fast.scoring.intervals import LEVEL
from mabn_fast.scoring.sites import ALL, ROWS, seen_count

_NAMES = {
    "macro_f1": "macro F1",
    "miou": "mIoU",
    "map": "mAP",
    "map_50": "mAP at 0.5",
    "mae": "MAE",
    "rmse": "RMSE",
}
_BY_CLASS = {"recall": "recall", "iou": "IoU"}


def tables(scores: dict[str, Any], adapted: bool) -> list[Table]:
    """By site, and by class."""
    rows = ROWS | {"change": "change"} if adapted else {"no_adapt": "unadapted"}
    *plain, last = rows.values()
    by_site = Table("site", "", *plain, last, f"{LEVEL:.0%} interval")
    for name, own in [*scores["sites"].items(), *[(ALL, scores)] * (len(scores["sites"]) > 1)]:
        metrics = [metric for metric in own["change"] if metric != "intervals"] if own["images"] else []
        cells = [[_NAMES.get(metric, metric.partition("_")[0]) for metric in metrics]]
        cells += [[_number(own[row][metric], row) for metric in metrics] for row in rows]
        cells += [
            [_interval(own[row]["intervals"].get(metric), row) for metric in metrics] for row in [*rows][-1:]
        ]
        by_site.add_row(_about(name, own, adapted), *map("\n".join, cells), end_section=True)
    if seen_count(scores):
        by_site.caption_justify = "left"
        by_site.caption = "* The run trained or validated on these, so they are no test, and are in no total."
    by_site.columns[0].overflow = "fold"  # names often differ only at the end
    return [
        by_site,
        *(_by_class(scores, key, adapted) for key in _BY_CLASS if key in (scores["no_adapt"] or ())),
    ]


def _by_class(scores: dict[str, Any], key: str, adapted: bool) -> Table:
    rows, confusions = ROWS if adapted else {"no_adapt": "unadapted"}, scores["no_adapt"].get("confusions")
    table = Table(
        "class", *["images"] * bool(confusions), *(f"{_BY_CLASS[key]}\n{when}" for when in rows.values())
    )
    for label in scores["no_adapt"][key]:
        images = [f"{sum(confusions[label].values()):,}"] if confusions else []
        table.add_row(label, *images, *(f"{scores[row][key][label]:.4f}" for row in rows))
    table.columns[0].overflow = "fold"
    return table


def _about(name: str, scores: dict[str, Any], adapted: bool) -> str:
    is_site, seen = "in_total" in scores, seen_count(scores)
    images = f"{scores['images']:,}" + (
        "*" if is_site and not scores["in_total"] else f" (+{seen:,}*)" * bool(is_site and seen)
    )
    lines = [name, f"{images} labelled", *[f"{scores['unlabeled']:,} unlabeled"] * bool(scores["unlabeled"])]
    if adapted:
        lines.append(", ".join(filter(None, [scores.get("advice"), f"{scores['changed']:,} changed"])))
    return "\n".join(lines)


def _number(value: float | None, row: str, digits: int = 4) -> str:
    return "undefined" if value is None else f"{value:{'+' * (row == 'change')}.{digits}f}"


def _interval(ends: list[float] | None, row: str) -> str:
    return " to ".join(_number(end, row, 2) for end in ends) if ends else ""
