"""Running a method over a split, with a session on each domain."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mabn_fast.adaptation.online import Online
from mabn_fast.adaptation.protocol import Adaptation
from mabn_fast.adaptation.reference import FEWEST, IMAGES, Reference
from mabn_fast.adaptation.site import Change
from mabn_fast.adaptation.tent import Tent
from mabn_fast.data import Batch, Dataset, normalise, row_batches
from mabn_fast.engine import Graphed, Tensors, World, explain_out_of_memory
from mabn_fast.errors import UserError
from mabn_fast.methods.base import Method
from mabn_fast.methods.own_adaptation import Adapt, OwnAdaptation
from mabn_fast.nn.norms import Norms
from mabn_fast.options import likely_cause
from mabn_fast.scoring.costs import Stopwatch
from mabn_fast.scoring.sessions import Condition, Session


@dataclass
class Outcome:
    outputs: Tensor  # for the split's rows, in order
    step_sizes: list[float]  # each site's change, relative to the norm
    advice: dict[str, str]  # by domain, behind the guard
    seconds: float  # of adapting and predicting, over all processes


class Evaluator:
    def __init__(
        self, method: Method, dataset: Dataset, world: World, seed: int, workers: int = 0, graphs: bool = True
    ) -> None:
        self.method, self.dataset, self.world, self.seed, self.workers = method, dataset, world, seed, workers
        self.support, self.batch_size = method.options.support, method.options.batch_size
        self._graphed = _Graphs(world.device, self.support if graphs else None)
        self.subject = replace(subject := method.subject(), own=self._graphed(subject.own))
        self.reference: Reference | None = None  # the final model's

    @torch.no_grad()
    def measure_reference(self) -> Reference | None:
        """On training images, drawn as they come. None where the network alone isn't the model."""
        rows = self.shuffled(self.dataset.splits["train"], 0)[:IMAGES]
        if len(rows) < FEWEST or not self.method.eval().plain_network:
            return None
        return Reference.measure(
            self.subject.norms, self.images([*rows.split(self.batch_size)]), self.subject.task
        )

    def on(self, dataset: Dataset) -> Self:
        """The same method and graphs, on other images."""
        other = copy(self)
        other.dataset = dataset
        return other

    def matched(self, with_tent: bool = True) -> Condition:
        """The method's own way of meeting a new domain, as its authors have it."""
        own, options, stream = self.subject.own, self.method.options, None
        if with_tent and options.tent != "off":
            stream = partial(Tent(tent=options.tent, tent_lr=options.tent_lr).stream, self.subject.norms)
        if isinstance(own, Online):
            return Condition(
                None, self.support, stream=stream or partial(own.stream, Norms.every(self.method.network))
            )
        if stream and options.tent == "batch":
            own = self._graphed(self.method.before_batch_statistics())
        guard = own is not None and own.includes_guard
        return Condition(own, self.support, guard, self.method.adapts_on == "batch", stream)

    def deployed(self) -> Condition:
        """As `predict --each-site` would adapt."""
        return Condition(self.subject.default, self.support, guard=True)

    def open(self, condition: Condition) -> Session:
        return Session(self.subject, condition, self.dataset.preprocessing, self.reference)

    @torch.no_grad()
    def run(
        self, split: str, condition: Condition, advance: Callable[[int], None] = lambda _: None
    ) -> Outcome:
        """Each process takes its share of the domains, and all of them get the whole outcome."""
        self.method.eval()
        domains = self.dataset.by_domain(split)
        mine = list(domains)[self.world.rank :: self.world.size]
        supports = self._supports(domains, condition) if condition.observes else {}
        size = condition.support if condition.online else self.batch_size
        chunks = {domain: self.shuffled(domains[domain], domain).split(size) for domain in mine}
        batches = self.pixels(
            [rows for d in mine for rows in ([supports[d]] if supports else []) + [*chunks[d]]]
        )

        rows, outputs, sites, watch = [], [], {}, Stopwatch(self.world.device)
        with explain_out_of_memory("--support or --batch-size"):
            for domain in mine:
                session = self.open(condition)
                if condition.observes:
                    watch(session.observe, next(batches))
                    sites[domain] = self._step_size(session.change), session.advice
                for chunk in chunks[domain]:
                    outputs.append(watch(session.predict, next(batches)))
                    rows.append(chunk)
                    advance(len(chunk) * self.world.size)

        shares = self.world.gather((rows, outputs, sites, watch.seconds))
        order = torch.cat([chunk for share in shares for chunk in share[0]]).argsort()
        sites = dict(sorted(item for share in shares for item in share[2].items()))
        sizes = [size for size, _ in sites.values() if size is not None]
        whole = torch.cat([part for share in shares for part in share[1]])[order]
        self.check_finite(split, whole, torch.tensor(sizes))
        advice: dict[str, str] = {self.dataset.domains[d]: word for d, (_, word) in sites.items() if word}
        return Outcome(whole, sizes, advice, sum(share[3] for share in shares))

    def check_finite(self, split: str, *results: Tensor) -> None:
        if not all(each.isfinite().all() for each in results):
            cause = likely_cause("overflow", self.method.options)
            raise UserError(f"The predictions on the {split} split are not finite. Lower {cause}.")

    def shuffled(self, rows: Tensor, domain: int) -> Tensor:
        """Folders list a domain class by class. The order depends on the seed and the domain alone."""
        return rows[np.random.default_rng([self.seed, domain]).permutation(len(rows))]

    def pixels(self, chunks: list[Tensor]) -> Iterator[Tensor]:
        """Those of each chunk of rows, on the device."""
        device = self.world.device
        batches = row_batches(self.dataset, chunks, workers=self.workers, pin=device.type == "cuda")
        return (pixels.to(device, non_blocking=True) for pixels in batches)

    def images(self, chunks: list[Tensor]) -> Iterator[Tensor]:
        """The same, as the network takes them."""
        return (normalise(pixels, self.dataset.preprocessing) for pixels in self.pixels(chunks))

    def _supports(self, domains: dict[int, Tensor], condition: Condition) -> dict[int, Tensor]:
        givers = {domain: (domain, rows) for domain, rows in domains.items()}
        if condition.source == "other":
            pool = list(givers.values())
            if len(pool) == 1:
                sources = [item for item in self.dataset.by_domain("train").items() if item[0] not in domains]
                pool += [sources[self.seed % len(sources)]] if sources else []
            givers = {domain: pool[(i + 1) % len(pool)] for i, domain in enumerate(domains)}
        supports = {}
        for domain, (giver, rows) in givers.items():
            rows = self.shuffled(rows, giver)
            if condition.source == "one class":
                rows = rows[self.dataset.labels[rows] == self.dataset.labels[rows[0]]]
            supports[domain] = rows[: condition.support]
        return supports

    def _step_size(self, change: Change) -> float | None:
        """None for a method's own state, which has no value before it adapts."""
        if not change:
            return 0.0
        before: Tensors = dict(self.method.network.named_parameters())
        before |= Change(None if change.table is None else self.subject.norms.table()).tensors
        if not (pairs := [(new, before[name]) for name, new in change.tensors.items() if name in before]):
            return None
        moved = torch.stack([(new - old).norm() for new, old in pairs]).norm()
        return float(moved / torch.stack([old.norm() for _, old in pairs]).norm())


class _Graphs:
    """Captures a method's own `adapt` once. An odd number of images would not repay its capture.

    It doesn't hold the evaluator: in a cycle, the graphs' memory would outlive the run.
    """

    def __init__(self, device: torch.device, size: int | None) -> None:
        self._device, self._size, self._captured = device, size, dict[Adapt, Graphed]()

    def __call__(self, adaptation: Adaptation | None) -> Adaptation | None:
        if not isinstance(adaptation, OwnAdaptation):
            return adaptation
        adapt = adaptation.function

        def run(batch: Batch) -> Tensors:
            if batch.size != self._size:
                return adapt(batch)
            if adapt not in self._captured:
                how = batch.preprocessing
                self._captured[adapt] = Graphed(
                    lambda tensors: adapt(Batch(tensors, how)), device=self._device
                )
            return self._captured[adapt](batch.tensors)

        return replace(adaptation, function=run)
