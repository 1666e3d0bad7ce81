"""A study's lines as Markdown tables and as CSV rows."""

import re
from collections.abc import Iterator

from mabn_fast.reports.groups import Comparison
from mabn_fast.reports.papers import MEAN
from mabn_fast.reports.summary import Cell, Line, by_split, place
from mabn_fast.scoring.meanings import meaning
from mabn_fast.text import as_text

CSV_HEADER = (
    *("dataset", "group", "split", "row", "target", "metric"),
    *("mean", "std", "runs", "sees_test_batch", "source"),
)

_USES = {"matched": "Adapted to each domain", "no_adapt": "Not adapted"}  # by the headline's row
_INTRODUCTION = (
    "Each method as its authors have it, so only blend and mabn-plus are behind the guard. "
    "A domain is one source of images, such as a camera or a hospital. "
    "Adapting uses some of its images, and none of its labels."
)
_GUARD = (
    "The guard leaves a model as it was unless adapting seems to help. For mabn-plus and blend, matched is "
    "already behind it. For a paper's method, matched is as that paper has it."
)


def csv_rows(study: Comparison, lines: list[Line]) -> Iterator[list[object]]:
    for line in lines:
        for (target, metric), cell in line.cells.items():
            names = map(as_text, (study.title, line.group.label, line.split, line.row, target, metric))
            yield [*names, cell.mean, cell.deviation, cell.runs, line.sees_test_batch, line.paper or "ours"]


def markdown_tables(study: Comparison, lines: list[Line]) -> Iterator[str]:
    """Blocks of Markdown. For each split: the methods, their other rows and their costs. Then a legend."""
    for split, own in by_split(lines):
        title, columns = columns_of(study, own)
        yield f"### {escaped(f'{split}: {title}')}"
        names, keys = list(map(escaped, columns.values())), list(columns)
        if headlines := [line for line in own if line.is_headline]:
            rows = [_row(line, _USES[line.row], keys, study.classifies) for line in headlines]
            yield from (_INTRODUCTION, _table(["Method", "Use", "Runs", *names], rows))
        if any(line.sees_test_batch for line in own):
            yield "† Adapts on the very images that it predicts."
        # A method's own row comes again, as its controls and its paper's figures mean little without it.
        detailed = {id(line.group) for line in own if not line.is_headline}
        if others := [line for line in own if id(line.group) in detailed]:
            rows = [_row(line, escaped(line.row), keys, study.classifies) for line in others]
            yield from ("#### Controls and other rows", _table(["Method", "Row", "Runs", *names], rows))
        if timed := [line for line in own if (line.is_headline or line.is_stream) and line.seconds_per_image]:
            header = ["Method", "Row", "Training (s)", "Adapting and predicting (ms an image)"]
            header += ["Peak (MB)"] * any(line.peak_bytes for line in timed)  # only a stream measures it
            yield from (
                "#### Time and memory",
                _table(header, [_costs(line)[: len(header)] for line in timed]),
            )
    yield from _legend(lines)


def _legend(lines: list[Line]) -> Iterator[str]:
    rows = sorted(dict.fromkeys(line.row for line in lines), key=place)
    yield "### What the rows mean"
    yield "\n".join(f"- **{escaped(row)}**: {meaning(row) or 'not one of the standard rows'}" for row in rows)
    if "joint" in rows:
        yield "Meta-training is a second stage of training, which teaches a model how to adapt."
    if "deployed" in rows:
        yield _GUARD
    if any(line.row.startswith("target_labels") for line in lines):
        yield "The target_labels rows train on half of each domain's labels. Compare them with the half rows."
    if any(line.paper for line in lines):
        yield "Lines in italics are the papers' figures, at their own image size, weights and schedule."


def columns_of(study: Comparison, lines: list[Line]) -> tuple[str, dict[tuple[str, str], str]]:
    """A table's title, and its columns' names by target and metric."""
    return _by_target(study) if len(study.targets) > 1 else _by_metric(study, lines)


def _table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", "---", *["--:"] * (len(header) - 2)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _costs(line: Line) -> list[str]:
    costs = (line.training_seconds, 1), (line.seconds_per_image, 1e3), (line.peak_bytes, 1e-6)
    figures = (f"{float(f'{cost * unit:.3g}'):g}" if cost else "" for cost, unit in costs)
    return [escaped(line.group.label), escaped(line.row), *figures]


def escaped(text: str) -> str:
    """Users' text, with nothing that Markdown would act on. An underscore inside a word is inert."""
    return re.sub(r"[\\`*\[\]<>|$~&#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))


def _by_target(study: Comparison) -> tuple[str, dict[tuple[str, str], str]]:
    """The leave-one-out table."""
    columns = {(target, study.metric): target or "(own split)" for target in study.targets}
    title = f"{study.metric}{' (%)' if study.classifies else ''}, by target"
    return title, columns | {(MEAN, study.metric): "Mean"}


def _by_metric(study: Comparison, lines: list[Line]) -> tuple[str, dict[tuple[str, str], str]]:
    (target,) = study.targets
    metrics = dict.fromkeys([study.metric, *(metric for line in lines for _, metric in line.cells)])
    if "acc_avg" in metrics:  # WILDS' own name for it
        metrics.pop("accuracy", None)
    title = f"scores{' (%)' if study.classifies else ''}{f', with {target} as the target' if target else ''}"
    return title, {(target, metric): metric for metric in metrics}


def _row(line: Line, name: str, columns: list[tuple[str, str]], percent: bool) -> list[str]:
    figures = [figure(line.cells[key], percent) if key in line.cells else "" for key in columns]
    row = name + (" †" if line.sees_test_batch else "")
    if line.paper:
        return [f"*{cell}*" if cell else "" for cell in (line.paper, row, "", *figures)]
    counts = sorted({cell.runs or 0 for cell in line.cells.values()})
    runs = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    return [escaped(line.group.label), row, runs, *figures]


def figure(cell: Cell, percent: bool) -> str:
    numbers = [cell.mean] if cell.deviation is None else [cell.mean, cell.deviation]
    return " ± ".join(f"{100 * number:.1f}" if percent else f"{number:.3f}" for number in numbers)
