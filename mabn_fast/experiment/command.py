"""What every command does around its work."""

import ctypes
import signal
import sys
from collections.abc import Callable

from mabn_fast.engine import Interrupted
from mabn_fast.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def reuse_freed_memory() -> None:
    """Have glibc keep freed blocks. Otherwise every large tensor is mapped afresh, and its page faults
    cost more than its arithmetic. This affects the whole process, so only commands call it."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def exit_status(work: Callable[[], int | None]) -> int:
    """Run a command. A user's mistake gives its message and status 2, with no traceback."""
    try:
        return work() or 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except Interrupted as stop:
        print("Stopped, with a checkpoint saved. Carry on with --out RUN --resume.", file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
