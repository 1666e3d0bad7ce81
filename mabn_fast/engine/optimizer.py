"""Adam and SGD on state that is allocated up front, so that a graph can hold its addresses."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from mabn_fast.engine.stage import Tensors, Update

ALIGNMENT = 4  # in elements: the fused GPU kernels use 16-byte accesses only on aligned tensors

OptimizerStates = dict[tuple[str, Tensor], Tensors]  # by kind of optimiser and parameter


class Optimizer:
    """One update's optimiser. Its gradients and loss are views of `flat`, which ranks reduce in one call."""

    def __init__(self, update: Update, moments: OptimizerStates) -> None:
        """Updates that are given the same `moments` share the state of any parameter they have in common."""
        groups = [(group, rate) for group, rate in update.parameters if group]
        self.kind = update.optimizer
        self.parameters = [parameter for group, _ in groups for parameter in group]
        _check(self.kind, self.parameters)
        first = self.parameters[0]

        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in self.parameters]
        self.flat = first.new_zeros(sum(sizes) + 1)
        *pieces, self.loss = self.flat.split([*sizes, 1])
        # The fused kernels walk raw memory, so a gradient needs its parameter's strides.
        self.gradients = [
            piece.as_strided(parameter.shape, parameter.stride())
            for piece, parameter in zip(pieces, self.parameters, strict=True)
        ]

        each = [moments.setdefault((self.kind, p), _fresh_moments(self.kind, p)) for p in self.parameters]
        self._slots = {name: [own[name] for own in each] for name in each[0]}

        ends = list(accumulate(len(group) for group, _ in groups))
        self._groups = [slice(start, end) for start, end in pairwise([0, *ends])]
        self.base_rates = [rate for _, rate in groups]
        # Tensors, since a graph would bake a number in. The GPU kernels read them as float32.
        dtype = torch.float32 if first.is_cuda else torch.float64
        self._rates = [first.new_full((), rate, dtype=dtype) for rate in self.base_rates]

    def state(self) -> Tensors:
        return {f"{name}.{i}": tensor for name, slot in self._slots.items() for i, tensor in enumerate(slot)}

    def scale_rates(self, scale: float) -> None:
        for rate, base in zip(self._rates, self.base_rates, strict=True):
            rate.fill_(base * scale)

    @torch.no_grad()
    def step(self) -> None:
        for group, rate in zip(self._groups, self._rates, strict=True):
            slots: dict[str, Any] = {name: slot[group] for name, slot in self._slots.items()}
            tensors = (self.parameters[group], self.gradients[group], slots["momentum"])
            options: dict[str, Any] = {"lr": rate, "weight_decay": 0.0, "maximize": False, "fused": True}
            if self.kind == "adam":
                options |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
                adam(*tensors, slots["square"], [], slots["step"], **options)
            else:
                sgd(*tensors, momentum=0.9, dampening=0.0, nesterov=False, **options)
        # The fused kernels leave versions alone, which would hide the change from any cache of a weight.
        torch.autograd.graph.increment_version(self.parameters)


def _fresh_moments(kind: str, parameter: Tensor) -> Tensors:
    moments = {"momentum": torch.zeros_like(parameter)}  # from zero, SGD's first step needs no special case
    if kind == "adam":
        moments["square"] = torch.zeros_like(parameter)
        moments["step"] = parameter.new_zeros((), dtype=torch.float32)
    return moments


def _check(kind: str, parameters: list[Tensor]) -> None:
    if kind not in ("adam", "sgd"):
        raise ValueError(f"Unknown optimiser {kind!r}.")
    if len({parameter.dtype for parameter in parameters}) != 1:
        raise ValueError("An update needs at least one parameter, and one dtype for all of them.")
    if len(set(parameters)) != len(parameters):
        raise ValueError("An update lists a parameter twice.")
    if any(torch.empty_like(p, device="meta").stride() != p.stride() for p in parameters):
        raise ValueError("An update's parameters must be dense in memory.")
