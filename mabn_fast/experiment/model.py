"""Building a method's model, and storing it with all that is needed to build it again."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch

from mabn_fast import convert
from mabn_fast.data import Preprocessing
from mabn_fast.engine import load_tensors, save_tensors
from mabn_fast.errors import UserError
from mabn_fast.experiment.settings import Settings, from_stored
from mabn_fast.methods import METHODS
from mabn_fast.methods.base import Method, Task
from mabn_fast.models.network import Network, build_model
from mabn_fast.models.weights import load_weights
from mabn_fast.nn.batch_norm import FusedBatchNorm


@dataclass(frozen=True)
class Blueprint:
    settings: Settings
    classes: tuple[str, ...]  # none for regression
    sources: int
    preprocessing: Preprocessing

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        settings, preprocessing = from_stored(stored["settings"]), Preprocessing(**stored["preprocessing"])
        return cls(settings, tuple(stored["classes"]), stored["sources"], preprocessing)

    def build(self, pretrained: bool) -> Method:
        """On the CPU, in evaluation mode, with every parameter frozen: updates unfreeze their own."""
        settings, kind = self.settings, METHODS[self.settings.method]
        if not self.classes and (kind.needs_classes or settings.tent != "off"):
            raise UserError("TENT lowers the entropy of class probabilities, so it doesn't suit regression.")
        shape = self.preprocessing.channels, self.preprocessing.size
        model = build_model(settings.backbone, max(len(self.classes), 1), *shape)
        if pretrained:
            _check_image_size(model, settings.backbone, *shape)
        if pretrained and settings.weights != "none":
            has_classifier = load_weights(model, settings.backbone, settings.weights)
            if settings.joint_steps == 0 and not has_classifier:
                raise UserError(
                    f"--joint-steps 0 needs weights with a classifier for these {len(self.classes)} classes, "
                    f"and '{settings.weights}' has none. Train for some steps, or give other weights."
                )
        network = convert(Network(model))
        uses = settings.adabn, settings.instance_norm, settings.sensitivity_steps, settings.tent != "off"
        if (kind.needs_batch_norm or any(uses)) and not any(
            isinstance(module, FusedBatchNorm) for module in network.modules()
        ):
            raise UserError(f"{settings.backbone} has no batch norm, which these settings would adapt.")
        method = kind(network, Task(len(self.classes), self.sources), settings)
        for parameter in method.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        return method.eval().requires_grad_(False)


@torch.no_grad()
def _check_image_size(model: torch.nn.Module, backbone: str, channels: int, size: int) -> None:
    try:
        model.eval()(torch.zeros(1, channels, size, size))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"{backbone} can't take --image-size {size}: {reason}") from error


def save_model(path: Path, method: Method, blueprint: Blueprint, history: dict[str, Any]) -> None:
    save_tensors(path, method.state_dict(), "model", {"blueprint": asdict(blueprint), "history": history})


def load_model(path: Path) -> tuple[Method, Blueprint]:
    tensors, metadata = load_tensors(path, "model")
    blueprint = Blueprint.from_stored(metadata["blueprint"])
    if blueprint.settings.method not in METHODS:
        raise UserError(
            f"{path} was trained with --method {blueprint.settings.method}, which this release lacks. "
            "If it is your own, add it to METHODS first. Otherwise, upgrade mabn_fast."
        )
    with torch.random.fork_rng([]):  # the initial weights are overwritten, so leave the caller's stream alone
        method = blueprint.build(pretrained=False)
    try:
        method.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(f"{path} is from another release, and doesn't fit this one. {error}") from error
    return method, blueprint


def load_into(method: Method, path: Path) -> tuple[dict[str, Any], bool]:
    """Load a stored model, which may be another method's.

    Returns its history, and whether it had all of this method's own parts. The network must fit in full.
    """
    tensors, metadata = load_tensors(path, "model")
    own = method.state_dict()
    misfits = [name for name in own if name not in tensors or tensors[name].shape != own[name].shape]
    if in_network := [name for name in misfits if name.startswith("network.")]:
        raise UserError(f"The network in {path} doesn't fit these settings: {in_network[0]} differs.")
    taken = [name for name in own if not misfits or name.startswith("network.")]
    method.load_state_dict(own | {name: tensors[name] for name in taken})
    return metadata["history"], not misfits
