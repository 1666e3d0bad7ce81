"""Building a method's model, and storing it with all that is needed to build it again."""

import base64
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import nn

from mabn_fast import convert, migrations, own_code
from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.adaptation.reference import Reference
from mabn_fast.data import Preprocessing
from mabn_fast.engine import load_tensors, save_tensors
from mabn_fast.errors import UserError
from mabn_fast.methods import METHODS
from mabn_fast.methods.base import Method, Problem
from mabn_fast.models.ends import last_linear
from mabn_fast.models.network import Network, build_model
from mabn_fast.models.weights import load_weights
from mabn_fast.nn.norms import Norms
from mabn_fast.runs.config.settings import Settings, catalog
from mabn_fast.runs.folder import RunFolder, from_stored, to_store
from mabn_fast.runs.seen import Seen
from mabn_fast.text import some


@dataclass(frozen=True)
class Blueprint:
    settings: Settings
    classes: tuple[str, ...]  # none for regression
    sources: int
    preprocessing: Preprocessing

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        settings = from_stored(stored)
        preprocessing = Preprocessing(**migrations.preprocessing(stored["preprocessing"]))
        return cls(settings, tuple(stored["classes"]), stored["sources"], preprocessing)

    def to_store(self) -> dict[str, Any]:
        """A model file is given to others, so it names none of its author's folders."""
        values, weights = self.settings.values(), Path(self.settings.training.weights)
        values |= {name: None for name, each in catalog().items() if each.about.is_path and name in values}
        values["weights"] = weights.name if weights.is_absolute() else self.settings.training.weights
        return to_store(values) | {
            "classes": self.classes,
            "sources": self.sources,
            "preprocessing": asdict(self.preprocessing),
        }

    def build(self, pretrained: bool) -> Method:
        """On the CPU, in evaluation mode, with every parameter frozen: updates unfreeze their own."""
        kind, options, scoring = self.settings.method, self.settings.options, self.settings.scoring
        backbone = self.settings.training.backbone
        if not self.classes and options.tent != "off":
            raise UserError("TENT lowers the entropy of class probabilities, so it doesn't suit regression.")
        if getattr(options, "auxiliary", None) == "rotation" and len(set(self.preprocessing.shape)) > 1:
            raise UserError("--auxiliary rotation turns images, so they must be square. Drop --keep-shape.")
        shape = self.preprocessing.channels, self.preprocessing.size
        model = build_model(backbone, max(len(self.classes), 1), *shape)
        if pretrained:
            self._load_weights(model)
        network = convert(Network(model))
        try:
            problem = Problem(
                len(self.classes), self.sources, self.preprocessing, self.settings.training.seed
            )
            method = kind.build(network, problem, options)
        except UserError as error:
            raise UserError(f"--method {self.settings.training.method}: {error}") from None
        if (options.adabn or scoring.sensitivity_steps or options.tent != "off") and not Norms.fused(network):
            raise UserError(f"{backbone} has no batch norm, which these settings would adapt.")
        for parameter in method.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        return method.eval().requires_grad_(False)

    def _load_weights(self, model: nn.Module) -> None:
        training, is_untrained = self.settings.training, self.settings.options.joint_steps == 0
        weights, order = training.weights, training.weights_classes
        has_classifier = weights != "none" and load_weights(model, training.backbone, weights)
        if is_untrained and weights == "none":
            raise UserError("--joint-steps 0 needs --weights, or the network would stay random.")
        if (is_untrained or order) and not has_classifier:
            asked = "--joint-steps 0" if is_untrained else "--weights-classes"
            raise UserError(
                f"{asked} needs weights with a classifier for these {len(self.classes)} classes, "
                f"and '{weights}' has none. Leave it out, or give other --weights."
            )
        if order and sorted(order) != sorted(self.classes):
            raise UserError(f"--weights-classes must name each class once: {some(self.classes, 20)}.")
        for parameter in last_linear(model)[1].parameters() if order else ():
            parameter.data = parameter.data[[order.index(name) for name in self.classes]]


def save_model(
    path: Path,
    method: Method,
    blueprint: Blueprint,
    history: dict[str, Any],
    seen: Seen | None = None,
    reference: Reference | None = None,
) -> None:
    metadata: dict[str, Any] = {
        "blueprint": blueprint.to_store(),
        "history": history,
        "seen": seen and seen.to_store(),
    }
    if isinstance(learned := getattr(method, "learned", None), LearnedAdaptation):
        metadata |= {"kept": learned.is_kept, "referenced": learned.referenced}
    if reference:  # among the metadata, so that the file's tensors still load strictly as a state dict
        own = {key: each.cpu().contiguous() for key, each in reference.tensors.items()}
        metadata["reference"] = base64.b64encode(safetensors.torch.save(own)).decode()
    save_tensors(path, method.state_dict(), "model", metadata)


def seen_by(path: Path) -> Seen | None:
    """An older model has no record of its images."""
    stored = load_tensors(path, "model")[1].get("seen")
    return Seen.from_stored(stored) if stored else None


def reference_of(path: Path, device: torch.device) -> Reference | None:
    """An older model has none."""
    stored = load_tensors(path, "model")[1].get("reference")
    return Reference.taken_from(safetensors.torch.load(base64.b64decode(stored)), device) if stored else None


def load_model(path: Path) -> tuple[Method, Blueprint]:
    tensors, metadata = load_tensors(path, "model")
    try:
        blueprint = Blueprint.from_stored(RunFolder(path.parent).blueprint() or metadata["blueprint"])
    except (KeyError, TypeError, AttributeError) as error:  # the model file has a checksum
        raise UserError(f"The blueprint.json beside {path} is damaged ({error!r}).") from error
    if (name := blueprint.settings.training.method) not in METHODS and not own_code.is_path(name):
        raise UserError(
            f"{path} was trained with --method {name}, which this release lacks. Upgrade mabn_fast. Or, "
            f"if it is your own, it needs the module that adds it to METHODS. {own_code.how_to_admit()}"
        )
    with torch.random.fork_rng([]):  # the initial weights are overwritten, so leave the caller's stream alone
        method = blueprint.build(pretrained=False)
    try:
        method.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(f"{path} is from another release, and doesn't fit this one. {error}") from error
    _restore_choice(method, metadata)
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
    _restore_choice(method, metadata)
    return metadata["history"], not misfits


def _restore_choice(method: Method, metadata: dict[str, Any]) -> None:
    if isinstance(learned := getattr(method, "learned", None), LearnedAdaptation):
        stored = migrations.fit(metadata)
        learned.is_kept, learned.referenced = stored["kept"], stored["referenced"]
