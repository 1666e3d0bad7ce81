"""What a method is: its options, a recipe for training and, if it has one, an adaptation."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, Literal, Self, get_type_hints

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mabn_fast.adaptation.logits import Task
from mabn_fast.adaptation.protocol import Adaptation
from mabn_fast.adaptation.reference import Reference
from mabn_fast.adaptation.site import Change
from mabn_fast.adaptation.subject import Subject
from mabn_fast.data import Batch, Draw, Preprocessing
from mabn_fast.engine import Stage, Tensors, Update
from mabn_fast.errors import UserError
from mabn_fast.methods.options import Options, SharedOptions, extended
from mabn_fast.methods.own_adaptation import OwnAdaptation
from mabn_fast.models.network import Network
from mabn_fast.nn.norms import Norms

BatchLoss = Callable[[Batch], Tensor]  # of fixed shapes and with no host sync, so that it can be graphed

_AFTER_JOINT = {"adapt", "adaptation", "meta_parts", "meta_updates", "meta_stage", "check", "__reduce__"}


@dataclass(frozen=True)
class Problem:
    classes: int  # 0 for regression
    sources: int  # training domains
    preprocessing: Preprocessing = field(default_factory=lambda: Preprocessing(224))
    seed: int = 0

    @property
    def kind(self) -> Task:
        return "classification" if self.classes else "regression"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each image's cross-entropy or squared error."""
        if self.classes:
            return F.cross_entropy(outputs, labels, reduction="none")
        return (outputs[:, 0] - labels).square()


