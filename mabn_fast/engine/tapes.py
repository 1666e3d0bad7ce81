"""The CPU's counterpart of a CUDA graph: a pass's operators, replayed without the Python that chose them.

Each layer's data pushes the interpreter out of the cache, so that Python takes a tenth of a large model's
time, and a fifth of a small one's.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from mabn_fast.engine.host_traffic import READING_TAGS

_KEPT = 16  # kinds of call
# Recording costs two passes, so it waits until a tape would have saved that. Large inputs gain least.
_FEWEST_CALLS, _VALUES_A_CALL = 16, 2**16
_READERS = Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__  # that no operator shows
_RECORDING = Lock()  # torch's modes save and restore flags that all threads share. Nobody waits for it


class Tapes:
    """For functions whose operators follow from their inputs' shapes and from a key. Threads may share it."""

    def __init__(self) -> None:
        self._calls = lru_cache(_KEPT)(lambda _: _Calls())

    def __reduce__(self) -> tuple[Any, ...]:
        return Tapes, ()  # a copy starts empty

    def run(self, key: Hashable, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """`function(*inputs)`, bit for bit, with no gradient. It must leave its inputs as they are."""
        calls = self._calls((key, *((each.shape, each.stride(), each.dtype) for each in inputs)))
        if calls.tape:
            return calls.tape(*inputs)
        outputs = function(*inputs)
        calls.count += 1
        is_due = calls.count >= _FEWEST_CALLS + inputs[0].numel() // _VALUES_A_CALL and not calls.is_tried
        if is_due and _RECORDING.acquire(blocking=False):
            try:
                calls.is_tried = True
                calls.tape = _checked_tape(function, inputs, outputs)
            finally:
                _RECORDING.release()
        return outputs


class _Slot(int):
    """The place of a value that each replay works out anew."""


class _Step(NamedTuple):
    operator: Callable[..., Any]
    arguments: list[Any]
    varying: list[int]  # the places of those that hold slots
    options: dict[str, Any]
    results: list[_Slot]
    spent: list[_Slot]  # which no later step reads


@dataclass
class _Tape:
    slots: int
    steps: list[_Step]
    outputs: list[Any]
    structure: pytree.TreeSpec

    def __call__(self, *inputs: Tensor) -> Any:
        values: list[Any] = [*inputs, *[None] * (self.slots - len(inputs))]
        for operator, arguments, varying, options, results, spent in self.steps:
            given = arguments.copy()
            for place in varying:
                given[place] = _filled(given[place], values)
            for slot, value in zip(results, _as_sequence(operator(*given, **options)), strict=True):
                values[slot] = value
            for slot in spent:
                values[slot] = None
        return pytree.tree_unflatten(_filled(self.outputs, values), self.structure)


@dataclass
class _Calls:
    count: int = 0
    is_tried: bool = False
    tape: _Tape | None = None


def _filled(argument: Any, values: list[Any]) -> Any:
    if type(argument) is _Slot:
        return values[argument]
    return [_filled(each, values) for each in argument] if type(argument) is list else argument


def _as_sequence(results: Any) -> Sequence[Any]:
    return () if results is None else results if isinstance(results, tuple | list) else (results,)


def _checked_tape(function: Callable[..., Any], inputs: Sequence[Tensor], expected: Any) -> _Tape | None:
    """It is recorded on other values, so one that slipped in as a constant shows when it is tried."""
    with suppress(Exception):  # a refusal, or whatever the function makes of those values
        others = [each.new_empty_strided(each.shape, each.stride()).copy_(each + 1 / 16) for each in inputs]
        with _Unread(), _Recorder(others) as recorder:
            outputs = function(*others)
        tape = recorder.tape(outputs)
        pairs = pytree.tree_map(_are_identical, tape(*inputs), expected)
        return tape if all(pytree.tree_leaves(pairs)) else None
    return None


def _are_identical(new: Any, old: Any) -> bool:
    if new is None:
        return old is None
    return type(new) is type(old) is Tensor and new.stride() == old.stride() and torch.equal(new, old)


class _Refused(Exception):
    """What runs next may depend on a tensor's values, on chance, or on earlier calls."""


class _Unread(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READERS:
            raise _Refused
        return function(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._slot_of, self._slots, self._steps = WeakIdKeyDictionary(), 0, list[_Step]()
        self._noted(inputs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import it, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments, options = self._with_slots(args), kwargs or {}
        if _holds_a_tensor(options) or _writes_a_constant(op, arguments) or not _is_predictable(op, args):
            raise _Refused
        results = op(*args, **options)
        varying = [place for place, each in enumerate(arguments) if _slots_in(each)]
        self._steps.append(_Step(op, arguments, varying, options, self._noted(_as_sequence(results)), []))
        return results

    def tape(self, outputs: Any) -> _Tape:
        leaves, structure = pytree.tree_flatten(outputs)
        needed = {*_slots_in(leaves := self._with_slots(leaves))}
        for step in reversed(self._steps):
            step.spent.extend({*_slots_in(step.arguments), *step.results} - needed)
            needed.update(step.spent)
        return _Tape(self._slots, self._steps, leaves, structure)

    def _noted(self, results: Sequence[Any]) -> list[_Slot]:
        slots = [_Slot(self._slots + place) for place in range(len(results))]
        self._slots += len(slots)
        for slot, result in zip(slots, results, strict=True):
            if isinstance(result, Tensor):
                self._slot_of[result] = slot
            elif result is not None:
                raise _Refused
        return slots

    def _with_slots(self, argument: Any) -> Any:
        """Any other tensor is a constant, such as a weight."""
        if isinstance(argument, tuple | list):
            return [*map(self._with_slots, argument)]
        return self._slot_of.get(argument, argument) if isinstance(argument, Tensor) else argument


def _slots_in(argument: Any) -> list[_Slot]:
    return [leaf for leaf in pytree.tree_leaves(argument) if type(leaf) is _Slot]


def _holds_a_tensor(argument: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(argument))


def _writes_a_constant(op: Any, arguments: list[Any]) -> bool:
    """As an observer does. Our norms may write to their statistics, but only in training."""
    pairs = zip(op._schema.arguments, arguments, strict=False)
    written = [given for declared, given in pairs if declared.alias_info and declared.alias_info.is_write]
    return op.namespace == "aten" and _holds_a_tensor(written)


def _is_predictable(op: Any, args: Any) -> bool:
    """Only torch's operators are sure to be tagged. `lift_fresh` brings in Python's numbers."""
    if op is torch.ops.aten.index.Tensor:  # its tag is for masks
        return all(index is None or index.dtype == torch.int64 for index in args[1])
    is_known = op.namespace == "aten" or op.namespace.startswith("mabn_fast")
    is_tagged = not {*READING_TAGS, torch.Tag.nondeterministic_seeded}.isdisjoint(op.tags)
    return is_known and not is_tagged and op is not torch.ops.aten.lift_fresh.default
