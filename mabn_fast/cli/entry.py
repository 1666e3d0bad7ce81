"""Starting a command. Its flags are declared beside code that takes seconds to import, so --help is stored.

After changing a flag, run `python -m mabn_fast.cli.entry` to store it anew.
"""

import gc
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path

COMMANDS = "train", "adapt", "predict", "check", "score", "export", "report", "info"
HELP = Path(__file__).with_name("help")
HOW_STORED = {"COLUMNS": "100", "NO_COLOR": "1", "PYTHONIOENCODING": "ascii"}  # any terminal can show it


def entry(command: str) -> Callable[..., int]:
    def main(argv: list[str] | None = None) -> int:
        words = sys.argv[1:] if argv is None else argv
        # A program that has imported the methods may have added its own, with their flags.
        if words in (["--help"], ["-h"]) and "mabn_fast.methods" not in sys.modules:
            print((HELP / f"{command}.txt").read_text("ascii"), end="")
            raise SystemExit(0)
        with _as_a_program() if argv is None else nullcontext():
            run = import_module(f"mabn_fast.cli.{command}").main
        return int(run(argv))

    return main


@contextmanager
def _as_a_program() -> Iterator[None]:
    """What torch makes as it is imported is never garbage, and searching it costs seconds: then, in each
    later collection, and at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


if __name__ == "__main__":
    for name in COMMANDS:
        program = f"from mabn_fast.cli.{name} import main; main(['--help'])"
        text = subprocess.check_output([sys.executable, "-c", program], env=os.environ | HOW_STORED)
        (HELP / f"{name}.txt").write_bytes(b"".join(line.rstrip() + b"\n" for line in text.splitlines()))
