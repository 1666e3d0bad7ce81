"""Serving a timm or transformers model, from the hub or a folder. None of its own code is ever run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL.Image import new
from torch import Tensor, nn

from mabn_fast.adaptation.logits import Task
from mabn_fast.errors import UserError, imported
from mabn_fast.serve import class_names
from mabn_fast.serve.checking import FRAMES, adapted, picture
from mabn_fast.serve.finding import Finder, Kind, names_of_masks
from mabn_fast.serve.module import serve_module
from mabn_fast.serve.preprocessors import PixelValues, TimmTransform, WholeFrame
from mabn_fast.serve.readers import ModelReader, Preprocess
from mabn_fast.serve.served import Found, Origin, Served

CONFIG = "config.json"
CONFIGS = CONFIG, "adapter_config.json"  # the second is a PEFT adapter's
_FINDS: dict[str, Kind] = {"ObjectDetection": "boxes"}  # by the end of an architecture's name
_FINDS |= dict.fromkeys(["SemanticSegmentation", "UniversalSegmentation"], "masks")
_WRAP_IT = (
    "In Python, wrap it in a module whose forward takes images alone, and pass that to mabn_fast.Adapter."
)


@dataclass(frozen=True)
class Repository:
    """A folder, or a repository on the hub."""

    name: str
    revision: str | None = None
    is_folder: bool = True

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def config(self) -> dict[str, Any]:
        from huggingface_hub import hf_hub_download

        if not self.is_folder:
            return json.loads(Path(hf_hub_download(self.name, CONFIG, revision=self.revision)).read_bytes())
        if not (file := Path(self.name, CONFIG)).exists():
            raise UserError(
                f"{self} holds a PEFT adapter without its model. Load both with peft, and save them as one "
                "with merge_and_unload().save_pretrained(FOLDER), beside their image processor."
            )
        return json.loads(file.read_bytes())


def open_hub_model(source: Repository, device: torch.device, task: Task | None, keep_shape: bool) -> Served:
    where = "Can't load" if source.is_folder else "There is no run folder, and no hub model that loads, at"
    with loading(f"{where} {source}"):
        config = source.config()
        if "model_type" not in config and "architecture" not in config:
            raise UserError(f"{source} is neither timm's nor transformers': its {CONFIG} names no model.")
        library = (Transformers if "model_type" in config else Timm)(source, config)
        model, preprocess, classes = library.open(device)
        served = serve_module(model, preprocess, classes, task)
    backbone = Path(str(source)).name if source.is_folder else str(source)
    served = replace(
        served,
        name=str(source),
        synonyms=classes,
        finder=library.finder,
        files=list(Path(source.name).glob("*")) if source.is_folder else [],
        origin=Origin(backbone, library.preprocessing, library.fresh, picture, library),
        found=Found(sees_neighbours=None),
    )
    return _with_whole_frames(served, library) if keep_shape else served


def _with_whole_frames(served: Served, library: "Library") -> Served:
    """The shorter side stays what the model's own preprocessing makes it."""
    wide, tall = (served.reader(new("RGB", size)).shape[-2:] for size in ((320, 240), (240, 320)))
    if wide != tall:  # it keeps the frame's shape already, as a detector's does, within limits of its own
        return served
    whole = WholeFrame((wide[0], wide[1]), library.fixed_size, library.unresized())
    finder = served.finder and replace(served.finder, crops=False)
    served = replace(served, reader=ModelReader(served.model, whole), finder=finder)
    try:
        for size in FRAMES * (not whole.is_fixed):
            adapted(served, served.prepare([served.reader(picture(*size))]))
    except UserError:
        whole.is_fixed = True
    return served


class Library:
    """How timm or transformers loads, prepares images for, and saves one model."""

    preprocessing: dict[str, Any]  # in the library's terms, once the model is open
    fixed_size: bool  # of its input, where the model says so
    finder: Finder | None = None

    def __init__(self, source: Repository, config: dict[str, Any]) -> None:
        self.source, self.config = source, config

    def open(self, device: torch.device) -> tuple[nn.Module, Preprocess, class_names.Classes]:
        raise NotImplementedError

    def unresized(self) -> Preprocess:
        raise NotImplementedError

    def fresh(self) -> nn.Module:
        return self.merged(self.from_library(self.source)[0])

    def from_library(self, source: Repository) -> tuple[nn.Module, Preprocess]:
        """A model of this kind and its preprocessing, by the library alone."""
        raise NotImplementedError

    def save(self, model: Any, folder: Path) -> None:
        """So that the library loads the folder as it does the original."""
        raise NotImplementedError

    def merged(self, model: nn.Module) -> nn.Module:
        """With no layers but its architecture's."""
        return model


