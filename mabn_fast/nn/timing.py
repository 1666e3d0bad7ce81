"""What `convert` gains on a user's own model and machine."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from statistics import median, quantiles
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from mabn_fast.kernels.selection import backend_for
from mabn_fast.nn.conversion import convert, revert
from mabn_fast.nn.copying import copied
from mabn_fast.nn.explanation import Explanation, explain

_MOST_TURNS, _SHORTEST_TURN = 30, 0.02  # seconds: a quicker call is repeated within its turn


class Timing(NamedTuple):
    stock: float  # seconds a call, as medians
    converted: float
    quartiles: tuple[float, float] | None  # of the gain within each turn. None after a single turn
    difference: float  # between their outputs, over the norm of stock's

    @property
    def gain(self) -> float:
        return self.stock / self.converted

    def __str__(self) -> str:
        spread = " ({:.2f} to {:.2f})".format(*self.quartiles) if self.quartiles else " (one turn)"
        times = f"stock {self.stock * 1e3:.4g} ms, converted {self.converted * 1e3:.4g} ms"
        return f"{self.gain:.2f}x{spread}: {times}. The outputs differ by {self.difference:.0e}"


@dataclass(repr=False)
class Benchmark:
    machine: str
    inference: Timing
    training: Timing | str  # or why it wasn't timed
    unfused: Explanation  # the batch norms that run alone, or as stock layers

    def __repr__(self) -> str:
        lines = [self.machine, f"inference  {self.inference}", f"training   {self.training}"]
        firsts = {(each.kernel, each.reason): each.layer for each in reversed(self.unfused)}
        for (kernel, reason), count in Counter(each[1:] for each in self.unfused).items():
            others = f" and {count - 1} more" * (count > 1)
            lines.append(f"not fused  {firsts[kernel, reason]}{others} ({kernel}): {reason}")
        return "\n".join(lines)


def benchmark(model: nn.Module, example: Any, *, seconds: float = 20) -> Benchmark:
    """Time `model` beside `convert(model)` on `example`: a batch, a tuple of arguments, or a dict of them.

    It works on a copy, and takes about `seconds`, or two calls of each side if those take longer. Training is
    a forward and a backward pass, of the parameters that require gradients or else of them all.

    The result has `inference` and `training`, each with `stock` and `converted` in seconds and their `gain`,
    and `unfused`. `training` is a sentence instead if it would take too long, or if the stock model doesn't
    train on the example.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    args, kwargs = ((), dict(example)) if isinstance(example, Mapping) else (example, {})
    args = args if isinstance(args, tuple) else (args,)
    device = next((each.device for each in _tensors((args, kwargs))), torch.device("cpu"))
    with torch.inference_mode(False), torch.random.fork_rng([device] * (device.type == "cuda")):
        stock = revert(copied(model))
        sides, end = (stock, convert(stock)), time.monotonic() + seconds
        trained: list[Tensor] = [each for each in stock.parameters() if each.requires_grad]
        trained = trained or [
            each.requires_grad_() for each in stock.parameters() if each.is_floating_point()
        ]

        def step(module: nn.Module) -> list[Tensor]:
            own_args, own_kwargs = pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # it may write
            with torch.set_grad_enabled(module.training):
                outputs = [
                    each for each in _tensors(module(*own_args, **own_kwargs)) if each.is_floating_point()
                ]
                if module.training:
                    loss = torch.stack([each.float().square().mean() for each in outputs]).sum()
                    torch.autograd.grad(loss, trained, allow_unused=True)
            return outputs

        inference = _race(step, [side.eval() for side in sides], device, seconds / 3)
        unfused = Explanation(each for each in explain(sides[1]) if each.reason)
        training: Timing | str = (
            "not timed, as that would take too long. Give a smaller batch, or more seconds"
        )
        if 6 * (inference.stock + inference.converted) < 2 * seconds + end - time.monotonic():
            try:
                training = _race(step, [side.train() for side in sides], device, end - time.monotonic())
            except _StockFails as failure:
                training = f"not timed, as the stock model doesn't train on this example: {failure}"
    backend, threads = backend_for(device).name, torch.get_num_threads()
    where = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type}, {threads} threads"
    )
    return Benchmark(f"{where}, on the {backend} back end", inference, training, unfused)


class _StockFails(Exception):
    """Such as a detector, which needs targets to train."""


def _race(
    step: Callable[[nn.Module], list[Tensor]], sides: list[nn.Module], device: torch.device, seconds: float
) -> Timing:
    """They take turns, so that drift in the machine's speed falls on both alike."""

    def timed(side: nn.Module, repeats: int) -> tuple[float, list[Tensor]]:
        start = time.perf_counter()
        for _ in range(repeats):
            outputs = step(side)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (time.perf_counter() - start) / repeats, outputs

    end, firsts = time.monotonic() + seconds, []
    for side in sides:  # which also warms each up
        try:
            with torch.random.fork_rng([device] * (device.type == "cuda")):  # the same dropout for both
                firsts.append(timed(side, 1))
        except Exception as error:  # a user's forward may raise anything
            if side is sides[0] and side.training:
                raise _StockFails(str(error).partition("\n")[0]) from error
            raise
    turns, repeats = list[list[float]](), 1
    while not turns or (len(turns) < _MOST_TURNS and time.monotonic() + repeats * sum(turns[-1]) < end):
        turns.append([timed(side, repeats)[0] for side in sides])
        repeats = max(1, round(_SHORTEST_TURN / turns[-1][0]))
    low, _, high = quantiles([a / b for a, b in turns], method="inclusive") if len(turns) > 1 else (0, 0, 0)
    stock, converted = map(median, zip(*turns, strict=True))
    return Timing(stock, converted, (low, high) if high else None, _difference(firsts[0][1], firsts[1][1]))


def _difference(stock: list[Tensor], converted: list[Tensor]) -> float:
    if not stock or [each.shape for each in stock] != [each.shape for each in converted]:
        return float("nan")  # as where rounding has changed the number of detections
    a, b = (torch.cat([t.detach().flatten().cpu().double() for t in own]) for own in (stock, converted))
    return float((a - b).norm() / a.norm().clamp(min=1e-30))


def _tensors(tree: Any) -> list[Tensor]:
    found = list[Tensor]()
    for leaf in pytree.tree_leaves(tree):
        found += [leaf] if isinstance(leaf, Tensor) else _tensors(vars(leaf)) if is_dataclass(leaf) else []
    return found
