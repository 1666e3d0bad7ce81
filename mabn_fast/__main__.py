"""`mabn-fast COMMAND ...` is `python -m mabn_fast.COMMAND ...`."""

import argparse
import sys
from importlib import import_module

COMMANDS = ("train", "adapt", "predict", "check", "score", "export", "report", "info")


def main() -> int:
    parser = argparse.ArgumentParser("mabn-fast", description="Each command has its own --help.")
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    return int(import_module(f"mabn_fast.{command}").main(sys.argv[2:]))


if __name__ == "__main__":
    sys.exit(main())
