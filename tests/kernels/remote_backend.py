"""A back end for CPU tensors whose operators run in another process."""

import itertools
from functools import partial

from mabn_fast.kernels.compiled import Compiled

OPERATORS = ["forward", "backward", "double_backward", "statistics"]
_serial = itertools.count()


class RemoteBackend(Compiled):
    """Subclasses supply `call(operator, arguments by name)` and `close()`."""

    # Cuts a problem as a far larger one would be cut, into long walks, which no test can afford here.
    as_if_large = False

    def __init__(self, name):
        super().__init__(name, f"{name}{next(_serial)}")
        for name, operator in self.operators.items():
            self.library.impl(name, partial(self._call, name, operator._schema.arguments), "CPU")

    def _call(self, name, schema, *values):
        arguments = {each.name: each.default_value for each in schema}
        self.call(name, arguments | dict(zip(arguments, values, strict=False)))
