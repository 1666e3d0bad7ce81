"""`mabn-fast COMMAND ...` is `python -m mabn_fast.COMMAND ...`."""

import argparse
import sys

from mabn_fast.cli.entry import COMMANDS, entry


def main() -> int:
    parser = argparse.ArgumentParser("mabn-fast", description="Each command has its own --help.")
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]
    return entry(command)()


if __name__ == "__main__":
    sys.exit(main())
