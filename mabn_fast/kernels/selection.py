"""Which back end serves which device."""

import os
import threading
import warnings
from collections.abc import Callable
from functools import cache

import torch

from mabn_fast.errors import UserError
from mabn_fast.kernels import native, triton
from mabn_fast.kernels.interface import Backend
from mabn_fast.kernels.reference import REFERENCE

# Name: the device types that it serves, and its loader. The first that loads is the default.
BACKENDS: dict[str, tuple[tuple[str, ...], Callable[[], Backend]]] = {
    "cpu": (("cpu",), native.cpu),
    "cuda": (("cuda",), native.cuda),
    "triton": (("cuda",), triton.load),
}
_GETTING_KERNELS = (
    ". For the fast one, install a C++20 compiler and make (apt install g++ make), and then install "
    "mabn-fast again, with pip's --force-reinstall --no-deps --no-cache-dir"
)
_LOADING = threading.Lock()  # threads may make their first calls together, and an operator is declared once
# The dictionary behind `os.environ`, whose own `get` raises and catches two exceptions for an unset name.
_ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]


def backend_for(device: torch.device) -> Backend:
    return _choose(_ENVIRONMENT.get(b"MABN_FAST_BACKEND"), device)


@cache
def _choose(choice: bytes | None, device: torch.device) -> Backend:
    # Loaders look at the current card, and one machine's cards may differ. -1 leaves it as it is.
    card = device.index if device.type == "cuda" and torch.cuda.is_available() else None
    with _LOADING, torch.cuda.device(-1 if card is None else card):
        return _load(os.fsdecode(choice or "auto"), device.type)


def _load(choice: str, device_type: str) -> Backend:
    if choice == "reference":
        return REFERENCE
    if choice == "auto":
        return _first_that_loads(device_type)
    if choice not in BACKENDS:
        raise UserError(f"MABN_FAST_BACKEND={choice}: expected auto, reference, {', '.join(BACKENDS)}")
    device_types, load = BACKENDS[choice]
    if choice == "triton" and triton.is_interpreted():
        device_types += ("cpu",)
    if device_type not in device_types:
        raise UserError(f"MABN_FAST_BACKEND={choice} cannot run on {device_type} tensors")
    try:
        return load()
    except (ImportError, OSError) as error:
        raise UserError(f"MABN_FAST_BACKEND={choice} cannot run: {error}") from error


def _first_that_loads(device_type: str) -> Backend:
    failures = []
    for name, (device_types, load) in BACKENDS.items():
        if device_type in device_types:
            try:
                return load()
            except (ImportError, OSError) as error:
                failures.append(f"{name}: {error}")
    if failures:
        reasons = "; ".join(failures)
        remedy = _GETTING_KERNELS * (device_type == "cpu")
        warnings.warn(
            f"mabn_fast is using its slow reference back end ({reasons}){remedy}", RuntimeWarning, 2
        )
    return REFERENCE
