"""What a model computes on images where it works, measured exactly as a site is. It holds no image."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mabn_fast.adaptation import evidence
from mabn_fast.adaptation.head import class_centres
from mabn_fast.adaptation.layers import Layers
from mabn_fast.adaptation.logits import Task
from mabn_fast.adaptation.moments import NEGLIGIBLE, Moments, at_both_ends, summaries
from mabn_fast.adaptation.patches import Covariance
from mabn_fast.adaptation.precision import widened
from mabn_fast.engine.stage import Tensors
from mabn_fast.functional.statistics import ImageMoments, Measurable
from mabn_fast.nn.norms import Norms

IMAGES, FEWEST = 256, 16  # more add little to a site of a few dozen, and fewer can't show how images vary
PREFIX = "reference."  # of its tensors, in a file that holds others too
_PARTS = "patches", "shares", "centres"


@dataclass(frozen=True)
class Reference:
    layers: Tensors  # by name, [3, C]: each channel's mean, its variance, and the part of that between images
    patches: Tensor | None = None  # their covariance
    shares: Tensor | None = None  # of the predicted classes
    centres: Tensor | None = None  # as head.py has them

    @classmethod
    @torch.no_grad()
    def measure(cls, norms: Norms, batches: Iterable[Tensor], task: Task | None) -> Self | None:
        """None if the model overflows."""
        layers, seen = Layers(norms), dict[str, Moments]()
        scores, answers = list[Tensor](), list[evidence.Answers]()
        patches = Covariance(norms.model.get_submodule(layers.patches)) if layers.patches else None

        def watch(name: str, x: Measurable) -> None:
            if name == layers.head and isinstance(x, Tensor):
                scores.append(widened(x).clone())
            if name not in seen:
                zeros = widened(
                    torch.zeros_like(x.mean[0]) if isinstance(x, ImageMoments) else x.new_zeros(x.shape[1])
                )
                seen[name] = moments_against(None, layers, name) or Moments((zeros, zeros + 1), 0)
            seen[name].add(x)

        with layers.watched_by(watch), ExitStack() as stack:
            if patches and layers.patches:
                embedding = norms.model.get_submodule(layers.patches)
                stack.enter_context(embedding.register_forward_pre_hook(lambda _, x: patches.add(x[0])))
            for images in batches:
                answers += evidence.averaged(evidence.answers(norms.model(images), len(images), task))
        shares = evidence.class_shares(answers)
        # The last linear layer needn't be what gives the answers.
        decides = shares is not None and scores and torch.cat(scores).argmax(1).cpu().equal(shares.argmax(1))
        reference = cls(
            _statistics(seen, layers),
            patches.value if patches and patches.count else None,
            None if shares is None else shares.mean(0),
            class_centres(torch.cat(scores)) if decides else None,
        )
        return reference if all(each.isfinite().all() for each in reference.tensors.values()) else None

    @classmethod
    def taken_from(cls, tensors: Tensors, device: torch.device | str = "cpu") -> Self | None:
        """Removes its own from a file's tensors."""
        own = {
            key.removeprefix(PREFIX): tensors.pop(key).to(device)
            for key in [*tensors]
            if key.startswith(PREFIX)
        }
        if not own:
            return None
        parts = {name: own.pop(name, None) for name in _PARTS}
        return cls({key.removeprefix("layer."): tensor for key, tensor in own.items()}, **parts)

    @property
    def tensors(self) -> Tensors:
        own = {f"layer.{name}": tensor for name, tensor in self.layers.items()}
        named = own | {name: getattr(self, name) for name in _PARTS}
        return {PREFIX + key: tensor for key, tensor in named.items() if tensor is not None}


def moments_against(
    reference: Reference | None, layers: Layers, name: str, **domains: Tensor | None
) -> Moments | None:
    """Empty ones, in the reference's units. Without a reference, a norm's stored statistics stand in."""
    if reference is None:
        stored = layers.stored[name].stored if name in layers.stored else None
        return stored and Moments(stored, layers.eps(name), **domains)
    known = reference.layers.get(name)
    return None if known is None else Moments(known.unbind(), layers.eps(name), **domains)


def _statistics(seen: dict[str, Moments], layers: Layers) -> Tensors:
    """If the images bear the stored statistics out, those stay: they are of all that training saw."""
    normed = [each for name, each in seen.items() if name in layers.stored]
    statistics = {name: each.statistics for name, each in seen.items()}
    if normed and max(at_both_ends(summaries(normed))) < NEGLIGIBLE:
        for name in seen.keys() & layers.stored:
            statistics[name][:2] = torch.stack(layers.stored[name].stored or ())
    return statistics
