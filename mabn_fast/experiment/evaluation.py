"""Running a method over a split, domain by domain, with or without adaptation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from mabn_fast.adaptation.tent import TentStream
from mabn_fast.data import Batch, Dataset, normalise, row_batches, unlabeled
from mabn_fast.engine import Graphed, World, explain_out_of_memory
from mabn_fast.experiment.settings import Settings
from mabn_fast.methods.base import Method, Site
from mabn_fast.methods.mabn import Mabn
from mabn_fast.nn.affine import affine_table

Adapt = Callable[[Batch], Site]


@dataclass(frozen=True)
class Condition:
    """How a split is predicted. By default, with no adaptation."""

    adapt: Adapt | None = None
    # The images that `adapt` sees: the domain's, another's, one class of the domain's, or each test batch.
    source: Literal["own", "other", "one class", "batch"] = "own"
    support: int = 0
    tent: bool = False


@dataclass
class Outcome:
    outputs: Tensor  # for the split's rows, in order
    step_sizes: list[float] = field(default_factory=list)  # each site's change, relative to the norm


class Evaluator:
    def __init__(
        self, method: Method, dataset: Dataset, settings: Settings, world: World, workers: int
    ) -> None:
        self.method, self.dataset, self.settings, self.world = method, dataset, settings, world
        self.workers = workers
        self._graphs: dict[tuple[Adapt, torch.Size], Graphed] = {}

    def matched(self, tent: bool = True) -> Condition:
        """The method's own way of meeting a new domain, followed by TENT if the settings ask for it."""
        kind, tent = self.method.adapts_on, tent and self.settings.tent != "off"
        source: Literal["own", "batch"] = "batch" if kind == "batch" else "own"
        adapt = self.method.adapt if kind else None
        if isinstance(self.method, Mabn) and tent and self.settings.tent == "batch":
            adapt = self.method.adapt_for_batch_statistics
        return Condition(adapt, source, self.settings.support, tent)

    @torch.no_grad()
    def run(
        self, split: str, condition: Condition, advance: Callable[[int], None] = lambda _: None
    ) -> Outcome:
        """Each process takes its share of the domains, and all of them get the whole outcome."""
        self.method.eval()
        domains = self.dataset.by_domain(split)
        mine = list(domains)[self.world.rank :: self.world.size]
        supports = self._supports(domains, mine, condition)
        mine.sort(key=lambda domain: len(supports[domain]))  # equal sizes adapt in one pass
        size = (
            condition.support if condition.source == "batch" or condition.tent else self.settings.batch_size
        )
        chunks = {domain: self.shuffled(domains[domain], domain).split(size) for domain in mine}
        images = self.images([chunk for domain in mine for chunk in chunks[domain]])

        rows, outputs, step_sizes = [], [], {}
        with explain_out_of_memory("--micro-batch or --batch-size"):
            for domain, site in zip(mine, self._sites([supports[d] for d in mine], condition), strict=True):
                predict = self._predictor(site, condition)
                for chunk in chunks[domain]:
                    outputs.append(predict(next(images).to(self.world.device, non_blocking=True)).cpu())
                    rows.append(chunk)
                    advance(len(chunk) * self.world.size)
                if site is not None:
                    step_sizes[domain] = self._step_size(site)

        shares = self.world.gather((rows, outputs, step_sizes))
        order = torch.cat([chunk for share in shares for chunk in share[0]]).argsort()
        sizes = sorted(item for share in shares for item in share[2].items())
        return Outcome(
            torch.cat([part for share in shares for part in share[1]])[order], [s for _, s in sizes]
        )

    def shuffled(self, rows: Tensor, domain: int) -> Tensor:
        """Folders list a domain class by class. The order depends on the seed and the domain alone."""
        return rows[np.random.default_rng([self.settings.seed, domain]).permutation(len(rows))]

    def images(self, chunks: list[Tensor]) -> Iterator[Tensor]:
        return row_batches(self.dataset, chunks, workers=self.workers, pin=self.world.device.type == "cuda")

    def prepared(self, pixels: Tensor) -> Tensor:
        """What `images` yields, as the network's input."""
        return normalise(pixels.to(self.world.device), self.dataset.preprocessing)

    def _supports(
        self, domains: dict[int, Tensor], mine: list[int], condition: Condition
    ) -> dict[int, Tensor]:
        givers = {domain: (domain, rows) for domain, rows in domains.items()}
        if condition.source == "other":
            pool = list(givers.values())
            if len(pool) == 1:
                sources = [item for item in self.dataset.by_domain("train").items() if item[0] not in domains]
                pool += [sources[self.settings.seed % len(sources)]] if sources else []
            givers = {domain: pool[(i + 1) % len(pool)] for i, domain in enumerate(domains)}
        supports = {}
        for domain in mine:
            rows = self.shuffled(givers[domain][1], givers[domain][0])
            if condition.source == "one class":
                rows = rows[self.dataset.labels[rows] == self.dataset.labels[rows[0]]]
            supports[domain] = rows[: condition.support]
        return supports

    def _sites(self, supports: list[Tensor], condition: Condition) -> Iterator[Site | None]:
        if condition.adapt is None or condition.source == "batch":
            yield from [None] * len(supports)
            return
        at_once = self.settings.micro_batch or self.settings.meta_batch
        passes = [
            rows for _, alike in groupby(supports, len) for rows in torch.stack(list(alike)).split(at_once)
        ]
        for rows, images in zip(passes, self.images([rows.flatten() for rows in passes]), strict=True):
            yield from self.adapted(condition.adapt, images.unflatten(0, rows.shape))

    def adapted(self, adapt: Adapt, images: Tensor) -> list[Site]:
        """A site for each group of [groups, size, C, H, W]."""
        # The function must not hold `self`: in a cycle, its graph's memory would outlive the run.
        shape, preprocessing = images.shape[:2], self.dataset.preprocessing
        if (adapt, shape) not in self._graphs:
            self._graphs[adapt, shape] = Graphed(
                lambda tensors: adapt(Batch(tensors, preprocessing)),
                device=self.world.device,
                # An odd size would not repay its capture.
                enabled=self.settings.graphs and shape[1] == self.settings.support,
            )
        sites = self._graphs[adapt, shape](unlabeled(images, self.settings.seed))
        return [{name: values[group] for name, values in sites.items()} for group in range(len(images))]

    def _predictor(self, site: Site | None, condition: Condition) -> Callable[[Tensor], Tensor]:
        method, settings = self.method, self.settings
        stream = None
        if condition.tent:
            stream = TentStream(
                method.norms,
                site["table"] if site else method.norms.table(),
                settings.tent_lr,
                settings.tent == "batch",
            )

        def predict(pixels: Tensor) -> Tensor:
            images, own = self.prepared(pixels), site
            if condition.adapt is not None and condition.source == "batch":
                (own,) = self.adapted(condition.adapt, pixels[None])
            return stream(images) if stream else method.predict(images, own)

        return predict

    def _step_size(self, site: Site) -> float:
        network = self.method.network
        before = {"table": affine_table(network)} if "table" in site else dict(network.named_parameters())
        change = torch.stack([(site[name] - before[name]).norm() for name in site]).norm()
        return float(change / torch.stack([before[name].norm() for name in site]).norm())
