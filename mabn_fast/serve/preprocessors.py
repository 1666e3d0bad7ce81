"""How a hub model is shown a picture. These are classes, not closures, so that an adapter can be pickled."""

import math
from dataclasses import dataclass, field
from typing import Any

from PIL.Image import Image, Resampling
from torch import Tensor
from torchvision import transforms

from mabn_fast.data.preprocessing import frame_for
from mabn_fast.serve.readers import Preprocess, Resizing


@dataclass
class TimmTransform(Resizing):
    config: dict[str, Any]  # timm's data config
    transform: Any

    @classmethod
    def unresized(cls, config: dict[str, Any]) -> "TimmTransform":
        normalise = transforms.Normalize(config["mean"], config["std"])
        return cls(config, transforms.Compose([transforms.ToTensor(), normalise]))

    @property
    def side(self) -> int:
        return math.ceil(max(self.config["input_size"][1:]) / min(self.config.get("crop_pct") or 1, 1))

    def __call__(self, image: Image) -> Tensor:
        return self.transform(image.convert("L" if self.config["input_size"][0] == 1 else "RGB"))


@dataclass
class PixelValues(Resizing):
    processor: Any
    options: dict[str, bool] = field(default_factory=dict)

    @property
    def side(self) -> int | None:
        sizes = (
            dict(getattr(self.processor, "size", None) or {})
            if getattr(self.processor, "do_resize", False)
            else {}
        )
        sides = [sizes.get(name) or 0 for name in ("shortest_edge", "height", "width")]
        return math.ceil(max(sides) / min(getattr(self.processor, "crop_pct", None) or 1, 1)) or None

    def __call__(self, image: Image) -> Tensor:
        return self.processor(image, return_tensors="pt", **self.options)["pixel_values"][0]


@dataclass
class WholeFrame(Resizing):
    usual: tuple[int, int]  # the height and width that the model was trained on
    is_fixed: bool
    finish: Preprocess

    @property
    def side(self) -> int:
        return max(self.usual)

    def __call__(self, image: Image) -> Tensor:
        height, width = (
            self.usual if self.is_fixed else frame_for(min(self.usual), image.width / image.height)
        )
        return self.finish(image.resize((width, height), Resampling.BICUBIC))
