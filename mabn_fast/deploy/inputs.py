"""The images that users hand to a trained model, and their pixels."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor

from mabn_fast.data import Preprocessing, read_image
from mabn_fast.data.images import is_image, visible_files
from mabn_fast.data.preprocessing import to_float
from mabn_fast.data.readers import BandsOnDisk, resized
from mabn_fast.errors import UserError

Source = str | Image | Tensor  # one image
Images = Source | os.PathLike[str] | Iterable[Source | os.PathLike[str]]


def list_sources(images: Images, preprocessing: Preprocessing) -> list[Source]:
    """One entry an image, in order. Nothing is decoded."""
    if isinstance(images, str | os.PathLike | Image | Tensor) or not isinstance(images, Iterable):
        images = [images]
    sources: list[Source] = []
    for item in images:
        if isinstance(item, str | os.PathLike):
            sources += list_files(item, preprocessing)
        elif isinstance(item, Tensor):
            sources += item.unbind() if item.dim() == 4 else [item]
        elif isinstance(item, Image):
            sources.append(item)
        else:
            raise UserError(f"Images must be paths, PIL images or tensors, not {type(item).__name__}.")
    return sources


def list_files(given: str | os.PathLike[str], preprocessing: Preprocessing) -> list[str]:
    """The images under a folder, those that a .txt file lists, or the one image named."""
    path = os.path.expanduser(given)
    readable = is_image if preprocessing.channels == 3 else _is_bands
    if os.path.isdir(path):
        files = [os.path.join(path, name) for name in visible_files(path) if readable(name)]
    elif path.lower().endswith(".txt"):
        files = list(_listed(path))
    elif readable(path) or os.path.exists(path):
        files = [path]
    else:
        raise UserError(f"There is no folder or file '{path}'.")
    if not files:
        raise UserError(f"There are no images in {path}.")
    return files


def read_pixels(source: Source, preprocessing: Preprocessing) -> Tensor:
    """float32 [C, size, size], as training saw it."""
    size, channels = preprocessing.size, preprocessing.channels
    if isinstance(source, Tensor):
        return resized(_checked(source, preprocessing)[None], size)[0].expand(channels, -1, -1)
    if channels == 3:
        return to_float(read_image(source, size))
    if isinstance(source, str) and _is_bands(source):
        return BandsOnDisk(Path(), [source], size, channels)(0)
    raise UserError(f"Can't read {source}: this model takes {channels} bands, as .npz files or tensors.")


def _is_bands(name: str) -> bool:
    return name.lower().endswith(".npz")


def _listed(listing: str) -> Iterator[str]:
    """As in a manifest, paths are relative to the list's own folder."""
    try:
        with open(listing, encoding="utf-8-sig") as lines:
            for line in lines:
                if name := line.strip().strip('"').replace("\\", "/"):
                    yield os.path.join(os.path.dirname(listing), os.path.expanduser(name))
    except UnicodeDecodeError:
        raise UserError(f"{listing} is not UTF-8 text. Save it as UTF-8, with one path a line.") from None
    except OSError as error:
        raise UserError(f"Can't read {listing}: {error.strerror}.") from None


def _checked(image: Tensor, preprocessing: Preprocessing) -> Tensor:
    channels = preprocessing.channels
    if image.dim() != 3 or not image.numel() or len(image) not in ((1, 3) if channels == 3 else (channels,)):
        raise UserError(f"A tensor of images is [N, {channels}, H, W], but one image is {list(image.shape)}.")
    if image.dtype != torch.uint8 and not image.is_floating_point():
        raise UserError(f"A tensor of images is uint8 or floating point, not {image.dtype}.")
    pixels = to_float(image.detach().cpu())
    if not pixels.isfinite().all():
        raise UserError("An image holds NaN or infinity.")
    low, high = map(float, pixels.aminmax())
    # The slack is for the rounding of the caller's own resizing. Bands have no fixed range.
    if preprocessing.photometric and not -0.01 <= low <= high <= 1.01:
        raise UserError(
            f"Floating-point pixels lie between 0 and 1, but these span {low:.3g} to {high:.3g}. "
            "Don't normalise them: the adapter does."
        )
    return pixels
