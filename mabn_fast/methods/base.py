"""What a method is: the updates of each stage, how it adapts to a domain, and how it predicts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mabn_fast.methods.options import Options
from mabn_fast.models.auxiliary import Batch
from mabn_fast.models.network import Network
from mabn_fast.nn.affine import affine_call
from mabn_fast.nn.norms import Norms

# The outcome of adaptation: a "table" of gamma and beta, or else tensors that the method names.
Site = dict[str, Tensor]


@dataclass(frozen=True)
class Task:
    classes: int  # 0 for regression
    sources: int  # training domains

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each image's cross-entropy or squared error."""
        if self.classes:
            return F.cross_entropy(outputs, labels, reduction="none")
        return (outputs[:, 0] - labels).square()


@dataclass(eq=False)
class Update:
    """One optimiser step, on `groups` groups of `size` images."""

    loss: Callable[[Batch], Tensor]  # of fixed shapes and with no host sync, so that it can be graphed
    parameters: list[Tensor]
    lr: float
    groups: int
    size: int
    by_domain: bool = True  # each group is one domain
    support: int = 0  # a group's first images, which must not recur in its rest
    separable: bool = False  # the loss is a sum over independent groups
    training: bool = True  # the mode of the modules
    optimizer: Literal["adam", "sgd"] = "adam"
    weight_decay: float = 0.0
    after: Callable[[], None] | None = None


class Method(nn.Module):
    """On its own this is plain supervised training, with no adaptation. Methods override the rest."""

    # "support": once a domain, from a few images. "batch": anew on the very images being predicted.
    adapts_on: ClassVar[Literal["support", "batch"] | None] = None
    needs_classes: ClassVar[bool] = False
    needs_batch_norm: ClassVar[bool] = False
    selects_meta_step: ClassVar[bool] = True  # keep the meta stage's best step on validation, not its last
    meta_schedule: ClassVar[Literal["constant", "cosine"]] = "constant"

    def __init__(self, network: Network, task: Task, options: Options) -> None:
        super().__init__()
        self.network, self.task, self.options = network, task, options
        self.plain_network = True  # `network` alone, as an ordinary model, gives the unadapted predictions
        self.serves_tables = True  # it is plain, and a site is one row of its affine table
        self.add_up: Callable[[Tensor], None] = lambda tensor: None  # sums in place over a job's processes

    @property
    def norms(self) -> Norms:
        return Norms.fused(self.network)

    def joint_updates(self) -> list[Update]:
        return [self.joint_update(self.joint_loss)]

    def head_updates(self) -> list[Update]:
        """Train what a network that was trained elsewhere lacks, and leave the network as it is."""
        return []

    def start_meta_stage(self, source: Iterator[Batch]) -> None:
        """Reset what only the meta stage learns, as the joint stage may have run under other options.

        `source` is up to an epoch of training batches, the same in every process.
        """

    def meta_updates(self) -> list[Update]:
        return []

    def joint_loss(self, batch: Batch) -> Tensor:
        return self.task.losses(self.network(batch.augmented()), batch.labels).mean()

    def observe(self, batch: Batch) -> None:
        """A forward pass that updates the running statistics as a joint step does, and nothing else."""
        self.network(batch.augmented())

    def adapt(self, support: Batch) -> Site:
        """One site for each group, stacked. Changes nothing in the method."""
        raise NotImplementedError

    def caution(self, support: Batch) -> str | None:
        """Why adapting to this one group may not help, if the method can tell."""
        return None

    def predict(self, images: Tensor, site: Site | None = None) -> Tensor:
        """The outputs for images of one domain."""
        if site is None:
            return self.network(images)
        if "table" in site:
            return affine_call(self.network, site["table"][None], one_domain(images), images)
        return torch.func.functional_call(self.network, site, (images,))

    def joint_update(
        self, loss: Callable[[Batch], Tensor], parameters: Iterable[Tensor] | None = None, domains: int = 0
    ) -> Update:
        """An update with the joint stage's optimiser, on a mixed batch or one split among `domains`."""
        options = self.options
        assert options.joint_lr is not None
        return Update(
            loss,
            list(self.parameters() if parameters is None else parameters),
            options.joint_lr,
            groups=domains or 1,
            size=max(options.batch_size // (domains or 1), 2),
            by_domain=domains > 0,
            optimizer=options.optimizer,
            weight_decay=options.weight_decay,
        )

    def meta_update(self, loss: Callable[[Batch], Tensor], parameters: Iterable[Tensor], lr: float) -> Update:
        """An update on episodes, each a support set and then a query set, with statistics frozen."""
        options = self.options
        size = options.support + options.query
        return Update(
            loss,
            list(parameters),
            lr,
            options.meta_batch,
            size,
            support=options.support,
            separable=True,
            training=False,
        )

    @property
    def batch_domains(self) -> int:
        return min(self.options.batch_domains, self.task.sources)

    def penalty(self, default: float) -> float:
        return default if self.options.penalty is None else self.options.penalty


def group_means(values: Tensor, batch: Batch) -> Tensor:
    return values.view(batch.groups, batch.size).mean(1)


def one_domain(images: Tensor) -> Tensor:
    return images.new_zeros(len(images), dtype=torch.int64)
