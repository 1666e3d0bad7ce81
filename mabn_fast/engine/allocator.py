"""The CPU's counterpart of a graph's static memory pool."""

import ctypes
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def reuse_freed_memory() -> None:
    """Have glibc keep freed blocks for reuse.

    Otherwise every large tensor is mapped afresh, and its page faults cost more than its arithmetic.
    This affects the whole process, so commands call it and the library never does.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        # torch then asks for huge pages, and aligns large tensors so that the heap fragments less.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
