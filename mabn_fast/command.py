"""What every command does around its work."""

import signal
import sys
import warnings
from collections.abc import Callable

from mabn_fast.engine import Interrupted
from mabn_fast.errors import UserError


def exit_status(work: Callable[[], int | None]) -> int:
    """Run a command. A user's mistake gives its message and status 2, with no traceback."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            return work() or 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        if error.filename is None:
            raise
        print(f"error: Can't use {error.filename}: {error.strerror}.", file=sys.stderr)
        return 2
    except Interrupted as stop:
        print("Stopped, with a checkpoint saved. Carry on with --out RUN --resume.", file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
