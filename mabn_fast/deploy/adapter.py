"""A trained model in use: adapting it to a site, and predicting."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mabn_fast.data import Batch, normalise, unlabeled
from mabn_fast.deploy.inputs import Images, Source, list_sources, read_pixels
from mabn_fast.deploy.site import Site, model_hash
from mabn_fast.engine.world import choose_device
from mabn_fast.errors import UserError
from mabn_fast.nn.affine import affine_call, affine_table
from mabn_fast.runs.folder import RunFolder
from mabn_fast.runs.model import load_model

Sites = Site | Sequence[Site | None] | None


class Adapter:
    """What `mabn_fast.load` returns. It never changes its model, and threads may share it.

    `images` is a folder, an image's path, a .txt list of paths, a PIL image, a tensor [N, C, H, W] of
    uint8 or of floats from 0 to 1, or a list of these. `site` is one site, or a list with one site or None
    for each image.
    """

    def __init__(self, run: str | Path, device: str = "auto") -> None:
        self._device, self._file = choose_device(str(device)), model_file(run)
        with torch.inference_mode(False):  # a caller's would forbid the gradients of an inner step
            method, blueprint = load_model(self._file)
            self._method, self._settings = method.to(self._device), blueprint.settings
        self._hash = model_hash(self._file)
        self._lock = threading.Lock()
        self.classes = blueprint.classes  # in the order of the probabilities; none for regression
        self.preprocessing = blueprint.preprocessing
        self.batch_size = blueprint.settings.options.batch_size  # the most images in one pass

    def adapt(self, images: Images, support: int | None = None) -> Site:
        """Adapt to one site's unlabeled images, or to `support` of them, drawn by the run's seed."""
        settings = self._settings
        if self._method.adapts_on is None:
            raise UserError(
                f"This model was trained with --method {settings.training.method}, which makes no sites."
            )
        support = settings.options.support if support is None else support
        if support < 1:
            raise UserError(f"The support must be at least 1 image, but is {support}.")
        sources = list_sources(images, self.preprocessing)
        if not sources:
            raise UserError("There are no images to adapt to.")
        if len(sources) > support:  # at random, as a folder's first images tend to be alike
            drawn = np.random.default_rng(settings.training.seed).choice(len(sources), support, replace=False)
            sources = [sources[index] for index in sorted(drawn)]

        with torch.inference_mode(False):
            batch = Batch(unlabeled(self._pixels(sources)[None], settings.training.seed), self.preprocessing)
            with self._model_to_itself():
                stacked, caution = self._method.adapt(batch), self._method.caution(batch)
        if caution:
            warnings.warn(caution, stacklevel=2)
        return Site({name: values[0].cpu() for name, values in stacked.items()}, self._hash, len(sources))

    def load_site(self, path: str | Path) -> Site:
        return Site.load(path, self._file, self._hash)

    def predict(self, images: Images, site: Sites = None) -> list[str] | list[float]:
        """Each image's class name or, for regression, its value."""
        outputs = self._outputs(images, site)
        if not self.classes:
            return outputs[:, 0].tolist()
        return [self.classes[index] for index in outputs.argmax(1).tolist()]

    def probabilities(self, images: Images, site: Sites = None) -> Tensor:
        """[images, classes], on the CPU."""
        if not self.classes:
            raise UserError("A regression model has no class probabilities. Use predict().")
        return self._outputs(images, site).softmax(1)

    def _outputs(self, images: Images, site: Sites) -> Tensor:
        sources = list_sources(images, self.preprocessing)
        sites = self._one_for_each(site, len(sources))
        outputs = torch.empty(len(sources), max(len(self.classes), 1))
        for start in range(0, len(sources), self.batch_size):
            rows = slice(start, start + self.batch_size)
            batch = normalise(self._pixels(sources[rows]), self.preprocessing)
            with self._model_to_itself():
                outputs[rows] = self._forward(batch, sites[rows])
        return outputs

    def _one_for_each(self, site: Sites, count: int) -> list[Site | None]:
        sites: list[Any] = list(site) if isinstance(site, list | tuple) else [site] * count
        if len(sites) != count:
            raise UserError(f"There are {len(sites)} sites for {count} images. Give one, or one for each.")
        for each in sites:
            if not isinstance(each, Site | None):
                raise UserError(f"A site comes from adapt() or load_site(), not a {type(each).__name__}.")
            if each is not None and each.model != self._hash:
                raise UserError(f"This site was adapted from another model than {self._file}.")
        return sites

    def _forward(self, images: Tensor, sites: list[Site | None]) -> Tensor:
        method, row_of = self._method, {site: row for row, site in enumerate(dict.fromkeys(sites))}
        distinct = [
            None if site is None else {name: t.to(self._device) for name, t in site.tensors.items()}
            for site in row_of
        ]
        if len(distinct) == 1:
            return method.predict(images, distinct[0])
        domain = torch.tensor([row_of[site] for site in sites], device=self._device)
        if method.serves_tables:
            tables = [own["table"] if own else affine_table(method.network) for own in distinct]
            return affine_call(method.network, torch.stack(tables), domain, images)
        parts = [method.predict(images[domain == row], own) for row, own in enumerate(distinct)]
        return torch.cat(parts)[domain.argsort(stable=True).argsort()]

    def _pixels(self, sources: list[Source]) -> Tensor:
        return torch.stack([read_pixels(source, self.preprocessing) for source in sources]).to(self._device)

    @contextmanager
    def _model_to_itself(self) -> Iterator[None]:
        """A call with a site changes the layers while it lasts."""
        with self._lock, torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            yield


def model_file(run: str | Path) -> Path:
    folder = RunFolder(run)
    if folder.model.is_file():
        return folder.model
    if folder.started:
        raise UserError(
            f"{folder.path} has not finished training. Carry on with train --out {folder.path} --resume."
        )
    if folder.holds_targets:
        raise UserError(f"{folder.path} holds a run for each target. Name one of the folders in it.")
    raise UserError(f"{folder.path} is not a run folder: it has no {folder.model.name}.")
