"""From one image, in any form, to a tensor. Tensors need torch alone, so the rest is imported late."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor, nn

from mabn_fast.errors import UserError, imported

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image

    from mabn_fast.data.raster import Filling

OneImage: TypeAlias = "str | bytes | Image.Image | np.ndarray | Tensor"  # an array is [H, W] or [H, W, C]
Keep = Callable[[Any, Tensor], object]  # takes a source and its image
Preprocess = Callable[["Image.Image"], Tensor]


class Resizing:
    """A `preprocess` that is known to start by resizing, to no more than `side` for a square picture."""

    @property
    def side(self) -> int | None:
        raise NotImplementedError


class Reader:
    takes_pictures: bool  # whether an array [H, W, C] is one
    joins_sets = True  # whether the files of an OME-TIFF set are one image
    value_range: tuple[float, float] | None = None
    stack: str | None = None

    def choose(self, value_range: Sequence[float] | None, stack: str | int | None) -> None:
        """The user's choices, each in place of a run's own."""
        if value_range is not None:
            self.value_range = for_files("data.depth").checked_range(value_range) or self.value_range
        if stack is not None:
            self.stack = for_files("data.stacks").checked_stack(stack)

    def reads(self, file: str) -> bool:
        return bool(for_files("data.formats.table").is_image(file))

    def is_one(self, values: Tensor | np.ndarray) -> bool:
        """Whether it is an image, and not a batch."""
        raise NotImplementedError

    def __call__(self, source: OneImage) -> Tensor:
        return self._read(source, filling=None)

    def for_adapting(self, source: OneImage, as_usual: Keep | None = None) -> Tensor:
        """With no-data replaced by a mirror image of the rest. Raises NoData if that is most of the image.

        An image with none is what a prediction reads too, so `as_usual` is told of it.
        """
        filled = list[bool]()
        image = self._read(source, filling=lambda: filled.append(True))
        if as_usual and not filled:
            as_usual(source, image)
        return image

    def picture(self, source: OneImage) -> Image.Image:
        """Whole and upright, for a person to look at."""
        raise NotImplementedError

    def size_of(self, source: OneImage) -> tuple[int, int]:
        """Its height and width, before any preprocessing."""
        width, height = self.picture(source).size
        return height, width

    def _read(self, source: OneImage, filling: Filling) -> Tensor:
        raise NotImplementedError


class ModelReader(Reader):
    """Pictures go through the user's `preprocess`, and tensors go in as the model takes them."""

    def __init__(self, model: nn.Module, preprocess: Preprocess | None) -> None:
        self.preprocess, self.takes_pictures = preprocess, preprocess is not None
        self._resized_to = preprocess.side if isinstance(preprocess, Resizing) else None
        stem = next((m for m in model.modules() if isinstance(m, nn.modules.conv._ConvNd)), None)
        self._axes, self._channels = (stem.weight.dim() - 1, stem.in_channels) if stem else (1, 0)

    def is_one(self, values: Tensor | np.ndarray) -> bool:
        """That shows by the first convolution."""
        if self._is_pixels(values):
            return values.ndim < 4
        is_rgb = len(values) == self._axes == 3 < self._channels  # for a stem that first regroups the pixels
        return values.ndim == 1 or (values.ndim == self._axes and (len(values) == self._channels or is_rgb))

    def picture(self, source: OneImage, **decoding: Any) -> Image.Image:
        if isinstance(source, Tensor):
            has_channels_first = source.dim() == 3 and len(source) in (1, 3, 4)
            source = (source.movedim(0, -1) if has_channels_first else source).numpy(force=True)
        how = for_files("data.raster").Decoding(self.value_range, stack=self.stack, **decoding)
        given = for_files("serve.pictures").as_picture(source, how)
        return for_files("data.images").open_image(given, self._channels == 1, how)

    def size_of(self, source: OneImage) -> tuple[int, int]:
        if isinstance(source, Tensor) and not self._is_pixels(source):
            return source.shape[-2], source.shape[-1]
        return super().size_of(source)

    def _read(self, source: OneImage, filling: Filling) -> Tensor:
        if isinstance(source, Tensor) and not self._is_pixels(source):
            return finite(source.detach().clone())  # a stream may reuse its buffer
        if self.preprocess is None:
            raise UserError(
                "This adapter takes only tensors and arrays. For files and PIL images, "
                "give it their preprocessing: Adapter(model, preprocess=...)."
            )
        picture = self.picture(source, filling=filling, resized_to=self._resized_to)
        try:
            image = self.preprocess(picture)
        except (TypeError, AttributeError) as error:
            raise UserError(f"preprocess must take a PIL image, and fails on one: {error}") from error
        if not isinstance(image, Tensor):
            raise UserError(f"preprocess must return a tensor, not a {type(image).__name__}.")
        return finite(image)

    def _is_pixels(self, values: Tensor | np.ndarray) -> bool:
        return self.takes_pictures and str(values.dtype).removeprefix("torch.") in ("uint8", "uint16")


def for_files(module: str) -> Any:
    return imported(f"mabn_fast.{module}", "Reading images", "numpy pillow")


def is_numpy(item: Any) -> bool:
    return _is_a(item, "numpy", "ndarray")


def is_pil(item: Any) -> bool:
    return _is_a(item, "PIL.Image", "Image")


def _is_a(item: Any, library: str, kind: str) -> bool:
    """A library that was never imported has made no objects."""
    return isinstance(item, getattr(sys.modules.get(library), kind, ()))


def finite(image: Tensor) -> Tensor:
    if not (image.sum().isfinite() or image.isfinite().all()):  # the first is quick, but may overflow
        raise UserError("An image holds NaN or infinity.")
    return image
