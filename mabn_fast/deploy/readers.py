"""From one image, in any form, to a tensor."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mabn_fast.data.images import is_image, open_image, read_image
from mabn_fast.data.preprocessing import Preprocessing, to_float
from mabn_fast.data.readers import BandsOnDisk, resized
from mabn_fast.errors import UserError

OneImage = str | bytes | Image.Image | np.ndarray | Tensor  # an array is [H, W] or [H, W, C]
Preprocess = Callable[[Image.Image], Tensor]


class ModelReader:
    """Pictures go through the user's `preprocess`, and tensors go in as the model takes them."""

    def __init__(self, model: nn.Module, preprocess: Preprocess | None) -> None:
        self.preprocess, self.takes_pictures = preprocess, preprocess is not None
        stem = next((m for m in model.modules() if isinstance(m, nn.modules.conv._ConvNd)), None)
        self._axes, self._channels = (stem.weight.dim() - 1, stem.in_channels) if stem else (1, 0)

    def reads(self, file: str) -> bool:
        return is_image(file)

    def is_one(self, values: Tensor | np.ndarray) -> bool:
        """Whether it is an image, and not a batch: that shows by the first convolution."""
        if self._is_pixels(values):
            return values.ndim < 4
        is_rgb = len(values) == self._axes == 3 < self._channels  # for a stem that first regroups the pixels
        return values.ndim == 1 or (values.ndim == self._axes and (len(values) == self._channels or is_rgb))

    def __call__(self, source: OneImage) -> Tensor:
        if isinstance(source, Tensor):
            if not self._is_pixels(source):
                return _finite(source.detach().clone())  # a stream may reuse its buffer
            has_channels_first = source.dim() == 3 and len(source) in (1, 3, 4)
            source = (source.movedim(0, -1) if has_channels_first else source).numpy(force=True)
        if self.preprocess is None:
            raise UserError(
                "This adapter takes only tensors and arrays. For files and PIL images, "
                "give it their preprocessing: Adapter(model, preprocess=...)."
            )
        picture = open_image(_picture(source), keep_grey=self._channels == 1)
        try:
            image = self.preprocess(picture)
        except (TypeError, AttributeError) as error:
            raise UserError(f"preprocess must take a PIL image, and fails on one: {error}") from error
        if not isinstance(image, Tensor):
            raise UserError(f"preprocess must return a tensor, not a {type(image).__name__}.")
        return _finite(image)

    def _is_pixels(self, values: Tensor | np.ndarray) -> bool:
        return self.takes_pictures and values.dtype in (torch.uint8, np.uint8)


class RunReader:
    """Gives float32 [C, size, size] from 0 to 1, as training saw it."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing, self.takes_pictures = preprocessing, preprocessing.channels == 3

    def reads(self, file: str) -> bool:
        return is_image(file) if self.takes_pictures else file.lower().endswith(".npz")

    def is_one(self, values: Tensor | np.ndarray) -> bool:
        return values.ndim != 4

    def __call__(self, source: OneImage) -> Tensor:
        size, channels = self.preprocessing.size, self.preprocessing.channels
        if isinstance(source, Tensor):
            return resized(self._checked(source)[None], size)[0].expand(channels, -1, -1)
        if self.takes_pictures:
            return to_float(read_image(_picture(source), size))
        if isinstance(source, str) and self.reads(source):
            return BandsOnDisk(Path(), [source], size, channels)(0)
        name = source if isinstance(source, str) else "a picture"
        raise UserError(f"Can't read {name}: this model takes {channels} bands, as .npz files or tensors.")

    def _checked(self, image: Tensor) -> Tensor:
        channels = self.preprocessing.channels
        if (
            image.dim() != 3
            or not image.numel()
            or len(image) not in ((1, 3) if channels == 3 else (channels,))
        ):
            raise UserError(
                f"A tensor of images is [N, {channels}, H, W], but one image is {list(image.shape)}."
            )
        if image.dtype != torch.uint8 and not image.is_floating_point():
            raise UserError(f"A tensor of images is uint8 or floating point, not {image.dtype}.")
        pixels = _finite(to_float(image.detach().to("cpu", copy=True)))
        if self.preprocessing.photometric:  # bands have no fixed range
            _check_range(*map(float, pixels.aminmax()))
        return pixels


Reader = ModelReader | RunReader


def _picture(source: str | bytes | Image.Image | np.ndarray) -> str | bytes | Image.Image:
    if not isinstance(source, np.ndarray):
        return source
    pixels = np.atleast_3d(source)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UserError(
            f"A picture has 1, 3 or 4 channels, but its height, width and channels are {pixels.shape}."
        )
    if pixels.dtype.kind == "f":
        _check_range(pixels.min(), pixels.max())
        pixels = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    elif pixels.dtype == np.uint16:
        pixels = np.rint(pixels / 257).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        raise UserError(f"An array of pixels is uint8, uint16 or floating point, not {pixels.dtype}.")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _check_range(low: float, high: float) -> None:
    if not -0.01 <= low <= high <= 1.01:  # the slack is for the rounding of the caller's own resizing
        raise UserError(
            f"Floating-point pixels lie between 0 and 1, but these span {low:.3g} to {high:.3g}. "
            "Don't normalise them: the adapter does."
        )


def _finite(image: Tensor) -> Tensor:
    if not image.isfinite().all():
        raise UserError("An image holds NaN or infinity.")
    return image
