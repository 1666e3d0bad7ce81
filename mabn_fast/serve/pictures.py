"""Arrays as pictures, and the reader that shows a run its images as training did."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mabn_fast.data.depth import SLACK, to_bytes
from mabn_fast.data.images import Picture, decoded, open_image, read_image
from mabn_fast.data.preprocessing import Preprocessing, to_float
from mabn_fast.data.raster import Decoding, Filling, Raster, is_mask
from mabn_fast.data.readers import BandsOnDisk, resized
from mabn_fast.errors import UnreadableImage, UserError
from mabn_fast.serve.readers import OneImage, Reader, finite


class RunReader(Reader):
    """Gives float32 [C, H, W] from 0 to 1."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self.value_range, self.stack = preprocessing.value_range, preprocessing.stack
        self.takes_pictures = preprocessing.channels in (1, 3)
        self.joins_sets = not preprocessing.legacy_decoding

    def reads(self, file: str) -> bool:
        return file.lower().endswith(".npz") if self.preprocessing.comes_normalised else super().reads(file)

    def is_one(self, values: Tensor | np.ndarray) -> bool:
        return values.ndim != 4

    def picture(self, source: OneImage) -> Image.Image:
        """Of other channels than a picture has, the first three, as the model sees them but stretched."""
        if self.takes_pictures and not (self.preprocessing.comes_normalised or isinstance(source, Tensor)):
            how = replace(self._decoding(filling=None), resized_to=None)
            return open_image(as_picture(source, how), how=how)
        planes = self(source)[torch.arange(3).clamp(max=self.preprocessing.channels - 1)]
        planes = planes - planes.amin((1, 2), keepdim=True)
        planes = 255 * planes / planes.amax((1, 2), keepdim=True).clamp(min=1e-12)
        return Image.fromarray(planes.byte().permute(1, 2, 0).numpy())

    def _decoding(self, filling: Filling) -> Decoding:
        own = self.preprocessing.decoding
        return replace(own, value_range=self.value_range, stack=self.stack, filling=filling)

    def _read(self, source: OneImage, filling: Filling) -> Tensor:
        run, channels, how = self.preprocessing, self.preprocessing.channels, self._decoding(filling)
        if isinstance(source, Tensor):
            return resized(self._checked(source, how)[None], run.shape)[0].expand(channels, -1, -1)
        if not run.comes_normalised:
            return to_float(read_image(as_picture(source, how), run.shape, channels, how))
        if isinstance(source, str) and self.reads(source):
            return BandsOnDisk(Path(), [source], run.size, channels)(0)
        name = source if isinstance(source, str) else "a picture"
        raise UnreadableImage(
            f"Can't read {name}: this model takes {channels} bands, as .npz files or tensors."
        )

    def _checked(self, image: Tensor, how: Decoding) -> Tensor:
        channels = self.preprocessing.channels
        if (
            image.dim() != 3
            or not image.numel()
            or len(image) not in ((1, 3) if channels == 3 else (channels,))
        ):
            raise UserError(
                f"A tensor of images is [N, {channels}, H, W], but one image is {list(image.shape)}."
            )
        image = image.detach().to("cpu", copy=True)
        if image.dtype == torch.uint8:
            return to_float(image)
        if image.is_floating_point():
            image = finite(image.float())
            if self.preprocessing.comes_normalised:
                return image
        if not _needs_range(image.numpy(), how):
            return image
        with decoded(raster := Raster(image.numpy()), channels, how):
            return to_float(torch.from_numpy(to_bytes(raster, how)))


def as_picture(source: Picture | np.ndarray, how: Decoding) -> Picture:
    if not isinstance(source, np.ndarray):
        return source
    pixels = np.atleast_3d(np.ma.getdata(source)).astype(source.dtype.newbyteorder("="), copy=False)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UserError(
            f"A picture has 1, 3 or 4 channels, but its height, width and channels are {pixels.shape}."
        )
    is_float = pixels.dtype.kind == "f"
    opaque = None if pixels.shape[2] < 4 else 1 if is_float else 255 if pixels.itemsize == 1 else 65535
    if opaque and not is_mask(pixels[..., 3], opaque):
        raise UserError(
            "An array's fourth channel may be transparency, or a band such as infrared. "
            "For a band, give array[..., :3], and for transparency, a PIL image."
        )
    gaps = np.atleast_3d(np.ma.getmaskarray(source)).any(2)  # as rasterio marks no-data
    if is_float and (gaps := gaps | np.isnan(pixels).any(2)).all() and not np.ma.is_masked(source):
        raise UserError("An image holds NaN throughout.")
    raster = Raster.of_samples(pixels, opaque, no_data=gaps if gaps.any() else None)
    if _needs_range(raster.values[:, ~gaps] if gaps.any() else raster.values, how):
        return raster
    return replace(raster, values=to_bytes(raster, Decoding((0, 1))), alpha=None)


def _needs_range(values: np.ndarray, how: Decoding) -> bool:
    """Floats run from 0 to 1, unless they are plainly an instrument's own values, as its files hold them."""
    known = how.value_range or how.measured_range
    if values.dtype in (np.uint8, np.uint16) or (known and values.dtype.kind in "iu") or not values.size:
        return True
    if values.dtype.kind != "f":
        raise UserError(
            f"Pixels are uint8, uint16 or floating point, not {values.dtype}. "
            "Convert them, or give value_range."
        )
    low, high = float(values.min()), float(values.max())
    is_fraction = -SLACK <= low <= high <= 1 + SLACK
    if known and known != (0, 1):
        if is_fraction and known[1] < 2 and not how.legacy:
            return True
        if not is_fraction and max(-low, high) > max(map(abs, known)) / 16:
            return True
    if not is_fraction:
        raise UserError(
            f"Floating-point pixels lie between 0 and 1, but these span {low:.3g} to {high:.3g}. "
            "Don't normalise them: the adapter does. For an instrument's own values, give value_range."
        )
    return False