class Method(nn.Module):
    """On its own this is plain supervised training, with no adaptation.

    What a method can do follows from what it overrides.
    """

    options: Any  # a subclass declares its options by annotating this with a dataclass of them
    needs: ClassVar[tuple[Literal["batch norm", "classes", "two domains"], ...]] = ()
    # When it adapts, if it does: once a domain, from a few images, or anew on each batch that it predicts.
    adapts_on: ClassVar[Literal["support", "batch"]] = "support"

    def __init__(self, network: Network, task: Problem, options: Options) -> None:
        super().__init__()
        self.network, self.task, self.options = network, task, options
        if self.overrides("meta_parts"):
            self.learned = self.meta_parts()
        self.reference: Reference | None = None  # the joint model's, for a meta stage that adapts by it
        self.add_up: Callable[[Tensor], None] = _alone  # sums in place over a job's processes

    # The recipe

    def stages(self) -> list[Stage]:
        options = self.options
        joint = Stage(
            "joint", options.joint_steps, self, self.joint_updates(), options.schedule, keeps_best=True
        )
        return [joint, self.meta_stage()] if self.meta_updates() else [joint]

    def meta_stage(self) -> Stage:
        """It follows the stored joint model, and so is run again by --reuse-joint."""
        return Stage("meta", self.options.meta_steps, self, self.meta_updates(), keeps_best=True)

    def meta_parts(self) -> Any:
        """A module that only the meta stage trains, which is kept as `learned`."""

    def joint_updates(self) -> list[Update]:
        return [self.joint_update(self.joint_loss)]

    def meta_updates(self) -> list[Update]:
        return []

    def joint_loss(self, batch: Batch) -> Tensor:
        return self.task.losses(self.network(batch.augmented()), batch.labels).mean()

    def observe(self, batch: Batch) -> None:
        """A forward pass that updates the running statistics as a joint step does, and nothing else."""
        self.network(batch.augmented())

    def observed_draws(self, draw: Draw) -> Iterator[Draw]:
        """Those that `observe` must see, to measure all of its statistics."""
        yield draw

    # Adapting and predicting

    def adaptation(self) -> Adaptation | None:
        own = OwnAdaptation(self.adapt, self.task.preprocessing, self.task.seed)
        return own if self.overrides("adapt") else None

    def before_batch_statistics(self) -> Adaptation | None:
        """The adaptation, for use where each test batch is then normalised by its own statistics."""
        if self.overrides("adaptation"):
            raise UserError("--tent batch would discard the statistics that it adapts. Use --tent frozen.")
        return self.adaptation()

    def adapt(self, support: Batch) -> Tensors:
        """A "table" of gamma and beta, weights by name, or state for its own `predict`.

        Each tensor has a first axis for the groups. It changes nothing in the method.
        """
        raise NotImplementedError

    def predict(self, images: Tensor, site: Tensors | None = None) -> Tensor:
        """The outputs for images of one domain."""
        return Subject(self.norms)(images, Change.of(site)) if site else self.network(images)

    def subject(self) -> Subject:
        """Its columns are those of the methods' tables or, without batch norm, the network's other norms."""
        predict = None if self.plain_network else self.predict
        return Subject(self.norms or Norms.every(self.network), self.task.kind, self.adaptation(), predict)

    # What follows from those

    @classmethod
    def overrides(cls, *names: str) -> bool:
        return any(getattr(cls, name) is not getattr(Method, name) for name in names)

    @classmethod
    def adapts(cls) -> bool:
        return cls.overrides("adapt", "adaptation")

    @classmethod
    def trains_as_erm(cls) -> bool:
        """So a grid trains one joint stage for both. Any other override may change it, such as `train`."""
        own = {name for kind in cls.__mro__ if kind not in Method.__mro__ for name in vars(kind)}
        own -= {*_AFTER_JOINT, "__annotations__", "__annotate_func__"}  # descriptors, from Python 3.14
        inherited = (inspect.getattr_static(Method, name, None) for name in own)
        return not any(hasattr(each, "__get__") for each in inherited) and cls.adapts_on == "support"

    @classmethod
    def follows_any_training(cls) -> bool:
        """Whether it can start from a network that another method trained."""
        has_more = cls.adapts() or (cls.trains_as_erm() and cls.overrides("meta_updates"))
        return has_more and cls.adapts_on == "support"

    @property
    def plain_network(self) -> bool:
        """`network` alone, as an ordinary model, gives the predictions."""
        return not self.overrides("predict")

    # Building one

    @classmethod
    @cache
    def option_type(cls) -> type[Options]:
        declared = next(kind for kind in cls.__mro__ if "options" in inspect.get_annotations(kind))
        own = SharedOptions if declared is Method else get_type_hints(declared)["options"]
        return own if issubclass(own, Options) else extended(SharedOptions, own)

    @classmethod
    def check(cls, options: Any) -> None:
        """Refuse options that contradict the method."""
        if "two domains" in cls.needs and getattr(options, "batch_domains", 2) < 2:
            raise UserError("it compares domains, so --batch-domains must be at least 2.")

    @classmethod
    def build(cls, network: Network, task: Problem, options: Any) -> Self:
        """Refuses a backbone or data that doesn't suit it."""
        if "batch norm" in cls.needs and not Norms.fused(network):
            raise UserError("the backbone has no batch norm, which it works on.")
        if "classes" in cls.needs and not task.classes:
            raise UserError("it works on class probabilities, so it doesn't suit regression.")
        if "two domains" in cls.needs and task.sources < 2:
            raise UserError("it compares source domains, and the data has only one.")
        subject = (method := cls(network, task, options)).subject()
        if (
            subject.own
            and not subject.own.takes_reference
            and (why := subject.own.unsuited(subject.norms, subject.task))
        ):
            raise UserError(why)
        return method

    # For recipes

    def joint_update(
        self, loss: BatchLoss, parameters: Iterable[Tensor] | None = None, domains: int = 0
    ) -> Update:
        """A loss under the joint stage's optimiser, on a mixed batch or one split among `domains`."""
        options = self.options
        if parameters is None:
            later = ("learned.",) if self.overrides("meta_parts") else ()
            parameters = (each for name, each in self.named_parameters() if not name.startswith(later))
        draw = Draw(domains or 1, max(options.batch_size // (domains or 1), 2), by_domain=domains > 0)
        groups = [([*parameters], options.joint_lr)]
        return Update(loss, groups, options.optimizer, options.weight_decay, draw=draw)

    def meta_update(self, loss: BatchLoss, parameters: Iterable[Tensor], lr: float) -> Update:
        """A loss on episodes, with statistics frozen."""
        return Update(loss, [([*parameters], lr)], separable=True, training=False, draw=self.episodes)

    @property
    def episodes(self) -> Draw:
        """Each is a support set, and then a query set."""
        options = self.options
        return Draw(options.meta_batch, options.support + options.query, support=options.support)

    @property
    def norms(self) -> Norms:
        return Norms.fused(self.network)

    @property
    def batch_domains(self) -> int:
        return min(self.options.batch_domains, self.task.sources)

    def penalty(self, default: float) -> float:
        return default if self.options.penalty is None else self.options.penalty


def from_pools(update: Update, *pools: tuple[int, ...]) -> Update:
    """With these sets of source domains, each of which then counts as one."""
    return replace(update, draw=replace(update.draw, pools=pools))


def group_means(values: Tensor, batch: Batch) -> Tensor:
    return values.view(batch.groups, batch.size).mean(1)


def one_domain(images: Tensor) -> Tensor:
    return images.new_zeros(len(images), dtype=torch.int64)


def _alone(tensor: Tensor) -> None:
    """One process has the whole sum already."""
