"""What a run shows while it works, and the table that it ends with."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from mabn_fast.engine.progress import progress_bar
from mabn_fast.runs.watcher import Watcher
from mabn_fast.scoring.meanings import meaning

_ADVICE = {"use": "adapted", "unneeded": "needed no adapting", "unusable": "couldn't be adapted safely"}


class Display(Watcher):
    def __init__(self) -> None:
        # No markup or emoji codes: names of files, classes and domains are the user's text.
        self._console = Console(markup=False, emoji=False, highlight=False)

    def say(self, *lines: str) -> None:
        for line in lines:
            self._console.print(line.encode(errors="backslashreplace").decode(), soft_wrap=True)

    @contextmanager
    def counter(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        with progress_bar(self._console, name, total, transient=True) as bar:
            yield bar.advance

    @contextmanager
    def stage(self, name: str, steps: int, board: Path | None) -> Iterator[Callable[[Any], None]]:
        def report(record: dict[str, Any]) -> None:
            bar.show(record)
            for figure in record.keys() - {"step"} if writer else ():
                writer.add_scalar(f"{name}/{figure}", record[figure], record["step"])

        with ExitStack() as stack:
            bar = stack.enter_context(progress_bar(self._console, name, steps))
            writer: Any = None
            if board:
                from torch.utils.tensorboard import SummaryWriter

                writer = stack.enter_context(SummaryWriter(board))
            yield report

    def results(self, results: dict[str, Any]) -> None:
        for split, details in results["details"].items():
            rows = results[split] | details["comparisons"]
            metrics = [
                m for m in dict.fromkeys([results["metric"], "accuracy"]) if m in next(iter(rows.values()))
            ]
            title = f"{results['method']}, on the {split} images"
            table = Table("Model", *metrics, "In results.json", title=title, title_justify="left")
            for name, scores in rows.items():
                table.add_row(meaning(name), *(_figure(m, scores[m]) for m in metrics), name)
            self._console.print(table)
            if advice := Counter(details.get("advice", {}).values()):
                counts = ", ".join(f"{n:,} {_ADVICE[word]}" for word, n in advice.items())
                self.say(f"Behind the guard, of the domains: {counts}.")
            if details["step_size"] is not None:
                self.say(f"Adapting moved the adapted weights by {details['step_size']:.2g} of their size.")
        if harm := results.get("adapting_hurt"):
            self.say(harm)
        if results["sees_test_batch"]:
            self.say("This method adapts on the very images that it predicts.")


def _figure(metric: str, value: float | None) -> str:
    return "undefined" if value is None else f"{value:.1%}" if metric == "accuracy" else f"{value:.4f}"
