"""Serving a timm or transformers model, from the hub or a folder. None of its own code is ever run."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL.Image import Image, Resampling, new
from torch import Tensor, nn
from torchvision import transforms

from mabn_fast.data.preprocessing import frame_for
from mabn_fast.deploy.readers import ModelReader, Preprocess
from mabn_fast.deploy.served import AnyModule
from mabn_fast.errors import UserError, imported


class Pretrained(AnyModule):
    """Each library's subclass gives `preprocessing`, in that library's terms, `save` and `_unresized`."""

    preprocessing: dict[str, Any]
    reader: ModelReader
    fixed_size = False  # of its input

    def keep_shape(self) -> None:
        """The shorter side stays what the model's own preprocessing makes it."""
        height, width = self.reader(new("RGB", (256, 256))).shape[-2:]
        self.reader.preprocess = _Whole((height, width), self.fixed_size, self._unresized())

    def _unresized(self) -> Preprocess:
        raise NotImplementedError

    def save(self, model: Any, folder: Path) -> None:
        """So that the library loads the folder as it does the original."""
        raise NotImplementedError


class Timm(Pretrained):
    def __init__(self, name: str, config: dict[str, Any], device: torch.device) -> None:
        timm = imported("timm", "A timm model")
        model = timm.create_model(
            f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}", pretrained=True
        )
        self.config, self.preprocessing = config, timm.data.resolve_model_data_config(model)
        transform = timm.data.create_transform(**self.preprocessing)
        self._usual = _InMode("L" if self.preprocessing["input_size"][0] == 1 else "RGB", transform)
        self.fixed_size = model.pretrained_cfg.get("fixed_input_size", False)
        model = model.to(device, memory_format=torch.channels_last)
        super().__init__(model, self._usual, _timm_classes(timm, model, name), name)

    def _unresized(self) -> Preprocess:
        normalise = transforms.Normalize(self.preprocessing["mean"], self.preprocessing["std"])
        return replace(self._usual, transform=transforms.Compose([transforms.ToTensor(), normalise]))

    def save(self, model: Any, folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(self.config, indent=2), "utf-8")
        (folder / "model.safetensors").write_bytes(safetensors.torch.save(plain_state(model)))


class Transformers(Pretrained):
    def __init__(self, name: str, config: dict[str, Any], device: torch.device) -> None:
        transformers = imported("transformers", "A transformers model")
        architecture = (config.get("architectures") or ["AutoModel"])[0]
        kind = getattr(transformers, architecture, None)
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        if kind is None or not (is_model or architecture == "AutoModel"):
            raise UserError(
                f"{name} is a {architecture}, which transformers lacks, and we never run a model's own code. "
                "If you trust it, load it yourself and pass it to mabn_fast.Adapter."
            )
        self.processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model, faults = kind.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
        if missing := sorted(faults["missing_keys"]):
            raise UserError(f"{name} lacks the weights of {missing[0]}, which would be random.")
        self.preprocessing = json.loads(self.processor.to_json_string())
        labels = model.config.id2label if "Classif" in architecture else {}
        classes = [labels[index] for index in range(len(labels))]
        self.fixed_size = any("position_embedding" in key for key in model.state_dict())
        super().__init__(model.to(device), _PixelValues(self.processor, {}), classes, name)

    def _unresized(self) -> Preprocess:
        return _PixelValues(self.processor, {"do_resize": False, "do_center_crop": False})

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        self.processor.save_pretrained(folder)


def open_pretrained(name: str, device: torch.device) -> Pretrained:
    """`name` is a hub id, or a folder with a config.json."""
    from huggingface_hub import hf_hub_download

    try:
        file = Path(name, "config.json") if Path(name).is_dir() else hf_hub_download(name, "config.json")
        config = json.loads(Path(file).read_bytes())
        if "model_type" not in config and "architecture" not in config:
            raise UserError(f"{name} is neither timm's nor transformers': its config.json names no model.")
        with torch.random.fork_rng([]):  # the initial weights are overwritten
            served = (Transformers if "model_type" in config else Timm)(name, config, device)
        served.files = list(Path(name).glob("*"))
        return served
    except UserError:
        raise
    except Exception as error:  # the three libraries' errors share no base class
        where = (
            "Can't load" if Path(name).is_dir() else "There is no run folder, and no hub model that loads, at"
        )
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{where} {name}: {reason}") from error


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """Contiguous, and with no memory shared, as safetensors needs."""
    tensors = model.state_dict()  # kept, for the layers' version numbers that it carries
    tensors.update({name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()})
    return tensors


def _timm_classes(timm: Any, model: Any, name: str) -> list[str]:
    config = model.pretrained_cfg
    if not model.num_classes:
        return []
    if names := config.get("label_names"):
        return [names[str(i)] if isinstance(names, dict) else names[i] for i in range(model.num_classes)]
    subset = timm.data.infer_imagenet_subset(model)  # which goes by the number of classes alone
    if subset and re.search(r"(?<![a-z])in\d+k", config.get("tag") or Path(name).name):
        imagenet = timm.data.ImageNetInfo(subset)
        return [imagenet.index_to_description(index) for index in range(model.num_classes)]
    return [str(index) for index in range(model.num_classes)]


# Classes and not closures, so that an adapter can be pickled.
@dataclass
class _InMode:
    mode: str
    transform: Any

    def __call__(self, image: Image) -> Tensor:
        return self.transform(image.convert(self.mode))


@dataclass
class _PixelValues:
    processor: Any
    options: dict[str, bool]

    def __call__(self, image: Image) -> Tensor:
        return self.processor(image, return_tensors="pt", **self.options)["pixel_values"][0]


@dataclass
class _Whole:
    usual: tuple[int, int]  # the height and width that the model was trained on
    is_fixed: bool
    finish: Preprocess

    def __call__(self, image: Image) -> Tensor:
        height, width = (
            self.usual if self.is_fixed else frame_for(min(self.usual), image.width / image.height)
        )
        return self.finish(image.resize((width, height), Resampling.BICUBIC))
