"""Arrays as pictures, and the reader that shows a run its images as training did."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mabn_fast.data.depth import ValueRange, to_bytes
from mabn_fast.data.images import read_image
from mabn_fast.data.preprocessing import Preprocessing, to_float
from mabn_fast.data.readers import BandsOnDisk, resized
from mabn_fast.deploy.readers import OneImage, Reader, finite
from mabn_fast.errors import UnreadableImage, UserError


class RunReader(Reader):
    """Gives float32 [C, H, W] from 0 to 1."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing, self.value_range = preprocessing, preprocessing.value_range
        self.takes_pictures = preprocessing.channels in (1, 3)

    def reads(self, file: str) -> bool:
        return file.lower().endswith(".npz") if self.preprocessing.comes_normalised else super().reads(file)

    def is_one(self, values: Tensor | np.ndarray) -> bool:
        return values.ndim != 4

    def __call__(self, source: OneImage) -> Tensor:
        how, channels = self.preprocessing, self.preprocessing.channels
        if isinstance(source, Tensor):
            return resized(self._checked(source)[None], how.shape)[0].expand(channels, -1, -1)
        if not how.comes_normalised:
            picture = as_picture(source, self.value_range)
            return to_float(read_image(picture, how.shape, channels, self.value_range))
        if isinstance(source, str) and self.reads(source):
            return BandsOnDisk(Path(), [source], how.size, channels)(0)
        name = source if isinstance(source, str) else "a picture"
        raise UnreadableImage(
            f"Can't read {name}: this model takes {channels} bands, as .npz files or tensors."
        )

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
        if image.dtype == torch.uint16:  # as a TIFF reader gives them
            image = torch.from_numpy(to_bytes(image.numpy(force=True), self.value_range))
        if image.dtype != torch.uint8 and not image.is_floating_point():
            raise UserError(f"A tensor of images is uint8, uint16 or floating point, not {image.dtype}.")
        pixels = finite(to_float(image.detach().to("cpu", copy=True)))
        if not self.preprocessing.comes_normalised:
            _check_range(*map(float, pixels.aminmax()))
        return pixels


def as_picture(
    source: str | bytes | Image.Image | np.ndarray, value_range: ValueRange
) -> str | bytes | Image.Image:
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
    elif pixels.dtype not in (np.uint8, np.uint16):
        raise UserError(f"An array of pixels is uint8, uint16 or floating point, not {pixels.dtype}.")
    return Image.fromarray(to_bytes(pixels[..., 0] if pixels.shape[2] == 1 else pixels, value_range))


def _check_range(low: float, high: float) -> None:
    if not -0.01 <= low <= high <= 1.01:  # the slack is for the rounding of the caller's own resizing
        raise UserError(
            f"Floating-point pixels lie between 0 and 1, but these span {low:.3g} to {high:.3g}. "
            "Don't normalise them: the adapter does."
        )
