"""Train a model on source domains, adapt it to each test domain, and score it."""

import torch

from mabn_fast.cli.command import exit_status
from mabn_fast.cli.demo import conclude, is_demo
from mabn_fast.cli.display import Display
from mabn_fast.cli.train_flags import parse_study
from mabn_fast.engine.allocator import reuse_freed_memory
from mabn_fast.runs.studies import run_study


def main(argv: list[str] | None = None) -> int:
    reuse_freed_memory()
    torch.backends.cudnn.benchmark = True  # steps have fixed shapes, so the search pays
    return exit_status(lambda: _train(argv))


def _train(argv: list[str] | None) -> None:
    display = Display()
    runs = run_study(parse_study(argv), display)
    if len(runs) == 1 and is_demo(runs[0]):
        display.say(*conclude(runs[0]))