class Timm(Library):
    def open(self, device: torch.device) -> tuple[nn.Module, Preprocess, class_names.Classes]:
        model, transform = self.from_library(self.source)
        self.preprocessing, self.fixed_size = (
            transform.config,
            model.pretrained_cfg.get("fixed_input_size", False),
        )
        classes = class_names.of_timm(imported("timm", "A timm model"), model, Path(self.source.name).name)
        return model.to(device, memory_format=torch.channels_last), transform, classes

    def unresized(self) -> Preprocess:
        return TimmTransform.unresized(self.preprocessing)

    def from_library(self, source: Repository) -> tuple[Any, TimmTransform]:
        timm = imported("timm", "A timm model")
        model = timm.create_model(
            f"{'local-dir' if source.is_folder else 'hf-hub'}:{source}", pretrained=True
        )
        config = timm.data.resolve_model_data_config(model)
        return model.eval(), TimmTransform(config, timm.data.create_transform(**config))

    def save(self, model: Any, folder: Path) -> None:
        (folder / CONFIG).write_text(json.dumps(self.config, indent=2), "utf-8")
        (folder / "model.safetensors").write_bytes(safetensors.torch.save(plain_state(model)))


class Transformers(Library):
    def open(self, device: torch.device) -> tuple[nn.Module, Preprocess, class_names.Classes]:
        self.architecture = (self.config.get("architectures") or ["AutoModel"])[0]
        model, pixels = self.from_library(self.source)
        self.processor, self.preprocessing = pixels.processor, json.loads(pixels.processor.to_json_string())
        _require_pixels_alone(model, self.processor, self.source)
        classes = class_names.of_transformers(model.config) if "Classif" in self.architecture else {}
        if kind := _FINDS.get(self.architecture.rpartition("For")[2]):
            names = [*class_names.of_transformers(model.config)]
            crops = bool(getattr(self.processor, "do_center_crop", False))
            self.finder = Finder(
                kind, names_of_masks(names) if kind == "masks" else names, self.processor, crops
            )
        self.fixed_size = any("position_embedding" in key for key in model.state_dict())
        return model.to(device), pixels, classes

    def unresized(self) -> Preprocess:
        if "data_config" in self.preprocessing:  # a wrapped timm model's processor takes no options
            return TimmTransform.unresized(self.preprocessing["data_config"])
        return PixelValues(self.processor, {"do_resize": False, "do_center_crop": False})

    def from_library(self, source: Repository) -> tuple[Any, PixelValues]:
        transformers = imported("transformers", "A transformers model")
        kind: Any = getattr(transformers, self.architecture, None)
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        if not (is_model or self.architecture == "AutoModel"):
            raise UserError(
                f"{source} is a {self.architecture}, which transformers lacks, and we never run a model's "
                "own code. If you trust it, load it yourself and pass it to mabn_fast.Adapter."
            )
        if transformers.utils.find_adapter_config_file(source.name, revision=source.revision):
            imported("peft", f"The adapter in {source}")  # without it, transformers leaves the adapter out
        how = {"revision": source.revision, "trust_remote_code": False}
        processor = transformers.AutoImageProcessor.from_pretrained(source.name, **how)
        model, faults = kind.from_pretrained(source.name, **how, output_loading_info=True)
        if missing := sorted(faults["missing_keys"]):
            raise UserError(f"{source} lacks the weights of {missing[0]}, which would be random.")
        return model, PixelValues(processor)

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def merged(self, model: Any) -> nn.Module:
        """transformers would save a PEFT adapter alone, and so lose the site."""
        if not getattr(model, "peft_config", None):
            return model
        _merge_adapters(model)
        plain = type(model)(model.config)  # a new one, as the old remembers how to save an adapter
        plain.load_state_dict(model.state_dict(), assign=True)
        return plain.eval()


@contextmanager
def loading(failure: str) -> Iterator[None]:
    """While a library builds a model. `failure` opens the message if it can't."""
    try:
        with torch.random.fork_rng([]):  # the initial weights are overwritten
            yield
    except UserError:
        raise
    except Exception as error:  # the libraries' errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{failure}: {reason}") from error


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """Contiguous, and with no memory shared, as safetensors needs."""
    tensors = model.state_dict()  # kept, for the layers' version numbers that it carries
    tensors.update({name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()})
    return tensors


def _merge_adapters(module: Any) -> None:
    """peft's `merge_and_unload` does this only for a model that peft itself has wrapped."""
    for name, layer in module.named_children():
        if hasattr(layer, "unload_and_optionally_merge_module"):
            setattr(module, name, layer.unload_and_optionally_merge_module(True, False, None))
        elif hasattr(layer, "base_layer"):
            layer.merge()
            setattr(module, name, layer.get_base_layer())
        _merge_adapters(getattr(module, name))


def _require_pixels_alone(model: nn.Module, processor: Any, source: Repository) -> None:
    """A mask that hides nothing, as DETR's of an unpadded image, is what the model assumes without one."""
    first, *others = signature(model.forward).parameters
    if first != "pixel_values":
        raise UserError(f"{source} needs {first} as well as images. {_WRAP_IT}")
    inputs = processor(new("RGB", FRAMES[-1]), return_tensors="pt")
    for name in others:
        if name in inputs and not (name.endswith("_mask") and inputs[name].all()):
            raise UserError(f"{source} needs its processor's {name} as well as images. {_WRAP_IT}")
