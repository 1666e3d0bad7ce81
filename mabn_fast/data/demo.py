"""The built-in demo: scikit-learn's real handwritten digits, seen through simulated cameras."""

import math

import torch
from torch import Tensor

from mabn_fast.data.dataset import Dataset
from mabn_fast.data.preprocessing import Preprocessing
from mabn_fast.data.readers import InMemory

_CAMERAS = {"train": 20, "val": 20, "test": 40}
_DIGITS = {"train": 1000, "val": 250, "test": 547}  # of 1,797; none is shared between splits
_SHOTS = 150
_SIZE = 32  # other sizes are resized from this as they are read


def open_demo(size: int, flip: bool = False, harshness: float = 1) -> Dataset:
    """`harshness` multiplies every camera's stripes and noise, and divides its contrast."""
    from sklearn.datasets import load_digits  # slow to import, and only the demo needs it

    pixels, classes = load_digits(return_X_y=True)
    ink = torch.from_numpy(pixels).float().view(-1, 8, 8) / 16
    rng = torch.Generator().manual_seed(0)
    shots = choose_digits(rng)
    digits = torch.cat(list(shots.values()))
    rows = torch.arange(digits.numel())
    return Dataset(
        name="digits through simulated cameras",
        classes=tuple("0123456789"),
        domains=tuple(f"camera{number:02}" for number in range(len(digits))),
        labels=torch.from_numpy(classes).long()[digits.flatten()],
        domain_of=rows // _SHOTS,
        splits=dict(zip(shots, rows.split([own.numel() for own in shots.values()]), strict=True)),
        preprocessing=Preprocessing(size, flip=flip),
        read=InMemory(torch.cat([_photograph(ink[own], rng, harshness) for own in digits]), size),
    )


def choose_digits(rng: torch.Generator) -> dict[str, Tensor]:
    """For each split, the digits that its cameras see: [cameras, shots]."""
    pools = torch.randperm(sum(_DIGITS.values()), generator=rng).split(list(_DIGITS.values()))
    return {
        split: torch.stack([pool[torch.randperm(len(pool), generator=rng)[:_SHOTS]] for _ in range(cameras)])
        for (split, cameras), pool in zip(_CAMERAS.items(), pools, strict=True)
    }


def _photograph(ink: Tensor, rng: torch.Generator, harshness: float) -> Tensor:
    """Ink [n, 8, 8] through one new random camera, as uint8 [n, 3, 32, 32]."""

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape).uniform_(low, high, generator=rng)

    def log_uniform(low: float, high: float, *shape: int) -> Tensor:
        return uniform(math.log(low), math.log(high), *shape).exp()

    # Optics: a pixel is a Gaussian average of the digit's cells. The framing wobbles from shot to shot.
    axis = torch.linspace(-1, 1, _SIZE)
    zoom, blur = uniform(0.75, 1.05), uniform(0.11, 0.18)
    cells = zoom * torch.linspace(-7 / 8, 7 / 8, 8) + uniform(-0.08, 0.08, 2, len(ink), 1, 1)
    down, across = torch.exp(-0.5 * ((axis[:, None] - cells) / blur) ** 2) * (0.11 * zoom / blur)
    strokes = (down @ ink @ across.mT).clamp_(max=1)[:, None]

    # Each camera has its own striped background and its own amount of noise.
    y, x = axis[:, None], axis[None, :]
    waves = uniform(-12, 12, 2)
    stripes = harshness * log_uniform(0.03, 0.3)
    strokes += stripes * torch.sin(waves[0] * x + waves[1] * y + uniform(0, 2 * math.pi))
    strokes += harshness * log_uniform(0.05, 0.5) * uniform(-1, 1, len(ink), 1, _SIZE, _SIZE)

    # Colour response: how paper and ink appear in each channel, then a vignette and a tone curve.
    paper = uniform(0.25, 1) * uniform(0.35, 1, 3, 1, 1)
    contrast = log_uniform(0.18, 0.9) * uniform(-1, -0.2, 3, 1, 1) / harshness
    vignette = 1 - uniform(0, 0.25) * (x * x + y * y)
    scene = (contrast * strokes).add_(paper - 0.5 * contrast).mul_(vignette).clamp_(1e-4, 1)
    return scene.log_().mul_(log_uniform(0.6, 1.7)).exp_().mul_(255).round_().to(torch.uint8)
