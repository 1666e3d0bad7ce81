"""A progress bar, which can show the training loop's records."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console


class Bar:
    def __init__(self, bars: progress.Progress, name: str, total: int) -> None:
        self._bars, self._task = bars, bars.add_task(name, total=total, status="")
        self._name, self._figures = name, dict[str, float]()

    def advance(self, amount: int) -> None:
        self._bars.advance(self._task, amount)

    def show(self, record: dict[str, Any]) -> None:
        self._figures |= {name: record[name] for name in ("loss", "val_score") if name in record}
        status = "  ".join(f"{name} {value:.3f}" for name, value in self._figures.items())
        self._bars.update(self._task, completed=record["step"], status=status)
        if "val_score" in record and not self._bars.console.is_terminal:  # a log file shows no live bar
            self._bars.console.print(f"{self._name} step {record['step']}: {status}")


@contextmanager
def progress_bar(console: Console, name: str, total: int, transient: bool = False) -> Iterator[Bar]:
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[status]}"),
    )
    hidden = transient and not console.is_terminal
    with progress.Progress(*columns, console=console, transient=transient, disable=hidden) as bars:
        yield Bar(bars, name, total)
