"""CoTTA (Wang et al., 2022): a student learns all weights from a mean teacher, which predicts. The teacher
averages over augmentations while the source model is unsure, and a few weights return to the source's.

As in the authors' code: Decay 0.999, and 32 views. Up to 100 classes, CIFAR's recipe: Adam at 1e-3, restoring
1%. Above, ImageNet's: SGD at 0.01, restoring 0.1%, with a symmetric loss.

Our own: The threshold is interpolated among the authors' for 10, 100 and 1,000 classes. Views change framing,
brightness, contrast, saturation and noise, with no mirror, hue or blur.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mabn_fast.adaptation.adabn import PooledStatistics
from mabn_fast.adaptation.online import Stream, WithRate, samples, trainable
from mabn_fast.adaptation.site import Change
from mabn_fast.nn.norms import Norms
from mabn_fast.options import between, option

DECAY, VIEWS = 0.999, 32
_SURE = {10: 0.92, 100: 0.72, 1000: 0.1}  # the authors' thresholds, by the number of classes
_CIFAR = 100  # with more classes, their ImageNet recipe is the nearer one


@dataclass(kw_only=True)
class Cotta(WithRate):
    augment_below: float | None = option(
        None,
        "The source model's confidence under which the teacher averages over augmentations. "
        "Default: from 0.92 for 10 classes to 0.1 for 1,000.",
        "test",
        between(0, 1),
    )

    def stream(self, norms: Norms) -> Stream:
        return CottaStream(norms, self.online_lr, self.augment_below)


class CottaStream(Stream):
    name = "CoTTA"

    def __init__(self, norms: Norms, lr: float | None, sure: float | None) -> None:
        super().__init__(norms)
        self.lr, self.sure, self.source_table = lr, sure, norms.table().detach()
        self.student, self.teacher = _Weights(norms), _Weights(norms)
        self.random = torch.Generator().manual_seed(0)
        self.optimizer: torch.optim.Optimizer | None = None

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """The teacher's logits from before the step."""
        source = self.logits(images, self.source_table)
        classes, teach = source.shape[1], partial(self.logits, table=self.teacher.table, model=self.teacher)
        low, high = (10, 100) if classes < 100 else (100, 1000)  # between the authors', on a log scale
        usual = _SURE[low] + min(max(math.log10(classes / low), 0), 1) * (_SURE[high] - _SURE[low])
        if samples(source).softmax(1).amax(1).mean() >= (usual if self.sure is None else self.sure):
            targets = teach(images)
        else:  # a mask has to stay in place
            views = (augmented(images, self.random, moves=source.dim() == 2) for _ in range(VIEWS))
            targets = sum((teach(view) / VIEWS for view in views), torch.zeros_like(source))
        self._learn(images, samples(targets), many_classes=classes > _CIFAR)
        return targets

    def _learn(self, images: Tensor, targets: Tensor, many_classes: bool) -> None:
        weights = self.student.tensors
        if self.optimizer is None:
            kind = partial(torch.optim.SGD, momentum=0.9) if many_classes else torch.optim.Adam
            self.optimizer = kind(weights, (1e-2 if many_classes else 1e-3) if self.lr is None else self.lr)
        with torch.enable_grad():
            logits = samples(self.logits(images, self.student.table, self.student))
            loss = F.cross_entropy(logits, targets.softmax(1))
            if many_classes:
                loss = (loss + F.cross_entropy(targets, logits.softmax(1))) / 2
            loss.backward(inputs=weights)
        self.optimizer.step()
        self.optimizer.zero_grad()
        sources = self.source_table, *self.student.sources.values()
        for weight, teacher, source in zip(weights, self.teacher.tensors, sources, strict=True):
            teacher.lerp_(weight, 1 - DECAY)
            places = chosen(weight.numel(), 1e-3 if many_classes else 1e-2, self.random).to(weight.device)
            weight.put_(places, source.take(places).to(weight.dtype))

    @torch.no_grad()
    def after(self, batches: Iterable[Tensor]) -> Change:
        """The teacher's weights by name, with the batches' statistics in its gamma and beta."""
        norms, teacher = self.norms, self.teacher
        names = {module: name for name, module in norms.model.named_modules()}
        pooled = PooledStatistics(Norms(teacher, {norm.module for norm in norms}.__contains__))
        for images in batches:
            self(images)
            pooled.observe(teacher.table, images)
        site = teacher.named()
        for norm, (gamma, beta) in zip(
            norms, norms.split(pooled.folded_into(teacher.table)[None]), strict=True
        ):
            state = norm.state_for(gamma[0], beta[0])
            site |= {f"{names[norm.module]}.{name}".lstrip("."): tensor for name, tensor in state.items()}
        return Change(named=site)


class _Weights(nn.Module):
    """The model, with a copy of its weights. The norms' are a table, which the caller lends."""

    def __init__(self, norms: Norms) -> None:
        super().__init__()
        in_table = {weight for norm in norms for weight in norm.module.parameters()}
        named = norms.model.named_parameters()
        self.sources = {name: w.detach() for name, w in named if w not in in_table and w.is_floating_point()}
        self.model, self.table = norms.model, trainable(norms.table())
        self.tensors = [self.table, *map(trainable, self.sources.values())]

    def named(self) -> dict[str, Tensor]:
        pairs = zip(self.sources.items(), self.tensors[1:], strict=True)
        return {name: own.to(source.dtype) for (name, source), own in pairs}

    def forward(self, images: Tensor) -> object:
        return torch.func.functional_call(self.model, self.named(), (images,))


def chosen(count: int, chance: float, random: torch.Generator) -> Tensor:
    """Places under `count`, each with this chance. A Poisson number of draws is far cheaper than a mask."""
    draws = torch.poisson(torch.tensor(-count * math.log1p(-chance)), random)
    return torch.randint(max(count, 1), (int(draws),), generator=random)


def augmented(images: Tensor, random: torch.Generator, moves: bool) -> Tensor:
    """One change for the whole batch. The images are normalised already, in a way that we don't know, so
    colours change about each image's own mean, in units of its own deviation."""
    amounts = (2 * torch.rand(7, generator=random) - 1).tolist()
    saturation, contrast, brightness, turn, zoom, across, down = amounts
    spread, level = torch.std_mean(images, list(range(1, images.dim())), correction=0, keepdim=True)
    view = images.lerp(images.mean(1, keepdim=True), 0.5 * saturation).lerp(level, 0.3 * contrast)
    view += 0.4 * brightness * spread
    if moves and images.dim() == 4:
        angle, scale = math.radians(15 * turn), 1 + 0.1 * zoom
        cos, sin = scale * math.cos(angle), scale * math.sin(angle)
        frame = torch.tensor([[cos, -sin, across / 8], [sin, cos, down / 8]]).to(view)
        grid = F.affine_grid(frame.expand(len(view), 2, 3), list(view.shape), align_corners=False)
        view = F.grid_sample(view, grid, padding_mode="border", align_corners=False)
    return view + 0.02 * spread * torch.randn(view.shape[1:], generator=random).to(view)
