"""What an adapter knows of a model. `module.py`, `hub.py` and `runs/serving.py` each build one."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from mabn_fast.adaptation.layers import ON_MAPS
from mabn_fast.adaptation.logits import Task, tensors_in
from mabn_fast.adaptation.protocol import in_batches
from mabn_fast.adaptation.reference import Reference
from mabn_fast.adaptation.site import Change
from mabn_fast.adaptation.subject import Subject
from mabn_fast.engine.tapes import Tapes
from mabn_fast.errors import UserError
from mabn_fast.functional.modes import is_plain_eager
from mabn_fast.kernels.selection import backend_for
from mabn_fast.kernels.strips import Strips
from mabn_fast.nn import FusedBatchNorm2d
from mabn_fast.nn.conversion import revert
from mabn_fast.nn.copying import copied
from mabn_fast.nn.fusion.layers import is_watched
from mabn_fast.serve.finding import Finder
from mabn_fast.serve.readers import Reader

if TYPE_CHECKING:
    from mabn_fast.serve.hub import Library


_KNOWN_CODE = "torch", "torchvision", "timm", "transformers", "mabn_fast"

UseOf = Callable[[Any, Tensor], str | None]  # from a source and its image to how training used it, if it did


def unknown_uses(*_: object) -> None:
    return None


@dataclass
class Found:
    """What running the model has shown."""

    gives_probabilities: bool | None = False  # in place of logits. None until the model is tried
    sees_neighbours: bool | None = False  # in a batch. None likewise
    keeps_rows: bool = True  # its layers have a row for each image, as far as has been seen
    sees_a_batch_once: bool | None = None  # at each layer, and row by row, so that sites can adapt together
    latest: Sequence[Tensor] = ()  # a few images as the reader gave them, on which to check the model
    idle: list[Subject] = field(default_factory=list)  # working copies
    strips: dict[int, Strips] = field(default_factory=dict)  # which they share, by a parameter's place
    tapes: Tapes = field(default_factory=Tapes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": (), "idle": [], "strips": {}}


@dataclass(frozen=True)
class Origin:
    """What an export needs: the library that the model came from, and its preprocessing."""

    backbone: str
    preprocessing: dict[str, Any]
    fresh: Callable[[], nn.Module]  # a stock model, for a state dict to load into
    example: Callable[[int, int, int], Tensor]  # a made-up image for the reader, by width, height and seed
    library: "Library | None" = None  # of a hub model, which can also be saved as a folder


@dataclass(frozen=True, kw_only=True)
class Served:
    """It owns `model`, and never runs it: a call with a site changes the layers while it lasts, so each
    call borrows a copy of the modules. Threads then need no lock, which a fork could leave locked.
    """

    name: str
    identity: str  # a SHA-256, to which sites and fits are bound
    model: nn.Module
    subject_of: Callable[[Any], Subject]  # of a copy of `model`
    reader: Reader
    classes: tuple[str, ...]
    synonyms: Mapping[str, Sequence[str]] = field(default_factory=dict)  # other names of each class
    normalise: Callable[[Tensor], Tensor] | None = None  # a batch, where the reader hasn't
    to_stock: Callable[[Any], nn.Module] = revert  # from a subject's model
    method: str | None = None  # the name of the one that trained it
    support: int | None = None  # how many images to draw, if not all
    seed: int = 0
    batch_size: int = 32
    overflow: str = "Its inputs may not be scaled as in training, or its precision may be too low."
    files: Sequence[Path] = ()  # those that it came from, which no output may overwrite
    reference: Reference | None = None  # a run's own
    finder: Finder | None = None  # of a hub model that gives masks or boxes
    uses: Callable[["Served", str, Any], UseOf | None] = (
        unknown_uses  # given the images to score, and their layout
    )
    origin: Origin | None = None
    found: Found = field(default_factory=Found)

    @cached_property
    def subject(self) -> Subject:
        """To look at, and never to run."""
        return self.subject_of(self.model)

    @property
    def task(self) -> Task | None:
        return self.subject.task

    @property
    def device(self) -> torch.device:
        return self._like.device

    @contextmanager
    def borrowed(self) -> Iterator[Subject]:
        try:
            subject = self.found.idle.pop()
        except IndexError:
            subject = self.subject_of(model := copied(self.model, share_tensors=True))
            model.forward = partial(_explaining, model.forward)
            for place, weight in enumerate(model.parameters() if self._runs_known_code else ()):
                self.found.strips.setdefault(place, Strips()).serve(weight)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._like.device.type, enabled=False),
        ):
            yield subject
        self.found.idle.append(subject)

    def outputs(self, images: Tensor, change: Change) -> Any:
        """Of one pass. On a CPU, one of a kind that keeps coming is replayed. All sites are of one kind."""
        with self.borrowed() as subject:
            # A global hook may have come since the code was looked at.
            is_known = self._runs_known_code and not (subject.predict or is_watched(self.model))
            if has_torch_function((images,)) or not (is_known and images.is_cpu and is_plain_eager()):
                return subject(images, change)
            named = change.tensors

            def run(images: Tensor, *values: Tensor) -> Any:
                return subject(images, Change.of(dict(zip(named, values, strict=True))))

            return self.found.tapes.run((backend_for(images.device), *named), run, images, *named.values())

    def prepare(self, images: list[Tensor]) -> Tensor:
        """A batch as the model takes it, of images as the reader gave them."""
        like, self.found.latest = self._like, images[:2]
        dtype = like.dtype if images[0].is_floating_point() else None
        batch = torch.stack([image.to(like.device, dtype) for image in images])
        return self.normalise(batch) if self.normalise else batch

    def batches(self, images: Iterable[Tensor], size: int) -> Iterator[Tensor]:
        return map(self.prepare, in_batches(images, size))

    def mixes(self, changes: Collection[Change], reference: Reference | None) -> bool:
        """Whether images of these sites can share a pass. Each changed layer's first axis must be the
        images', as in a classifier. In a detector or among tokens it isn't."""
        if any(change.named for change in changes):
            return False
        has_tables = any(change.table is not None for change in changes)
        return self.mixes_tables(reference) if has_tables else self._has_a_row_an_image(reference)

    def mixes_tables(self, reference: Reference | None) -> bool:
        return self._has_a_row_an_image(reference) and self._has_only_norms_on_maps

    def _has_a_row_an_image(self, reference: Reference | None) -> bool:
        is_classifier = self.classes or (reference and reference.centres is not None)
        return bool(is_classifier and self.found.keeps_rows and not self.subject.predict)

    def require_plain(self, consequence: str) -> None:
        if self.subject.predict:
            raise UserError(
                f"{self.files[0].parent} {consequence}: --method {self.method}, as trained there, "
                "computes more than its stock backbone does, as it has a predict of its own."
            )

    def require_finite(self, values: Any, subject: str) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors_in(values)):
            raise UserError(f"{subject.format(self.name)} NaN or infinity. {self.overflow}")

    def folded(self, change: Change) -> nn.Module:
        self.require_plain("can't be folded")
        subject = self.subject_of(copied(self.model))
        subject.take_in(change)
        return self.to_stock(subject.norms.model)

    def unfused(self) -> Subject:
        """Like a borrowed copy, on torch's own layers. A run's tables are those of its fused ones."""
        model = copied(self.model, share_tensors=True)
        return self.subject_of(model if self.method else revert(model))

    @cached_property
    def _runs_known_code(self) -> bool:
        """Any other may keep a state, or write to its weights, which through `.data` leaves no trace."""
        kinds = {type(module) for module in self.model.modules()}
        homes = {getattr(code, "__module__", None) or "" for kind in kinds for code in (kind, kind.forward)}
        is_known = all(home.partition(".")[0] in _KNOWN_CODE for home in homes)
        return is_known and not any(map(is_watched, self.model.modules()))

    @cached_property
    def _has_only_norms_on_maps(self) -> bool:
        return all(isinstance(norm.module, (FusedBatchNorm2d, *ON_MAPS)) for norm in self.subject.norms)

    @property
    def _like(self) -> Tensor:
        """Has the device and the precision that the model takes."""
        tensors = chain(self.model.parameters(), self.model.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def _explaining(forward: Callable[..., Any], images: Tensor) -> Any:
    try:
        return forward(images.clone())  # a model may change its input, which the next pass needs too
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        if isinstance(error, UserError | torch.OutOfMemoryError):
            raise
        raise UserError(
            f"The model fails on a batch of {list(images.shape)} in {images.dtype}: {error}"
        ) from error
